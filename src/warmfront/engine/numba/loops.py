"""The inner loops of the matrix product, written as LLVM's IR for this CPU's registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from warmfront.engine.numba.runtime import FEATURES, Ir, Operand, call, cgutils, ir, types
from warmfront.engine.numba.vectors import (
    BFLOAT,
    F32,
    I8,
    I32,
    I64,
    WIDTH,
    broadcast,
    fused,
    read,
    write,
)

# A tile's sums take two registers a row, and three quarters of all there are.
LANES, TILE_ROWS = (16, 12) if "+avx512bw" in FEATURES else (8, 6)
_FLOATS, _PAIRS = ir.VectorType(F32, LANES), ir.VectorType(BFLOAT, 2 * LANES)


class Reading(NamedTuple):
    """What the loops go over. `blocks` and `ahead` are `Blocks`, with a table's address."""

    count: Ir
    blocks: Ir
    ahead: Ir
    pace_bytes: Ir
    """How far the fetching in a block of `ahead` moves on, for each depth."""


def prefetch(builder: Ir, address: Ir) -> None:
    """For reading, into the core's second cache."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(I32, (0, 2, 1)))


class Loops:
    def __init__(self, builder: Ir, tile: Operand, reading: Reading) -> None:
        self._builder, self._reading = builder, reading
        self._tile, self._in_bf16 = tile.value, tile.type == types.uint16

    def sum(self, sums: Ir, fresh: Ir, rows: int, columns: range) -> None:
        """Go down all the blocks, for some of their columns."""
        builder = self._builder
        cells = [(row, column) for row in range(rows) for column in columns]
        addresses = {(row, at): builder.gep(sums, [I64(row * WIDTH + at)]) for row, at in cells}
        held = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
        with builder.if_then(builder.not_(fresh)):
            for cell in cells:
                builder.store(read(builder, addresses[cell], _FLOATS), held[cell])
        with self._pairs(columns) as (left, terms):
            for depth in range(1 if self._in_bf16 else 2):
                for row, column in cells:
                    factor = builder.gep(left, [I64(row * WIDTH + depth)])
                    self._add(held[row, column], factor, terms[column][depth])
        for cell in cells:
            write(builder, addresses[cell], builder.load(held[cell]))

    @contextmanager
    def _pairs(self, columns: range) -> Iterator[tuple[Ir, dict[int, list[Ir]]]]:
        """Loop over pairs of depths, with a place that steps through the tile, and the terms."""
        builder, reading = self._builder, self._reading
        with cgutils.for_range(builder, reading.count) as blocks:
            block, ahead = (self._block(each, blocks.index) for each in reading[1:3])
            start = self._after(self._tile, blocks.index, TILE_ROWS * WIDTH)
            with cgutils.for_range(builder, I64(WIDTH // 2)) as pairs:
                depth = builder.mul(pairs.index, I64(2))
                for each in (depth, builder.add(depth, I64(1))):
                    prefetch(builder, builder.gep(ahead, [builder.mul(each, reading.pace_bytes)]))
                stored = self._after(block, depth, 2 * WIDTH)
                terms = {column: self._terms(stored, column) for column in columns}
                yield self._after(start, pairs.index, 2), terms

    def _after(self, address: Ir, steps: Ir, step: int) -> Ir:
        return self._builder.gep(address, [self._builder.mul(steps, I64(step))])

    def _block(self, blocks: Ir, number: Ir) -> Ir:
        builder = self._builder
        address, table, stride = cgutils.unpack_tuple(builder, blocks, 3)
        entry = builder.load(builder.gep(builder.inttoptr(table, I32.as_pointer()), [number]))
        offset = builder.mul(builder.sext(entry, I64), stride)
        return builder.inttoptr(builder.add(address, offset), I8.as_pointer())

    def _terms(self, stored: Ir, column: int) -> list[Ir]:
        """A register's columns at two depths: one register of pairs in bf16, and else two."""
        if self._in_bf16:
            return [read(self._builder, self._builder.gep(stored, [I64(4 * column)]), _PAIRS)]
        return [self._widened(stored, 2 * (at + column)) for at in (0, WIDTH)]

    def _widened(self, start: Ir, offset: int) -> Ir:
        builder, halves = self._builder, ir.VectorType(ir.HalfType(), LANES)
        return builder.fpext(read(builder, builder.gep(start, [I64(offset)]), halves), _FLOATS)

    def _add(self, held: Ir, factor: Ir, terms: Ir) -> None:
        builder = self._builder
        # In bf16, these four bytes are a pair.
        factors, sums = broadcast(builder, read(builder, factor, F32), LANES), builder.load(held)
        if self._in_bf16:
            pairs = builder.bitcast(factors, _PAIRS)
            sums = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", _FLOATS, sums, terms, pairs)
        else:
            sums = fused(builder, terms, factors, sums)
        builder.store(sums, held)
