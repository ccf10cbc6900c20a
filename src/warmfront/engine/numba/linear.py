"""A linear layer, applied to a pass's rows a panel at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.arrays import PIECE_SQUARES, Floats
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import multiply, unpack
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.squares import Squares, square_bytes
from warmfront.engine.numba.vectors import address_of, load, store

# What becomes of the sums. Numba would compile a function again for each of Python's literals.
REPLACE, ADD = np.True_, np.False_
_FETCHING_TILES = 4


class Linear(NamedTuple):
    tiles: NDArray[Any]
    """Its input."""
    rows: int
    weights: Squares
    bits: int
    biases: Floats
    """A chunk for each panel, or none."""
    unpacked: NDArray[Any]
    """Room for a piece's squares."""


@inlined
def squares_from(linear: Linear, panel: int, chunk: int) -> Squares:
    address, table, stride_bytes = linear.weights
    skipped = panel * linear.tiles.shape[1] + chunk
    return Squares(address + skipped * stride_bytes, table, stride_bytes)


@kernel
def apply(linear: Linear, panel: int, stop_panel: int, sums: Floats, fresh: np.bool_) -> None:
    """One panel's outputs. The last few tiles share the fetching of the squares that come next."""
    chunks, tile_count = linear.tiles.shape[1], -(-linear.rows // TILE_ROWS)
    fetching = min(tile_count, _FETCHING_TILES)
    for start in range(0, chunks, PIECE_SQUARES):
        stop, bits = min(start + PIECE_SQUARES, chunks), linear.bits
        right, ahead = squares_from(linear, panel, start), squares_from(linear, panel, stop)
        more = stop < chunks or panel + 1 < stop_panel
        if bits < 16 and tile_count > 1 and linear.tiles.itemsize == 2:
            # Rounding to bf16 costs too much to do again for each tile.
            unpack(linear.unpacked, stop - start, right, bits)
            right, bits = Squares(address_of(linear.unpacked), right.table, square_bytes(16)), 16
        for tile in range(tile_count):
            first, left = tile * TILE_ROWS, linear.tiles[tile, start:stop]
            lines = min(linear.rows - first, TILE_ROWS)
            share = tile + fetching - tile_count, fetching * more
            multiply(sums[first:], fresh & (start == 0), left, lines, right, bits, ahead, share)
    for row in range(linear.rows if len(linear.biases) else 0):
        store(sums[row], load(sums[row]) + load(linear.biases[panel]))
