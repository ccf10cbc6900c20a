"""The one matrix product, which serves weights and attention alike.

Each sum adds its terms one after another, in order of depth, however many rows there are. That is
what makes a token's result independent of the rest of its pass.

The left-hand side is a *tile*: as many rows as the registers can sum at once, cut into *chunks* of
32 columns, one for each block. Its type chooses the arithmetic.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.blocks import Blocks, block_bytes, level_bytes
from warmfront.engine.numba.runtime import (
    FEATURES,
    Ir,
    Operand,
    call,
    cgutils,
    inlined,
    instruction,
    ir,
    kernel,
    types,
)
from warmfront.engine.numba.vectors import (
    BFLOAT,
    F32,
    I8,
    I32,
    I64,
    WIDTH,
    address_of,
    broadcast,
    fused,
    read,
    write,
)

_LANES, TILE_ROWS = (16, 12) if "+avx512bw" in FEATURES else (8, 6)
_FLOATS, _PAIRS = ir.VectorType(F32, _LANES), ir.VectorType(BFLOAT, 2 * _LANES)
_PAIRS_DEEP = WIDTH // 2
_PLAIN_BYTES = block_bytes(16)


@inlined
def multiply(
    sums: NDArray[Any],
    fresh: bool | np.bool_,
    tile: NDArray[Any],
    rows: int,
    right: Blocks,
    bits: int,
    ahead: Blocks,
    share: tuple[int, int],
) -> None:
    """Add `tile` times the blocks to `rows` rows of 32 sums, or replace them if `fresh`.

    Meanwhile it has the CPU fetch a share of each block in `ahead`: the nth of so many, if any.
    """
    number, count = share
    share_bytes = min(ahead.stride_bytes, _PLAIN_BYTES) // count if 0 <= number < count else 0
    fetched = ahead if share_bytes else right
    # As constants, `fresh` and `bits` would get each caller its own copy of all the loops.
    _call(
        sums[0],
        np.bool_(fresh),
        tile[0, 0],
        len(tile),
        rows,
        np.int64(bits),
        _plain(right, 0),
        _plain(fetched, number * share_bytes),
        -(-share_bytes // WIDTH),
    )


@kernel
def unpack(target: NDArray[Any], count: int, blocks: Blocks, bits: int) -> None:
    """Write compressed blocks out in bf16, as `multiply` would see them."""
    _unpack(target, count, _plain(blocks, 0), bits)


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
    chunks: Operand,
    rows: Operand,
    bits: Operand,
    right: Operand,
    ahead: Operand,
    pace: Operand,
) -> None:
    """Sums stay in registers only if their number is fixed, so each case gets its own loop."""
    loops = _Loops(builder, tile, chunks.value, right.value, ahead.value, pace.value)
    for bit_count in _cases(builder, bits.value, [16, 8, 4]):
        for row_count in _cases(builder, rows.value, list(range(1, TILE_ROWS + 1))):
            # With so few rows, two registers' worth would leave the CPU waiting on each sum.
            span = WIDTH if row_count <= 2 else 2 * _LANES
            for first in range(0, WIDTH, span):
                columns = range(first, first + span, _LANES)
                loops.sweep(sums.value, fresh.value, row_count, columns, bit_count)


@instruction(types.void)
def _unpack(builder: Ir, target: Operand, count: Operand, blocks: Operand, bits: Operand) -> None:
    loops = _Loops(builder, target, count.value, blocks.value, blocks.value, I64(0))
    for bit_count in _cases(builder, bits.value, [8, 4] if target.type == types.uint16 else []):
        loops.unpack(bit_count)


@instruction(types.void)
def fetch(builder: Ir, address: Operand) -> None:
    """Have the CPU begin to read a cache line."""
    _fetch(builder, builder.inttoptr(address.value, I8.as_pointer()))


def _fetch(builder: Ir, address: Ir) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(I32, (0, 2, 1)))


def _cases(builder: Ir, value: Ir, options: list[int]) -> Iterator[int]:
    end = builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        builder.position_at_end(start := builder.append_basic_block())
        switch.add_case(option, start)
        yield option
        builder.branch(end)
    builder.position_at_end(end)


class _Loops:
    def __init__(
        self, builder: Ir, array: Operand, chunks: Ir, right: Ir, ahead: Ir, pace: Ir
    ) -> None:
        self._builder, self._array, self._in_bf16 = builder, array.value, array.type == types.uint16
        self._chunks, self._right, self._ahead, self._pace = chunks, right, ahead, pace

    def sweep(self, sums: Ir, fresh: Ir, rows: int, columns: range, bits: int) -> None:
        """Go down all the blocks, for some of their columns."""
        builder = self._builder
        cells = [(row, column) for row in range(rows) for column in columns]
        homes = {(row, at): builder.gep(sums, [I64(row * WIDTH + at)]) for row, at in cells}
        held = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
        with builder.if_then(builder.not_(fresh)):
            for cell in cells:
                builder.store(read(builder, homes[cell], _FLOATS), held[cell])
        with self._pairs(TILE_ROWS * WIDTH, 2) as (left, block, pair):
            terms = {column: self._terms(block, pair, column, bits) for column in columns}
            for depth in range(len(terms[columns[0]])):
                for row in range(rows):
                    factor = builder.gep(left, [I64(row * WIDTH + depth)])
                    for column in columns:
                        self._add(held[row, column], factor, terms[column][depth])
        for cell in cells:
            write(builder, homes[cell], builder.load(held[cell]))

    def unpack(self, bits: int) -> None:
        with self._pairs(WIDTH * WIDTH, 2 * WIDTH) as (target, block, pair):
            for column in range(0, WIDTH, _LANES):
                (terms,) = self._terms(block, pair, column, bits)
                write(self._builder, self._builder.gep(target, [I64(2 * column)]), terms)

    @contextmanager
    def _pairs(self, block_step: int, pair_step: int) -> Iterator[tuple[Ir, Ir, Ir]]:
        """Loop over pairs of depths: a place that steps through the array, the block, the pair."""
        builder = self._builder
        with cgutils.for_range(builder, self._chunks) as chunk:
            block, ahead = (self._block(each, chunk.index) for each in (self._right, self._ahead))
            left = builder.gep(self._array, [builder.mul(chunk.index, I64(block_step))])
            with cgutils.for_range(builder, I64(_PAIRS_DEEP)) as pair:
                depth = builder.mul(pair.index, I64(2))
                for line in (depth, builder.add(depth, I64(1))):
                    _fetch(builder, builder.gep(ahead, [builder.mul(line, self._pace)]))
                yield (
                    builder.gep(left, [builder.mul(pair.index, I64(pair_step))]),
                    block,
                    pair.index,
                )

    def _block(self, blocks: Ir, number: Ir) -> Ir:
        builder = self._builder
        address, table, stride = cgutils.unpack_tuple(builder, blocks, 3)
        entry = builder.load(builder.gep(builder.inttoptr(table, I32.as_pointer()), [number]))
        offset = builder.mul(builder.sext(entry, I64), stride)
        return builder.inttoptr(builder.add(address, offset), I8.as_pointer())

    def _terms(self, block: Ir, pair: Ir, column: int, bits: int) -> list[Ir]:
        """A register's columns at two depths: one register of pairs in bf16, and else two."""
        builder = self._builder
        start = builder.gep(block, [builder.mul(pair, I64(2 * WIDTH * bits // 8))])
        if bits == 16 and self._in_bf16:
            return [read(builder, builder.gep(start, [I64(4 * column)]), _PAIRS)]
        if bits == 16:
            return [self._widened(start, 2 * (at + column)) for at in (0, WIDTH)]
        scales, zeros = (
            self._widened(block, level_bytes(bits) + 2 * (at + column)) for at in (0, WIDTH)
        )
        offsets = builder.fneg(builder.fmul(scales, zeros))
        levels = [builder.sitofp(each, _FLOATS) for each in self._levels(start, column, bits)]
        weights = [fused(builder, each, scales, offsets) for each in levels]
        if not self._in_bf16:
            return weights
        halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, *weights[::-1])
        in_turn = [lane + half for lane in range(_LANES) for half in (0, _LANES)]
        return [builder.shuffle_vector(halves, halves, ir.VectorType(I32, 2 * _LANES)(in_turn))]

    def _levels(self, start: Ir, column: int, bits: int) -> list[Ir]:
        builder, integers = self._builder, ir.VectorType(I32, _LANES)

        def bytes_at(offset: int) -> Ir:
            stored = read(builder, builder.gep(start, [I64(offset)]), ir.VectorType(I8, _LANES))
            return builder.zext(stored, integers)

        if bits == 8:
            return [bytes_at(column), bytes_at(WIDTH + column)]
        both = bytes_at(column)
        low = builder.and_(both, integers([15] * _LANES))
        return [low, builder.lshr(both, integers([4] * _LANES))]

    def _widened(self, start: Ir, offset: int) -> Ir:
        builder, halves = self._builder, ir.VectorType(ir.HalfType(), _LANES)
        return builder.fpext(read(builder, builder.gep(start, [I64(offset)]), halves), _FLOATS)

    def _add(self, held: Ir, factor: Ir, terms: Ir) -> None:
        builder = self._builder
        # In bf16, these four bytes are a pair.
        factors, sums = broadcast(builder, read(builder, factor, F32), _LANES), builder.load(held)
        if self._in_bf16:
            pairs = builder.bitcast(factors, _PAIRS)
            sums = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, terms, pairs)
        else:
            sums = fused(builder, terms, factors, sums)
        builder.store(sums, held)
