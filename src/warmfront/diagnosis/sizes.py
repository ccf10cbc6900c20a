"""The tokens of a prompt's prefixes: billed figures where there are any, estimates in between."""

from bisect import bisect_left, bisect_right, insort

from warmfront.prompt.model import Prompt, estimate_tokens

CLOSING_TOKENS = 3
"""What follows the last block: the start of the reply's turn."""
_RATIO_LIMITS = (0.5, 2.0)


class Sizes:
    """Block -1 is the empty prefix. Block `end`, one past the last, is the whole prompt."""

    __slots__ = ("_estimates", "_pinned", "_tokens", "end", "ratio")

    def __init__(self, prompt: Prompt, ratio: float = 1.0) -> None:
        """`ratio` is real tokens per estimated token, as earlier bills have shown it."""
        self._estimates = estimates = estimate_tokens(prompt)
        self.end = len(estimates)
        # Index -1 of the list then serves the empty prefix.
        estimates += ((estimates[-1] if estimates else 0) + CLOSING_TOKENS, 0)
        self._tokens = {-1: 0}
        self._pinned = [-1]
        self.ratio = ratio

    def pin(self, block: int, tokens: int) -> None:
        """Take a billed figure, and forget earlier ones that it contradicts."""
        pinned, known = self._pinned, self._tokens
        if block not in known:
            insort(pinned, block)
        known[block] = tokens
        at = pinned.index(block)
        while at + 1 < len(pinned) and known[pinned[at + 1]] < tokens:
            del known[pinned.pop(at + 1)]
        while at > 1 and known[pinned[at - 1]] > tokens:
            at -= 1
            del known[pinned.pop(at)]

    def pin_total(self, tokens: int) -> None:
        self.pin(self.end, tokens)
        low, high = _RATIO_LIMITS
        self.ratio = min(high, max(low, tokens / self._estimates[self.end]))

    def is_pinned(self, block: int) -> bool:
        return block in self._tokens

    def through(self, block: int) -> int:
        """The tokens up to and including a block."""
        if (tokens := self._tokens.get(block)) is not None:
            return tokens
        estimates, at = self._estimates, bisect_left(self._pinned, block)
        below, ratio = self._pinned[at - 1], self.ratio
        if at < len(self._pinned):
            above = self._pinned[at]
            billed = self._tokens[above] - self._tokens[below]
            ratio = billed / (estimates[above] - estimates[below])
        return self._tokens[below] + round((estimates[block] - estimates[below]) * ratio)

    @property
    def total(self) -> int:
        return self.through(self.end)

    def within(self, tokens: int) -> int:
        """The last block whose prefix is no larger than a size."""
        return bisect_right(range(self.end), tokens, key=self.through) - 1

    def nearest(self, tokens: int) -> int:
        """The block whose prefix is closest to a size."""
        below = self.within(tokens)
        if below + 1 < self.end and self.through(below + 1) - tokens < tokens - self.through(below):
            return below + 1
        return below
