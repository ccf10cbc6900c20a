"""The one thread that drives the scheduler, and with it the engine and the store."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from warmfront.server.scheduler import Scheduler
from warmfront.server.store import Store

logger = logging.getLogger(__name__)

# A client often sends its next request at once. Chores wait this long, to keep out of its way.
_SETTLE_S = 0.025
_EXPIRY_CHECK_S = 1.0
# A server that is never idle still writes one file of the disk tier this often.
_BUSY_SAVE_S = 0.25


class Worker:
    def __init__(self, scheduler: Scheduler, store: Store) -> None:
        self.scheduler = scheduler
        self._store = store
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._next_save_s = 0.0
        self._thread = threading.Thread(target=self._run, name="warmfront-engine", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], object]) -> None:
        """Run something on the worker's thread, between two passes."""
        self._calls.put(action)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        wait_s = 0.0
        while True:
            try:
                try:
                    action = self._calls.get(timeout=wait_s)
                except queue.Empty:
                    wait_s = self._work()
                    continue
                if action is None:
                    break
                action()
                wait_s = 0.0 if self.scheduler.busy else _SETTLE_S
            except Exception:
                logger.exception("the scheduler failed; its requests are answered with errors")
                self.scheduler.fail_all()
                wait_s = _EXPIRY_CHECK_S
        self.scheduler.fail_all()
        while self.scheduler.drafts.drop_oldest():
            pass
        self._store.close()

    def _work(self) -> float:
        """Run a pass or a chore, and say how long to wait for a call before the next."""
        if not self.scheduler.busy:
            self._next_save_s = time.monotonic() + _BUSY_SAVE_S
            return 0.0 if self.scheduler.idle() else _EXPIRY_CHECK_S
        self.scheduler.step()
        if self.scheduler.busy and time.monotonic() >= self._next_save_s:
            self._store.save_some()
            self._next_save_s = time.monotonic() + _BUSY_SAVE_S
        return 0.0 if self.scheduler.busy else _SETTLE_S
