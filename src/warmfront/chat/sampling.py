"""A reply's sampling settings, random numbers and penalties, as a `Choice` for each token."""

import random
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from warmfront.chat.base import ReplyOptions
from warmfront.engine.choice import Choice, Sampling


class Sampler:
    def __init__(
        self, options: ReplyOptions, defaults: Mapping[str, float], prompt_ids: ArrayLike = ()
    ) -> None:
        def setting(name: str, neutral: float) -> float:
            stated: float | None = getattr(options, name)
            return defaults.get(name, neutral) if stated is None else stated

        self._sampling = sampling = Sampling(
            setting("temperature", 1),
            int(setting("top_k", 0)),
            setting("top_p", 1),
            setting("min_p", 0),
        )
        self._draws = range(0 if sampling.is_greedy else 1 if sampling.top_p < 1 else 2)
        self._repetition = setting("repetition_penalty", 1)
        self._presence, self._frequency = options.presence_penalty, options.frequency_penalty
        self._seen = np.unique(np.asarray(prompt_ids if self._repetition != 1 else (), np.intp))
        self._seen = self._seen[self._seen >= 0]  # Not an image's tokens.
        self._counts: Counter[int] = Counter()
        self._stated_bias = dict(options.logit_bias)
        self._bias = dict(options.logit_bias)
        # As a string, since Python seeds with an integer's absolute value.
        self._random = random.Random(None if options.seed is None else str(options.seed))

    def choice(self) -> Choice:
        draws = tuple([1 - self._random.random() for _ in self._draws])
        choice = Choice(self._sampling, draws, bias=self._bias)
        if len(self._seen):
            choice.repeated, choice.repetition = self._seen, self._repetition
        return choice

    def note(self, token_id: int) -> None:
        """Repetition counts the prompt too. Presence and frequency count the reply alone."""
        if self._repetition != 1 and token_id not in self._seen:
            self._seen = np.append(self._seen, token_id)
        if self._presence or self._frequency:
            self._counts[token_id] += 1
            penalty = self._presence + self._frequency * self._counts[token_id]
            self._bias[token_id] = self._stated_bias.get(token_id, 0) - penalty
