"""Weights rounded to 8 or 4 bits."""

from typing import NamedTuple

import numpy as np

from warmfront.models.checkpoint import Checkpoint, Tensor

GROUP_VALUES = 32  # As in GGUF files, so that their groups keep their own scales.
_SMALLEST_SCALE = 2.0**-20


class Compressed(NamedTuple):
    """Each weight is (level - zero) * scale. The shapes are (rows, groups, values or one)."""

    levels: Tensor
    zeros: Tensor
    scales: Tensor


def compress(weights: Tensor, bits: int, size: int) -> Compressed:
    """Round each group of `size` weights to evenly spaced levels between its extremes."""
    groups = weights.astype(np.float32).reshape(len(weights), -1, size)
    low, top = groups.min(-1, keepdims=True), 2**bits - 1
    span = groups.max(-1, keepdims=True) - low
    steps = np.full_like(span, top)
    if bits == 4:
        # Weights from a quantised file lie on levels already, though not always on all sixteen.
        gaps = np.diff(np.sort(groups))
        gap = np.where(gaps > 0, gaps, np.inf).min(-1, keepdims=True)
        used = np.clip(np.rint(span / gap), 1, top)
        steps = used * (top // used)
    scales = np.maximum(span / steps, np.maximum(np.abs(low) / 256, _SMALLEST_SCALE)).astype(
        np.float16
    )
    zeros = (-low / scales).astype(np.float16)
    return Compressed(np.rint(groups / scales + zeros).clip(0, top).astype(np.uint8), zeros, scales)


def compression_tag(checkpoint: Checkpoint, bits: int | None) -> list[object]:
    """What sets compressed weights apart in a digest. Those of 16 bits add nothing to it."""
    if bits is None:
        return ["as stored"] * any(tensor.bits < 16 for tensor in checkpoint.tensors.values())
    return [bits] if bits < 16 else []
