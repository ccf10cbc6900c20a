"""Who leads and who waits when requests need the same cold prefix at once."""

from collections.abc import Iterator

from warmfront.cache.lookup import Plan, find_hit
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.memory import places_in
from warmfront.prompt.model import Prompt

HOLD_DEADLINE_S = 10.0
"""No request waits longer, and no leader is waited for longer."""
SETTLE_S = 0.5
"""After the leader begins to answer, since an entry can take a moment to become readable."""


class Leaders:
    """The unanswered requests, by the keys that they write. It holds no more than are in flight."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, Decision] = {}

    def lead(self, decision: Decision) -> None:
        for key in decision.cold:
            if not self.is_writing(key, decision.sent_s):
                self._by_key[key] = decision

    def resign(self, decision: Decision) -> None:
        for key in decision.cold:
            if self._by_key.get(key) is decision:
                del self._by_key[key]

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
