"""Finished replies, prefilled in idle time so that the next turn computes only its new text.

A draft is no cache entry. It changes no usage, it lives in working memory, and is dropped as soon
as a request needs that. It is prefilled afresh because the keys and values from decoding differ
slightly from prefill's, and would change later answers.
"""

from dataclasses import dataclass

import numpy as np

from warmfront.engine.base import Engine, Feed, State
from warmfront.server.scheduling.batching import feed_size
from warmfront.server.scheduling.jobs import Tokens
from warmfront.server.store.entries import Store

MAX_DRAFTS = 32
# A request that arrives waits for one such pass at most.
_PASS_TOKENS = 64


@dataclass
class _Draft:
    tokens: Tokens
    state: State | None = None


class Drafts:
    """Drafts by the key of the entry that they continue."""

    def __init__(self, engine: Engine, store: Store) -> None:
        self._engine = engine
        self._store = store
        self._drafts: dict[bytes, _Draft] = {}

    def add(self, key: bytes, tokens: Tokens) -> None:
        self.drop(key)
        if len(self._drafts) >= MAX_DRAFTS:
            self.drop_oldest()
        self._drafts[key] = _Draft(tokens)

    def reusable(self, key: bytes, tokens: Tokens) -> tuple[State, int] | None:
        """The draft that continues an entry, and how many of a prompt's tokens it holds."""
        draft = self._drafts.get(key)
        if draft is None or draft.state is None:
            return None
        length = min(draft.state.length, len(tokens.ids))
        differing = np.flatnonzero(draft.tokens.ids[:length] != tokens.ids[:length])
        length = int(differing[0]) if differing.size else length
        if self._engine.info.split_sensitive:
            ours, theirs = (cuts[cuts <= length] for cuts in (draft.tokens.cuts, tokens.cuts))
            length = int(ours[-1]) if ours.size and np.array_equal(ours, theirs) else 0
        if self._engine.info.recurrent_pages and length < draft.state.length:
            return None
        return draft.state, length

    def drop(self, key: bytes) -> None:
        draft = self._drafts.pop(key, None)
        if draft and draft.state:
            self._engine.close(draft.state)

    def drop_oldest(self) -> bool:
        if not self._drafts:
            return False
        self.drop(next(iter(self._drafts)))
        return True

    def work(self) -> bool:
        """Run one pass, while no request is running. True if there was one to run."""
        for key, draft in list(self._drafts.items()):
            stored = self._store.find(key)
            if stored is None or stored.state is None:
                self.drop(key)
            elif draft.state is None or draft.state.length < len(draft.tokens.ids):
                try:
                    self._advance(draft, stored.state)
                except Exception:
                    self.drop(key)
                    raise
                return True
        return False

    def _advance(self, draft: _Draft, entry: State) -> None:
        engine, ids = self._engine, draft.tokens.ids
        start = draft.state or entry
        budget = engine.info.chunk_tokens if engine.info.split_sensitive else _PASS_TOKENS
        most = min(budget, engine.info.chunk_tokens, len(ids) - start.length)
        stop = start.length + feed_size(draft.tokens, start.length, most, engine.info)
        # Between passes a draft is a snapshot, since writable states may be scarce.
        state = engine.open(start)
        try:
            engine.run([Feed(state, ids[start.length : stop].tolist(), False, False)])
            draft.state = engine.snapshot(state, stop)
        finally:
            engine.close(state)
        if start is not entry:
            engine.close(start)
