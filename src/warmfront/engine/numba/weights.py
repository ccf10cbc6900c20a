"""A checkpoint's weights, packed into blocks in the order in which a pass reads them.

A matrix is a list of *panels*, each for 32 of its outputs, and a panel is a list of blocks.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.blocks import places
from warmfront.engine.numba.integer_blocks import FLOATS, pack
from warmfront.engine.numba.rounding import format_for, quantise
from warmfront.engine.numba.vectors import WIDTH
from warmfront.engine.page_memory import reserve
from warmfront.errors import InputError
from warmfront.models.architecture import DecoderConfig
from warmfront.models.checkpoint import Checkpoint, Tensor
from warmfront.models.quantised import FORMATS, from_gguf

PACKING_VERSION = 2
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
_ROWS_AT_ONCE = 64


class Matrix(NamedTuple):
    first_panel: int
    bias: int
    """The first of its vectors in `Weights.vectors`, or 0 if it has none."""


class Weights(NamedTuple):
    blocks: NDArray[np.uint8]
    panels: NDArray[np.int64]
    """Each one's offset in `blocks`, and its format."""
    matrices: NDArray[np.int64]
    """The fields of a `Matrix`, by layer and role."""
    gains: NDArray[np.int64]
    """By layer and role, as `Matrix.bias`."""
    vectors: NDArray[np.float32]
    width: int
    epsilon: float


def write_weights(checkpoint: Checkpoint, folder: Path, bits: int | None, in_bf16: bool) -> None:
    """Without `bits`, a matrix stays as its file has it."""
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
        matrices[layers, [HEAD, EMBEDDINGS]] = packer.matrix(["token_embd"])
        if "output.weight" in checkpoint.tensors:
            matrices[layers, HEAD] = packer.matrix(["output"])
        gains[layers, OUTPUT_NORM] = packer.gain("output_norm")
        size_bytes = file.tell()
    vectors = np.array(packer.vectors, np.float32)
    np.savez(
        folder / "tables.npz",
        panels=np.array(packer.panels, np.int64),
        matrices=matrices,
        gains=gains,
        vectors=vectors,
        size_bytes=size_bytes,
    )


def read_weights(folder: Path, config: DecoderConfig) -> Weights:
    # Not mapped from the file: decoding streams a fifth faster from huge pages.
    with np.load(folder / "tables.npz") as stored, (folder / "weights.bin").open("rb") as file:
        tables = dict(stored)
        blocks = reserve(int(tables.pop("size_bytes")))
        if file.readinto(blocks.data) < blocks.size:
            raise InputError(f"{file.name} is cut short. Delete its folder, to convert again.")
    return Weights(blocks, **tables, width=config.hidden_size, epsilon=config.rms_norm_eps)


class _Packer:
    def __init__(
        self, checkpoint: Checkpoint, file: BinaryIO, bits: int | None, in_bf16: bool
    ) -> None:
        self._tensors, self._biases, self._file = checkpoint.tensors, checkpoint.biases, file
        self._bits, self._in_bf16 = bits, in_bf16
        self._layers = checkpoint.config.num_hidden_layers
        self.panels: list[tuple[int, int]] = []
        self.vectors: list[Tensor] = [np.zeros(WIDTH)]

    def gain(self, name: str) -> int:
        tensor = self._tensors.get(f"{name}.weight")
        return self._vector(_padded(tensor.read())) if tensor else 0

    def matrix(self, names: list[str], in_turn: bool = False) -> Matrix:
        """Several layers as one: side by side, or a panel of each in turn."""
        first, parts = len(self.panels), [self._panels(name) for name in names]
        for form, panel in chain.from_iterable(zip(*parts, strict=True) if in_turn else parts):
            self.panels.append((self._file.tell(), form))
            self._file.write(panel.tobytes())
        biases = [_padded(each).reshape(-1, WIDTH) for each in self._biases(names)]
        return Matrix(first, self._vector(np.concatenate(biases, int(in_turn))) if biases else 0)

    def _vector(self, values: Tensor) -> int:
        self.vectors += list(values.astype(np.float32).reshape(-1, WIDTH))
        return len(self.vectors) - values.size // WIDTH

    def _panels(self, name: str) -> Iterator[tuple[int, Tensor]]:
        tensor = self._tensors[f"{name}.weight"]
        bits = self._bits or tensor.bits
        # Rounding again gains nothing from what has no more bits, or is in Q4_K_M's mixture.
        kept = tensor.format in FORMATS and self._bits != 16
        kept = kept and not (self._bits == 4 and tensor.format == "Q8_0")
        form = tensor.format if kept else format_for(name, bits, tensor.shape[1], self._layers)
        weights = tensor.read_stored() if kept and tensor.read_stored else tensor.read()
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            rows = weights[start : start + _ROWS_AT_ONCE]
            if not kept and bits == 16:
                yield from ((FLOATS, panel) for panel in self._rounded(_padded(rows)))
                continue
            panels = pack(from_gguf(form, rows) if kept else quantise(_padded(rows), form))
            yield from ((list(FORMATS).index(form), panel) for panel in panels)

    def _rounded(self, rows: Tensor) -> Tensor:
        with np.errstate(over="ignore"):
            rounded = rows.astype("bfloat16" if self._in_bf16 else np.float16, copy=False)
        if not self._in_bf16 and np.isinf(rounded).any():
            raise InputError("This model has weights beyond f16's range. Add --engine openvino.")
        blocks = _blocks(rounded.view(np.uint16).reshape(len(rows), -1, WIDTH))
        return blocks.take(places(self._in_bf16).argsort(axis=None), axis=-1)


def _blocks(groups: Tensor) -> Tensor:
    """From (output, vector, depth) to (panel, vector, depth and column)."""
    panels = groups.reshape(-1, WIDTH, *groups.shape[1:]).transpose(0, 2, 3, 1)
    return np.ascontiguousarray(panels).reshape(*panels.shape[:2], -1)


def _padded(tensor: Tensor) -> Tensor:
    padding = [(0, -size % WIDTH) for size in tensor.shape]
    return np.pad(tensor, padding) if any(after for _, after in padding) else tensor
