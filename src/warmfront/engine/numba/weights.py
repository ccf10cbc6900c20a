"""A checkpoint's weights, packed into squares in the order in which a pass reads them.

A matrix is a list of *panels*, each for 32 of its outputs, and a panel is a list of squares.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.compression import GROUP_VALUES, compress
from warmfront.engine.memory import reserve
from warmfront.engine.numba.squares import places
from warmfront.engine.numba.vectors import WIDTH
from warmfront.errors import InputError
from warmfront.models.architecture import DecoderConfig
from warmfront.models.checkpoint import Checkpoint, Tensor

PACKING_VERSION = 1
# A layer's matrices and gains. After the last layer come the head, the embeddings and one gain.
QKV, ATTENTION_OUT, GATE_UP, DOWN = range(4)
HEAD, EMBEDDINGS = range(2)
ATTENTION_NORM, FFN_NORM, QUERY_NORM, KEY_NORM = range(4)
OUTPUT_NORM = 0

_LAYER_MATRICES = (
    ("attn_q", "attn_k", "attn_v"),
    ("attn_output",),
    ("ffn_gate", "ffn_up"),
    ("ffn_down",),
)
_LAYER_GAINS = ("attn_norm", "ffn_norm", "attn_q_norm", "attn_k_norm")
_PIECE_ROWS = 512


class Matrix(NamedTuple):
    offset_bytes: int
    bits: int
    bias: int
    """The first of its chunks in `Weights.vectors`, or 0 if it has none."""


class Weights(NamedTuple):
    squares: NDArray[np.uint8]
    matrices: NDArray[np.int64]
    """The fields of a `Matrix`, by layer and role."""
    gains: NDArray[np.int64]
    """By layer and role, as `Matrix.bias`."""
    vectors: NDArray[np.float32]
    width: int
    epsilon: float


def write_weights(checkpoint: Checkpoint, folder: Path, bits: int | None, in_bf16: bool) -> None:
    """Without `bits`, each matrix is compressed about as much as its file has it."""
    layers = checkpoint.config.num_hidden_layers
    matrices = np.zeros((layers + 1, len(_LAYER_MATRICES), len(Matrix._fields)), np.int64)
    gains = np.zeros((layers + 1, len(_LAYER_GAINS)), np.int64)
    with (folder / "weights.bin").open("wb") as file:
        packer = _Packer(checkpoint, file, bits, in_bf16)
        for layer in range(layers):
            for role, names in enumerate(_LAYER_MATRICES):
                named = [f"blk.{layer}.{name}" for name in names]
                matrices[layer, role] = packer.matrix(named, in_turn=role == GATE_UP)
            gains[layer] = [packer.gain(f"blk.{layer}.{name}") for name in _LAYER_GAINS]
        matrices[layers, [HEAD, EMBEDDINGS]] = packer.matrix(["token_embd"], least_bits=8)
        if "output.weight" in checkpoint.tensors:
            matrices[layers, HEAD] = packer.matrix(["output"], least_bits=8)
        gains[layers, OUTPUT_NORM] = packer.gain("output_norm")
        size_bytes = file.tell()
    vectors = np.array(packer.chunks, np.float32)
    np.savez(
        folder / "tables.npz",
        matrices=matrices,
        gains=gains,
        vectors=vectors,
        size_bytes=size_bytes,
    )


def read_weights(folder: Path, config: DecoderConfig) -> Weights:
    # Not mapped from the file: decoding streams a fifth faster from huge pages.
    with np.load(folder / "tables.npz") as stored, (folder / "weights.bin").open("rb") as file:
        tables = dict(stored)
        squares = reserve(int(tables.pop("size_bytes")))
        if file.readinto(squares.data) < squares.size:
            raise InputError(f"{file.name} is cut short. Delete its folder, to convert again.")
    return Weights(squares, **tables, width=config.hidden_size, epsilon=config.rms_norm_eps)


class _Packer:
    def __init__(
        self, checkpoint: Checkpoint, file: BinaryIO, bits: int | None, in_bf16: bool
    ) -> None:
        self._tensors, self._biases, self._file = checkpoint.tensors, checkpoint.biases, file
        self._bits, self._in_bf16 = bits, in_bf16
        self.chunks: list[Tensor] = [np.zeros(WIDTH)]

    def gain(self, name: str) -> int:
        tensor = self._tensors.get(f"{name}.weight")
        return self._vector(_padded(tensor.read())) if tensor else 0

    def matrix(self, names: list[str], least_bits: int = 4, in_turn: bool = False) -> Matrix:
        """Several layers as one: side by side, or a panel of each in turn."""

        def joined(parts: list[Tensor]) -> Tensor:
            panels = [each.reshape(-1, WIDTH, *each.shape[1:]) for each in map(_padded, parts)]
            if len({each.dtype for each in panels}) > 1:
                panels = [each.astype(np.float32) for each in panels]
            return np.concatenate(panels, axis=int(in_turn)).reshape(-1, *panels[0].shape[2:])

        tensors = [self._tensors[f"{name}.weight"] for name in names]
        bits = max(self._bits or max(tensor.bits for tensor in tensors), least_bits)
        weights, offset_bytes = joined([tensor.read() for tensor in tensors]), self._file.tell()
        for piece in self._pieces(weights, bits):
            self._file.write(piece.tobytes())
        biases = self._biases(names)
        return Matrix(offset_bytes, bits, self._vector(joined(biases)) if biases else 0)

    def _vector(self, values: Tensor) -> int:
        self.chunks += list(values.astype(np.float32).reshape(-1, WIDTH))
        return len(self.chunks) - values.size // WIDTH

    def _pieces(self, weights: Tensor, bits: int) -> Iterator[Tensor]:
        for start in range(0, len(weights), _PIECE_ROWS):
            rows = weights[start : start + _PIECE_ROWS]
            yield self._rounded(rows) if bits == 16 else _compressed(rows, bits)

    def _rounded(self, rows: Tensor) -> Tensor:
        with np.errstate(over="ignore"):
            rounded = rows.astype("bfloat16" if self._in_bf16 else np.float16, copy=False)
        if not self._in_bf16 and np.isinf(rounded).any():
            raise InputError("This model has weights beyond f16's range. Add --engine openvino.")
        squares = _squares(rounded.view(np.uint16).reshape(len(rows), -1, WIDTH))
        return squares.take(places(self._in_bf16).argsort(axis=None), axis=-1)


def _compressed(rows: Tensor, bits: int) -> Tensor:
    levels, zeros, scales = compress(rows, bits, GROUP_VALUES)
    if bits == 4:
        levels = levels[..., ::2] | levels[..., 1::2] << 4
    return np.concatenate([_squares(each).view(np.uint8) for each in (levels, scales, zeros)], -1)


def _squares(groups: Tensor) -> Tensor:
    """From (output, chunk, depth) to (panel, chunk, depth and column)."""
    panels = groups.reshape(-1, WIDTH, *groups.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(panels).reshape(*panels.shape[:2], -1)


def _padded(tensor: Tensor) -> Tensor:
    padding = [(0, -size % WIDTH) for size in tensor.shape]
    return np.pad(tensor, padding) if any(after for _, after in padding) else tensor
