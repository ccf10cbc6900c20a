"""Hands updates from the scheduler's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Mailbox:
    """A pass has updates for every stream, and waking the loop for each would take longer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._letters: deque[tuple[Callable[[Any], None], Any]] = deque()
        self._is_awaited = False

    def post(self, receive: Callable[[Any], None], letter: Any) -> None:
        self._letters.append((receive, letter))
        if not self._is_awaited:
            self._is_awaited = True
            with suppress(RuntimeError):  # The loop has closed, and nobody is listening.
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_awaited = False
        while self._letters:
            receive, letter = self._letters.popleft()
            receive(letter)
