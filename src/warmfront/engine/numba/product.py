"""The matrix product in floats, for 16-bit weights and for attention.

Each sum adds its terms one after another, in order of depth, however many rows there are. That is
what makes a token's result independent of the rest of its pass.

The left-hand side is a *tile*: as many rows as the registers can sum at once, cut into *vectors* of
32 columns, one for each block. Its type chooses the arithmetic.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.blocks import BLOCK_BYTES, Blocks
from warmfront.engine.numba.loops import LANES, TILE_ROWS, Loops, Reading, prefetch
from warmfront.engine.numba.runtime import Ir, Operand, cgutils, inlined, instruction, kernel, types
from warmfront.engine.numba.vectors import I8, WIDTH, address_of


@inlined
def multiply(
    sums: NDArray[Any],
    fresh: bool | np.bool_,
    tile: NDArray[Any],
    rows: int,
    right: Blocks,
    ahead: Blocks,
    share: tuple[int, int],
) -> None:
    """Add `tile` times the blocks to `rows` rows of 32 sums, or replace them if `fresh`.

    Meanwhile it has the CPU fetch a share of each block in `ahead`: the nth of so many, if any.
    """
    number, count = share
    share_bytes = min(ahead.stride_bytes, BLOCK_BYTES) // count if 0 <= number < count else 0
    fetched = ahead if share_bytes else right
    fetched_at, pace_bytes = _plain(fetched, number * share_bytes), -(-share_bytes // WIDTH)
    reading = len(tile), _plain(right, 0), fetched_at, pace_bytes
    # As a constant, `fresh` would get each caller its own copy of all the loops.
    _call(sums[0], np.bool_(fresh), tile[0, 0], rows, reading)


@instruction(types.void)
def fetch(builder: Ir, address: Operand) -> None:
    """Have the CPU begin to read a cache line."""
    prefetch(builder, builder.inttoptr(address.value, I8.as_pointer()))


@inlined
def _plain(blocks: Blocks, offset_bytes: int) -> tuple[int, int, int]:
    return blocks.address + offset_bytes, address_of(blocks.table), blocks.stride_bytes


@kernel
def _call(*arguments: Any) -> None:
    _multiply(*arguments)


@instruction(types.void)
def _multiply(
    builder: Ir,
    sums: Operand,
    fresh: Operand,
    tile: Operand,
    rows: Operand,
    reading: Operand,
) -> None:
    """Sums stay in registers only if their number is fixed, so each case gets its own loop."""
    over = Reading(*cgutils.unpack_tuple(builder, reading.value))
    loops = Loops(builder, tile, over)
    for row_count in cases(builder, rows.value, list(range(1, TILE_ROWS + 1))):
        # With so few rows, two registers' worth would leave the CPU waiting on each sum.
        step = WIDTH if row_count <= 2 else 2 * LANES
        for first in range(0, WIDTH, step):
            loops.sum(sums.value, fresh.value, row_count, range(first, first + step, LANES))


def cases(builder: Ir, value: Ir, options: list[int]) -> Iterator[int]:
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        builder.position_at_end(start := builder.append_basic_block())
        switch.add_case(option, start)
        yield option
        builder.branch(end)
    builder.position_at_end(end)
