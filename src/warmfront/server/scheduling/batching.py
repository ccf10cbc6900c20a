"""Which prompt tokens go into the next forward pass."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from warmfront.engine.base import EngineInfo

# Big chunks prefill fastest, but everyone else waits for them. After the last sign of anyone who
# is in a hurry, chunks stay small for this many passes.
_CROWDED_PASSES = 8
# Shorter prompts go first, but the oldest is passed over at most this many times in a row.
_PATIENCE = 4


class Prefilling(Protocol):
    crowded_passes: int

    @property
    def tokens_left(self) -> int: ...

    def feed_size(self, budget: int) -> int: ...


Chosen = TypeVar("Chosen", bound=Prefilling)


class Batcher:
    def __init__(self, info: EngineInfo) -> None:
        self._chunk_tokens = info.chunk_tokens
        # A rest this short shares a pass with others. A longer one would delay their first tokens.
        self._short_tokens = info.costs.short_tokens
        self._passed_over = 0

    def choose(
        self, tasks: Sequence[Chosen], taken: int, *, streaming: bool
    ) -> list[tuple[Chosen, int]]:
        """Share a pass among prefilling tasks, given oldest first, beside `taken` reply tokens."""
        if not tasks:
            return []
        short = [task for task in tasks if task.tokens_left <= self._short_tokens]
        if short or streaming:
            for task in tasks:
                task.crowded_passes = _CROWDED_PASSES
        budget = self._chunk_tokens - taken
        starved = self._passed_over >= _PATIENCE
        if short and not starved:
            chosen = _fill(short, budget)
        else:
            task = tasks[0] if starved else min(tasks, key=lambda task: task.tokens_left)
            if task.crowded_passes:
                task.crowded_passes -= 1
                budget = min(budget, self._short_tokens)
            chosen = _fill([task], budget)
        self._passed_over = 0 if chosen[0][0] is tasks[0] else self._passed_over + 1
        return chosen


def _fill(tasks: Sequence[Chosen], budget: int) -> list[tuple[Chosen, int]]:
    chosen = []
    for task in tasks:
        if budget > 0:
            size = task.feed_size(min(budget, task.tokens_left))
            chosen.append((task, size))
            budget -= size
    return chosen
