"""Read a GGUF file's metadata and find its tensors.

The `gguf` package's own reader makes several arrays per string, and takes many seconds over a
vocabulary. This runs at every start.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType, dequantize
from numpy.typing import NDArray

from warmfront.errors import InputError

# The struct codes of the scalar types, by type number. Strings (8) and arrays (9) have none.
_SCALAR_CODES = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_FLOAT_TYPES: dict[int, Any] = {
    GGMLQuantizationType.F32: np.float32,
    GGMLQuantizationType.F16: np.float16,
    GGMLQuantizationType.BF16: ml_dtypes.bfloat16,
}
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufTensor:
    """Where a tensor lies, and how it is encoded."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    kind: int

    @property
    def bits(self) -> int:
        """The first of 4, 8 and 16 that holds its values. Scales add up to one bit to each."""
        values, size_bytes = GGML_QUANT_SIZES.get(self.kind, (1, 2))  # type: ignore[call-overload]
        return next((bits for bits in (4, 8) if 8 * size_bytes <= (bits + 1) * values), 16)

    @property
    def format(self) -> str:
        return next((kind.name for kind in GGMLQuantizationType if kind == self.kind), "")

    def read(self) -> NDArray[Any]:
        """Its values, in their stored type, or in 16-bit floats if they are quantised."""
        rows, kind = self.read_stored(), GGMLQuantizationType(self.kind)
        if kind in _FLOAT_TYPES:
            return np.ndarray(self.shape, _FLOAT_TYPES[kind], rows)
        with self._reading():
            return dequantize(rows, kind).astype(np.float16)

    def read_stored(self) -> NDArray[np.uint8]:
        """The bytes of each row."""
        with self._reading():
            group_values, group_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(self.kind)]
            size_bytes = math.prod(self.shape) // group_values * group_bytes
            data = np.memmap(self.path, np.uint8, "r", self.offset, (size_bytes,))
            return data.reshape(*self.shape[:-1], -1)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, NotImplementedError) as error:
            raise InputError(
                f"Cannot read the weights in {self.path}: {error}. If the file is incomplete, "
                "download it again; if its quantisation is new, add `--engine llama-cpp`."
            ) from error


@dataclass(frozen=True)
class GgufFile:
    """The metadata of a model, and the tensors of all its parts."""

    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]


def gguf_parts(path: Path) -> list[Path]:
    """All files of a model. A large one is split, and is named by its first part."""
    if not (match := _FIRST_PART.fullmatch(path.name)):
        return [path]
    numbers = range(1, int(match[2]) + 1)
    return [path.with_name(f"{match[1]}-{number:05}-of-{match[2]}.gguf") for number in numbers]


def architecture_in(start: bytes) -> str | None:
    """The architecture that a file's first bytes name. By custom it is the first field."""
    field = re.search(rb"general\.architecture\x08\0{3}(.)\0{7}", start, re.DOTALL)
    return start[field.end() :][: ord(field[1])].decode(errors="replace") if field else None


def read_gguf(path: Path) -> GgufFile:
    parts = [_read_part(part) for part in gguf_parts(path)]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile(parts[0].metadata, tensors)


def _read_part(path: Path) -> GgufFile:
    try:
        with path.open("rb") as file:
            if file.read(8) not in (b"GGUF\2\0\0\0", b"GGUF\3\0\0\0"):
                raise InputError(
                    f"{path} is not a GGUF file of version 2 or 3. Name a GGUF file, or the "
                    "folder that holds config.json and the safetensors files."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(data).parse(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (struct.error, ArithmeticError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged or incomplete. Download it again.") from error


class _Header:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._offset = 8

    def parse(self, path: Path) -> GgufFile:
        tensor_count, field_count = self._numbers("QQ")
        metadata = {self._string(): self._value(*self._numbers("I")) for _ in range(field_count)}
        places = {self._string(): self._place() for _ in range(tensor_count)}
        start = self._offset + -self._offset % metadata.get("general.alignment", 32)
        tensors = {
            name: GgufTensor(path, start + offset, shape, kind)
            for name, (shape, kind, offset) in places.items()
        }
        return GgufFile(metadata, tensors)

    def _place(self) -> tuple[tuple[int, ...], int, int]:
        (rank,) = self._numbers("I")
        *sizes, kind, offset = self._numbers(f"{rank}QIQ")
        return tuple(reversed(sizes)), kind, offset

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{codes}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{codes}")
        return values

    def _string(self) -> str:
        start = self._offset + 8
        self._offset = start + struct.unpack_from("<Q", self._data, self._offset)[0]
        return self._data[start : self._offset].decode(errors="replace")

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind != GGUFValueType.ARRAY:
            return self._numbers(_SCALAR_CODES[kind])[0]
        kind, count = self._numbers("IQ")
        if kind in _SCALAR_CODES:
            return list(self._numbers(f"{count}{_SCALAR_CODES[kind]}"))
        return [self._value(kind) for _ in range(count)]
