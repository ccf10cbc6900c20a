"""Choose a token from logits, without sorting the vocabulary."""

import random

import numpy as np
from numpy.typing import NDArray

from warmfront.chat.base import ReplyOptions
from warmfront.engine.base import Logits

_GREEDY_BELOW = 1e-5
_GROUP_TOKENS = 256


class Sampler:
    def __init__(self, options: ReplyOptions) -> None:
        self._temperature = options.temperature
        self._top_k = options.top_k or None
        self._top_p = options.top_p
        # As a string, since Python seeds with an integer's absolute value.
        self._random = random.Random(None if options.seed is None else str(options.seed))

    def choose(self, logits: Logits) -> int:
        """Overwrites `logits`. A token at minus infinity is never chosen."""
        if self._temperature < _GREEDY_BELOW or self._top_k == 1:
            return int(logits.argmax())
        if self._top_k is None or self._top_k >= len(logits):
            return self._choose_among(logits)
        best = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        return int(best[self._choose_among(logits[best])])

    def _choose_among(self, logits: Logits) -> int:
        logits -= logits.max()
        logits /= self._temperature
        weights = np.exp(logits, out=logits)
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            return int(nucleus[self._draw(weights[nucleus])])
        # A running sum is slow, so draw a group of tokens first.
        groups = np.add.reduceat(weights, np.arange(0, len(weights), _GROUP_TOKENS))
        start = self._draw(groups) * _GROUP_TOKENS
        return start + self._draw(weights[start : start + _GROUP_TOKENS])

    def _draw(self, weights: Logits) -> int:
        running = weights.cumsum(dtype=np.float64)
        return int(running.searchsorted((1 - self._random.random()) * running[-1]))


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """The fewest tokens that hold `top_p` of the weight. The heaviest token weighs 1."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0.0):
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum() >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy])]
    return heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
