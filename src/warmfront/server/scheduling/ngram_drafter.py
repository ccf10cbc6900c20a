"""Guesses a reply's next tokens from what followed earlier occurrences of its end.

Those places are its *sources*. They vote on each token, the longer matches with far more weight,
and those that lose drop out. They are searched for again only once a guess has been wrong, so a
long draft is just what short ones would have guessed in turn.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
MAX_DRAFT_TOKENS = 64

_LONGEST_MATCH = 32
_MOST_SOURCES = 24
# After an edit, a copy of this length mostly goes on where it left off. It counts as a short match.
_COPIED_TOKENS = 6
_RESUMED_TOKENS = 3
_PRIOR_WEIGHT = 8
_FORGETTING = 0.99


class _Source(NamedTuple):
    position: int
    """Where the next token would be copied from."""
    matched: int


class _Vote(NamedTuple):
    token_id: int
    matched: int
    """The longest match among the winners."""
    winners: list[_Source]
    """Each a token further on."""


class NgramDrafter:
    """One reply's guesses, and how often a match of each length has been right."""

    def __init__(
        self, earlier: list[Ids], prompt: Ids, max_tokens: int, overhead: float, guess_share: float
    ) -> None:
        """A run of checked tokens begins only if it promises more than `overhead` plain passes.

        `guess_share` is what each guess usually adds to a pass.
        """
        room = np.empty(max_tokens + MAX_DRAFT_TOKENS + 1, np.int32)
        self._ids = np.concatenate([*earlier, prompt, room])
        self._reply_start = self._length = len(self._ids) - len(room)
        self._overhead, self.guess_share = overhead, guess_share
        self._sources: list[_Source] = []
        self._votes: list[_Vote] = []
        """On the next tokens, as far as anyone has asked."""
        self._tallies = defaultdict[int, list[float]](lambda: [0.0, 0.0])
        self.copying = False
        """Whether the sources are being followed. They are until a token differs."""
        self.forced_rows = 0
        """The rows of logits that are left of a run of forced tokens."""

    @property
    def reply(self) -> Ids:
        return self._ids[self._reply_start : self._length].copy()

    @property
    def reply_tokens(self) -> int:
        return self._length - self._reply_start

    def add(self, token_id: int) -> None:
        vote = self._vote(0) if self._sources else None
        self._ids[self._length] = token_id
        self._length += 1
        self.forced_rows = max(self.forced_rows - 1, 0)
        if vote:
            tally, right = self._tallies[_rank(vote.matched)], vote.token_id == token_id
            tally[:] = tally[0] * _FORGETTING + right, tally[1] * _FORGETTING + 1
        if vote and vote.token_id == token_id:
            self._sources = self._votes.pop(0).winners
        else:
            copied = [one for one in self._sources if one.matched >= _COPIED_TOKENS]
            resumed = [_Source(one.position + 1, _RESUMED_TOKENS) for one in copied[:1]]
            self._sources, self._votes, self.copying = self._search() + resumed, [], False
        if not self.copying:
            size, expected = self._best_size(MAX_DRAFT_TOKENS, self.guess_share)
            self.copying = expected > self._overhead * (1 + size * self.guess_share)

    def guess(self, most: int, cost: float) -> list[int]:
        size, _ = self._best_size(most, cost)
        return [vote.token_id for vote in self._votes[:size]]

    def _best_size(self, most: int, cost: float) -> tuple[int, float]:
        """The size of draft that promises most tokens for its time, and how many those are."""
        size, chance, expected = 0, 1.0, 1.0
        # An image's tokens are negative, and no reply has them.
        while self._sources and size < most and self._vote(size).token_id >= 0:
            matched = self._vote(size).matched
            right, tried = self._tallies[_rank(matched)]
            chance *= (right + _PRIOR_WEIGHT * matched / (matched + 1.5)) / (tried + _PRIOR_WEIGHT)
            if chance * (1 + size * cost) <= cost * expected:
                break
            size, expected = size + 1, expected + chance
        return size, expected

    def _vote(self, ahead: int) -> _Vote:
        """Ask for each in turn."""
        if ahead == len(self._votes):
            sources = self._votes[-1].winners if ahead else self._sources
            weights, tokens = defaultdict[int, int](int), [self._ids.item(at) for at, _ in sources]
            for token_id, source in zip(tokens, sources, strict=True):
                weights[token_id] += source.matched**3
            chosen = max(weights, key=weights.__getitem__)
            winners = [
                _Source(at + 1, matched + 1)
                for token_id, (at, matched) in zip(tokens, sources, strict=True)
                if token_id == chosen
            ]
            self._votes.append(_Vote(chosen, max(one.matched for one in winners) - 1, winners))
            # A source that overlaps the end is a loop, and goes on to read the guesses.
            self._ids[self._length + ahead] = chosen
        return self._votes[ahead]

    def _search(self) -> list[_Source]:
        """The longest matches, and the latest among equals."""
        ids = self._ids[: self._length]
        ends = np.flatnonzero(ids[:-1] == ids[-1])
        levels: list[NDArray[np.intp]] = []
        while ends.size and len(levels) < _LONGEST_MATCH:
            levels.append(ends)
            ends = ends[ends >= len(levels)]
            ends = ends[ids[ends - len(levels)] == ids[-1 - len(levels)]]
        found: dict[int, int] = {}
        for matched in range(len(levels), 0, -1):
            for end in levels[matched - 1][::-1][:_MOST_SOURCES].tolist():
                found.setdefault(end + 1, matched)
        return [_Source(*each) for each in found.items()][:_MOST_SOURCES]


def _rank(matched: int) -> int:
    return min(matched, _LONGEST_MATCH).bit_length()
