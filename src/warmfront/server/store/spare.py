"""Work that no entry promises, kept in whatever memory nothing else needs.

A *spare* is a snapshot of a prompt's first tokens: unmarked, expired, declined or cancelled. Only
its workspace finds it, by its tokens. It is never written to disk, and it goes, the least recently
used first, when a page is needed. Entries in memory are listed too, but only their owner ends them.
"""

from bisect import bisect_right, insort
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from warmfront.engine.base import Engine, State
from warmfront.server.cuts import are_cut_alike, equal_tokens, shared_tokens
from warmfront.server.jobs import Scope, Tokens
from warmfront.server.side_stores import SideStores

# Spares that share their pages cost little but their lists of tokens, so those have a limit too.
_OVERHEAD_TOKENS = 512
_order = attrgetter("packed")


@dataclass(eq=False)
class Spare:
    scope: Scope
    packed: bytes
    """Its token ids. Sorted by these, a prompt's longest match is one of its two neighbours."""
    tokens: Tokens
    state: State


class Spares:
    """A strict cache keeps none."""

    def __init__(self, engine: Engine, side_stores: SideStores) -> None:
        self.strict = side_stores.strict
        self._max_listed_tokens = side_stores.spares_bytes // 4
        self._engine = engine
        self._recurrent = bool(engine.info.recurrent_pages)
        self._sorted: dict[Scope, list[Spare]] = {}
        self._droppable: dict[Spare, None] = {}
        self._listed_tokens = 0

    def find(self, scope: Scope, tokens: Tokens, most: int) -> tuple[State, int] | None:
        """The state to resume a prompt from, and how many of its tokens to use, up to `most`."""
        if self._recurrent:
            spare = self._longest_whole(scope, tokens, most)
            length = spare.state.length if spare else 0
        else:
            spare, length = self.closest(scope, tokens, most)
        if spare is None or length < self._engine.info.page_tokens:
            return None
        self._touch(spare)
        return spare.state, length

    def closest(self, scope: Scope, tokens: Tokens, most: int) -> tuple[Spare | None, int]:
        """The spare that starts most like a prompt, even if it cannot be cut back to that start."""
        listed = self._sorted.get(scope, [])
        at = bisect_right(listed, tokens.ids[:most].tobytes(), key=_order)
        matches = [
            (spare, shared_tokens(spare.tokens, tokens, most, self._engine.info))
            for spare in listed[max(at - 1, 0) : at + 1]
        ]
        return max(matches, key=lambda match: match[1], default=(None, 0))

    def keep(self, scope: Scope, tokens: Tokens, state: State) -> Spare | None:
        """Keep as much of a prompt as a state holds."""
        length = min(state.length, len(tokens.ids))
        if self.strict or length < self._engine.info.page_tokens:
            return None
        if not self.make_room(0 if state.recurrent else self._engine.info.recurrent_pages):
            return None
        return self._adopt(_spare(scope, tokens, self._engine.snapshot(state, length)))

    def list_entry(self, scope: Scope, tokens: Tokens, snapshot: State) -> Spare:
        """Let prompts find an entry's snapshot, until `inherit` or `drop` takes it over."""
        spare = _spare(scope, tokens, snapshot)
        self._list(spare)
        return spare

    def inherit(self, spare: Spare) -> None:
        self._unlist(spare)
        self._adopt(spare)

    def drop(self, spare: Spare) -> None:
        if self._unlist(spare):
            self._engine.close(spare.state)

    def make_room(self, pages: int) -> bool:
        """Drop spares until so many pages are free. False if they are not."""
        while self._droppable and (
            self._engine.free_pages < pages or self._listed_tokens > self._max_listed_tokens
        ):
            self.drop(next(iter(self._droppable)))
        return self._engine.free_pages >= pages

    def clear(self) -> None:
        self.make_room(self._engine.total_pages + 1)

    def _adopt(self, spare: Spare) -> Spare | None:
        """Take a snapshot over, unless another holds about all that it does."""
        length = spare.state.length
        if self._recurrent:
            other = self._longest_whole(spare.scope, spare.tokens, length)
            shared = other.state.length if other else 0
        else:
            other, shared = self.closest(spare.scope, spare.tokens, length)
        adds_little = length - shared <= self._engine.info.costs.least_spare_tokens
        if self.strict or adds_little or (self._recurrent and not spare.state.recurrent):
            self._engine.close(spare.state)
            if other:
                self._touch(other)
            return None
        if other in self._droppable and shared == other.state.length and not self._recurrent:
            self.drop(other)
        self._list(spare)
        self._droppable[spare] = None
        self._listed_tokens += length + _OVERHEAD_TOKENS
        return spare

    def _longest_whole(self, scope: Scope, tokens: Tokens, most: int) -> Spare | None:
        """The longest spare that a prompt continues from its very end."""
        listed = self._sorted.get(scope, [])
        while at := bisect_right(listed, tokens.ids[:most].tobytes(), key=_order):
            spare = listed[at - 1]
            most = equal_tokens(spare.tokens, tokens, most)
            if most == spare.state.length:
                if are_cut_alike(spare.tokens, tokens.first(most), self._engine.info):
                    return spare
                most -= 1
        return None

    def _touch(self, spare: Spare) -> None:
        if spare in self._droppable:
            self._droppable[spare] = self._droppable.pop(spare)

    def _list(self, spare: Spare) -> None:
        insort(self._sorted.setdefault(spare.scope, []), spare, key=_order)

    def _unlist(self, spare: Spare) -> bool:
        listed = self._sorted.get(spare.scope, [])
        if spare not in listed:
            return False
        listed.remove(spare)
        if not listed:
            del self._sorted[spare.scope]
        if spare in self._droppable:
            del self._droppable[spare]
            self._listed_tokens -= spare.state.length + _OVERHEAD_TOKENS
        return True


def _spare(scope: Scope, tokens: Tokens, snapshot: State) -> Spare:
    ids, cuts = tokens.first(snapshot.length)
    packed = ids.tobytes()
    return Spare(scope, packed, Tokens(np.frombuffer(packed, np.int32), cuts), snapshot)
