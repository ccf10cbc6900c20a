"""The pool's pages on the device, and the half of `Engine` that needs nothing else.

A page is one run of memory, so that it moves to the host in one copy. Within it, each layer has its
keys and then its values, as (tokens, heads, channels). A recurrent model's running state also has a
*row*, which a snapshot lays over whole pages.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from warmfront.engine.base import State
from warmfront.engine.page_memory import PAGE_TOKENS, Bytes
from warmfront.engine.pages import PagePool
from warmfront.engine.torch.arithmetic import Attention
from warmfront.engine.torch.network import AttentionShape, DeltaShape
from warmfront.engine.torch.runtime import Mark, Tensor, to_device


class PageLayout:
    def __init__(
        self, attention: Sequence[AttentionShape], recurrent: Sequence[DeltaShape], dtype: Any
    ) -> None:
        self.attention, self.recurrent, self.dtype = attention, recurrent, dtype
        self.planes = [
            (each.kv_heads, size) for each in attention for size in (each.key_size, each.value_size)
        ]
        self._plane_bytes = [math.prod(plane) * dtype.itemsize for plane in self.planes]
        self.page_bytes: int = PAGE_TOKENS * sum(self._plane_bytes)
        self.row_parts = [part for layer in recurrent for part in layer]
        self.recurrent_pages = -(-4 * sum(map(math.prod, self.row_parts)) // self.page_bytes)

    def pages_for(self, tokens: int) -> int:
        """No tokens stands for a recurrent state."""
        return -(-tokens // PAGE_TOKENS) or self.recurrent_pages

    def pack(self, pages: Sequence[Bytes], tokens: int) -> bytes:
        """Exactly these tokens: the rest of the last page may hold another user's leftovers."""
        if rest := tokens % PAGE_TOKENS:
            pages = [*pages[:-1], *self._first_tokens(pages[-1], rest)]
        return b"".join(page.data for page in pages)

    def unpack(self, data: bytes, tokens: int, *, pinned: bool = False) -> Tensor:
        """The pages that `pack` was given."""
        expected = tokens * self.page_bytes // PAGE_TOKENS or self.recurrent_pages * self.page_bytes
        if len(data) != expected:
            what = f"the state of {tokens} tokens" if tokens else "a recurrent state"
            raise ValueError(f"{len(data)} bytes are not {what}")
        shape = self.pages_for(tokens), self.page_bytes
        pages = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
        targets, source = list(pages.numpy()), np.frombuffer(data, np.uint8)
        if rest := tokens % PAGE_TOKENS:
            targets[-1:] = self._first_tokens(targets[-1], rest)
        for target in targets:
            target[:], source = source[: len(target)], source[len(target) :]
        return pages

    def _first_tokens(self, page: Bytes, tokens: int) -> list[Bytes]:
        planes = np.split(page, PAGE_TOKENS * np.cumsum(self._plane_bytes[:-1]))
        return [plane[: len(plane) // PAGE_TOKENS * tokens] for plane in planes]


class DevicePages(PagePool):
    def __init__(self, layout: PageLayout, device: Any, total_pages: int, rows: int) -> None:
        super().__init__(total_pages, PAGE_TOKENS, self._copy)
        self.layout, self.device = layout, device
        self.memory = torch.empty(
            total_pages + 1, layout.page_bytes, dtype=torch.uint8, device=device
        )
        """The last page belongs to no state, for writes that nobody will read."""
        self.copying: dict[int, Mark] = {}
        """The pages that a copy to or from the host may still be using."""
        shape = rows + 1, layout.recurrent_pages, layout.page_bytes
        self._rows = torch.zeros(shape, dtype=torch.uint8, device=device)
        self._free_rows = list(range(rows))
        self._row_of: dict[State, int] = {}

    def attention_layers(self) -> list[Attention]:
        layout = self.layout
        shapes = [(PAGE_TOKENS, *plane) for plane in layout.planes]
        planes = _views(self.memory.view(layout.dtype), shapes)
        return [
            Attention(keys, values, each.scale, each.window, each.cap, each.sinks)
            for keys, values, each in zip(planes[::2], planes[1::2], layout.attention, strict=True)
        ]

    def recurrent_layers(self) -> list[tuple[Tensor, Tensor]]:
        if not self.layout.row_parts:
            return []
        parts = _views(self._rows.flatten(1).view(torch.float32), self.layout.row_parts)
        return list(zip(parts[::2], parts[1::2], strict=True))

    def snapshot(self, state: State, length: int) -> State:
        if state in self._row_of and length == state.length and not state.recurrent:
            self.add_recurrent(state, self.layout.recurrent_pages)
            self.memory[self._index(state.recurrent)] = self._rows[self._row_of[state]]
        return super().snapshot(state, length)

    def close(self, state: State) -> None:
        super().close(state)
        self._release_row(state)

    def export(self, state: State, start: int, stop: int) -> bytes:
        pages = self.memory[self._index(self.pages_of(state, start, stop))].cpu()
        return self.layout.pack(list(pages.numpy()), stop - start)

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        pages = self.layout.unpack(data, tokens).to(self.device)
        self.memory[self._index(self.make_room(state, tokens))] = pages

    def export_recurrent(self, state: State) -> bytes:
        return self.export(state, state.length, state.length)

    def restore_recurrent(self, state: State, data: bytes) -> None:
        self.restore(state, data, 0)

    def pages_of(self, state: State, start: int, stop: int) -> list[int]:
        """Those of a range of tokens, or of the recurrent state if the range is empty."""
        self.check_open(state)
        if start == stop:
            if not state.recurrent:
                raise ValueError(f"no recurrent state was kept at token {state.length}")
            return state.recurrent
        if start % PAGE_TOKENS or not 0 <= start < stop <= state.length:
            raise ValueError(f"cannot export tokens {start} to {stop} of {state.length}")
        return state.pages[start // PAGE_TOKENS : self.pages_for(stop)]

    def make_room(self, state: State, tokens: int) -> list[int]:
        """Give a state the pages for restored tokens, or with none for its recurrent state."""
        if tokens and state.length % PAGE_TOKENS:
            raise ValueError(f"token {state.length} does not begin a page")
        if tokens:
            self.extend([(state, tokens)])
        else:
            self.add_recurrent(state, self.layout.recurrent_pages)
        self._release_row(state)
        return self.pages_of(state, state.length - tokens, state.length)

    def row_of(self, state: State) -> int:
        """The row in which a state runs, filled from its snapshot if it has just begun to."""
        if state not in self._row_of:
            if not self._free_rows:
                raise ValueError(f"more than {len(self._row_of)} states are running")
            row = self._rows[self._free_rows[-1]]
            if state.length:
                row.copy_(self.memory[self._index(self.pages_of(state, 0, 0))])
            else:
                row.zero_()
            self._row_of[state] = self._free_rows.pop()
        return self._row_of[state]

    def _release_row(self, state: State) -> None:
        if state in self._row_of:
            self._free_rows.append(self._row_of.pop(state))

    def _index(self, pages: Sequence[int]) -> Tensor:
        return to_device(np.array(pages, np.int64), self.device)

    def _copy(self, source: int, target: int) -> None:
        self.memory[target].copy_(self.memory[source])

    def _take(self) -> int:
        page = super()._take()
        if mark := self.copying.pop(page, None):
            mark.hold_stream()
        return page


def _views(rows: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Split each row into parts of these shapes."""
    sizes = [math.prod(shape) for shape in shapes]
    parts = rows[:, : sum(sizes)].split(sizes, 1)
    return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]
