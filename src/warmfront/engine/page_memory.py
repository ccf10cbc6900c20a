"""The bytes behind a pool of pages, and the half of `Engine` that needs nothing else.

A token's state is spread over *planes*, such as one layer's keys. Within a page, a plane has
*lanes*, such as heads, and each lane holds the page's tokens one after another. A snapshot of a
recurrent state is laid over whole pages, so that one budget covers both.
"""

import mmap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.base import HostMemory, State
from warmfront.engine.pages import PagePool
from warmfront.errors import InputError

PAGE_TOKENS = 32  # Fixed by OpenVINO's CPU plugin.
Bytes = NDArray[np.uint8]

# The first write to memory is some forty times slower than the next, so idle time pays for it.
_TOUCH_AHEAD_BYTES = 128 << 20
_TOUCH_STEP_BYTES = 1 << 20
# A model with no attention has pages only for its snapshots, and this many to each.
_PAGES_PER_SNAPSHOT = 1024


class PlaneShape(NamedTuple):
    lanes: int
    token_bytes: int
    """What one token takes in one lane."""


def token_bytes(shapes: Iterable[PlaneShape]) -> int:
    """What one token takes in all these planes."""
    return sum(shape.lanes * shape.token_bytes for shape in shapes)


class Plane:
    """One plane of every page. Rows go in and out as arrays of (lanes, tokens * token_bytes)."""

    def __init__(self, shape: PlaneShape, memory: Bytes) -> None:
        self.shape = shape
        self.pages = memory.reshape(-1, shape.lanes, PAGE_TOKENS * shape.token_bytes)
        self.touched_pages = 0

    def read(self, pages: Sequence[int], start: int, stop: int) -> Bytes:
        """The rows of a range of tokens, from a page boundary on."""
        selected = self.pages[pages[start // PAGE_TOKENS : -(-stop // PAGE_TOKENS)]]
        rows = selected.swapaxes(0, 1).reshape(self.shape.lanes, -1)
        return rows[:, : (stop - start) * self.shape.token_bytes]

    def write(self, pages: Sequence[int], start: int, rows: Bytes) -> None:
        lanes, lane_bytes = self.pages.shape[1:]
        at, offset = divmod(start * self.shape.token_bytes, lane_bytes)
        if offset:
            head, rows = np.hsplit(rows, [lane_bytes - offset])
            self.pages[pages[at], :, offset : offset + head.shape[1]] = head
            at += 1
        whole, rest = divmod(rows.shape[1], lane_bytes)
        body = rows[:, : whole * lane_bytes].reshape(lanes, whole, lane_bytes)
        self.pages[pages[at : at + whole]] = body.swapaxes(0, 1)
        if rest:
            self.pages[pages[at + whole], :, :rest] = rows[:, -rest:]


class PagedEngine(PagePool):
    """States in memory that becomes real only as it is used. A back end adds `info` and `run`."""

    host: HostMemory | None = None

    def __init__(
        self, shapes: Sequence[PlaneShape], pool_bytes: int, recurrent_bytes: int = 0
    ) -> None:
        token_planes = len(shapes)
        shapes = shapes or [
            PlaneShape(1, -(-recurrent_bytes // PAGE_TOKENS // _PAGES_PER_SNAPSHOT))
        ]
        sizes = [shape.lanes * shape.token_bytes * PAGE_TOKENS for shape in shapes]
        self._page_bytes = sum(sizes)
        super().__init__(pool_bytes // self._page_bytes, PAGE_TOKENS, self._copy_planes)
        self._scratch_page = self.total_pages
        """Belongs to no state, for writes that nobody will read."""
        page_count = self.total_pages + 1
        self._memory = reserve(page_count * self._page_bytes)
        parts = np.split(self._memory, np.cumsum(sizes) * page_count)
        self._storage = [Plane(shape, parts[at]) for at, shape in enumerate(shapes)]
        self._planes = self._storage[:token_planes]
        """Those that hold keys and values."""
        self._recurrent_pages = -(-recurrent_bytes // self._page_bytes)
        self._ever_recurrent: set[int] = set()
        # Recurrent states pass through one buffer, since fresh memory is slow to write.
        buffer = np.zeros(self._recurrent_pages * self._page_bytes, np.uint8)
        self._recurrent_buffer = buffer[:recurrent_bytes]
        self._recurrent_parts = np.split(
            buffer, np.cumsum(sizes[:-1], dtype=int) * self._recurrent_pages
        )

    def snapshot(self, state: State, length: int) -> State:
        unkept = self._recurrent_pages and length == state.length and not state.recurrent
        if unkept and self._fetch_recurrent(state, self._recurrent_buffer):
            self._keep_recurrent(state)
        return super().snapshot(state, length)

    def export(self, state: State, start: int, stop: int) -> bytes:
        self.check_open(state)
        if start % PAGE_TOKENS or not 0 <= start <= stop <= state.length:
            raise ValueError(f"cannot export tokens {start} to {stop} of {state.length}")
        # Exactly these tokens: the rest of the last page may hold another user's leftovers.
        return self._read_tokens(state.pages, start, stop)

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        if len(data) != tokens * token_bytes(plane.shape for plane in self._planes):
            raise ValueError(f"{len(data)} bytes are not the state of {tokens} tokens")
        start = state.length
        self.extend([(state, tokens)])
        self._write_tokens(state.pages, start, start + tokens, np.frombuffer(data, np.uint8))

    def export_recurrent(self, state: State) -> bytes:
        return self._read_recurrent(state).tobytes()

    def restore_recurrent(self, state: State, data: bytes) -> None:
        if len(data) != self._recurrent_buffer.size:
            raise ValueError(f"{len(data)} bytes are not a recurrent state")
        self._recurrent_buffer[:] = np.frombuffer(data, np.uint8)
        self._keep_recurrent(state)

    def tidy(self) -> bool:
        ahead = _TOUCH_AHEAD_BYTES // self._page_bytes
        wanted = min(self.total_pages - self.free_pages + ahead, self.total_pages)
        plane = min(self._storage, key=lambda plane: plane.touched_pages)
        first = max(plane.touched_pages, self.high_water)
        if first >= wanted:
            return False
        plane.touched_pages = min(first + 1 + _TOUCH_STEP_BYTES // plane.pages[0].size, wanted)
        plane.pages[first : plane.touched_pages].reshape(-1)[:: mmap.PAGESIZE] = 0
        return True

    def _read_tokens(self, pages: Sequence[int], start: int, stop: int) -> bytes:
        rows = (plane.read(pages, start, stop) for plane in self._planes)
        return b"".join(np.ascontiguousarray(each).data for each in rows)

    def _write_tokens(self, pages: Sequence[int], start: int, stop: int, data: Bytes) -> None:
        for plane in self._planes:
            size = plane.shape.lanes * plane.shape.token_bytes * (stop - start)
            plane.write(pages, start, data[:size].reshape(plane.shape.lanes, -1))
            data = data[size:]

    def _fetch_recurrent(self, state: State, target: Bytes) -> bool:
        """Copy a running state's recurrent state out of the back end, if it has one there."""
        raise NotImplementedError

    def _keep_recurrent(self, state: State) -> None:
        self.add_recurrent(state, self._recurrent_pages)
        self._ever_recurrent.update(state.recurrent)
        for plane, part in zip(self._storage, self._recurrent_parts, strict=True):
            plane.pages[state.recurrent] = part.reshape(-1, *plane.pages.shape[1:])

    def _read_recurrent(self, state: State) -> Bytes:
        """It is valid until the next recurrent state is read or kept."""
        self.check_open(state)
        if not state.recurrent:
            raise ValueError(f"no recurrent state was kept at token {state.length}")
        for plane, part in zip(self._storage, self._recurrent_parts, strict=True):
            target = part.reshape(-1, *plane.pages.shape[1:])
            plane.pages.take(state.recurrent, axis=0, out=target, mode="clip")
        return self._recurrent_buffer

    def _take(self) -> int:
        page = super()._take()
        if page in self._ever_recurrent:
            # Read as values, its bytes could be NaN, which no attention mask hides.
            self._ever_recurrent.remove(page)
            for plane in self._planes:
                plane.pages[page] = 0
        return page

    def _copy_planes(self, source: int, target: int) -> None:
        for plane in self._planes:
            plane.pages[target] = plane.pages[source]


def reserve(size_bytes: int) -> Bytes:
    """Zeros that become real memory as they are used."""
    try:
        memory = mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"This machine cannot reserve {size_bytes >> 20:,} MiB for the cache. Lower "
            "--cache-memory."
        ) from error
    # Huge pages, where the system has them, make the first write and every later read cheaper.
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
