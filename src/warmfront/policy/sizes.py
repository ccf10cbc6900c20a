"""How many tokens a stretch of a prompt is likely to have, and how many it can have at most.

Text is estimated from its bytes. The bytes of an image or a file say little: a PDF can be a short
id that bills 60,000 tokens, or a 5 MB scan that bills 20,000. Its first bill gives its size.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.lookup import Plan
from warmfront.cache.usage import Usage
from warmfront.prompt.model import Prompt
from warmfront.prompt.tokens import media_kinds

MAX_DENSITY = 4.0
"""Billed tokens for each estimated one, in text that takes a token for every byte."""

_GUESSED_TOKENS = {"image": 1600, "file": 1_000_000}
"""A full-size image on Claude, and a file that fills the largest context window."""
_MAX_REMEMBERED = 2_000


class Media(NamedTuple):
    """A block with an image or a file in it."""

    block: int
    name: bytes
    """The same wherever this block is sent to this model."""
    likely_tokens: int
    max_tokens: int
    sized: bool = False
    """Whether a bill has told its size."""


def find_media(prompt: Prompt) -> list[Media]:
    found = []
    for index, block in enumerate(prompt.blocks):
        if block.kind != "text" and (kinds := media_kinds(block.kind, block.content)):
            guess = max(block.tokens, sum(map(_GUESSED_TOKENS.__getitem__, kinds)))
            name = block.digest + prompt.model[:256].encode(errors="replace")
            found.append(Media(index, name, guess, int(MAX_DENSITY * guess)))
    return found


class Sizes:
    """Those of one prompt. A count runs from the prompt's start through one block."""

    def __init__(self, tokens: list[int], media: Sequence[Media] = ()) -> None:
        self.tokens = tokens
        """The best estimate through each block."""
        self.media = media
        self._places = [each.block for each in media]
        self._estimated = [0, *accumulate(map(self.tokens_of, self._places))]
        self._likely = [0, *accumulate(each.likely_tokens for each in media)]
        self._max = [0, *accumulate(each.max_tokens for each in media)]

    @property
    def unsized(self) -> list[Media]:
        return [each for each in self.media if not each.sized]

    @property
    def first_unsized_file(self) -> int | None:
        files = (each for each in self.unsized if each.likely_tokens >= _GUESSED_TOKENS["file"])
        return next((each.block for each in files), None)

    def tokens_of(self, block: int) -> int:
        return self.tokens[block] - (self.tokens[block - 1] if block else 0)

    def likely(self, block: int, density: float) -> float:
        return self._through(block, density, self._likely)

    def at_most(self, block: int) -> float:
        return self._through(block, MAX_DENSITY, self._max)

    def _through(self, block: int, density: float, media_tokens: list[int]) -> float:
        if block < 0:
            return 0.0
        count = bisect_right(self._places, block)
        return density * (self.tokens[block] - self._estimated[count]) + media_tokens[count]


class BilledSizes:
    """What one workspace's bills have told about sizes."""

    def __init__(self) -> None:
        self._media: LRUCache[bytes, tuple[int, int]] = LRUCache(_MAX_REMEMBERED)
        self._prefixes: LRUCache[bytes, int] = LRUCache(_MAX_REMEMBERED)

    def __len__(self) -> int:
        return len(self._media) + len(self._prefixes)

    def max_tokens(self, key: bytes) -> int | None:
        """Of a prefix that was cached: all that its request was billed as cached."""
        return self._prefixes.get(key)

    def corrected(self, sizes: Sizes) -> Sizes:
        """The same sizes, with the billed ones in place of guesses."""
        if not any(each.name in self._media for each in sizes.unsized):
            return sizes
        own = [through - before for before, through in pairwise([0, *sizes.tokens])]
        media = []
        for each in sizes.media:
            if billed := self._media.get(each.name):
                each, own[each.block] = Media(each.block, each.name, *billed, True), billed[0]
            media.append(each)
        return Sizes(list(accumulate(own)), media)

    def learn(self, sizes: Sizes, plan: Plan, billed: Usage) -> None:
        if billed.cached_tokens >= plan.usage.cached_tokens / MAX_DENSITY > 0:
            for write in plan.writes:
                self._prefixes[write.prefix.key] = billed.cached_tokens
        unsized = sizes.unsized
        known_tokens = sizes.tokens[-1] - sum(sizes.tokens_of(each.block) for each in unsized)
        left_tokens = billed.prompt_tokens - known_tokens
        guessed_tokens = sum(each.likely_tokens for each in unsized)
        for each in unsized:
            # The bill does not say how several share it, so any one may be nearly all of it.
            share = max(1, left_tokens * each.likely_tokens // guessed_tokens)
            self._media[each.name] = share, min(each.max_tokens, billed.prompt_tokens)
