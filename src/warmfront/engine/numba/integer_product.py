"""The matrix product for quantised weights, on activations that are rounded to 8 bits.

Each 32 values of a row get a scale of their own. A block's dot product is exact in integers, and
the blocks are added in order, so a row's result depends on that row alone.

A block's weights are unpacked into registers once, and the rows then go by.
"""

from typing import Any

from numpy.typing import NDArray

from warmfront.engine.numba.integer_blocks import (
    ACTIVATION,
    INTEGER_TILE_ROWS,
    LINE_BYTES,
    QUAD,
    QUADS,
    factor_bytes,
    factor_count,
    header_bytes,
    integer_block_bytes,
)
from warmfront.engine.numba.product import cases
from warmfront.engine.numba.runtime import (
    FEATURES,
    Ir,
    Operand,
    call,
    cgutils,
    instruction,
    ir,
    kernel,
    types,
)
from warmfront.engine.numba.vectors import (
    F32,
    I8,
    I32,
    I64,
    ROUNDER,
    WIDTH,
    broadcast,
    fused,
    read,
    write,
)
from warmfront.models.quantised import FORMATS, SUPERBLOCK_BLOCKS, Format

_WIDE = {"+avx512vnni", "+avx512bw"} <= set(FEATURES)
_HAS_VNNI = _WIDE or "+avxvnni" in FEATURES
# The outputs in a register and in all that hold a block's weights, and the rows summed at once.
_LANES, _HELD_OUTPUTS, _ROWS = (16, 32, 4) if _WIDE else (8, 8, 2)
_FLOATS, _SUMS = ir.VectorType(F32, _LANES), ir.VectorType(I32, _LANES)
_BYTES, _SHORTS = ir.VectorType(I8, 4 * _LANES), ir.VectorType(ir.IntType(16), 2 * _LANES)
_LARGEST_LEVEL = 127
_AHEAD_BYTES, _CACHE_LINE_BYTES = 4096, 64
_OFFSETS = {name: field[1] for name, field in (ACTIVATION.fields or {}).items()}


@kernel
def multiply_integers(
    sums: NDArray[Any], tile: NDArray[Any], rows: int, panel: int, form: int, blocks: range
) -> None:
    """Add `tile` times some blocks of the panel at that address to `rows` rows of 32 sums."""
    _multiply(sums, tile, rows, panel, form, blocks.start, blocks.stop)


@instruction(types.void)
def quantise(builder: Ir, target: Operand, vector: Operand) -> None:
    """Write an `ACTIVATION`. A value that is not finite makes its scale so too."""
    integers, floats = ir.VectorType(I32, WIDTH), vector.value.type

    def reduced(name: str, values: Ir) -> Ir:
        return call(builder, f"llvm.vector.reduce.{name}.v{values.type.count}i32", I32, values)

    sizes = builder.and_(builder.bitcast(vector.value, integers), _all(integers, 2**31 - 1))
    largest = builder.bitcast(reduced("umax", builder.or_(sizes, _all(integers, 1))), F32)
    floor = F32(1e-30)  # Its inverse is finite.
    largest = builder.select(builder.fcmp_ordered("<", largest, floor), floor, largest)
    inverse = broadcast(builder, builder.fdiv(F32(_LARGEST_LEVEL), largest), WIDTH)
    rounded = fused(builder, vector.value, inverse, _all(floats, ROUNDER))
    levels = builder.bitcast(_all(floats, ROUNDER), integers)
    negated = builder.sub(levels, builder.bitcast(rounded, integers))
    first = builder.shuffle_vector(negated, negated, ir.VectorType(I32, 16)(list(range(16))))
    scale, negated_sum = builder.fmul(largest, F32(1 / _LARGEST_LEVEL)), reduced("add", negated)
    fields = {
        "levels": builder.trunc(builder.sub(integers(None), negated), ir.VectorType(I8, WIDTH)),
        "scale": scale,
        "negated_total": builder.fmul(scale, builder.sitofp(negated_sum, F32)),
        "negated_sum": negated_sum,
        "negated_first_sum": reduced("add", first),
    }
    for name, value in fields.items():
        write(builder, builder.gep(target.value, [I64(_OFFSETS[name])]), value)


@instruction(types.void)
def _multiply(
    builder: Ir,
    sums: Operand,
    tile: Operand,
    rows: Operand,
    panel: Operand,
    form: Operand,
    start: Operand,
    stop: Operand,
) -> None:
    formats, weights = list(FORMATS.values()), builder.inttoptr(panel.value, I8.as_pointer())
    together = builder.and_(rows.value, I64(-_ROWS))
    for number in cases(builder, form.value, list(range(len(formats)))):
        with cgutils.for_range(builder, builder.sub(stop.value, start.value)) as blocks:
            block = _Block(
                builder, formats[number], weights, builder.add(start.value, blocks.index)
            )
            inputs = _after(
                builder, tile.value, blocks.index, INTEGER_TILE_ROWS * ACTIVATION.itemsize
            )
            for first in range(0, WIDTH, _HELD_OUTPUTS):
                block.hold(range(first, first + _HELD_OUTPUTS, _LANES))
                for begin, end, count in ((I64(0), together, _ROWS), (together, rows.value, 1)):
                    with cgutils.for_range_slice(builder, begin, end, I64(count)) as (row, _):
                        block.add_to(
                            _after(builder, sums.value, row, WIDTH),
                            _after(builder, inputs, row, ACTIVATION.itemsize),
                            count,
                        )


def _all(kind: Ir, value: float) -> Ir:
    return kind([value] * kind.count)


def _after(builder: Ir, address: Ir, steps: Ir, step: int) -> Ir:
    return builder.gep(address, [builder.mul(steps, I64(step))])


class _Block:
    """Writes the instructions for one block of weights."""

    def __init__(self, builder: Ir, form: Format, panel: Ir, number: Ir) -> None:
        self._builder, self._form = builder, form
        size, header = integer_block_bytes(form), header_bytes(form)
        superblock = builder.udiv(number, I64(SUPERBLOCK_BLOCKS))
        self._header = _after(builder, panel, superblock, header + SUPERBLOCK_BLOCKS * size)
        within = builder.urem(number, I64(SUPERBLOCK_BLOCKS))
        self._start = builder.gep(_after(builder, self._header, within, size), [I64(header)])
        # Without VNNI, two products of a level of 8 bits could overflow their 16-bit sum.
        self._signed = form.bits == 8 and not _HAS_VNNI
        self._levels: dict[int, list[Ir]] = {}
        self._factors: dict[int, list[Ir]] = {}
        for offset in range(_AHEAD_BYTES, _AHEAD_BYTES + size + header // 2, _CACHE_LINE_BYTES):
            address = builder.gep(self._start, [I64(offset)])
            call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *map(I32, (0, 3, 1)))

    def hold(self, outputs: range) -> None:
        """Unpack a register's worth of outputs from each of these."""
        self._levels = {at: [self._quad(at, quad) for quad in range(QUADS)] for at in outputs}
        self._factors = {at: self._factors_of(at) for at in outputs}

    def add_to(self, sums: Ir, inputs: Ir, rows: int) -> None:
        builder, form = self._builder, self._form
        records = [builder.gep(inputs, [I64(row * ACTIVATION.itemsize)]) for row in range(rows)]
        scaled: dict[tuple[int, int], Ir] = {}
        for group in range(WIDTH // form.group_values):
            for (row, at), dot in self._dots(records, group).items():
                value, scale = builder.sitofp(dot, _FLOATS), self._factors[at][group]
                scaled[row, at] = (
                    fused(builder, value, scale, scaled[row, at])
                    if group
                    else builder.fmul(value, scale)
                )
        for (row, at), value in scaled.items():
            address = builder.gep(sums, [I64(row * WIDTH + at)])
            total = read(builder, address, _FLOATS)
            if not form.zero:
                totals = self._field(records[row], "negated_total", F32)
                total = fused(builder, self._factors[at][-1], totals, total)
            scales = self._field(records[row], "scale", F32)
            write(builder, address, fused(builder, value, scales, total))

    def _dots(self, records: list[Ir], group: int) -> dict[tuple[int, int], Ir]:
        """One group's integer dot products, by row and first output."""
        builder, form = self._builder, self._form
        quads = range(group * form.group_values // QUAD, (group + 1) * form.group_values // QUAD)
        starts = [self._for_zero(record, group) for record in records]
        dots = {(row, at): start for row, start in enumerate(starts) for at in self._levels}
        # Without VNNI, so many pairs of products are added in 16 bits before they are widened.
        fitting = max((2**15 - 1) // (2 * _LARGEST_LEVEL * (2**form.bits - 1)), 1)
        shorts: dict[tuple[int, int], Ir] = {}
        for quad in quads:
            for cell in dots:
                levels = self._levels[cell[1]][quad]
                inputs = self._field(records[cell[0]], "levels", I32, quad * QUAD)
                if _HAS_VNNI:
                    name = f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}"
                    levels = builder.bitcast(levels, _SUMS)
                    dots[cell] = call(builder, name, _SUMS, dots[cell], levels, inputs)
                    continue
                pairs = self._pairs(levels, builder.bitcast(inputs, _BYTES))
                shorts[cell] = builder.add(shorts[cell], pairs) if cell in shorts else pairs
                if (quad + 1) % fitting == 0 or quad == quads[-1]:
                    name, ones = "llvm.x86.avx2.pmadd.wd", _all(_SHORTS, 1)
                    widened = call(builder, name, _SUMS, shorts.pop(cell), ones)
                    dots[cell] = builder.add(dots[cell], widened)
        return dots

    def _pairs(self, levels: Ir, inputs: Ir) -> Ir:
        builder = self._builder
        if self._signed:
            inputs = call(builder, "llvm.x86.avx2.psign.b", _BYTES, inputs, levels)
            levels = call(builder, "llvm.abs.v32i8", _BYTES, levels, cgutils.false_bit)
        return call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, levels, inputs)

    def _for_zero(self, record: Ir, group: int) -> Ir:
        """What the format's zero adds to a group's dot product."""
        builder, form = self._builder, self._form
        if not form.zero or self._signed:
            return _SUMS(None)
        sums = self._field(record, "negated_sum", I32)
        if form.group_values < WIDTH:
            first = self._field(record, "negated_first_sum", I32)
            sums = builder.sub(sums, first) if group else first
        return builder.mul(sums, _all(_SUMS, form.zero))

    def _field(self, record: Ir, name: str, kind: Ir, offset: int = 0) -> Ir:
        return broadcast(self._builder, self._read(record, _OFFSETS[name] + offset, kind), _LANES)

    def _read(self, start: Ir, offset: int, kind: Ir) -> Ir:
        return read(self._builder, self._builder.gep(start, [I64(offset)]), kind)

    def _quad(self, output: int, quad: int) -> Ir:
        builder, bits = self._builder, self._form.bits

        def field(first_line: int, size: int, shifted: int) -> Ir:
            line, shift = divmod(quad * size, 8)
            stored = self._read(
                self._start, (first_line + line) * LINE_BYTES + QUAD * output, _SUMS
            )
            move = builder.lshr if shift > shifted else builder.shl
            moved = move(stored, _all(_SUMS, abs(shift - shifted)))
            return builder.and_(moved, _all(_SUMS, (2**size - 1 << shifted) * 0x01010101))

        levels = field(0, 8 if bits == 8 else 4, 0)
        if 4 < bits < 8:
            levels = builder.or_(levels, field(4, bits - 4, 4))
        levels = builder.bitcast(levels, _BYTES)
        return builder.xor(levels, _all(_BYTES, -128)) if self._signed else levels

    def _factors_of(self, output: int) -> list[Ir]:
        """Each group's scales, and then any minimums."""
        builder, form, halves = self._builder, self._form, ir.VectorType(ir.HalfType(), _LANES)
        groups, factors = WIDTH // form.group_values, []
        for number in range(groups * factor_count(form)):
            offset = form.bits * LINE_BYTES + number * factor_bytes(form)
            if not form.two_level:
                stored = self._read(self._start, offset + 2 * output, halves)
                factors.append(builder.fpext(stored, _FLOATS))
                continue
            small = self._read(self._start, offset + output, ir.VectorType(I8, _LANES))
            step = self._read(self._header, 2 * (number // groups * WIDTH + output), halves)
            factors.append(
                builder.fmul(builder.sitofp(small, _FLOATS), builder.fpext(step, _FLOATS))
            )
        return factors
