"""How quantised weights and activations lie in memory.

A block of weights has 32 depths for 32 outputs, in *lines* of 128 bytes. A line has four bytes for
each output, which is what one lane of an integer dot product takes. At 8 bits, line n holds depths
4n to 4n + 3. With fewer bits, four lines hold the low four bits of two such quads each, and one or
two more lines the high bits. Each group's scales follow, and then any minimums. In a two-level
format, every eight blocks come after a header, with the f16 that those are multiplied by.
"""

import numpy as np

from warmfront.engine.numba.vectors import WIDTH
from warmfront.models.checkpoint import Tensor
from warmfront.models.quantised import FORMATS, SUPERBLOCK_BLOCKS, Format, Quantised

FLOATS = -1
"""Stands for 16-bit weights, where a number stands for one of `FORMATS`."""
QUAD = 4
QUADS, LINE_BYTES = WIDTH // QUAD, WIDTH * QUAD

ACTIVATION = np.dtype(
    [
        ("levels", np.int8, WIDTH),
        ("scale", np.float32),
        ("negated_total", np.float32),
        ("negated_sum", np.int32),
        ("negated_first_sum", np.int32),
    ]
)
"""32 of a row's values. The sums, of all levels and of the first 16, are for a format's zero, and
the total of the values is for its minimums."""
INTEGER_TILE_ROWS = 48
"""So many rows' sums stay in a core's first cache while the weights go by."""


def factor_count(form: Format) -> int:
    return 1 if form.zero else 2


def header_bytes(form: Format) -> int:
    return 2 * WIDTH * factor_count(form) if form.two_level else 0


def factor_bytes(form: Format) -> int:
    """Of one group's scales, or minimums, for all outputs."""
    return WIDTH if form.two_level else 2 * WIDTH


def integer_block_bytes(form: Format) -> int:
    factors = factor_count(form) * WIDTH // form.group_values
    return form.bits * LINE_BYTES + factors * factor_bytes(form)


def pack(weights: Quantised) -> Tensor:
    """The bytes of each panel. Missing outputs of the last one are zeros."""
    form, blocks = FORMATS[weights.format], weights.levels.shape[1] // WIDTH

    def by_panel(rows: Tensor, *shape: int) -> Tensor:
        """The axes become: panel, `shape` but its last, output, and the last."""
        padded = np.pad(rows, [(0, -len(rows) % WIDTH), (0, 0)])
        return np.ascontiguousarray(np.moveaxis(padded.reshape(-1, WIDTH, *shape), 1, -2))

    def joined(parts: list[Tensor]) -> Tensor:
        return np.concatenate([x.view(np.uint8).reshape(*x.shape[:2], -1) for x in parts], -1)

    quads = by_panel(weights.levels, blocks, QUADS, QUAD)
    planes = [quads] if form.bits == 8 else [_plane(quads & 15, 4)]
    if 4 < form.bits < 8:
        planes.append(_plane(quads >> 4, form.bits - 4))
    groups = WIDTH // form.group_values
    packed = joined([*planes, *(by_panel(each, blocks, groups, 1) for each in weights.factors)])
    if not form.two_level:
        return packed.reshape(len(packed), -1)
    headers = joined([by_panel(each, each.shape[1], 1) for each in weights.super_factors])
    parts = []
    for number, first in enumerate(range(0, blocks, SUPERBLOCK_BLOCKS)):
        superblock = packed[:, first : first + SUPERBLOCK_BLOCKS]
        parts += [headers[:, number], superblock.reshape(len(packed), -1)]
    return np.concatenate(parts, axis=1)


def integer_identity() -> Tensor:
    """Activations whose product with a block is that block's weights."""
    rows = np.zeros(WIDTH, ACTIVATION)
    rows["levels"], rows["scale"] = np.eye(WIDTH), 1
    rows["negated_total"] = rows["negated_sum"] = rows["negated_first_sum"][: WIDTH // 2] = -1
    return rows.view(np.uint8).reshape(1, WIDTH, -1)


def _plane(quads: Tensor, bits: int) -> Tensor:
    each = 8 // bits
    return sum((quads[:, :, n::each] << n * bits for n in range(1, each)), quads[:, :, ::each])
