"""One provider's cache for each policy, fed the same calls."""

import heapq
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

from warmfront.cache.entries import Entries
from warmfront.cache.lookup import find_hit, plan, split_usage
from warmfront.cache.usage import Usage
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.bursts import HOLD_DEADLINE_S, SETTLE_S
from warmfront.policy.planner import Policy
from warmfront.prompt.model import Marker, Prompt
from warmfront.simulation.requests import Call


class Replay:
    """A provider's cache, and its bill."""

    def __init__(self) -> None:
        self.cost_usd = 0.0
        self._entries = Entries()

    def charge(self, call: Call, prompt: Prompt, start_s: float) -> Usage:
        entries, keys, rules = self._entries, call.keys, call.rules
        entries.expire(start_s)
        hit = find_hit(prompt, keys, lambda key: entries.is_live(key, start_s), rules)
        done = plan(prompt, keys, hit, call.tokens.__getitem__, call.prompt_tokens, rules)
        entries.commit(done, start_s, start_s + call.answer_delay_s)
        usage = done.usage
        if prompt.markers and call.given_tokens > usage.read_tokens:
            usage = split_usage(call.given_tokens, done.writes, call.prompt_tokens, rules)
        self.cost_usd += call.rates.input_usd(usage)
        return usage


class NewestBlock(Replay):
    """One marker, on the newest block, in place of the client's."""

    def __init__(self, *, long: bool) -> None:
        super().__init__()
        self._long = long

    def feed(self, call: Call) -> None:
        blocks = call.prompt.blocks
        ttl_s = (
            call.rules.long_ttl_s
            if self._long and call.rules.takes_long_ttl
            else call.rules.short_ttl_s
        )
        newest = next((i for i in reversed(range(len(blocks))) if blocks[i].markable), None)
        markers = () if newest is None else (Marker(newest, ttl_s, ()),)
        self.charge(call, replace(call.prompt, markers=markers), call.start_s)


class Gateway(Replay):
    """The gateway's own policy, with a list of events in place of its timers and sockets."""

    def __init__(self, *, hold: bool, keep_warm: bool) -> None:
        super().__init__()
        self.policy = Policy(keep_warm=keep_warm)
        self.ping_log: list[tuple[float, float, float]] = []
        """When each was sent, what it cost and what had to be reserved for it."""
        self._hold = hold
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = count()
        self._answers_s: dict[Decision, float] = {}

    def feed(self, call: Call) -> None:
        self.advance(call.start_s)
        arrival = self.policy.arrive(
            call.prompt,
            workspace=call.workspace,
            rules=call.rules,
            rates=call.rates,
            now_s=call.start_s,
            pingable=call.pingable,
            keys=call.keys,
            tokens=call.tokens,
            conversation=call.conversation,
        )
        self._try(call, arrival, call.start_s)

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
                call, prompt = ping.payload
                spent_usd = self.policy.pinged(ping, self.charge(call, prompt, now_s), now_s)
                self.ping_log.append((now_s, spent_usd, ping.reserve_usd))

    def finish(self) -> None:
        """Answer what is in flight. No ping follows: the log cannot say what it would earn."""
        while self._events:
            now_s, _, action = heapq.heappop(self._events)
            action(now_s)

    def _try(self, call: Call, arrival: Arrival, now_s: float) -> None:
        decision = self.policy.decide(arrival, now_s)
        if self._hold and decision.leader:
            released_s = self._answers_s[decision.leader] + SETTLE_S
            self._at(
                min(released_s, call.start_s + HOLD_DEADLINE_S), partial(self._try, call, arrival)
            )
            return
        self.policy.send(decision, now_s)
        usage = self.charge(call, decision.cached, now_s)
        self._answers_s[decision] = now_s + call.answer_delay_s
        self._at(now_s + call.answer_delay_s, partial(self._answer, call, decision, usage))

    def _answer(self, call: Call, decision: Decision, usage: Usage, now_s: float) -> None:
        del self._answers_s[decision]
        self.policy.answering(decision, now_s)
        self.policy.finished(
            decision,
            usage,
            call.stop_reason,
            now_s,
            payload=(call, decision.cached),
            payload_bytes=sum(block.size_bytes for block in call.prompt.blocks),
        )

    def _at(self, when_s: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (when_s, next(self._order), action))
