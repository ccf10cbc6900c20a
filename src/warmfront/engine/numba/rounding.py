"""Weights rounded to a block format, for `--weights 8` and `4`."""

import numpy as np

from warmfront.models.checkpoint import Tensor
from warmfront.models.quantised import (
    BLOCK_VALUES,
    FORMATS,
    SUPERBLOCK_BLOCKS,
    Format,
    Quantised,
)

# How many levels more or fewer than there are a group's range is tried on.
_STRETCHES = (0.0, -0.6, -0.3, 0.3, 0.6, 0.9)


def format_for(tensor: str, bits: int, width: int, layers: int) -> str:
    """At 4 bits this is Q4_K_M's mixture, which gives more to the weights that matter most."""
    if bits == 8:
        return "Q8_0"
    *place, role = tensor.split(".")
    # A last superblock that is short marks a small model, and those lose most.
    small = width % (BLOCK_VALUES * SUPERBLOCK_BLOCKS) > 0
    if not place or (role in ("attn_v", "ffn_down") and _is_sensitive(int(place[1]), layers)):
        return "Q8_0" if small else "Q6_K"
    return "Q5_K" if small else "Q4_K"


def quantise(rows: Tensor, name: str) -> Quantised:
    """The rows' length is a multiple of 32."""
    form = FORMATS[name]
    groups = rows.astype(np.float32).reshape(len(rows), -1, form.group_values)
    if form.two_level:
        stored = [_in_two_levels(each, form) for each in _fitted(groups, form)]
        factors, super_factors, exact = map(list, zip(*stored, strict=True))
    else:
        factors, super_factors = [(np.abs(groups).max(-1) / (form.zero - 1)).astype("f2")], []
        exact = [factors[0].astype(np.float32)]
    levels = _levels(groups, form, *exact).astype(np.uint8)
    return Quantised(name, levels.reshape(rows.shape), factors, super_factors)


def _is_sensitive(layer: int, layers: int) -> bool:
    return not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    result: Tensor = np.divide(above, below, out=np.zeros_like(above), where=below != 0)
    return result


def _levels(groups: Tensor, form: Format, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    shifted = groups if minimums is None else groups + minimums[..., None]
    levels: Tensor = np.rint(shifted * _ratio(np.ones_like(scales), scales)[..., None] + form.zero)
    return levels.clip(0, 2**form.bits - 1)


def _fitted(groups: Tensor, form: Format) -> Tensor:
    """The scales, and any minimums, with the least squared error. Large weights count more."""

    def dot(first: Tensor, second: Tensor) -> Tensor:
        products: Tensor = np.einsum("...i,...i", first, second)
        return products

    weights = np.abs(groups) + np.sqrt(dot(groups, groups) / form.group_values)[..., None]
    total, mean = weights.sum(-1), dot(weights, groups)
    low, high = groups.min(-1), groups.max(-1)
    fits, gains = [], []
    for stretch in _STRETCHES:
        if form.zero:
            tried = [np.where(-low > high, low, high) / -(form.zero + stretch)]
        else:
            tried = [(high - low) / (2**form.bits - 1 + stretch), -low]
        levels = _levels(groups, form, *tried) - form.zero
        weighted = weights * levels
        squares, cross = dot(weighted, levels), dot(weighted, groups)
        if form.zero:
            fits.append([scales := _ratio(cross, squares)])
        else:
            level = _ratio(weighted.sum(-1), total)
            cross, squares = cross - level * mean, squares - level * level * total
            scales = _ratio(cross, np.where(squares > 1e-3 * total, squares, 0))
            fits.append([scales, scales * level - _ratio(mean, total)])
        gains.append(scales * cross)
    return np.take_along_axis(np.array(fits), np.argmax(gains, 0)[None, None], 0)[0]  # type: ignore[no-any-return]


def _in_two_levels(factors: Tensor, form: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes, an f16 for each superblock, and their products."""
    each = SUPERBLOCK_BLOCKS * BLOCK_VALUES // form.group_values
    largest = np.maximum.reduceat(np.abs(factors), np.arange(0, factors.shape[1], each), axis=1)
    # Rounded up, since small ones have few digits in f16.
    steps = np.nextafter((largest / 127).astype(np.float16), np.float16(np.inf))
    spread = steps.astype(np.float32).repeat(each, axis=1)[:, : factors.shape[1]]
    small = np.rint(factors / spread).astype(np.int8)
    return small, steps, small * spread
