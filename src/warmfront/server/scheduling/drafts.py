"""Drafts: guesses at a reply's next tokens, which one pass then checks together.

A draft is what a grammar forces, or what followed the longest earlier occurrence of the reply's end
in the prompt, the reply or the workspace's recent replies. Each token is still chosen from its own
logits, and a guess only decides whether the next row is of use. So sampling keeps its distribution.

A pass that checks a draft has prefill's arithmetic, which rounds unlike decoding's, but alike for
drafts of any length. So *where* a reply is checked depends on tokens alone, and timings decide only
how many at a time. Equal requests then get equal answers.
"""

from collections import defaultdict, deque
from statistics import median

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from warmfront.engine.base import EngineInfo
from warmfront.server.scheduling.jobs import Job, Scope

Ids = NDArray[np.int32]
MAX_DRAFT_TOKENS = 64

_LONGEST_MATCH = 32
_COPIED_TOKENS = 6
_PRIOR_WEIGHT = 4
_FORGETTING = 0.99
# What one more guess adds to a checking pass, as a share of it, until that has been measured.
_USUAL_COST = 0.07
_TIMINGS = 9
_REMEMBERED_TOKENS = 8192
_REMEMBERED_REPLIES = 256
_REMEMBERED_WORKSPACES = 1024


class Lookup:
    """One reply's guesses, and how often a match of each length has been right."""

    def __init__(self, earlier: list[Ids], prompt: Ids, max_tokens: int, overhead: float) -> None:
        """A run of checked tokens begins only if it promises more than `overhead` plain passes."""
        self._ids = np.concatenate([*earlier, prompt, np.empty(max_tokens, np.int32)])
        self._reply_start = self._length = len(self._ids) - max_tokens
        self._overhead = overhead
        self._source = self._matched = 0
        """Where the next token is expected to be, after so many equal ones."""
        self._left_at = len(self._ids)
        """Where the source of the last long match stood when it ended."""
        self._tallies = defaultdict[int, list[float]](lambda: [0.0, 0.0])
        self.copying = False
        """Whether a match is being followed. It is until a token differs."""
        self.forced_rows = 0
        """The rows of logits that are left of a run of forced tokens."""

    @property
    def reply(self) -> Ids:
        return self._ids[self._reply_start : self._length].copy()

    def add(self, token_id: int) -> None:
        if self._matched:
            right = bool(self._ids[self._source] == token_id)
            tally = self._tallies[_rank(self._matched)]
            tally[:] = tally[0] * _FORGETTING + right, tally[1] * _FORGETTING + 1
            if not right and self._matched >= _COPIED_TOKENS:
                self._left_at = self._source
            self._source, self._matched = self._source + 1, (self._matched + 1) * right
            self.copying &= right
        self._ids[self._length] = token_id
        self._length += 1
        self.forced_rows = max(self.forced_rows - 1, 0)
        if not self.copying:
            self._search()
            size, expected = self._best_size(MAX_DRAFT_TOKENS, _USUAL_COST)
            self.copying = expected > self._overhead * (1 + size * _USUAL_COST)

    def guess(self, most: int, cost: float) -> list[int]:
        size, _ = self._best_size(most, cost)
        # A match that overlaps the end is a loop, and goes round.
        guesses: list[int] = np.resize(self._ids[self._source : self._length][:size], size).tolist()
        return guesses

    def _best_size(self, most: int, cost: float) -> tuple[int, float]:
        """The size of draft that promises most tokens for its time, and how many those are."""
        size, chance, expected = 0, 1.0, 1.0
        while self._matched and size < most:
            matched = self._matched + size
            right, tried = self._tallies[_rank(matched)]
            chance *= (right + _PRIOR_WEIGHT * matched / (matched + 3)) / (tried + _PRIOR_WEIGHT)
            if chance * (1 + size * cost) <= cost * expected:
                break
            size, expected = size + 1, expected + chance
        return size, expected

    def _search(self) -> None:
        ids = self._ids[: self._length]
        ends, matched = np.flatnonzero(ids[:-1] == ids[-1]), 0
        while ends.size and matched < _LONGEST_MATCH:
            # After an edit, a copy mostly goes on a little past where it left its source.
            nearest = min(int(ends.searchsorted(self._left_at)), ends.size - 1)
            matched, best = matched + 1, int(ends[nearest])
            ends = ends[ends >= matched]
            ends = ends[ids[ends - matched] == ids[-1 - matched]]
        if matched > self._matched:
            self._source, self._matched = best + 1, matched


class Drafts:
    """What lookups share: each workspace's recent replies, and the cost of a pass."""

    def __init__(self, info: EngineInfo, *, enabled: bool, remember: bool) -> None:
        self._info = info
        self._enabled, self._remember = enabled, remember
        self._replies: LRUCache[Scope, dict[int, Ids]] = LRUCache(_REMEMBERED_WORKSPACES)
        """By the hash of their prompt, the oldest first."""
        self._plain_s = defaultdict[int, deque[float]](lambda: deque(maxlen=_TIMINGS))
        self._costs = defaultdict[int, deque[float]](lambda: deque([_USUAL_COST], _TIMINGS))

    def begin(self, job: Job, first_token: int) -> Lookup:
        # A repeated request sees what it saw the first time, so that it is checked alike.
        earlier, own = [], hash(job.tokens.ids.tobytes())
        for prompt, reply in self._replies.get(job.scope, {}).items():
            if prompt == own:
                break
            earlier.append(reply)
        # A recurrent state is copied before each draft, and a wrong one is partly computed again.
        margin = 3 if self._info.recurrent_pages else 1.15
        overhead = margin * _checking_passes(len(job.tokens.ids))
        lookup = Lookup(earlier, job.tokens.ids, job.max_tokens, overhead)
        lookup.add(first_token)
        return lookup

    def end(self, job: Job, lookup: Lookup) -> None:
        if self._remember:
            replies = self._replies.setdefault(job.scope, {})
            replies.setdefault(hash(job.tokens.ids.tobytes()), lookup.reply[-_REMEMBERED_TOKENS:])
            while (
                len(replies) > _REMEMBERED_REPLIES
                or sum(map(len, replies.values())) > _REMEMBERED_TOKENS
            ):
                del replies[next(iter(replies))]

    def draft(self, job: Job, lookup: Lookup, most: int, streams: int) -> list[int]:
        context_tokens, draft = len(job.tokens.ids), []
        passes = _checking_passes(context_tokens)
        if lookup.copying:
            cost = median(self._costs[context_tokens.bit_length()])
            draft = lookup.guess(most, cost)
        elif forced := job.reply.forced():
            if not lookup.forced_rows and len(forced) + 1 > passes:
                lookup.forced_rows = len(forced) + 1
            draft = forced[: max(min(most, lookup.forced_rows - 1), 0)]
        # Beside other streams, a token's own pass costs only its share.
        if self._enabled and draft and (streams == 1 or len(draft) >= 2 * passes):
            return draft
        # Without a draft, a guess that nobody expects to be right gives the same arithmetic.
        checked = lookup.copying or lookup.forced_rows
        return [0] if checked and streams == 1 and self._info.decoding_rounds_apart else []

    def time(self, job: Job, rows: int, seconds: float) -> None:
        """Learn from a pass of one stream. Where its length changes the rounding, it may not."""
        context_tokens = len(job.tokens.ids)
        plain_s = self._plain_s[context_tokens.bit_length()]
        if rows == 1:
            plain_s.append(seconds)
        elif plain_s and rows > 4 and not self._info.split_sensitive:
            cost = (seconds / median(plain_s) / _checking_passes(context_tokens) - 1) / (rows - 1)
            self._costs[context_tokens.bit_length()].append(min(max(cost, 0.02), 0.3))


def _checking_passes(context_tokens: int) -> float:
    """About how many plain passes the shortest check takes on a CPU: it repacks every key."""
    return 1.1 + min(context_tokens / 4400, 3)


def _rank(matched: int) -> int:
    return min(matched, _LONGEST_MATCH).bit_length()
