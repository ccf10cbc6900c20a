"""Pages hold blocks, but an export has each token's values together, as OpenVINO's does."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.memory import PAGE_TOKENS, Bytes, Plane, PlaneShape
from warmfront.engine.numba.blocks import BLOCK_VALUES
from warmfront.engine.numba.runtime import entry_point
from warmfront.engine.numba.vectors import WIDTH

Halves = NDArray[np.uint16]


class BlockPlane(Plane):
    def __init__(self, shape: PlaneShape, memory: Bytes, places: Halves) -> None:
        """`places` says where a block holds each value, by token."""
        super().__init__(shape, memory)
        chunks = np.arange(shape.token_bytes // 2 // WIDTH, dtype=np.uint16) * BLOCK_VALUES
        self._places = (places[:, None] + chunks[:, None]).ravel()

    def read(self, pages: Sequence[int], start: int, stop: int) -> Bytes:
        rows = np.empty((self.shape.lanes, (stop - start) * self.shape.token_bytes), np.uint8)
        self._move(pages, start, rows, inward=False)
        return rows

    def write(self, pages: Sequence[int], start: int, rows: Bytes) -> None:
        self._move(pages, start, np.require(rows, requirements=["C", "W"]), inward=True)

    def _move(self, pages: Sequence[int], start: int, rows: Bytes, inward: bool) -> None:
        first, offset = divmod(start, PAGE_TOKENS)
        if offset:
            raise ValueError(f"token {start} does not begin a page")
        count = -(-rows.shape[1] // self.pages.shape[2])
        table = np.array(pages[first : first + count], np.int32)
        _move(self.pages.view(np.uint16), table, self._places, rows.view(np.uint16), inward)


@entry_point
def _move(
    pages: Halves, table: NDArray[np.int32], places: Halves, rows: Halves, inward: bool
) -> None:
    for lane in range(len(rows)):
        for number in range(len(table)):
            page, row = pages[table[number], lane], rows[lane, number * len(places) :]
            count = min(len(row), len(places))
            if inward:
                for at in range(count):
                    page[places[at]] = row[at]
            else:
                for at in range(count):
                    row[at] = page[places[at]]
