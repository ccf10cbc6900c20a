"""The one matrix product, which serves weights and attention alike.

Each sum adds its terms one after another, in order of depth, however many rows there are. That is
what makes a token's result independent of the rest of its pass.

The left-hand side is a *tile*: as many rows as the registers can sum at once, cut into *chunks* of
32 columns, one for each square. Its type chooses the arithmetic.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.loops import LANES, TILE_ROWS, Loops, Reading, prefetch
from warmfront.engine.numba.runtime import Ir, Operand, cgutils, inlined, instruction, kernel, types
from warmfront.engine.numba.squares import Squares, square_bytes
from warmfront.engine.numba.vectors import I8, WIDTH, address_of

_PLAIN_BYTES = square_bytes(16)


@inlined
def multiply(
    sums: NDArray[Any],
    fresh: bool | np.bool_,
    tile: NDArray[Any],
    rows: int,
    right: Squares,
    bits: int,
    ahead: Squares,
    share: tuple[int, int],
) -> None:
    """Add `tile` times the squares to `rows` rows of 32 sums, or replace them if `fresh`.

    Meanwhile it has the CPU fetch a share of each square in `ahead`: the nth of so many, if any.
    """
    number, count = share
    share_bytes = min(ahead.stride_bytes, _PLAIN_BYTES) // count if 0 <= number < count else 0
    fetched = ahead if share_bytes else right
    fetched_at, pace_bytes = _plain(fetched, number * share_bytes), -(-share_bytes // WIDTH)
    reading = len(tile), _plain(right, 0), fetched_at, pace_bytes
    # As constants, `fresh` and `bits` would get each caller its own copy of all the loops.
    _call(sums[0], np.bool_(fresh), tile[0, 0], rows, np.int64(bits), reading)


@kernel
def unpack(target: NDArray[Any], count: int, squares: Squares, bits: int) -> None:
    """Write compressed squares out in bf16, as `multiply` would see them."""
    _unpack(target, bits, (count, _plain(squares, 0), _plain(squares, 0), 0))


@instruction(types.void)
def fetch(builder: Ir, address: Operand) -> None:
    """Have the CPU begin to read a cache line."""
    prefetch(builder, builder.inttoptr(address.value, I8.as_pointer()))


@inlined
def _plain(squares: Squares, offset_bytes: int) -> tuple[int, int, int]:
    return squares.address + offset_bytes, address_of(squares.table), squares.stride_bytes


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
    bits: Operand,
    reading: Operand,
) -> None:
    """Sums stay in registers only if their number is fixed, so each case gets its own loop."""
    over = Reading(*cgutils.unpack_tuple(builder, reading.value))
    for bit_count in _cases(builder, bits.value, [16, 8, 4]):
        loops = Loops(builder, tile, over, bit_count)
        for row_count in _cases(builder, rows.value, list(range(1, TILE_ROWS + 1))):
            # With so few rows, two registers' worth would leave the CPU waiting on each sum.
            span = WIDTH if row_count <= 2 else 2 * LANES
            for first in range(0, WIDTH, span):
                loops.sum(sums.value, fresh.value, row_count, range(first, first + span, LANES))


@instruction(types.void)
def _unpack(builder: Ir, target: Operand, bits: Operand, reading: Operand) -> None:
    over = Reading(*cgutils.unpack_tuple(builder, reading.value))
    for bit_count in _cases(builder, bits.value, [8, 4] if target.type == types.uint16 else []):
        Loops(builder, target, over, bit_count).unpack()


def _cases(builder: Ir, value: Ir, options: list[int]) -> Iterator[int]:
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        builder.position_at_end(start := builder.append_basic_block())
        switch.add_case(option, start)
        yield option
        builder.branch(end)
    builder.position_at_end(end)
