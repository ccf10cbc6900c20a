"""A background thread behind a queue that is bounded in bytes and never makes a caller wait."""

import logging
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")

_MOST_DELAYS = 4

_log = logging.getLogger(__name__)


class Worker(Generic[Item]):
    """Hands items to `handle` in batches, and an empty batch after `idle_s` without any.

    Work waits for a lull of `delay_s`, but not for long. Done at once, it would compete for the
    interpreter with the very next request of a client that sends them back to back.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], None],
        *,
        name: str,
        limit_bytes: int,
        delay_s: float = 0.0,
        idle_s: float | None = None,
    ) -> None:
        self._handle = handle
        self._name = name
        self._limit_bytes = limit_bytes
        self._delay_s = delay_s
        self._idle_s = idle_s
        self._closed = False
        self._start()

    def put(self, item: Item, size_bytes: int, *, bulky: bool = False) -> bool:
        """Queue an item, unless it does not fit. `bulky` ones leave a quarter to the others."""
        self._follow_fork()
        with self._changed:
            limit_bytes = self._limit_bytes * (0.75 if bulky else 1)
            if self._closed or self._held_bytes + size_bytes > limit_bytes:
                return False
            self._items.append(item)
            self._held_bytes += size_bytes
            self._accepted += 1
            self._hurry |= self._held_bytes > self._limit_bytes / 3
            if self._hurry or len(self._items) == 1:
                self._changed.notify_all()
            return True

    def flush(self, timeout_s: float) -> bool:
        """Wait until everything queued so far is handled, and say whether it is."""
        self._follow_fork()
        with self._changed:
            accepted = self._accepted
            self._hurry = bool(self._items)
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self._handled >= accepted, timeout_s)

    def close(self, timeout_s: float) -> bool:
        """Handle what is queued and stop, and say whether that took less than the timeout."""
        self._follow_fork()
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def _start(self) -> None:
        self._changed = threading.Condition()
        self._items: list[Item] = []
        self._held_bytes = self._accepted = self._handled = 0
        self._hurry = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        self._thread.start()

    def _follow_fork(self) -> None:
        """A forked child, such as a web server's worker, inherits the queue but not the thread."""
        if self._pid != os.getpid():
            self._start()

    def _run(self) -> None:
        while self._run_batch():
            pass

    def _run_batch(self) -> bool:
        with self._changed:
            if self._changed.wait_for(lambda: self._items or self._closed, self._idle_s):
                self._await_lull()
            batch, self._items, self._hurry = self._items, [], False
            count, size_bytes, last = len(batch), self._held_bytes, self._closed
        try:
            self._handle(batch)
        except Exception as error:
            log_fault(self._name, error)
        with self._changed:
            self._held_bytes -= size_bytes
            self._handled += count
            self._changed.notify_all()
        return not last

    def _await_lull(self) -> None:
        for _ in range(_MOST_DELAYS):
            accepted = self._accepted
            urgent = self._changed.wait_for(lambda: self._hurry or self._closed, self._delay_s)
            if urgent or self._accepted == accepted:
                return


def log_fault(task: str, error: Exception) -> None:
    """Log where a fault arose but not its message, which may quote a prompt."""
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    place = f"{trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}" if trace else "?"
    _log.error("%s failed with %s at %s", task, type(error).__name__, place)
