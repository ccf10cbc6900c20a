"""What one workspace has sent lately: which prefixes repeat, and which are warm. Digests only."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, count
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.prompt_cache import PromptCache
from warmfront.policy.odds import Bet, Odds, Score
from warmfront.policy.pauses import Pauses
from warmfront.policy.sizes import BilledSizes

_MAX_KEYS = 25_000
"""In each generation."""
_MAX_FORKS = 2_000
_MAX_ENTRIES = 20_000
_MAX_MODELS = 32
_MAX_TURN = 8
_MAX_USES = 3
_BRIDGED_LIFETIMES = 12
_LATE_WIN = 0.4
"""What a return after a bridged pause is worth. A short write pays if 22% of such prompts are read
again, and a long one if 53% are."""


@dataclass(frozen=True)
class AnsweredRequest:
    """An answered request, as other replicas need to know it."""

    workspace: str
    start_s: float
    answered_s: float
    keys: tuple[bytes, ...]
    """From the longest prefix that its sender had seen before."""
    tokens: tuple[int, ...]
    conversation: bytes | None
    hit: Prefix | None
    writes: tuple[Write, ...]
    ttl_s: int
    """The provider's short lifetime."""


@dataclass(slots=True)
class Visit:
    """One request, as the owner of the keys that it was the last to reach."""

    start_s: float
    tail: bytes
    end: Bet
    """On what no recent request had."""
    start: Bet | None
    """On what one had, if any."""
    turn: int
    """How many requests of its conversation came before it."""
    uses: int
    """How many requests in a row have had its start."""
    on_retry: "SeenBefore | None" = None
    """Set when the provider has refused the request. To send it again is no repeat."""

    @property
    def bets(self) -> tuple[Bet, ...]:
        return (self.start, self.end) if self.start else (self.end,)


class SeenBefore(NamedTuple):
    shared: int | None
    """The last block of the longest prefix seen before."""
    recent: bool
    """Whether that prefix was used lately enough for an entry to have served this request."""
    continues: bool
    """Whether it is the whole of an earlier request."""
    visit: Visit
    gap_s: float = 0.0
    """Since that prefix was last used."""


class History:
    def __init__(self, odds: Odds, most_digests: int) -> None:
        """`most_digests` is the limit for all workspaces, which one alone must keep too."""
        self._most_keys = max(min(_MAX_KEYS, most_digests // 5), 1)
        self._most_entries = min(_MAX_ENTRIES, self._most_keys)
        self._most_forks = min(_MAX_FORKS, self._most_keys)
        self.cache = PromptCache()
        self.direct_cache = PromptCache()
        """What the provider would hold had every request been sent direct."""
        self.sizes = BilledSizes()
        self.pauses = Pauses()
        self.paused_keys: LRUCache[bytes, bytes] = LRUCache(self._most_forks)
        """By conversation, the prefix that its latest request left in the cache."""
        self.unmarked_until_s: LRUCache[bytes, float] = LRUCache(_MAX_MODELS)
        # Two generations, not an LRU map: a request can bring thousands of keys, and the event
        # loop waits while they are looked up and added.
        self._visits: dict[bytes, Visit] = {}
        self._older_visits: dict[bytes, Visit] = {}
        self._forks: dict[bytes, Score] = {}
        """The least lately used first."""
        self._odds = odds
        self._scores: defaultdict[str, Score] = defaultdict(Score)

    def __len__(self) -> int:
        return (
            len(self.cache)
            + len(self.direct_cache)
            + len(self._visits)
            + len(self._older_visits)
            + len(self._forks)
            + len(self.sizes)
            + len(self.pauses)
            + len(self.paused_keys)
        )

    def observe(
        self, keys: Sequence[bytes], tokens: Sequence[int], ttl_s: int, now_s: float, bridges: bool
    ) -> SeenBefore:
        """Note a request, and credit the earlier one whose prompt it reuses.

        Where keep-warm `bridges` pauses, a late return counts too. Otherwise conversations that
        always pause would stop being written, and so leave nothing to keep warm.
        """
        self.cache.expire(now_s, keep=self._most_entries)
        self.direct_cache.expire(now_s, keep=self._most_entries)
        self._odds.close_expired(now_s)
        found = (last_in(visits, keys) for visits in (self._visits, self._older_visits) if visits)
        shared = max((at for at in found if at is not None), default=None)
        if shared is None:
            visit = Visit(now_s, keys[-1], self._bet("opening", 0, tokens[-1]), None, 0, 0)
            seen = SeenBefore(None, False, False, visit)
        else:
            key = keys[shared]
            earlier = self._visits.get(key) or self._older_visits[key]
            gap_s, continues = now_s - earlier.start_s, earlier.tail == key
            if continues and shared == len(keys) - 1 and (retried := earlier.on_retry):
                earlier.on_retry, earlier.start_s = None, now_s
                return retried
            recent = gap_s < ttl_s or self.cache.is_live(key, now_s)
            late = not recent and gap_s < reach_s(ttl_s, bridges)
            if recent or late:
                for bet in earlier.bets:
                    bet.credit(tokens[shared], 1.0 if recent else _LATE_WIN)
            seen_tokens = tokens[shared] if recent or late else 0
            visit = self._follow(earlier, key, keys[-1], seen_tokens, tokens[-1], now_s)
            seen = SeenBefore(shared, recent, continues, visit, gap_s)
        if len(self._visits) >= self._most_keys:
            self._visits, self._older_visits = {}, self._visits
        self._visits.update(dict.fromkeys(keys[shared or 0 :][-self._most_keys :], visit))
        return seen

    def used_after(self, key: bytes, visit: Visit) -> bool:
        latest = self._visits.get(key) or self._older_visits.get(key)
        return latest is not None and latest.start_s > visit.start_s

    def last_fork(self, keys: Sequence[bytes]) -> int | None:
        """The last block after which earlier requests have gone different ways."""
        return last_in(self._forks, keys) if self._forks else None

    def _follow(
        self, earlier: Visit, key: bytes, tail: bytes, seen_tokens: int, tokens: int, now_s: float
    ) -> Visit:
        """A request that has the same prefix as an earlier one, as far as `key`."""
        continues = earlier.tail == key
        turn = min(earlier.turn + 1, _MAX_TURN) if continues else 0
        uses = min(earlier.uses + 1, _MAX_USES) if earlier.end.from_tokens == seen_tokens else 1
        if not continues:
            end = self._bet("fork", seen_tokens, tokens)
            self._forks[key] = score = self._forks.pop(key, None) or Score()
            if len(self._forks) > self._most_forks:
                del self._forks[next(iter(self._forks))]
            end.scores = (score, *end.scores[1:])
        elif seen_tokens:
            end = self._bet(f"turn {turn}", seen_tokens, tokens, patient=True)
        else:
            end = self._bet("resumed", 0, tokens)
        kind = f"history {turn}" if continues else f"shared {uses}"
        start = self._bet(kind, 0, seen_tokens, patient=True) if seen_tokens else None
        return Visit(now_s, tail, end, start, turn, uses)

    def _bet(self, place: str, from_tokens: int, to_tokens: int, *, patient: bool = False) -> Bet:
        # Sizes are eightfold apart, so that short chats never vouch for long one-off documents.
        kind = f"{place}, size {(to_tokens - from_tokens).bit_length() // 3}"
        pooled = self._odds.scores
        scores = (self._scores[kind], pooled[kind], *(() if patient else (pooled["cold"],)))
        return Bet(scores, from_tokens, to_tokens, patient)


def reach_s(ttl_s: int, bridges: bool) -> int:
    """How long after a request a return can still be read."""
    return _BRIDGED_LIFETIMES * ttl_s if bridges else ttl_s


def last_in(known: Container[bytes], keys: Sequence[bytes]) -> int | None:
    return next(places_in(known, keys), None)


def places_in(known: Container[bytes], keys: Sequence[bytes]) -> Iterator[int]:
    """Where the known keys stand, from the last to the first."""
    return compress(count(len(keys) - 1, -1), map(known.__contains__, reversed(keys)))
