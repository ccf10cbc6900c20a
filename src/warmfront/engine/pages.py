"""Who holds which page of KV memory. Bookkeeping only: the bytes live in a back end.

Invariants:

- A page is free, or held by at least one open state. Free + held = total.
- A state of `length` tokens holds exactly `ceil(length / page_tokens)` pages.
- Tokens are only ever appended, so a snapshot may share its partial last page with the state it
  was taken from. A state that continues the snapshot would write there too, so it gets a copy.
- Pages of recurrent state are written once. A state lets go of them as soon as it grows.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable

from warmfront.engine.base import OutOfPagesError, State


class PagePool:
    """Hands out the lowest free page first, so that memory is touched only as it is needed."""

    def __init__(
        self,
        total_pages: int,
        page_tokens: int,
        copy_page: Callable[[int, int], None] | None = None,
    ) -> None:
        """`copy_page(source, target)` duplicates a page's contents."""
        self.total_pages = total_pages
        self.page_tokens = page_tokens
        self.high_water = 0
        """Pages from this id up have never been handed out."""
        self._copy_page = copy_page
        self._released: list[int] = []
        self._holders: Counter[int] = Counter()
        self._states: set[State] = set()

    @property
    def free_pages(self) -> int:
        return self.total_pages - len(self._holders)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def check_open(self, state: State) -> None:
        if state not in self._states:
            raise ValueError("the state is closed, or belongs to another engine")

    def open(self, prefix: State | None = None) -> State:
        """A writable state: empty, or sharing the whole pages of `prefix`."""
        if prefix is None:
            return self._hold(State(writable=True))
        self.check_open(prefix)
        whole, partial = divmod(prefix.length, self.page_tokens)
        if partial and not self.free_pages:
            raise OutOfPagesError
        state = self._hold(State(True, prefix.length, prefix.pages[:whole], prefix.recurrent[:]))
        if partial:
            state.pages.append(self._take())
            if self._copy_page:
                self._copy_page(prefix.pages[-1], state.pages[-1])
        return state

    def snapshot(self, state: State, length: int) -> State:
        """A read-only state for the first `length` tokens. It takes no new page."""
        self.check_open(state)
        if not 0 <= length <= state.length:
            raise ValueError(f"cannot keep {length} tokens of {state.length}")
        recurrent = state.recurrent[:] if length == state.length else []
        return self._hold(State(False, length, state.pages[: self.pages_for(length)], recurrent))

    def add_recurrent(self, state: State, pages: int) -> None:
        """Give a state new pages, for the recurrent state at its present length."""
        self.check_open(state)
        if pages > self.free_pages:
            raise OutOfPagesError
        self._let_go(state.recurrent)
        state.recurrent = [self._take() for _ in range(pages)]

    def extend(self, growth: Iterable[tuple[State, int]]) -> None:
        """Lengthen each state by so many tokens, taking the pages for all of them or for none."""
        lengths = [(state, state.length + tokens) for state, tokens in growth]
        for state, _ in lengths:
            self.check_open(state)
        if len({state for state, _ in lengths if state.writable}) < len(lengths):
            raise ValueError("each state must be writable, and be named once")
        needed = sum(self.pages_for(length) - len(state.pages) for state, length in lengths)
        if needed > self.free_pages:
            raise OutOfPagesError
        for state, length in lengths:
            self._let_go(state.recurrent)
            state.length, state.recurrent = length, []
            while len(state.pages) < self.pages_for(length):
                state.pages.append(self._take())

    def take_back(self, growth: Iterable[tuple[State, int]]) -> None:
        """Undo `extend`, for states that have no recurrent part."""
        for state, tokens in growth:
            state.length -= tokens
            self._let_go(state.pages[self.pages_for(state.length) :])
            del state.pages[self.pages_for(state.length) :]

    def close(self, state: State) -> None:
        """Give up a state. Pages that no other state holds become free."""
        self.check_open(state)
        self._let_go(state.pages + state.recurrent)
        self._states.remove(state)

    def _let_go(self, pages: list[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._holders.pop(page)
                heapq.heappush(self._released, page)

    def _hold(self, state: State) -> State:
        self._holders.update(state.pages + state.recurrent)
        self._states.add(state)
        return state

    def _take(self) -> int:
        if self._released:
            page = heapq.heappop(self._released)
        else:
            page = self.high_water
            self.high_water += 1
        self._holders[page] = 1
        return page
