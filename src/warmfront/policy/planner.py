"""The policy that the gateway, `serve --auto-cache` and the simulator all run.

A request goes through `arrive` once, `decide` until it has no leader to wait for, `send`, then
`answering`, `settle` and `finished`, or else `failed`. Callers serialise these calls and supply the
time.
"""

import math
from typing import Any, NamedTuple

from cachetools import Cache, LRUCache

from warmfront.cache.lookup import Plan
from warmfront.cache.usage import Usage
from warmfront.diagnosis.lineage.content import opening_digest
from warmfront.policy.allowance import Allowance, Settlement, direct_usage
from warmfront.policy.arrival import NO_PLAN, USUAL_RATES, Arrival, Decision
from warmfront.policy.bursts import Leaders, cold_keys
from warmfront.policy.keepwarm import KeepWarm
from warmfront.policy.memory import Memory, News, reach_s
from warmfront.policy.odds import Odds, Score
from warmfront.policy.pauses import Pause
from warmfront.policy.pings import Ping, PingAccount
from warmfront.policy.staking import read_arrival, staked
from warmfront.prompt.model import Prompt

MAX_WORKSPACES = 1_000
_MAX_DIGESTS = 400_000
_TRIM_EVERY_BLOCKS = 20_000
_REFUSAL_S = 600


class Lessons(NamedTuple):
    """What is worth keeping across a restart."""

    scores: dict[str, Score]
    pauses: list[Pause]


class Policy:
    def __init__(self, *, keep_warm: bool = False, allowance: Allowance | None = None) -> None:
        """Without an allowance, as where a write costs nobody money, any bet may be placed."""
        self._allowance = allowance
        self._odds = Odds()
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

    def arrive(self, prompt: Prompt, **facts: Any) -> Arrival:
        """Read a request, as `read_arrival` does, and learn from it."""
        return self.observe(read_arrival(prompt, **facts))

    def observe(self, arrival: Arrival) -> Arrival:
        """Learn from a request that has been read."""
        keys, rules, now_s = arrival.keys, arrival.rules, arrival.start_s
        if not keys:
            return arrival
        memory = self._memory(arrival.workspace, len(keys))
        bridges = self._bridges(arrival)
        arrival.familiarity = memory.observe(
            keys, arrival.tokens, rules.short_ttl_s, now_s, bridges
        )
        if self._keeps_warm:
            conversation = arrival.conversation or opening_digest(arrival.prompt, arrival.workspace)
            arrival.conversation = conversation
            arrival.pinged = self._keep_warm.resume(memory, keys, conversation, now_s)
        _weigh_bets(arrival, bridges)
        if arrival.tokens[-1] >= rules.min_tokens:
            self._open_bets(arrival)
        arrival.direct = memory.direct_cache.look_up(arrival.query(arrival.prompt), now_s)
        if self._allowance:
            self._allowance.grant(now_s)
        return arrival

    def decide(
        self, arrival: Arrival, now_s: float, *, mark: bool = True, funded: bool = True
    ) -> Decision:
        """Look, and change nothing. Without `mark`, the request goes as the client wrote it.

        Unless `funded`, it spends nothing that the keep-warm cap would have to cover.
        """
        decision = Decision(arrival, (), arrival.sent, arrival.prompt, NO_PLAN)
        if arrival.familiarity is None:
            return decision
        memory, keys = self._memory(arrival.workspace), arrival.keys
        paused_until_s = memory.unmarked_until_s.get(_model_key(arrival)) or -math.inf
        if not mark or not arrival.markable or now_s < paused_until_s:
            return self._planned(decision, memory, now_s)
        funded, last = funded and self._keeps_warm, memory.cache.last_in(keys)
        live = next(
            (at for at in range(last, -1, -1) if memory.cache.is_live(keys[at], now_s)), None
        )
        for block in self._leaders.writing(keys, now_s):
            if live is not None and block <= live:
                break
            # A prefix that is still being written is warm only for a request that waits for it.
            if (following := self._marked(arrival, memory, block, now_s, funded)).leader:
                return following
        return self._marked(arrival, memory, live, now_s, funded)

    def send(self, decision: Decision, now_s: float) -> None:
        decision.sent_s = now_s
        self._leaders.lead(decision)
        if self._allowance:
            self._allowance.staked_usd += decision.stake_usd

    def answering(self, decision: Decision, now_s: float) -> News:
        """Its entries can be read from now on."""
        arrival, expected = decision.arrival, decision.plan
        decision.answered_s = now_s
        self._leaders.resign(decision)
        memory = self._memory(arrival.workspace)
        memory.cache.commit(expected, decision.sent_s, now_s)
        memory.direct_cache.commit(arrival.direct, arrival.start_s, now_s)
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
        self._release(decision)

    def settle(self, decision: Decision, usage: Usage | None) -> Settlement:
        """Account for a request that the provider took. With no bill, its plan stands for one."""
        arrival, expected = decision.arrival, decision.plan
        self._release(decision)
        rates, billed = arrival.rates or USUAL_RATES, usage or expected.usage
        paid_usd = rates.input_usd(billed)
        if arrival.familiarity is None:
            return Settlement(paid_usd, paid_usd)
        direct = direct_usage(arrival.direct, expected, billed)
        if decision.added and not arrival.prompt.markers:
            direct = Usage(billed.prompt_tokens)
        long_tokens = billed.long_write_tokens - direct.long_write_tokens
        long_usd = long_tokens * (rates.long_write - rates.short_write)
        capped_usd = decision.overdraft_usd + (long_usd if decision.long_premium_usd else 0.0)
        outcome = Settlement(rates.input_usd(direct), paid_usd, capped_usd)
        if self._allowance:
            self._allowance.settle(outcome)
            if usage:
                self._allowance.compare(expected.usage, usage)
        return outcome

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
            self._open_bets(arrival)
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
        # News does not say whose markers these were, so none is counted as a saving of ours.
        for cache in (memory.cache, memory.direct_cache):
            cache.commit(Plan(news.hit, news.writes, Usage()), news.start_s, news.answered_s)
        self._keep_warm.resume(memory, keys, news.conversation, news.start_s)

    def due_pings(self, now_s: float) -> list[Ping]:
        """The pings to send now. A prefix gets no further one unless `pinged` hears of this one."""
        due = self._keep_warm.watchlist.pop_due(now_s)
        return [p for p in due if self._keep_warm.approve(self._memory(p.workspace), p, now_s)]

    def pinged(self, ping: Ping, usage: Usage | None, start_s: float) -> float:
        """Returns what it cost in dollars. `usage` is None for a ping that failed."""
        return self._keep_warm.settle(self._memory(ping.workspace), ping, usage, start_s)

    def lessons(self) -> Lessons:
        """Live objects, to be encoded before the next call."""
        return Lessons(self._odds.scores, self._keep_warm.pauses.sample)

    def recall(self, lessons: Lessons) -> None:
        self._odds.scores.update(lessons.scores)
        self._keep_warm.pauses.recall(lessons.pauses)

    def conversations_ended(self, now_s: float) -> None:
        """The client is gone, so its silence from now on says nothing about pauses."""
        self._keep_warm.pauses.cut_short(now_s)

    def _marked(
        self, arrival: Arrival, memory: Memory, hit: int | None, now_s: float, funded: bool
    ) -> Decision:
        """The decision if the prefix up to `hit` is warm."""
        ttl_s = arrival.rules.short_ttl_s
        if funded:
            ttl_s = self._keep_warm.lifetime_s(memory, arrival, hit, now_s)
        fork = memory.last_fork(arrival.keys)
        decision = staked(arrival, self._allowance, hit=hit, fork=fork, ttl_s=ttl_s, funded=funded)
        return self._planned(decision, memory, now_s)

    def _planned(self, decision: Decision, memory: Memory, now_s: float) -> Decision:
        arrival, cached = decision.arrival, decision.cached
        decision.plan = plan = memory.cache.look_up(arrival.query(cached), now_s)
        decision.cold = cold_keys(arrival, plan)
        decision.leader = self._leaders.leader_for(arrival, cached, plan, now_s)
        return decision

    def _bridges(self, arrival: Arrival) -> bool:
        can = arrival.rates is not None and (arrival.pingable or arrival.rules.takes_long_ttl)
        return self._keeps_warm and can

    def _open_bets(self, arrival: Arrival) -> None:
        wait_s = reach_s(arrival.rules.short_ttl_s, self._bridges(arrival))
        for bet in arrival.familiarity.visit.bets if arrival.familiarity else ():
            self._odds.open(bet, arrival.start_s + wait_s)

    def _release(self, decision: Decision) -> None:
        if self._allowance:
            self._allowance.staked_usd -= decision.stake_usd
        decision.stake_usd = 0.0

    def _memory(self, workspace: str, new_blocks: int = 0) -> Memory:
        memories = self._memories
        memory = memories.get(workspace)
        if memory is None:
            memory = memories[workspace] = Memory(self._odds)
        self._blocks_since_trim += new_blocks
        if self._blocks_since_trim > _TRIM_EVERY_BLOCKS:
            self._blocks_since_trim = 0
            # Reading each as the LRU map does would count as using it.
            digests = sum(len(Cache.__getitem__(memories, name)) for name in memories)
            while digests > _MAX_DIGESTS and len(memories) > 1:
                digests -= len(memories.popitem()[1])
        return memory


def _weigh_bets(arrival: Arrival, bridges: bool) -> None:
    """A write loses its premium if nobody reads it, and otherwise spares the next request one."""
    assert arrival.familiarity
    rates, visit = arrival.rates or USUAL_RATES, arrival.familiarity.visit
    gain, premium = rates.short_write - rates.read, rates.short_write - rates.input
    arrival.writes_end = visit.end.tokens > 0 and visit.end.chance * gain > premium
    if visit.start:
        arrival.writes_shared = arrival.writes_end or visit.start.chance * gain > premium
        # Keep-warm looks after the last marker. A shared start that is seldom used needs it most.
        seldom = bridges and arrival.familiarity.gap_s >= arrival.rules.short_ttl_s
        if seldom and not arrival.familiarity.continues and visit.start.tokens > visit.end.tokens:
            arrival.writes_end = False


def _model_key(arrival: Arrival) -> bytes:
    return arrival.prompt.model[:256].encode(errors="replace")
