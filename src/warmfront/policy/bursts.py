"""Who leads and who waits when requests need the same prefix at once.

A request waits for another that is writing a cold prefix, until that one starts to answer. It also
waits for another's bill, where that bill can show that a prefix is safe to mark.
"""

from bisect import bisect_left
from collections.abc import Iterator

from warmfront.cache.lookup import Plan, find_hit
from warmfront.policy.arrival import Arrival, Decision, Stage
from warmfront.policy.history import places_in
from warmfront.prompt.model import Prompt

HOLD_DEADLINE_S = 10.0
"""No request waits longer, and no leader is waited for longer."""
SETTLE_S = 0.5
"""After the leader begins to answer, since an entry can take a moment to become readable."""
_LARGE_BURST = 32
"""Requests on one warm prefix go together once the balance would cover this many all missing."""


class Leaders:
    """The requests under way that others may wait for, by key."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, Decision] = {}
        self._unbilled: dict[bytes, dict[Decision, None]] = {}

    def __len__(self) -> int:
        return len(self._by_key) + len(self._unbilled)

    def lead(self, decision: Decision) -> None:
        for key in decision.cold:
            if not self.is_writing(key, decision.sent_s):
                self._by_key[key] = decision
        for key in decision.in_doubt:
            self._unbilled.setdefault(key, {})[decision] = None

    def resign(self, decision: Decision) -> None:
        """Stop leading for the stages that the request has reached."""
        for key in decision.cold:
            if self._by_key.get(key) is decision:
                del self._by_key[key]
        for key in decision.in_doubt if decision.stage >= Stage.BILLED else ():
            self._unbilled.get(key, {}).pop(decision, None)
            if not self._unbilled.get(key, True):
                del self._unbilled[key]

    def wait_for_a_bill(
        self, decision: Decision, hit: int | None, balance_usd: float, now_s: float
    ) -> None:
        """Give the decision a leader, if another request's bill will make its prefix safe to mark.

        That bill gives the size of a file. Or it shows that the warm prefix, which ends at `hit`,
        is still there, and so pays for the next stakes.
        """
        arrival, stake_usd = decision.arrival, decision.stake.worst_usd
        if not arrival.gets_bill:
            return
        own, last = _last_marked(arrival.prompt), _last_marked(decision.cached)
        keys, file = arrival.keys, arrival.sizes.first_unsized_file
        awaited = [] if file is None or file <= last else [keys[file]]
        decision.in_doubt = tuple(awaited)
        if stake_usd:
            read = [decision.plan.hit.key] if decision.plan.hit else []
            decision.in_doubt += (*read, *(write.prefix.key for write in decision.plan.writes))
        if self._unbilled and hit is not None and hit > own:
            # A bill for a small part of the prefix would say little about the rest.
            least = max(arrival.rules.min_tokens, arrival.tokens[hit] // 2)
            most = keys[bisect_left(arrival.tokens, least) : hit + 1]
            shared = [most[at] for at in places_in(self._unbilled, most)]
            under_way = max((len(self._unbilled[key]) for key in shared), default=0)
            covers_a_burst = (_LARGE_BURST - under_way) * stake_usd <= balance_usd
            if last < hit or (stake_usd and not covers_a_burst and not arrival.waited_for):
                awaited += shared
        if now_s < arrival.start_s + HOLD_DEADLINE_S:
            unbilled = (each for key in awaited for each in self._unbilled.get(key, ()))
            in_time = (each for each in unbilled if now_s < each.sent_s + HOLD_DEADLINE_S)
            decision.leader, decision.awaits = next(in_time, None), Stage.BILLED

    def writing(self, keys: list[bytes], now_s: float) -> Iterator[int]:
        """The blocks whose prefixes are being written, from the last to the first."""
        places = places_in(self._by_key, keys) if self._by_key else ()
        return (block for block in places if self.is_writing(keys[block], now_s))

    def is_writing(self, key: bytes, now_s: float) -> bool:
        leader = self._by_key.get(key)
        return leader is not None and now_s < leader.sent_s + HOLD_DEADLINE_S

    def leader_for(
        self, arrival: Arrival, marked: Prompt, plan: Plan, now_s: float
    ) -> Decision | None:
        if not self._by_key or now_s >= arrival.start_s + HOLD_DEADLINE_S:
            return None
        block = find_hit(
            marked, arrival.keys, lambda key: self.is_writing(key, now_s), arrival.rules
        )
        if block is None or not _worth_a_wait(arrival, arrival.tokens[block], plan):
            return None
        return self._by_key[arrival.keys[block]]


def cold_keys(arrival: Arrival, plan: Plan) -> tuple[bytes, ...]:
    return tuple(
        write.prefix.key
        for write in reversed(plan.writes)
        if _worth_a_wait(arrival, write.prefix.tokens, plan)
    )


def _last_marked(prompt: Prompt) -> int:
    return prompt.markers[-1].block if prompt.markers else -1


def _worth_a_wait(arrival: Arrival, tokens: int, plan: Plan) -> bool:
    """Seconds of delay must buy at least as much as the shortest prefix that can be cached."""
    return tokens - plan.usage.read_tokens >= max(1, arrival.rules.min_tokens)
