"""The few operations whose results must not depend on the pass. Each device has its own."""

from typing import NamedTuple, Protocol

from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.runtime import Tensor

TILE_LANES = 64
"""A tile of attention has a lane for each of its rows and each head that shares a key head."""


class Attention(NamedTuple):
    """One layer's pages, each of (pages, tokens, heads, channels), and how it attends."""

    keys: Tensor
    values: Tensor
    scale: float
    window: int
    """Zero for none."""
    cap: float
    """Scores are squashed to within this, unless it is zero."""
    sinks: Tensor | None
    """For each head, the score of a key that has no value."""


class DeltaInputs(NamedTuple):
    """Each is of (rows, heads) and then channels, in 32 bits."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    decays: Tensor
    betas: Tensor


class Arithmetic(Protocol):
    def product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Of (rows, depth) and (columns, depth)."""

    def expert_product(
        self, inputs: Tensor, weights: Tensor, order: Tensor, bounds: Tensor
    ) -> Tensor:
        """A row for each of the router's picks. Neighbouring picks may share a row of `inputs`.

        `order` sorts the picks by expert, and `bounds` says where each expert's begin.
        """

    def attend(
        self, batch: Batch, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Put the rows' keys and values in their pages, and attend. All are (rows, heads, size)."""

    def delta_rule(self, batch: Batch, states: Tensor, inputs: DeltaInputs) -> Tensor:
        """Advance each append's state, of (heads, key channels, value channels), in place."""
