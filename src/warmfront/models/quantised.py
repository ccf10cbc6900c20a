"""Quantised weights as integers and scales, in GGUF's block formats."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BLOCK_VALUES = 32
SUPERBLOCK_BLOCKS = 8
Array = NDArray[Any]


class Format(NamedTuple):
    """A weight is `scale * (level - zero) - minimum`. A format has a zero or minimums."""

    bits: int
    zero: int = 0
    two_level: bool = False
    """Scales and minimums are small integers, times an f16 for each superblock. Or else f16."""
    group_values: int = BLOCK_VALUES
    """How many weights share a scale."""


FORMATS = {
    "Q4_0": Format(4, zero=8),
    "Q4_1": Format(4),
    "Q4_K": Format(4, two_level=True),
    "Q5_0": Format(5, zero=16),
    "Q5_K": Format(5, two_level=True),
    "Q6_K": Format(6, zero=32, two_level=True, group_values=16),
    "Q8_0": Format(8, zero=128),
}


class Quantised(NamedTuple):
    """Each array has a row for each output."""

    format: str
    levels: Array
    factors: list[Array]
    """The groups' scales and, if the format has them, their minimums."""
    super_factors: list[Array]
    """In a two-level format, what each of those is multiplied by."""


def from_gguf(name: str, rows: Array) -> Quantised:
    """Rows of a GGUF tensor's bytes, with every value as it is stored."""
    size_bytes, parse = _PARSERS[name]
    levels, factors, super_factors = parse(np.asarray(rows).reshape(-1, size_bytes))

    def by_row(array: Array) -> Array:
        return array.reshape(len(rows), -1)

    return Quantised(name, by_row(levels), [*map(by_row, factors)], [*map(by_row, super_factors)])


_Parsed = tuple[Array, list[Array], list[Array]]


def _half(blocks: Array, at: int) -> Array:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view(np.float16)


def _fields(packed: Array, width: int, bits: int) -> Array:
    """Of each `width` bytes, the lowest `bits` of all, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = packed.reshape(len(packed), -1, 1, width) >> shifts & (2**bits - 1)
    return fields.reshape(len(packed), -1)


def _k_quant(blocks: Array, levels: Array) -> _Parsed:
    """Twelve bytes hold eight scales and eight minimums, of six bits each."""
    scales, minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    factors = [
        np.concatenate([first & 63, low | first >> 6 << 4], axis=1).view(np.int8)
        for first, low in ((scales, rest & 15), (minimums, rest >> 4))
    ]
    return levels, factors, [_half(blocks, 0), _half(blocks, 2)]


_PARSERS: dict[str, tuple[int, Callable[[Array], _Parsed]]] = {
    "Q4_0": (18, lambda b: (_fields(b[:, 2:], 16, 4), [_half(b, 0)], [])),
    "Q4_1": (20, lambda b: (_fields(b[:, 4:], 16, 4), [_half(b, 0), -_half(b, 2)], [])),
    "Q4_K": (144, lambda b: _k_quant(b, _fields(b[:, 16:], 32, 4))),
    "Q5_0": (
        22,
        lambda b: (_fields(b[:, 6:], 16, 4) | _fields(b[:, 2:6], 1, 1) << 4, [_half(b, 0)], []),
    ),
    "Q5_K": (
        176,
        lambda b: _k_quant(b, _fields(b[:, 48:], 32, 4) | _fields(b[:, 16:48], 32, 1) << 4),
    ),
    "Q6_K": (
        210,
        lambda b: (
            _fields(b[:, :128], 64, 4) | _fields(b[:, 128:192], 32, 2) << 4,
            [b[:, 192:208].view(np.int8)],
            [_half(b, 208)],
        ),
    ),
    "Q8_0": (34, lambda b: (b[:, 2:] ^ 128, [_half(b, 0)], [])),
}
