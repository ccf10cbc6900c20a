"""Finished replies, prefilled in idle time so that the next turn computes only its new text.

The result is a spare. Unless the engine is exact, the whole reply is prefilled afresh: the keys
and values from decoding differ slightly from prefill's, and would change later answers.
"""

from collections import deque
from dataclasses import dataclass

from warmfront.engine.base import Engine, Feed
from warmfront.server.cuts import feed_size, idle_feed_tokens
from warmfront.server.jobs import Scope, Tokens
from warmfront.server.scheduling.resuming import open_at
from warmfront.server.store.spare import Spare, Spares

LEAST_TOKENS = 8
"""Fewer cost the next turn less than the wait for an idle pass could."""

_MAX_WAITING = 32


@dataclass
class _Turn:
    scope: Scope
    tokens: Tokens
    done_tokens: int = 0
    so_far: Spare | None = None


class NextTurns:
    def __init__(self, engine: Engine, spares: Spares) -> None:
        self._engine = engine
        self._spares = spares
        self._waiting: deque[_Turn] = deque(maxlen=_MAX_WAITING)

    def add(self, scope: Scope, tokens: Tokens) -> None:
        self._waiting.append(_Turn(scope, tokens))

    def work(self) -> bool:
        """Run one pass, while no request is running. True if there may be more to run."""
        if not self._waiting:
            return False
        turn = self._waiting.popleft()
        if self._advance(turn):
            self._waiting.appendleft(turn)
        return True

    def _advance(self, turn: _Turn) -> bool:
        engine, info, ids = self._engine, self._engine.info, turn.tokens.ids
        budget = idle_feed_tokens(info)
        if not self._spares.make_room(budget // info.page_tokens + 2):
            return False
        found = self._spares.find(turn.scope, turn.tokens, len(ids))
        if found is None or not turn.done_tokens <= found[1] < len(ids):
            return False
        source, start = found
        if not turn.done_tokens and len(ids) - start < LEAST_TOKENS:
            return False
        if min(budget, len(ids) - start) <= info.costs.least_spare_tokens:
            return False
        turn.done_tokens = start + feed_size(
            turn.tokens, start, min(budget, len(ids) - start), info
        )
        # Between passes it is a snapshot, since writable states may be scarce.
        state = open_at(engine, source, start)
        try:
            engine.run([Feed(state, ids[start : turn.done_tokens].tolist(), False, False)])
            if turn.so_far:
                self._spares.drop(turn.so_far)
            turn.so_far = self._spares.keep(turn.scope, turn.tokens, state)
        finally:
            engine.close(state)
        return turn.done_tokens < len(ids)
