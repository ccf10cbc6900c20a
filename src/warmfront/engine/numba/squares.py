"""How a product's right-hand side lies in memory, be it weights, keys or values.

A *square* has 32 rows of *depth*, which the product sums over, and 32 columns. It holds the rows
one after another, in f16 where the arithmetic is f32. In bf16 it interleaves each *pair* of rows,
since one instruction takes both. A compressed square holds rows of levels, two rows to a byte at 4
bits, then each column's scale and each column's zero, in f16.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.runtime import also_in_kernels
from warmfront.engine.numba.vectors import WIDTH

SQUARE_VALUES = WIDTH * WIDTH


class Squares(NamedTuple):
    """The nth square lies at `address + table[n] * stride_bytes`."""

    address: int
    table: NDArray[np.int32]
    stride_bytes: int


@also_in_kernels
def level_bytes(bits: int) -> int:
    return SQUARE_VALUES * bits // 8


@also_in_kernels
def square_bytes(bits: int) -> int:
    return level_bytes(bits) + (4 * WIDTH if bits < 16 else 0)


def places(in_bf16: bool) -> NDArray[np.uint16]:
    """Where a square of 16-bit values holds each one, by depth and column."""
    together = 2 if in_bf16 else 1
    stored = np.arange(SQUARE_VALUES, dtype=np.uint16).reshape(-1, WIDTH, together)
    return np.ascontiguousarray(stored.swapaxes(1, 2).reshape(WIDTH, WIDTH))
