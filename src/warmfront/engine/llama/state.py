"""Take apart, and put together, the bytes in which llama.cpp saves a sequence.

llama.cpp can only save and load a sequence whole. Seen as planes of rows, one row a token, it can
be kept in pages that many states share. The format is learned from a sample as the engine starts,
and a model whose sample does not survive the round trip is refused.

    preamble
    for each cache (a model with sliding windows has two):
        stream count; for each stream: its token count, and unless that is zero:
            for each plane (cell records, each layer's keys, each layer's values): header, rows
    among them, in a model that has one, the recurrent state: a fixed number of bytes
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from warmfront.engine.page_memory import Bytes, PlaneShape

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
    recurrent_bytes: int = 0
    recurrent_place: int = 0
    """How many caches come before the recurrent state."""

    @property
    def shapes(self) -> list[PlaneShape]:
        return [plane.shape for cache in self.caches for plane in cache if plane.shape.lanes]

    def split(self, saved: Bytes) -> Iterator[Rows]:
        """Views of each plane in a saved sequence that is not empty."""
        at = _PREAMBLE_BYTES
        for index, cache in enumerate(self.caches):
            at += 4 + self.recurrent_bytes * (index == self.recurrent_place)
            for _ in range(self.streams):
                (tokens,) = struct.unpack_from("<I", saved.data, at)
                at += 4
                if not tokens:
                    continue
                (start,) = struct.unpack_from("<i", saved.data, at)
                for header, shape in cache:
                    first = at + len(header)
                    at = first + shape.lanes * shape.token_bytes * tokens
                    if shape.lanes:
                        yield Rows(start, saved[first:at].reshape(shape.lanes, -1))

    def frame(self, tokens: int, recurrent: Bytes | None = None) -> Bytes:
        """A saved sequence of so many tokens, with its rows left for the caller to fill."""
        counts, no_more = struct.pack("<II", self.streams, tokens), bytes(4 * (self.streams - 1))
        sections: list[list[tuple[bytes | memoryview, int]]] = [
            [
                (counts, 0),
                *((header, lanes * size * tokens) for header, (lanes, size) in cache),
                (no_more, 0),
            ]
            for cache in self.caches
        ]
        if recurrent is not None:
            sections.insert(self.recurrent_place, [(recurrent.data, 0)])
        pieces = [(self.preamble, 0), *chain.from_iterable(sections)]
        saved = np.empty(sum(len(header) + gap for header, gap in pieces), np.uint8)
        at = 0
        for header, gap in pieces:
            saved.data[at : at + len(header)] = header
            at += len(header) + gap
        return saved

    def frame_partial(self, recurrent: Bytes) -> Bytes:
        """A partial save of a model without windows."""
        return np.concatenate([np.frombuffer(self.preamble, np.uint8), recurrent])


def learn_format(sample: bytes, partial: bytes | None = None) -> StateFormat | None:
    """The format of sequence zero holding token zero `SAMPLE_TOKENS` times, if it is as above.

    `partial` is the partial save of a recurrent model, which ends with the recurrent state.
    """
    if partial is None:
        return _learn(sample, b"")
    # One cell, at the last position. A window's records, which come first, can look the same.
    starts = re.finditer(re.escape(struct.pack("<IiI", 1, SAMPLE_TOKENS - 1, 0)), partial)
    return next(filter(None, (_learn(sample, partial[each.start() :]) for each in starts)), None)


def _learn(sample: bytes, recurrent: bytes) -> StateFormat | None:
    try:
        (streams,) = struct.unpack_from("<I", sample, _PREAMBLE_BYTES)
        caches: list[list[_SavedPlane]] = []
        at, place = _PREAMBLE_BYTES, 0
        end = sample.index(recurrent) if recurrent else len(sample)
        while at < len(sample):
            if at == end:
                at, place, end = at + len(recurrent), len(caches), len(sample)
                continue
            planes, at = _learn_cache(sample[:end], at + 8)
            caches.append(planes)
            at += 4 * (streams - 1)
        learned = StateFormat(sample[:_PREAMBLE_BYTES], streams, caches, len(recurrent), place)
        whole = at == len(sample) and _round_trip(learned, sample, recurrent) == sample
    except (struct.error, ValueError):
        return None
    return learned if whole else None


def _learn_cache(sample: bytes, at: int) -> tuple[list[_SavedPlane], int]:
    # A cell's record starts with its position and a count of one. Its length varies by model.
    record_bytes = sample.index(struct.pack("<iI", 1, 1), at + 12, at + 64) - at
    planes = [_SavedPlane(b"", PlaneShape(1, record_bytes))]
    at += SAMPLE_TOKENS * record_bytes
    transposed, layers = struct.unpack_from("<II", sample, at)
    header_start, at = at, at + 16
    if not layers:  # A hybrid whose every attention layer has a window.
        planes.append(_SavedPlane(sample[header_start:at], PlaneShape(0, 0)))
    # With latent attention there are keys alone, and the cache ends after them.
    while len(planes) <= 2 * layers and any(sample[at : at + 12]):
        if transposed and len(planes) > layers:
            _, token_bytes, lanes = struct.unpack_from("<iII", sample, at)
        else:
            (_, token_bytes), lanes = struct.unpack_from("<iQ", sample, at), 1
        planes.append(_SavedPlane(sample[header_start : at + 12], PlaneShape(lanes, token_bytes)))
        header_start = at = at + 12 + lanes * token_bytes * SAMPLE_TOKENS
    return planes, at


def _round_trip(learned: StateFormat, sample: bytes, recurrent: bytes) -> bytes:
    rebuilt = learned.frame(SAMPLE_TOKENS, np.frombuffer(recurrent, np.uint8))
    sources = learned.split(np.frombuffer(sample, np.uint8))
    for target, source in zip(learned.split(rebuilt), sources, strict=True):
        target.data[:] = source.data
    return rebuilt.tobytes()
