"""How the next token is chosen from a row of logits, wherever the row lies."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    """Zero or less keeps all."""
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1


GREEDY = Sampling()


@dataclass(slots=True)
class Choice:
    """What is asked of one row. Penalties apply first, then the limits, then the sampling."""

    sampling: Sampling = GREEDY
    draws: tuple[float, ...] = ()
    """Random numbers in (0, 1]: none if greedy, one with `top_p`, and otherwise two."""
    vocabulary: int | None = None
    """Rows may be padded beyond the tokenizer's size. No token from here on is chosen."""
    repeated: NDArray[np.intp] | None = None
    """Distinct tokens, whose logits are penalised by `repetition` as transformers does it."""
    repetition: float = 1.0
    bias: Mapping[int, float] | None = None
    """Added to these tokens' logits."""
    banned: Sequence[int] = ()
    allowed: NDArray[np.uint8] | None = None
    """A bit for each token, the lowest bit first."""
    if_likeliest: int | None = None
    """Chosen in spite of all the above, if the model itself ranks it first."""
    given: int | None = None
    """Chosen whatever the logits say."""
    top_logprobs: int | None = None
    """Unless None, report the chosen token's log-probability and so many of the likeliest."""


class Chosen(NamedTuple):
    """Log-probabilities are the model's own, before any penalty, limit or temperature."""

    token: int
    logprob: float | None = None
    likeliest: Sequence[tuple[int, float]] = ()


class Rows(Protocol):
    """A pass's logits, in the order of its feeds. They are valid until the next pass."""

    def choose(self, rows: Sequence[int], choices: Sequence[Choice]) -> Callable[[], list[Chosen]]:
        """Begin to choose a token from each of these rows. Call the result to wait for them."""

    def array(self) -> Logits:
        """All of them, in main memory."""
