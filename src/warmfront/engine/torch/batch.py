"""A pass's plan on the device. Its tensors never move, so a CUDA graph can read them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from warmfront.engine.page_memory import PAGE_TOKENS
from warmfront.engine.torch.plan import ITEM_FIELDS, MAX_PARTIALS, Append, Ints, Plan
from warmfront.engine.torch.runtime import Mark

_PER_ROW = 13
_HEADER = 16


class Batch:
    """Rows past the plan's own are padding: they see no key, and write to the scratch page."""

    def __init__(
        self, device: Any, max_rows: int, max_table_pages: int, scratch_page: int, scratch_row: int
    ) -> None:
        self._device = device
        self._scratch_slot, self._scratch_row = scratch_page * PAGE_TOKENS, scratch_row
        fixed = _HEADER + _PER_ROW * max_rows
        size = fixed + ITEM_FIELDS * max(MAX_PARTIALS, max_rows) + max_table_pages
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._whole = torch.zeros(size, dtype=torch.int32, device=device)
        self._fixed, self._max_rows = fixed, max_rows
        self._sent = Mark(device)
        self.item_count = self._whole[:1]
        self.items = self._whole[fixed:]
        """The work list, and after it the page tables."""
        per_row = self._whole[_HEADER:fixed].view(_PER_ROW, max_rows)
        self.ids, self.positions, self.last_keys, self.slots, self.first_partials = per_row[:5]
        self.rotary = per_row[5:8]
        """The positions for rotary embeddings: in time, in height and in width."""
        self.recurrent_rows, self.offsets, self.final_rows = per_row[8:11]
        """Its state's recurrent row; its place in its append; that row again if it is the last."""
        self.append_rows, self.append_counts = per_row[11:]
        """For each append, its first row and its count of rows."""
        self.rows = 0
        self.plan: Plan
        self.appends: Sequence[Append] = ()

    def load(
        self,
        plan: Plan,
        appends: Sequence[Append],
        rows: int,
        recurrent_rows: Sequence[int],
        rotary: Ints | None = None,
    ) -> None:
        self.plan, self.appends, self.rows = plan, appends, rows
        self._sent.wait()
        staged, used = self._staged.numpy(), len(plan.ids)
        per_row = staged[_HEADER : self._fixed].reshape(_PER_ROW, self._max_rows)[:, :rows]
        per_row[:] = 0
        per_row[2], per_row[3], per_row[[8, 10]] = -1, self._scratch_slot, self._scratch_row
        per_row[:5, :used] = (
            plan.ids,
            plan.positions,
            plan.last_keys,
            plan.slots,
            plan.first_partials,
        )
        per_row[5:8, :used] = plan.positions if rotary is None else rotary
        for at, row in enumerate(recurrent_rows):
            first, count = plan.first_rows[at], len(appends[at].tokens)
            per_row[8, first : first + count] = per_row[10, first + count - 1] = row
            per_row[9, first : first + count] = np.arange(count)
            per_row[11:, at] = first, count
        staged[0] = len(plan.items)
        tables_at = self._fixed + plan.items.size
        end = tables_at + len(plan.tables)
        staged[self._fixed : tables_at] = plan.items.ravel()
        staged[self._fixed + 2 : tables_at : ITEM_FIELDS] += plan.items.size
        staged[tables_at:end] = plan.tables
        self._whole[:end].copy_(self._staged[:end], non_blocking=True)
        self._sent = Mark(self._device)
