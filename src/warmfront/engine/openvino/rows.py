"""The recurrent states of running sequences, where OpenVINO updates them in place."""

import math
from collections.abc import Mapping

import numpy as np

from warmfront.engine.base import State
from warmfront.engine.page_memory import Bytes


class RecurrentRows:
    """A table for each recurrent input of the graph. A running state has one row in all of them."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], budget_bytes: int, most: int) -> None:
        self.row_bytes = 4 * sum(map(math.prod, shapes.values()))
        self.count = min(max(budget_bytes // self.row_bytes, 1), most) if shapes else most
        self.tables = {
            name: np.zeros((self.count, *shape), np.float32) for name, shape in shapes.items()
        }
        self.owners: dict[State, int] = {}

    def assign(self, state: State, saved: Bytes | None) -> None:
        """Give a state a row, which starts from saved bytes or from nothing."""
        free = set(range(self.count)).difference(self.owners.values())
        if not free:
            raise ValueError(f"more than {self.count} states are running")
        self.owners[state] = min(free)
        at = 0
        for part in self.parts(state):
            # Position zero clears nothing, so the row would otherwise carry on from its last owner.
            part[:] = 0 if saved is None else saved[at : at + part.size]
            at += part.size

    def parts(self, state: State) -> list[Bytes]:
        row = self.owners[state]
        return [table[row].reshape(-1).view(np.uint8) for table in self.tables.values()]
