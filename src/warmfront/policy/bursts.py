"""Who leads and who waits when requests need the same prefix at once.

A request waits for another that is writing a cold prefix, until that one starts to answer. It also
waits for another's bill, where that bill can show that a prefix is safe to mark.
"""

from collections.abc import Iterator

from warmfront.cache.lookup import Plan, find_hit
from warmfront.policy.arrival import Arrival, Decision, Stage
from warmfront.policy.memory import places_in
from warmfront.prompt.model import Prompt

HOLD_DEADLINE_S = 10.0
"""No request waits longer, and no leader is waited for longer."""
SETTLE_S = 0.5
"""After the leader begins to answer, since an entry can take a moment to become readable."""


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

    def unbilled(self, key: bytes, now_s: float) -> Decision | None:
        """The oldest request whose bill will tell about this prefix, and is not overdue."""
        waiting = self._unbilled.get(key, ())
        return next((each for each in waiting if now_s < each.sent_s + HOLD_DEADLINE_S), None)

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


def _worth_a_wait(arrival: Arrival, tokens: int, plan: Plan) -> bool:
    """Seconds of delay must buy at least as much as the shortest prefix that can be cached."""
    return tokens - plan.usage.read_tokens >= max(1, arrival.rules.min_tokens)
