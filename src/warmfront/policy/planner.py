"""The policy that the gateway, `serve --auto-cache` and the simulator all run.

A request goes through `arrive` once, `decide` until it has no leader to wait for, and `send`. Then
come `answering`, `bill` and `finish`, or else `withdraw`. Callers serialise these calls and supply
the time.
"""

import math
from typing import Any, NamedTuple

from cachetools import Cache, LRUCache

from warmfront.cache.lookup import Plan
from warmfront.cache.usage import Usage
from warmfront.diagnosis.lineage.content import opening_digest
from warmfront.policy.allowance import Allowance, InputCost, direct_usage
from warmfront.policy.arrival import NO_PLAN, USUAL_RATES, Arrival, Decision, Stage
from warmfront.policy.bursts import Leaders, cold_keys
from warmfront.policy.history import AnsweredRequest, History, reach_s
from warmfront.policy.keepwarm import KeepWarm
from warmfront.policy.odds import Odds, Score
from warmfront.policy.pauses import Pause
from warmfront.policy.pings import Ping, PingAccount
from warmfront.policy.staking import WarmPrefix, choose_affordable_markers, read_arrival
from warmfront.prompt.model import Prompt

MAX_WORKSPACES = 1_000
_DIGEST_BYTES = 500
_MEMORY_BYTES = 400_000 * _DIGEST_BYTES
_REFUSAL_S = 600


class Learned(NamedTuple):
    """What is worth keeping across a restart."""

    scores: dict[str, Score]
    pauses: list[Pause]


class Policy:
    def __init__(
        self,
        *,
        keep_warm: bool = False,
        allowance: Allowance | None = None,
        memory_bytes: int = _MEMORY_BYTES,
    ) -> None:
        """Without an allowance, as where a write costs nobody money, any bet may be placed."""
        self._allowance = allowance
        self._most_digests = memory_bytes // _DIGEST_BYTES
        self._odds = Odds(self._most_digests // 40)
        self._histories: LRUCache[str, History] = LRUCache(MAX_WORKSPACES)
        self._blocks_since_trim = 0
        self._leaders = Leaders()
        self._keeps_warm = keep_warm
        self._keep_warm = KeepWarm()

    @property
    def ping_account(self) -> PingAccount:
        return self._keep_warm.account

    @property
    def is_idle(self) -> bool:
        """Whether no request is under way that another could wait for."""
        return not self._leaders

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
        history = self._history(arrival.workspace, len(keys))
        bridges, arrival.sizes = self._bridges(arrival), history.sizes.corrected(arrival.sizes)
        arrival.seen = history.observe(keys, arrival.tokens, rules.short_ttl_s, now_s, bridges)
        if self._keeps_warm:
            conversation = arrival.conversation or opening_digest(arrival.prompt, arrival.workspace)
            arrival.conversation = conversation
            arrival.pinged = self._keep_warm.resume(history, keys, conversation, now_s)
        _weigh_bets(arrival, bridges)
        if arrival.tokens[-1] >= rules.min_tokens:
            self._open_bets(arrival)
        own, arrival.original = arrival.original or arrival, None
        own.sizes = history.sizes.corrected(own.sizes)
        arrival.direct = history.direct_cache.look_up(own.query(own.prompt), now_s)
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
        if arrival.seen is None:
            return decision
        history, keys = self._history(arrival.workspace), arrival.keys
        paused_until_s = history.unmarked_until_s.get(_model_key(arrival)) or -math.inf
        if not mark or not arrival.markable or now_s < paused_until_s:
            return self._planned(decision, history, now_s)
        funded, last = (
            funded and self._keeps_warm and arrival.gets_bill,
            history.cache.last_in(keys),
        )
        live = next(
            (at for at in range(last, -1, -1) if history.cache.is_live(keys[at], now_s)), None
        )
        for block in self._leaders.writing(keys, now_s):
            if live is not None and block <= live:
                break
            # A prefix that is still being written is warm only for a request that waits for it.
            following = self._marked(arrival, history, WarmPrefix(block, None, True), now_s, funded)
            if following.leader:
                return following
        warm = None
        if live is not None:
            just_written = arrival.one_account and arrival.waited_for is Stage.ANSWERING
            warm = WarmPrefix(live, history.sizes.max_tokens(keys[live]), just_written)
        decision = self._marked(arrival, history, warm, now_s, funded)
        if self._allowance and decision.leader is None:
            self._leaders.wait_for_a_bill(decision, live, self._allowance.balance_usd, now_s)
        return decision

    def waited(self, decision: Decision) -> None:
        """The decision's leader has come far enough, or is gone. Call `decide` again."""
        arrival, leader = decision.arrival, decision.leader
        arrival.waited_for = decision.awaits if leader and leader.answered_s else None
        arrival.sizes = self._history(arrival.workspace).sizes.corrected(arrival.sizes)

    def send(self, decision: Decision, now_s: float) -> None:
        decision.stage, decision.sent_s = Stage.SENT, now_s
        self._leaders.lead(decision)
        self._book(decision, -decision.stake.worst_usd)
        if self._allowance and decision.stake.worst_usd and self._allowance.unsaved_usd < 0:
            spare_usd = decision.stake.spare_usd
            decision.needs_from_others_usd = self._allowance.from_others_usd - spare_usd

    def answering(self, decision: Decision, now_s: float) -> AnsweredRequest:
        """Its entries can be read from now on."""
        arrival, expected = decision.arrival, decision.plan
        decision.answered_s = now_s
        self._advance(decision, Stage.ANSWERING)
        history = self._history(arrival.workspace)
        history.cache.commit(expected, decision.sent_s, now_s)
        history.direct_cache.commit(arrival.direct, arrival.start_s, now_s)
        shared = (arrival.seen.shared or 0) if arrival.seen else 0
        start = min(shared, expected.hit.block) if expected.hit else shared
        return AnsweredRequest(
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

    def withdraw(self, decision: Decision, *, refused: bool = False) -> None:
        """The request will not go as decided, or the provider `refused` it. Its stake comes back.

        It does nothing to a request that the provider has begun to answer.
        """
        if decision.stage > Stage.SENT:
            return
        self._advance(decision, Stage.OVER)
        self._book(decision, 0.0)
        if refused and (seen := decision.arrival.seen):
            seen.visit.on_retry = seen

    def bill(self, decision: Decision, usage: Usage, *, failed: bool = False) -> InputCost:
        """Replace the stake by what the request earned or lost. The last bill counts.

        One whose answer `failed` earns nothing.
        """
        arrival, stake, rates = decision.arrival, decision.stake, decision.arrival.rates
        self._advance(decision, Stage.BILLED)
        first, decision.billed, rates = decision.billed is None, usage, rates or USUAL_RATES
        paid_usd = rates.input_usd(usage)
        if arrival.seen is None:
            return InputCost(paid_usd, paid_usd)
        direct = direct_usage(arrival.direct, decision.plan, usage)
        if decision.added and not arrival.prompt.markers:
            direct = Usage(usage.prompt_tokens)
        long_tokens = usage.long_write_tokens - direct.long_write_tokens
        long_usd = long_tokens * (rates.long_write - rates.short_write)
        long_usd = long_usd if stake.long_premium_usd else 0.0
        direct_usd = rates.input_usd(direct)
        uncovered_usd = max(0.0, paid_usd - long_usd - direct_usd - stake.worst_usd)
        cost = InputCost(direct_usd, paid_usd, long_usd + min(stake.overdraft_usd, uncovered_usd))
        self._book(decision, min(0.0, cost.earned_usd) if failed else cost.earned_usd)
        if first:
            self._history(arrival.workspace).sizes.learn(arrival.sizes, decision.plan, usage)
            if self._allowance and not arrival.sizes.unsized:
                self._allowance.learn_density(arrival.tokens[-1], usage.prompt_tokens)
        return cost

    def markers_refused(self, decision: Decision, now_s: float) -> None:
        """The upstream took the original and not ours, so leave this model alone for a while."""
        arrival = decision.arrival
        self._history(arrival.workspace).unmarked_until_s[_model_key(arrival)] = now_s + _REFUSAL_S

    def finish(
        self,
        decision: Decision,
        stop_reason: str | None,
        *,
        payload: Any = None,
        payload_bytes: int = 0,
    ) -> float:
        """The provider took the request, and its response is over. Returns what pings saved it.

        With no bill it earns nothing, and all that it marked counts as written.
        `payload` is whatever the caller needs for a ping, and comes back with each one.
        """
        arrival, usage = decision.arrival, decision.billed
        self._advance(decision, Stage.OVER)
        if usage is None:
            self._book(decision, -decision.stake.unbilled_usd)
        if usage is None or arrival.seen is None:
            return 0.0
        history = self._history(arrival.workspace)
        if usage.written_tokens:
            self._open_bets(arrival)
        if not self._keeps_warm:
            return 0.0
        self._keep_warm.pause(history, decision, usage, stop_reason, payload, payload_bytes)
        return self._keep_warm.credit(decision, usage)

    def learn(self, answered: AnsweredRequest) -> None:
        """Take in what another replica's `answering` returned."""
        if not answered.keys:
            return
        history, keys = self._history(answered.workspace, len(answered.keys)), list(answered.keys)
        history.observe(keys, answered.tokens, answered.ttl_s, answered.start_s, self._keeps_warm)
        # It does not say whose markers these were, so none is counted as a saving of ours.
        for cache in (history.cache, history.direct_cache):
            cache.commit(
                Plan(answered.hit, answered.writes, Usage()), answered.start_s, answered.answered_s
            )
        self._keep_warm.resume(history, keys, answered.conversation, answered.start_s)

    def due_pings(self, now_s: float) -> list[Ping]:
        """The pings to send now. A prefix gets no further one unless `pinged` hears of this one."""
        due = self._keep_warm.watchlist.pop_due(now_s)
        return [p for p in due if self._keep_warm.approve(self._history(p.workspace), p, now_s)]

    def pinged(self, ping: Ping, usage: Usage | None, start_s: float) -> float:
        """Returns what it cost in dollars. `usage` is None for a ping that failed."""
        return self._keep_warm.record_ping(self._history(ping.workspace), ping, usage, start_s)

    def learned(self) -> Learned:
        """Live objects, to be encoded before the next call."""
        return Learned(self._odds.scores, self._keep_warm.pauses.sample)

    def recall(self, learned: Learned) -> None:
        self._odds.scores.update(learned.scores)
        self._keep_warm.pauses.recall(learned.pauses)

    def conversations_ended(self, now_s: float) -> None:
        """The client is gone, so its silence from now on says nothing about pauses."""
        self._keep_warm.pauses.cut_short(now_s)

    def _marked(
        self,
        arrival: Arrival,
        history: History,
        warm: WarmPrefix | None,
        now_s: float,
        funded: bool,
    ) -> Decision:
        ttl_s, fork = arrival.rules.short_ttl_s, history.last_fork(arrival.keys)
        if funded:
            ttl_s = self._keep_warm.lifetime_s(
                history, arrival, warm.block if warm else None, now_s
            )
        decision = choose_affordable_markers(
            arrival, self._allowance, warm=warm, fork=fork, ttl_s=ttl_s, funded=funded
        )
        return self._planned(decision, history, now_s)

    def _planned(self, decision: Decision, history: History, now_s: float) -> Decision:
        arrival, cached = decision.arrival, decision.cached
        decision.plan = plan = history.cache.look_up(arrival.query(cached), now_s)
        decision.cold = cold_keys(arrival, plan)
        decision.leader = self._leaders.leader_for(arrival, cached, plan, now_s)
        return decision

    def _bridges(self, arrival: Arrival) -> bool:
        can = arrival.rates is not None and (arrival.pingable or arrival.rules.takes_long_ttl)
        return self._keeps_warm and can

    def _open_bets(self, arrival: Arrival) -> None:
        wait_s = reach_s(arrival.rules.short_ttl_s, self._bridges(arrival))
        for bet in arrival.seen.visit.bets if arrival.seen else ():
            self._odds.open(bet, arrival.start_s + wait_s)

    def _advance(self, decision: Decision, stage: Stage) -> None:
        decision.stage = max(decision.stage, stage)
        self._leaders.resign(decision)

    def _book(self, decision: Decision, usd: float) -> None:
        """Make this all that the request has added to the allowance."""
        if self._allowance:
            self._allowance.add(usd - decision.booked_usd)
        decision.booked_usd = usd

    def _history(self, workspace: str, new_blocks: int = 0) -> History:
        histories = self._histories
        history = histories.get(workspace)
        if history is None:
            history = histories[workspace] = History(self._odds, self._most_digests)
        self._blocks_since_trim += new_blocks
        if self._blocks_since_trim > self._most_digests // 20:
            self._blocks_since_trim = 0
            # Reading each as the LRU map does would count as using it.
            digests = sum(len(Cache.__getitem__(histories, name)) for name in histories)
            while digests > self._most_digests and len(histories) > 1:
                digests -= len(histories.popitem()[1])
        return history


def _weigh_bets(arrival: Arrival, bridges: bool) -> None:
    """A write loses its premium if nobody reads it, and otherwise spares the next request one."""
    assert arrival.seen
    rates, visit = arrival.rates or USUAL_RATES, arrival.seen.visit
    gain, premium = rates.short_write - rates.read, rates.short_write - rates.input
    arrival.writes_end = visit.end.tokens > 0 and visit.end.chance * gain > premium
    if visit.start:
        arrival.writes_shared = arrival.writes_end or visit.start.chance * gain > premium
        # Keep-warm looks after the last marker. A shared start that is seldom used needs it most.
        seldom = bridges and arrival.seen.gap_s >= arrival.rules.short_ttl_s
        if seldom and not arrival.seen.continues and visit.start.tokens > visit.end.tokens:
            arrival.writes_end = False


def _model_key(arrival: Arrival) -> bytes:
    return arrival.prompt.model[:256].encode(errors="replace")
