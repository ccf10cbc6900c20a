"""The policy that the gateway, `serve --auto-cache` and the simulator all run.

A request goes through `arrive` once, `decide` until it has no leader to wait for, `send`, then
`answering` and `finished`, or else `failed`. Callers serialise these calls and supply the time.
"""

import math
from typing import Any

from cachetools import Cache, LRUCache

from warmfront.cache.effective import as_cached
from warmfront.cache.lookup import Plan, Query
from warmfront.cache.names import identity
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.lineage.content import opening_digest
from warmfront.policy.arrival import USUAL_RATES, Arrival, Decision
from warmfront.policy.bursts import Leaders, cold_keys
from warmfront.policy.keepwarm import KeepWarm
from warmfront.policy.memory import Familiarity, Memory, News
from warmfront.policy.pings import Ping, PingAccount
from warmfront.policy.placement import (
    as_sent,
    choose_blocks,
    is_managed,
    may_add_markers,
    with_lifetimes,
    with_markers,
)
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Marker, Prompt, estimate_tokens

MAX_WORKSPACES = 1_000
_MAX_DIGESTS = 400_000
_TRIM_EVERY_BLOCKS = 20_000
_REFUSAL_S = 600


class Policy:
    def __init__(self, *, keep_warm: bool = False) -> None:
        self._memories: LRUCache[str, Memory] = LRUCache(MAX_WORKSPACES)
        self._blocks_since_trim = 0
        self._leaders = Leaders()
        self._keeps_warm = keep_warm
        self._keep_warm = KeepWarm()

    @property
    def ping_account(self) -> PingAccount:
        return self._keep_warm.account

    @property
    def next_ping_s(self) -> float | None:
        """No ping is due before this."""
        return self._keep_warm.watchlist.next_due_s

    def arrive(
        self,
        prompt: Prompt,
        *,
        workspace: str,
        rules: Rules,
        rates: Rates | None,
        now_s: float,
        pingable: bool = False,
        keys: list[bytes] | None = None,
        tokens: list[int] | None = None,
        conversation: bytes | None = None,
    ) -> Arrival:
        """Learn from a request. The last three are worked out from the prompt if not given."""
        cached = as_cached(prompt, rules)
        arrival = Arrival(prompt, cached, workspace, rules, rates, now_s, pingable)
        if not is_managed(cached, rules):
            return arrival
        keys = keys or prefix_keys(cached, key_root("", workspace, identity(cached.model)))
        arrival.keys = keys
        arrival.tokens = tokens = tokens or estimate_tokens(cached)
        memory = self._memory(workspace, len(keys))
        bridges = self._keeps_warm and rates is not None and (pingable or rules.takes_long_ttl)
        arrival.familiarity = memory.observe(keys, tokens, rules.short_ttl_s, now_s, bridges)
        if self._keeps_warm:
            arrival.conversation = conversation or opening_digest(cached, workspace)
            arrival.pinged = self._keep_warm.resume(memory, keys, arrival.conversation, now_s)
        arrival.writes_end = _worth_writing(memory, arrival.familiarity, rates or USUAL_RATES)
        if tokens[-1] >= rules.min_tokens:
            memory.count_bet(arrival.familiarity.visit)
        return arrival

    def decide(self, arrival: Arrival, now_s: float, *, mark: bool = True) -> Decision:
        """Look, and change nothing. Without `mark`, the request goes as the client wrote it."""
        if arrival.familiarity is None:
            return Decision(arrival, (), arrival.sent, arrival.prompt, Plan(None, (), Usage()))
        memory, keys, tokens = self._memory(arrival.workspace), arrival.keys, arrival.tokens
        markers = self._markers(arrival, memory, now_s) if mark else ()
        cached, added = with_markers(arrival.prompt, markers), as_sent(arrival, markers)
        query = Query(cached, keys, tokens.__getitem__, tokens[-1], arrival.rules)
        expected = memory.cache.look_up(query, now_s)
        return Decision(
            arrival,
            added,
            with_markers(arrival.sent, added),
            cached,
            expected,
            cold_keys(arrival, expected),
            self._leaders.leader_for(arrival, cached, expected, now_s),
        )

    def send(self, decision: Decision, now_s: float) -> None:
        decision.sent_s = now_s
        self._leaders.lead(decision)

    def answering(self, decision: Decision, now_s: float) -> News:
        """Its entries can be read from now on."""
        arrival, expected = decision.arrival, decision.plan
        decision.answered_s = now_s
        self._leaders.resign(decision)
        self._memory(arrival.workspace).cache.commit(expected, decision.sent_s, now_s)
        shared = (arrival.familiarity.shared or 0) if arrival.familiarity else 0
        start = min(shared, expected.hit.block) if expected.hit else shared
        return News(
            arrival.workspace,
            decision.sent_s,
            now_s,
            tuple(arrival.keys[start:]),
            tuple(arrival.tokens[start:]),
            arrival.conversation,
            expected.hit,
            expected.writes,
            arrival.rules.short_ttl_s,
        )

    def failed(self, decision: Decision) -> None:
        self._leaders.resign(decision)

    def markers_refused(self, decision: Decision, now_s: float) -> None:
        """The upstream took the original and not ours, so leave this model alone for a while."""
        arrival = decision.arrival
        self._memory(arrival.workspace).unmarked_until_s[_model_key(arrival)] = now_s + _REFUSAL_S

    def finished(
        self,
        decision: Decision,
        usage: Usage | None,
        stop_reason: str | None,
        now_s: float,
        *,
        payload: Any = None,
        payload_bytes: int = 0,
    ) -> float:
        """The response is complete. Returns the dollars that pings saved this request.

        `payload` is whatever the caller needs for a ping, and comes back with each one.
        """
        arrival = decision.arrival
        if usage is None or arrival.familiarity is None:
            return 0.0
        memory = self._memory(arrival.workspace)
        if usage.written_tokens:
            memory.count_bet(arrival.familiarity.visit)
        if not self._keeps_warm:
            return 0.0
        self._keep_warm.pause(memory, decision, usage, stop_reason, payload, payload_bytes)
        return self._keep_warm.credit(decision, usage)

    def learn(self, news: News) -> None:
        """Take in what another replica's `answering` returned."""
        if not news.keys:
            return
        memory, keys = self._memory(news.workspace, len(news.keys)), list(news.keys)
        memory.observe(keys, news.tokens, news.ttl_s, news.start_s, self._keeps_warm)
        memory.cache.commit(Plan(news.hit, news.writes, Usage()), news.start_s, news.answered_s)
        self._keep_warm.resume(memory, keys, news.conversation, news.start_s)

    def due_pings(self, now_s: float) -> list[Ping]:
        """The pings to send now. A prefix gets no further one unless `pinged` hears of this one."""
        due = self._keep_warm.watchlist.pop_due(now_s)
        return [p for p in due if self._keep_warm.approve(self._memory(p.workspace), p, now_s)]

    def pinged(self, ping: Ping, usage: Usage | None, start_s: float) -> float:
        """Returns what it cost in dollars. `usage` is None for a ping that failed."""
        return self._keep_warm.settle(self._memory(ping.workspace), ping, usage, start_s)

    def _markers(self, arrival: Arrival, memory: Memory, now_s: float) -> tuple[Marker, ...]:
        paused_until_s = memory.unmarked_until_s.get(_model_key(arrival)) or -math.inf
        if now_s < paused_until_s or not may_add_markers(arrival.sent, arrival.rules):
            return ()
        keys = arrival.keys
        entries, leaders = memory.cache, self._leaders
        warm = (
            block
            for block in range(len(keys) - 1, -1, -1)
            if entries.is_live(keys[block], now_s) or leaders.is_writing(keys[block], now_s)
        )
        hit = next(warm, None)
        chosen = choose_blocks(arrival, hit=hit, fork=memory.last_fork(keys))
        ttl_s = arrival.rules.short_ttl_s
        if self._keeps_warm and chosen:
            ttl_s = self._keep_warm.lifetime_s(memory, arrival, hit, now_s)
        return with_lifetimes(arrival.prompt, arrival.rules, chosen, ttl_s)

    def _memory(self, workspace: str, new_blocks: int = 0) -> Memory:
        memories = self._memories
        memory = memories.get(workspace)
        if memory is None:
            memory = memories[workspace] = Memory()
        self._blocks_since_trim += new_blocks
        if self._blocks_since_trim > _TRIM_EVERY_BLOCKS:
            self._blocks_since_trim = 0
            # Reading each as the LRU map does would count as using it.
            digests = sum(len(Cache.__getitem__(memories, name)) for name in memories)
            while digests > _MAX_DIGESTS and len(memories) > 1:
                digests -= len(memories.popitem()[1])
        return memory


def _worth_writing(memory: Memory, familiarity: Familiarity, rates: Rates) -> bool:
    """A write loses its premium if nobody reads it, and otherwise spares the next request one."""
    chance = memory.chance_of_reuse(familiarity.visit)
    return chance * (rates.short_write - rates.read) > rates.short_write - rates.input


def _model_key(arrival: Arrival) -> bytes:
    return arrival.prompt.model[:256].encode(errors="replace")
