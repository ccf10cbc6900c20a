"""Weights as constants of the graph: as they are stored, or compressed to 8 or 4 bits."""

from typing import Any, NamedTuple

import numpy as np

from warmfront.engine.openvino.runtime import ops, ov
from warmfront.models.checkpoint import Tensor

_TYPES = {"float32": ov.Type.f32, "float16": ov.Type.f16, "bfloat16": ov.Type.bf16}
_GROUP_VALUES = 32  # As in GGUF files, so that their groups keep their own scales.
_PIECE_ROWS = 512
_SMALLEST_SCALE = 2.0**-20


class Compressed(NamedTuple):
    """Each weight is (level - zero) * scale. The shapes are (rows, groups, values or one)."""

    levels: Tensor
    zeros: Tensor
    scales: Tensor


def constant(weights: Tensor, bits: int = 16) -> Any:
    """A matrix. The plugin widens it, or not, to suit the CPU."""
    if bits >= 16:
        stored = _stored(weights, _TYPES[weights.dtype.name], weights.shape)
        return stored if weights.dtype == np.float32 else ops.convert(stored, ov.Type.f32)
    if weights.shape[1] % _GROUP_VALUES:
        bits = 8
    pieces = [
        compress(weights[at : at + _PIECE_ROWS], bits) for at in range(0, len(weights), _PIECE_ROWS)
    ]
    levels, zeros, scales = map(np.concatenate, zip(*pieces, strict=True))
    if levels.shape[1] == 1:
        levels, zeros, scales = levels[:, 0], zeros[:, 0], scales[:, 0]
    packed = levels if bits == 8 else levels[..., ::2] | levels[..., 1::2] << 4
    # Spelled exactly as the pattern that the plugin computes on without widening it first.
    stored = _stored(packed, ov.Type.u8 if bits == 8 else ov.Type.u4, levels.shape)
    values = ops.subtract(ops.convert(stored, ov.Type.f16), ops.constant(zeros))
    values = ops.multiply(values, ops.constant(scales))
    if levels.ndim == 3:
        values = ops.reshape(values, weights.shape, special_zero=False)
    return ops.convert(values, ov.Type.f32)


def compress(weights: Tensor, bits: int) -> Compressed:
    """Round each row, or at 4 bits each group, to evenly spaced levels between its extremes."""
    size = _GROUP_VALUES if bits == 4 else weights.shape[1]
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


def _stored(data: Tensor, element_type: Any, shape: tuple[int, ...]) -> Any:
    tensor = ov.Tensor(element_type, shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(data).view(np.uint8).ravel()
    return ops.constant(tensor, shared_memory=True)
