"""Pinned main memory for pages. Copies have a CUDA stream of their own, so passes go on.

That one stream keeps all copies in order, so a host page may be reused as soon as it is let go.
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from warmfront.engine.base import HostCopy, State
from warmfront.engine.torch.pages import DevicePages, PageLayout
from warmfront.engine.torch.runtime import Mark, Tensor

# A power of two, to which PyTorch would round it. Pinning one takes about a tenth of a second.
_SLAB_BYTES = 1 << 27
_PINNED_AHEAD_BYTES = 1 << 32


@dataclass(eq=False)
class _Copy:
    layout: PageLayout
    pages: list[Tensor]
    tokens: int
    filled: Mark | None

    def read(self) -> bytes:
        if self.filled:
            self.filled.wait()
        return self.layout.pack([page.numpy() for page in self.pages], self.tokens)


class HostPages:
    """Implements `HostMemory`. Memory is pinned as it is needed, and ahead in idle time."""

    def __init__(self, pool: DevicePages, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._pool, self._layout = pool, pool.layout
        self._on_gpu: bool = pool.device.type == "cuda"
        self._stream = torch.cuda.Stream() if self._on_gpu else None
        self._free: list[Tensor] = []
        self._pinned_bytes = 0
        self._loading: weakref.WeakKeyDictionary[State, Mark] = weakref.WeakKeyDictionary()

    def offload(self, state: State, start: int, stop: int) -> HostCopy:
        pages = self._pool.pages_of(state, start, stop)
        while len(self._free) < len(pages):
            self._pin_slab()
        own = [self._free.pop() for _ in pages]
        copy = _Copy(self._layout, own, stop - start, self._move(pages, own, to_host=True))
        weakref.finalize(copy, self._free.extend, own)
        return copy

    def stage(self, data: bytes, tokens: int) -> HostCopy:
        pages = self._layout.unpack(data, tokens, pinned=self._on_gpu)
        return _Copy(self._layout, list(pages), tokens, None)

    def reload(self, state: State, copy: HostCopy) -> None:
        assert isinstance(copy, _Copy)
        pages = self._pool.make_room(state, copy.tokens)
        self._loading[state] = self._move(pages, copy.pages, to_host=False)

    def is_loading(self, state: State) -> bool:
        return state in self._loading and not self._loading[state].is_reached

    def pin_ahead(self) -> bool:
        """Once the pool has been a quarter full. True if there may be more to pin."""
        pool, free_bytes = self._pool, len(self._free) * self._layout.page_bytes
        has_room = self._pinned_bytes < self.capacity_bytes and free_bytes < _PINNED_AHEAD_BYTES
        if wanted := self._on_gpu and has_room and 4 * pool.high_water > pool.total_pages:
            self._pin_slab()
        return wanted

    def _pin_slab(self) -> None:
        page_bytes = self._layout.page_bytes
        count = max(min(_SLAB_BYTES, self.capacity_bytes) // page_bytes, 1)
        self._free += torch.empty(
            count, page_bytes, dtype=torch.uint8, pin_memory=self._on_gpu
        ).unbind()
        self._pinned_bytes += count * page_bytes

    def _move(self, pages: Sequence[int], host: Sequence[Tensor], *, to_host: bool) -> Mark:
        pool = self._pool
        passes_so_far = Mark(pool.device)
        with torch.cuda.stream(self._stream) if self._on_gpu else nullcontext():
            passes_so_far.hold_stream()
            for page, own in zip(pages, host, strict=True):
                target, source = (own, pool.memory[page]) if to_host else (pool.memory[page], own)
                target.copy_(source, non_blocking=True)
            done = Mark(pool.device)
        pool.copying.update(dict.fromkeys(pages, done))
        return done
