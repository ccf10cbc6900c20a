"""Take apart, and put together, the bytes in which llama.cpp saves a sequence.

llama.cpp can only save and load a sequence whole. Seen as planes of rows, one row a token, it can
be kept in pages that many states share. The format is learned from a sample as the engine starts,
and a model whose sample does not survive the round trip is refused.

    preamble
    for each cache (a model with sliding windows has two):
        stream count; for each stream: its token count, and unless that is zero:
            for each plane (cell records, each layer's keys, each layer's values): header, rows
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warmfront.engine.memory import Bytes, PlaneShape

SAMPLE_TOKENS = 2
_PREAMBLE_BYTES = 8


class Rows(NamedTuple):
    """One plane's part of a saved sequence."""

    start: int
    """The position of the first token. A sliding window leaves out those it no longer sees."""
    data: Bytes


class _SavedPlane(NamedTuple):
    header: bytes
    shape: PlaneShape

    def __repr__(self) -> str:
        """The engine's fingerprint digests this text, so any change to it voids the disk tier."""
        shape = f"PlaneShape(lanes={self.shape.lanes}, token_bytes={self.shape.token_bytes})"
        return f"_Part(header={self.header!r}, shape={shape})"


@dataclass(frozen=True)
class StateFormat:
    preamble: bytes
    streams: int
    caches: list[list[_SavedPlane]]

    @property
    def shapes(self) -> list[PlaneShape]:
        return [plane.shape for cache in self.caches for plane in cache]

    def split(self, saved: Bytes) -> Iterator[Rows]:
        """Views of each plane in a saved sequence that is not empty."""
        at = _PREAMBLE_BYTES
        for cache in self.caches:
            at += 4
            for _ in range(self.streams):
                (tokens,) = struct.unpack_from("<I", saved.data, at)
                at += 4
                if not tokens:
                    continue
                (start,) = struct.unpack_from("<i", saved.data, at)
                for header, shape in cache:
                    first = at + len(header)
                    at = first + shape.lanes * shape.token_bytes * tokens
                    yield Rows(start, saved[first:at].reshape(shape.lanes, -1))

    def frame(self, tokens: int) -> Bytes:
        """A saved sequence of so many tokens, with its rows left for the caller to fill."""
        counts = struct.pack("<II", self.streams, tokens)
        pieces: list[tuple[bytes, int]] = [(self.preamble, 0)]
        for cache in self.caches:
            pieces.append((counts, 0))
            pieces += [(header, lanes * size * tokens) for header, (lanes, size) in cache]
            pieces.append((bytes(4 * (self.streams - 1)), 0))
        saved = np.empty(sum(len(header) + gap for header, gap in pieces), np.uint8)
        at = 0
        for header, gap in pieces:
            saved.data[at : at + len(header)] = header
            at += len(header) + gap
        return saved


def learn_format(sample: bytes) -> StateFormat | None:
    """The format of sequence zero holding token zero `SAMPLE_TOKENS` times, if it is as above."""
    try:
        (streams,) = struct.unpack_from("<I", sample, _PREAMBLE_BYTES)
        caches, at = [], _PREAMBLE_BYTES
        while at < len(sample):
            planes, at = _learn_cache(sample, at + 8)
            caches.append(planes)
            at += 4 * (streams - 1)
        learned = StateFormat(sample[:_PREAMBLE_BYTES], streams, caches)
        return learned if at == len(sample) and _round_trip(learned, sample) == sample else None
    except (struct.error, ValueError):
        return None


def _learn_cache(sample: bytes, at: int) -> tuple[list[_SavedPlane], int]:
    # A cell's record starts with its position and a count of one. Its length varies by model.
    record_bytes = sample.index(struct.pack("<iI", 1, 1), at + 12, at + 64) - at
    planes = [_SavedPlane(b"", PlaneShape(1, record_bytes))]
    at += SAMPLE_TOKENS * record_bytes
    transposed, layers = struct.unpack_from("<II", sample, at)
    header_start, at = at, at + 16
    # With latent attention there are keys alone, and the cache ends after them.
    while len(planes) <= 2 * layers and any(sample[at : at + 12]):
        if transposed and len(planes) > layers:
            _, token_bytes, lanes = struct.unpack_from("<iII", sample, at)
        else:
            (_, token_bytes), lanes = struct.unpack_from("<iQ", sample, at), 1
        planes.append(_SavedPlane(sample[header_start : at + 12], PlaneShape(lanes, token_bytes)))
        header_start = at = at + 12 + lanes * token_bytes * SAMPLE_TOKENS
    return planes, at


def _round_trip(learned: StateFormat, sample: bytes) -> bytes:
    rebuilt = learned.frame(SAMPLE_TOKENS)
    sources = learned.split(np.frombuffer(sample, np.uint8))
    for target, source in zip(learned.split(rebuilt), sources, strict=True):
        target.data[:] = source.data
    return rebuilt.tobytes()
