"""How a product's right-hand side lies in memory, be it weights, keys or values.

A *block* has 32 rows of *depth*, which the product sums over, and 32 columns. It holds the rows
one after another, in f16 where the arithmetic is f32. In bf16 it interleaves each *pair* of rows,
since one instruction takes both.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.vectors import WIDTH

BLOCK_VALUES = WIDTH * WIDTH
BLOCK_BYTES = 2 * BLOCK_VALUES


class Blocks(NamedTuple):
    """The nth block lies at `address + table[n] * stride_bytes`."""

    address: int
    table: NDArray[np.int32]
    stride_bytes: int


def places(in_bf16: bool) -> NDArray[np.uint16]:
    """Where a block of 16-bit values holds each one, by depth and column."""
    together = 2 if in_bf16 else 1
    stored = np.arange(BLOCK_VALUES, dtype=np.uint16).reshape(-1, WIDTH, together)
    return np.ascontiguousarray(stored.swapaxes(1, 2).reshape(WIDTH, WIDTH))
