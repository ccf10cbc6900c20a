"""One provider's cache for each policy, fed the same requests."""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from warmfront.cache.lookup import Query
from warmfront.cache.prompt_cache import PromptCache
from warmfront.cache.usage import Usage
from warmfront.policy.allowance import Allowance
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.bursts import HOLD_DEADLINE_S, SETTLE_S
from warmfront.policy.planner import Policy
from warmfront.prompt.model import Marker, Prompt
from warmfront.simulation.requests import SimulatedRequest


class SimulatedProvider:
    """A provider's cache, and its bill."""

    def __init__(self) -> None:
        self.cost_usd = 0.0
        self._cache = PromptCache()

    def charge(self, request: SimulatedRequest, prompt: Prompt, start_s: float) -> Usage:
        tokens_through, total = request.tokens.__getitem__, request.prompt_tokens
        query = Query(prompt, request.keys, tokens_through, total, request.rules)
        self._cache.expire(start_s)
        done = self._cache.look_up(query, start_s, request.given_tokens if prompt.markers else 0)
        self._cache.commit(done, start_s, start_s + request.answer_delay_s)
        usage = done.usage
        self.cost_usd += request.rates.input_usd(usage)
        return usage


class NewestBlock(SimulatedProvider):
    """One marker, on the newest block, in place of the client's."""

    def __init__(self, *, long: bool) -> None:
        super().__init__()
        self._long = long

    def feed(self, request: SimulatedRequest) -> None:
        blocks = request.prompt.blocks
        ttl_s = (
            request.rules.long_ttl_s
            if self._long and request.rules.takes_long_ttl
            else request.rules.short_ttl_s
        )
        newest = next((i for i in reversed(range(len(blocks))) if blocks[i].markable), None)
        markers = () if newest is None else (Marker(newest, ttl_s, ()),)
        self.charge(request, replace(request.prompt, markers=markers), request.start_s)


class SimulatedGateway(SimulatedProvider):
    """The gateway's own policy, with a list of events in place of its timers and sockets."""

    def __init__(self, *, hold: bool, keep_warm: bool) -> None:
        super().__init__()
        self.policy = Policy(keep_warm=keep_warm, allowance=Allowance())
        self.spending: list[tuple[float, float, float]] = []
        """Under the keep-warm cap: when, how much, and what had to be reserved for it."""
        self._hold = hold
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._scheduled = 0
        self._answers_s: dict[Decision, float] = {}

    def feed(self, request: SimulatedRequest) -> None:
        self.advance(request.start_s)
        arrival = self.policy.arrive(
            request.sent,
            workspace=request.workspace,
            rules=request.rules,
            rates=request.rates,
            now_s=request.start_s,
            pingable=request.pingable,
            keys=request.keys,
            tokens=request.tokens,
            # With a body, the gateway has only its own way to tell conversations apart.
            conversation=None if request.has_body else request.conversation,
            body=request.body,
        )
        self._try(request, arrival, request.start_s)

    def advance(self, until_s: float) -> None:
        """Run what falls due by then."""
        while True:
            event_s = self._events[0][0] if self._events else math.inf
            ping_s = math.inf if self.policy.next_ping_s is None else self.policy.next_ping_s
            now_s = min(event_s, ping_s)
            if now_s > until_s:
                return
            if event_s <= ping_s:
                heapq.heappop(self._events)[2](now_s)
                continue
            for ping in self.policy.due_pings(now_s):
                request, prompt = ping.payload
                spent_usd = self.policy.pinged(ping, self.charge(request, prompt, now_s), now_s)
                self.spending.append((now_s, spent_usd, ping.reserve_usd))

    def finish(self) -> None:
        """Answer what is in flight. No ping follows: the log cannot say what it would earn."""
        while self._events:
            now_s, _, action = heapq.heappop(self._events)
            action(now_s)

    def _try(self, request: SimulatedRequest, arrival: Arrival, now_s: float) -> None:
        decision = self.policy.decide(arrival, now_s)
        if self._hold and decision.leader:
            released_s = self._answers_s[decision.leader] + SETTLE_S
            self._at(
                min(released_s, request.start_s + HOLD_DEADLINE_S),
                partial(self._try_again, request, decision),
            )
            return
        self.policy.send(decision, now_s)
        usage = self.charge(request, decision.cached, now_s)
        self._answers_s[decision] = now_s + request.answer_delay_s
        self._at(now_s + request.answer_delay_s, partial(self._answer, request, decision, usage))

    def _try_again(self, request: SimulatedRequest, held: Decision, now_s: float) -> None:
        self.policy.waited(held)
        self._try(request, held.arrival, now_s)

    def _answer(
        self, request: SimulatedRequest, decision: Decision, usage: Usage, now_s: float
    ) -> None:
        del self._answers_s[decision]
        self.policy.answering(decision, now_s)
        spent_usd = self.policy.bill(decision, usage).keep_warm_usd
        if decision.stake.keep_warm_usd:
            self.spending.append((now_s, spent_usd, decision.stake.keep_warm_usd))
        self.policy.finish(
            decision,
            request.diagnosis.stop_reason,
            payload=(request, decision.cached),
            payload_bytes=sum(block.size_bytes for block in request.prompt.blocks),
        )

    def _at(self, when_s: float, action: Callable[[float], None]) -> None:
        self._scheduled += 1
        heapq.heappush(self._events, (when_s, self._scheduled, action))
