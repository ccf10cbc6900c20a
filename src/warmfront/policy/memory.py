"""What one workspace has sent lately: which prefixes repeat, and which are warm. Digests only.

Writing a prompt's unseen end is a bet that a later request reads it. Every such bet is scored,
placed or not, so writing stops on traffic that never repeats and starts again when it does.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.prompt_cache import PromptCache
from warmfront.policy.pauses import Pauses

_MAX_KEYS = 50_000
_MAX_FORKS = 2_000
_MAX_ENTRIES = 20_000
_MAX_MODELS = 32
# At a write premium of 0.25 and a read price of 0.1, ten lost bets use up this head start.
_PRIOR_BETS = 2.7
_DECAY = 0.98
_BRIDGED_LIFETIMES = 12
_LATE_WIN = 0.4
"""What a return after a bridged pause is worth. A short write pays if 22% of such prompts are read
again, and a long one if 53% are."""


@dataclass(frozen=True)
class News:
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
class Score:
    """Bets and wins, the older ones fading."""

    bets: float = 0.0
    wins: float = 0.0

    def count(self) -> None:
        self.bets = self.bets * _DECAY + 1
        self.wins *= _DECAY

    def chance(self, prior: float) -> float:
        return min(1.0, (self.wins + _PRIOR_BETS * prior) / (self.bets + _PRIOR_BETS))


@dataclass(slots=True)
class Visit:
    """One request, as the owner of the keys that it was the last to reach."""

    start_s: float
    tail: bytes
    shared_tokens: int
    tokens: int
    score: Score | None = None
    """That of its kind of traffic. None if its end was no bet."""
    counted: bool = False
    reused: float = 0.0


class Familiarity(NamedTuple):
    shared: int | None
    """The last block of the longest prefix seen before."""
    recent: bool
    """Whether that prefix was used lately enough for an entry to have served this request."""
    continues: bool
    """Whether it is the whole of an earlier request."""
    visit: Visit


class Memory:
    def __init__(self) -> None:
        self.cache = PromptCache()
        self.pauses = Pauses()
        self.paused_keys: LRUCache[bytes, bytes] = LRUCache(_MAX_FORKS)
        """By conversation, the prefix that its latest request left in the cache."""
        self.unmarked_until_s: LRUCache[bytes, float] = LRUCache(_MAX_MODELS)
        self._visits: LRUCache[bytes, Visit] = LRUCache(_MAX_KEYS)
        self._forks: LRUCache[bytes, Score] = LRUCache(_MAX_FORKS)
        self._overall = Score()
        self._resumed = Score()
        self._unrelated: defaultdict[int, Score] = defaultdict(Score)
        """By size, eightfold apart, so that short chats never vouch for long one-off documents."""

    def __len__(self) -> int:
        return (
            len(self.cache)
            + len(self._visits)
            + len(self._forks)
            + len(self.pauses)
            + len(self.paused_keys)
        )

    def observe(
        self, keys: Sequence[bytes], tokens: Sequence[int], ttl_s: int, now_s: float, bridges: bool
    ) -> Familiarity:
        """Note a request, and credit the earlier one whose prompt it reuses.

        Where keep-warm `bridges` pauses, a late return counts too. Otherwise conversations that
        always pause would stop being written, and so leave nothing to keep warm.
        """
        self.cache.expire(now_s, keep=_MAX_ENTRIES)
        shared = _last_in(self._visits, keys)
        visit = Visit(now_s, keys[-1], 0, tokens[-1], self._unrelated[tokens[-1].bit_length() // 3])
        recent = continues = False
        if shared is not None and (earlier := self._visits.get(key := keys[shared])):
            recent = now_s - earlier.start_s < ttl_s or self.cache.is_live(key, now_s)
            continues = earlier.tail == key
            if recent:
                visit.shared_tokens = tokens[shared]
                self._credit(earlier, tokens[shared], 1.0)
            elif bridges and continues and now_s - earlier.start_s < _BRIDGED_LIFETIMES * ttl_s:
                self._credit(earlier, tokens[shared], _LATE_WIN)
            if continues:
                visit.score = None if recent else self._resumed
            else:
                visit.score = self._forks.setdefault(key, Score())
        self._visits.update(dict.fromkeys(keys[shared or 0 :][-_MAX_KEYS:], visit))
        return Familiarity(shared, recent, continues, visit)

    def used_after(self, key: bytes, visit: Visit) -> bool:
        latest = self._visits.get(key)
        return latest is not None and latest.start_s > visit.start_s

    def last_fork(self, keys: Sequence[bytes]) -> int | None:
        """The last block after which earlier requests have gone different ways."""
        return _last_in(self._forks, keys)

    def chance_of_reuse(self, visit: Visit) -> float:
        """From its own kind of traffic, and while that says little, from all the rest."""
        if (own := visit.score) is None:
            return 1.0
        rest = Score(max(0, self._overall.bets - own.bets), max(0, self._overall.wins - own.wins))
        return own.chance(prior=rest.chance(prior=1.0))

    def count_bet(self, visit: Visit) -> None:
        """A bet counts as lost until it is won: a flood of one-off prompts gives no other sign."""
        if visit.score is not None and not visit.counted:
            visit.counted = True
            visit.score.count()
            self._overall.count()

    def _credit(self, earlier: Visit, reused_tokens: int, worth: float) -> None:
        fresh_tokens = earlier.tokens - earlier.shared_tokens
        if earlier.score is None or not earlier.counted or fresh_tokens <= 0:
            return
        share = worth * min(1.0, (reused_tokens - earlier.shared_tokens) / fresh_tokens)
        if (gain := share - earlier.reused) > 0:
            earlier.reused = share
            earlier.score.wins += gain
            self._overall.wins += gain


def _last_in(known: Container[bytes], keys: Sequence[bytes]) -> int | None:
    return next((at for at in reversed(range(len(keys))) if keys[at] in known), None)
