"""Choose a token from logits, without sorting the vocabulary."""

import random
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warmfront.chat.base import ReplyOptions
from warmfront.engine.base import Logits

_GREEDY_BELOW = 1e-5
_GROUP_TOKENS = 256


class Sampler:
    def __init__(
        self, options: ReplyOptions, defaults: Mapping[str, float], prompt_ids: ArrayLike = ()
    ) -> None:
        def setting(name: str, neutral: float) -> float:
            stated: float | None = getattr(options, name)
            return defaults.get(name, neutral) if stated is None else stated

        self._temperature = setting("temperature", 1)
        self._top_k = int(setting("top_k", 0))
        self._top_p = setting("top_p", 1)
        self._min_p = setting("min_p", 0)
        self._repetition = setting("repetition_penalty", 1)
        self._presence, self._frequency = options.presence_penalty, options.frequency_penalty
        self._seen = np.unique(np.asarray(prompt_ids if self._repetition != 1 else (), np.intp))
        self._counts: Counter[int] = Counter()
        # As a string, since Python seeds with an integer's absolute value.
        self._random = random.Random(None if options.seed is None else str(options.seed))

    def choose(self, logits: Logits) -> int:
        """Overwrites `logits`. A token at minus infinity is never chosen."""
        self._penalise(logits)
        token_id = self._choose(logits)
        if self._repetition != 1 and token_id not in self._seen:
            self._seen = np.append(self._seen, token_id)
        if self._presence or self._frequency:
            self._counts[token_id] += 1
        return token_id

    def _penalise(self, logits: Logits) -> None:
        """Repetition as transformers has it. Presence and frequency count the reply alone."""
        if len(self._seen):
            seen = logits[self._seen]
            logits[self._seen] = np.where(
                seen > 0, seen / self._repetition, seen * self._repetition
            )
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= self._presence + self._frequency * counts

    def _choose(self, logits: Logits) -> int:
        if self._temperature < _GREEDY_BELOW or self._top_k == 1:
            return int(logits.argmax())
        if not 0 < self._top_k < len(logits):
            return self._choose_among(logits)
        best = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        return int(best[self._choose_among(logits[best])])

    def _choose_among(self, logits: Logits) -> int:
        logits -= logits.max()
        logits /= self._temperature
        weights = np.exp(logits, out=logits)
        if self._top_p < 1:
            nucleus = _nucleus(weights, self._top_p)
            nucleus = nucleus[weights[nucleus] >= self._min_p]
            return int(nucleus[self._draw(weights[nucleus])])
        if self._min_p:
            weights[weights < self._min_p] = 0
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
