"""The inner loops of the matrix product, written as LLVM's IR for this CPU's registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from warmfront.engine.numba.runtime import FEATURES, Ir, Operand, call, cgutils, ir, types
from warmfront.engine.numba.squares import SQUARE_VALUES, level_bytes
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
    """What the loops go over. `squares` and `ahead` are `Squares`, with a table's address."""

    count: Ir
    squares: Ir
    ahead: Ir
    pace_bytes: Ir
    """How far the fetching in a square of `ahead` moves on, for each depth."""


def prefetch(builder: Ir, address: Ir) -> None:
    """For reading, into the core's second cache."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(I32, (0, 2, 1)))


class Loops:
    def __init__(self, builder: Ir, array: Operand, reading: Reading, bits: int) -> None:
        """`array` is the tile, or what the squares are unpacked into."""
        self._builder, self._reading, self._bits = builder, reading, bits
        self._array, self._in_bf16 = array.value, array.type == types.uint16

    def sum(self, sums: Ir, fresh: Ir, rows: int, columns: range) -> None:
        """Go down all the squares, for some of their columns."""
        builder = self._builder
        cells = [(row, column) for row in range(rows) for column in columns]
        homes = {(row, at): builder.gep(sums, [I64(row * WIDTH + at)]) for row, at in cells}
        held = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
        with builder.if_then(builder.not_(fresh)):
            for cell in cells:
                builder.store(read(builder, homes[cell], _FLOATS), held[cell])
        with self._pairs(columns, TILE_ROWS * WIDTH, 2) as (left, terms):
            for depth in range(1 if self._in_bf16 else 2):
                for row, column in cells:
                    factor = builder.gep(left, [I64(row * WIDTH + depth)])
                    self._add(held[row, column], factor, terms[column][depth])
        for cell in cells:
            write(builder, homes[cell], builder.load(held[cell]))

    def unpack(self) -> None:
        with self._pairs(range(0, WIDTH, LANES), SQUARE_VALUES, 2 * WIDTH) as (target, terms):
            for column, (pairs,) in terms.items():
                write(self._builder, self._builder.gep(target, [I64(2 * column)]), pairs)

    @contextmanager
    def _pairs(
        self, columns: range, square_step: int, pair_step: int
    ) -> Iterator[tuple[Ir, dict[int, list[Ir]]]]:
        """Loop over pairs of depths, with a place that steps through the array, and the terms."""
        builder, reading = self._builder, self._reading
        with cgutils.for_range(builder, reading.count) as squares:
            square, ahead = (self._square(each, squares.index) for each in reading[1:3])
            scaling = {column: self._scaling(square, column) for column in columns}
            start = self._after(self._array, squares.index, square_step)
            with cgutils.for_range(builder, I64(WIDTH // 2)) as pairs:
                depth = builder.mul(pairs.index, I64(2))
                for each in (depth, builder.add(depth, I64(1))):
                    prefetch(builder, builder.gep(ahead, [builder.mul(each, reading.pace_bytes)]))
                stored = self._after(square, depth, WIDTH * self._bits // 8)
                terms = {column: self._terms(stored, column, scaling[column]) for column in columns}
                yield self._after(start, pairs.index, pair_step), terms

    def _after(self, address: Ir, steps: Ir, step: int) -> Ir:
        return self._builder.gep(address, [self._builder.mul(steps, I64(step))])

    def _square(self, squares: Ir, number: Ir) -> Ir:
        builder = self._builder
        address, table, stride = cgutils.unpack_tuple(builder, squares, 3)
        entry = builder.load(builder.gep(builder.inttoptr(table, I32.as_pointer()), [number]))
        offset = builder.mul(builder.sext(entry, I64), stride)
        return builder.inttoptr(builder.add(address, offset), I8.as_pointer())

    def _scaling(self, square: Ir, column: int) -> list[Ir]:
        """What a compressed square's levels are multiplied by, and what is then added."""
        if self._bits == 16:
            return []
        start = level_bytes(self._bits) + 2 * column
        scales, zeros = (self._widened(square, start + 2 * at) for at in (0, WIDTH))
        return [scales, self._builder.fneg(self._builder.fmul(scales, zeros))]

    def _terms(self, stored: Ir, column: int, scaling: list[Ir]) -> list[Ir]:
        """A register's columns at two depths: one register of pairs in bf16, and else two."""
        builder = self._builder
        if not scaling and self._in_bf16:
            return [read(builder, builder.gep(stored, [I64(4 * column)]), _PAIRS)]
        if not scaling:
            return [self._widened(stored, 2 * (at + column)) for at in (0, WIDTH)]
        levels = [builder.sitofp(each, _FLOATS) for each in self._levels(stored, column)]
        weights = [fused(builder, each, *scaling) for each in levels]
        if not self._in_bf16:
            return weights
        halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, *weights[::-1])
        in_turn = [lane + half for lane in range(LANES) for half in (0, LANES)]
        return [builder.shuffle_vector(halves, halves, ir.VectorType(I32, 2 * LANES)(in_turn))]

    def _levels(self, stored: Ir, column: int) -> list[Ir]:
        builder, integers = self._builder, ir.VectorType(I32, LANES)

        def bytes_at(offset: int) -> Ir:
            levels = read(builder, builder.gep(stored, [I64(offset)]), ir.VectorType(I8, LANES))
            return builder.zext(levels, integers)

        if self._bits == 8:
            return [bytes_at(column), bytes_at(WIDTH + column)]
        both = bytes_at(column)
        low = builder.and_(both, integers([15] * LANES))
        return [low, builder.lshr(both, integers([4] * LANES))]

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
