"""A linear layer, applied to a pass's rows a panel at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.arrays import DEPTH_BLOCKS, Activations, Floats, Integers
from warmfront.engine.numba.blocks import BLOCK_BYTES, Blocks
from warmfront.engine.numba.integer_blocks import FLOATS, INTEGER_TILE_ROWS
from warmfront.engine.numba.integer_product import multiply_integers, quantise
from warmfront.engine.numba.loops import TILE_ROWS
from warmfront.engine.numba.product import multiply
from warmfront.engine.numba.runtime import inlined, kernel
from warmfront.engine.numba.vectors import Vector, load, store

# What becomes of the sums. Numba would compile a function again for each of Python's literals.
REPLACE, ADD = np.True_, np.False_
_FETCHING_TILES = 4


class Linear(NamedTuple):
    inputs: Activations
    rows: int
    address: int
    panels: NDArray[np.int64]
    """Each one's offset from that address, and its format."""
    biases: Floats
    """A vector for each panel, or none."""
    counting: Integers


@inlined
def put(activations: Activations, row: int, vector: int, values: Vector) -> None:
    """Write a vector of a layer's input, in the forms that the model's weights take."""
    floats, integers = activations
    if len(floats):
        store(floats[row // TILE_ROWS, vector, row % TILE_ROWS], values)
    if len(integers):
        quantise(integers[row // INTEGER_TILE_ROWS, vector, row % INTEGER_TILE_ROWS], values)


@inlined
def blocks_from(linear: Linear, panel: int, block: int) -> Blocks:
    """Of a panel of 16-bit weights."""
    start = linear.address + linear.panels[panel, 0]
    return Blocks(start + block * BLOCK_BYTES, linear.counting, BLOCK_BYTES)


@kernel
def apply(linear: Linear, panel: int, stop_panel: int, sums: Floats, fresh: np.bool_) -> None:
    """One panel's outputs."""
    offset_bytes, form = linear.panels[panel]
    if form == FLOATS:
        _apply_floats(linear, panel, stop_panel, sums, fresh)
    else:
        for row in range(linear.rows if fresh else 0):
            store(sums[row], 0.0)
        for first in range(0, linear.rows, INTEGER_TILE_ROWS):
            tile = linear.inputs.integers[first // INTEGER_TILE_ROWS]
            rows, start = min(linear.rows - first, INTEGER_TILE_ROWS), linear.address + offset_bytes
            multiply_integers(sums[first:], tile, rows, start, form, range(len(tile)))
    for row in range(linear.rows if len(linear.biases) else 0):
        store(sums[row], load(sums[row]) + load(linear.biases[panel]))


@inlined
def _apply_floats(
    linear: Linear, panel: int, stop_panel: int, sums: Floats, fresh: np.bool_
) -> None:
    """The last few tiles share the fetching of the blocks that come next."""
    tiles = linear.inputs.floats
    blocks, tile_count = tiles.shape[1], -(-linear.rows // TILE_ROWS)
    fetching = min(tile_count, _FETCHING_TILES)
    for start in range(0, blocks, DEPTH_BLOCKS):
        stop = min(start + DEPTH_BLOCKS, blocks)
        right, ahead = blocks_from(linear, panel, start), blocks_from(linear, panel, stop)
        more = stop < blocks or panel + 1 < stop_panel
        for tile in range(tile_count):
            first, left = tile * TILE_ROWS, tiles[tile, start:stop]
            lines = min(linear.rows - first, TILE_ROWS)
            share = tile + fetching - tile_count, fetching * more
            multiply(sums[first:], fresh & (start == 0), left, lines, right, ahead, share)
