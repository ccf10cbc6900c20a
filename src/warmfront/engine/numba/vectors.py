"""Vectors of 32 floats for kernels, with the usual operators. LLVM fits them to the registers.

Numba has no 16-bit floats, so an array of `BF16` or `F16` holds their bits.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from warmfront.engine.numba.runtime import (
    Ir,
    Operand,
    call,
    extending,
    inlined,
    instruction,
    ir,
    types,
)

WIDTH = 32
BF16, F16 = np.uint16, np.int16
Vector = Any

I8, I32, I64, F32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTEGERS = ir.VectorType(F32, WIDTH), ir.VectorType(I32, WIDTH)
ROUNDER = 1.5 * 2**23  # Added to a float, it leaves the nearest integer in the lowest bits.


class _BfloatType(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


class _VectorType(types.Type):  # type: ignore[misc]
    pass


BFLOAT = _BfloatType()
_VECTOR = _VectorType("Vector")
extending.register_model(_VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _FLOATS)
)


def read(builder: Ir, address: Ir, kind: Ir) -> Ir:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def write(builder: Ir, address: Ir, value: Ir) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def broadcast(builder: Ir, scalar: Ir, lanes: int) -> Ir:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(I32, lanes)(None))


def fused(builder: Ir, first: Ir, second: Ir, addend: Ir) -> Ir:
    return call(builder, f"llvm.fma.v{first.type.count}f32", first.type, first, second, addend)


def _stored_type(element: Any) -> Ir:
    kinds = {types.float32: F32, types.uint16: BFLOAT, types.int16: ir.HalfType()}
    return ir.VectorType(kinds[element], WIDTH)


def _vector(builder: Ir, operand: Operand) -> Ir:
    """A float stands for a vector of its copies."""
    if operand.type == _VECTOR:
        return operand.value
    scalar = operand.value if operand.type == types.float32 else builder.fptrunc(operand.value, F32)
    return broadcast(builder, scalar, WIDTH)


@instruction(types.int64)
def address_of(builder: Ir, array: Operand) -> Ir:
    return builder.ptrtoint(array.value, I64)


@instruction(_VECTOR)
def splat(builder: Ir, value: Operand) -> Ir:
    return _vector(builder, value)


@instruction(_VECTOR)
def load(builder: Ir, floats: Operand) -> Ir:
    return read(builder, floats.value, _FLOATS)


@instruction(types.void)
def store(builder: Ir, array: Operand, vector: Operand) -> None:
    """Rounds to the array's type."""
    values = _vector(builder, vector)
    if array.type != types.float32:
        values = builder.fptrunc(values, _stored_type(array.type))
    write(builder, array.value, values)


@instruction(_VECTOR)
def multiply_add(builder: Ir, first: Operand, second: Operand, addend: Operand) -> Ir:
    return fused(builder, *(_vector(builder, each) for each in (first, second, addend)))


@instruction(_VECTOR)
def at_least(builder: Ir, vector: Operand, floor: Operand) -> Ir:
    """NaN gives the floor."""
    values, floors = _vector(builder, vector), _vector(builder, floor)
    return builder.select(builder.fcmp_ordered(">", values, floors), values, floors)


@instruction(_VECTOR)
def at_most(builder: Ir, vector: Operand, ceiling: Operand) -> Ir:
    values, ceilings = _vector(builder, vector), _vector(builder, ceiling)
    return builder.select(builder.fcmp_ordered("<", values, ceilings), values, ceilings)


@instruction(_VECTOR)
def first_lanes(builder: Ir, vector: Operand, count: Operand, rest: Operand) -> Ir:
    counts = broadcast(builder, builder.trunc(count.value, I32), WIDTH)
    kept = builder.icmp_signed("<", _INTEGERS(list(range(WIDTH))), counts)
    return builder.select(kept, vector.value, _vector(builder, rest))


@instruction(types.float32)
def total(builder: Ir, vector: Operand) -> Ir:
    name = f"llvm.vector.reduce.fadd.v{WIDTH}f32"
    return call(builder, name, F32, F32(-0.0), vector.value, fastmath=["reassoc"])


@instruction(types.float32)
def largest(builder: Ir, vector: Operand) -> Ir:
    name = f"llvm.vector.reduce.fmax.v{WIDTH}f32"
    return call(builder, name, F32, vector.value, fastmath=["nnan"])


@instruction(_VECTOR)
def _raise_exponent(builder: Ir, vector: Operand, rounded: Operand) -> Ir:
    bits, steps = (builder.bitcast(each.value, _INTEGERS) for each in (vector, rounded))
    return builder.bitcast(builder.add(bits, builder.shl(steps, _INTEGERS([23] * WIDTH))), _FLOATS)


@inlined
def exp2(vector: Vector) -> Vector:
    """To four parts in a million, for exponents up to 127. It is exactly 1 at 0, and never 0."""
    vector = at_least(vector, -60.0)
    rounded = vector + ROUNDER
    fraction = vector - (rounded - ROUNDER)
    power = multiply_add(fraction, 0.00958285, 0.05590643)
    power = multiply_add(power, fraction, 0.24024099)
    power = multiply_add(power, fraction, 0.69312419)
    return _raise_exponent(multiply_add(power, fraction, 1.0), rounded)


def _define_operator(function: Callable[..., Any], name: str) -> None:
    @instruction(_VECTOR)
    def apply(builder: Ir, first: Operand, second: Operand) -> Ir:
        return getattr(builder, name)(_vector(builder, first), _vector(builder, second))

    def choose(first, second):  # type: ignore[no-untyped-def]  # Numba compares the signatures.
        return (lambda first, second: apply(first, second)) if first == _VECTOR else None

    extending.overload(function)(choose)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
