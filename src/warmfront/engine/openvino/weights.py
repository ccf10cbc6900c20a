"""Weights as constants of the graph: as they are stored, or compressed to 8 or 4 bits."""

from typing import Any

import numpy as np

from warmfront.engine.compression import GROUP_VALUES, compress
from warmfront.engine.openvino.runtime import ops, ov
from warmfront.models.checkpoint import Tensor

_TYPES = {"float32": ov.Type.f32, "float16": ov.Type.f16, "bfloat16": ov.Type.bf16}
_PIECE_ROWS = 512


def constant(weights: Tensor, bits: int = 16) -> Any:
    """A matrix. The plugin widens it, or not, to suit the CPU."""
    if bits >= 16:
        stored = _stored(weights, _TYPES[weights.dtype.name], weights.shape)
        return stored if weights.dtype == np.float32 else ops.convert(stored, ov.Type.f32)
    if weights.shape[1] % GROUP_VALUES:
        bits = 8
    size = GROUP_VALUES if bits == 4 else weights.shape[1]
    pieces = [
        compress(weights[at : at + _PIECE_ROWS], bits, size)
        for at in range(0, len(weights), _PIECE_ROWS)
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


def _stored(data: Tensor, element_type: Any, shape: tuple[int, ...]) -> Any:
    tensor = ov.Tensor(element_type, shape)
    tensor.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(data).view(np.uint8).ravel()
    return ops.constant(tensor, shared_memory=True)
