"""The one thread that drives the scheduler, and with it the engine and the store."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from warmfront.server.jobs import Job, Scope, Tokens
from warmfront.server.scheduling.scheduler import Scheduler
from warmfront.server.store.entries import Store

logger = logging.getLogger(__name__)

# A client often sends its next request at once. Chores wait this long, to keep out of its way.
_SETTLE_S = 0.025
_EXPIRY_CHECK_S = 1.0
# A server that is never idle still writes a piece of the disk tier this often.
_BUSY_SAVE_S = 0.05
PROGRESS_S = 10.0


class EngineThread:
    def __init__(self, scheduler: Scheduler, store: Store) -> None:
        self.scheduler = scheduler
        self._store = store
        self._calls: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._next_chore_s = self._next_save_s = 0.0
        self._logged_s: dict[Job, float] = {}
        self._thread = threading.Thread(target=self._run, name="warmfront-engine", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[], object]) -> None:
        """Run something on the worker's thread, between two passes."""
        self._calls.put(action)

    def submit(self, job: Job) -> None:
        self.call(partial(self.scheduler.submit, job))

    def cancel(self, job: Job) -> None:
        self.call(partial(self.scheduler.cancel, job))

    def next_turn(self, job: Job, tokens: Tokens) -> None:
        self.prefill_when_idle(job.scope, tokens)

    def prefill_when_idle(self, scope: Scope, tokens: Tokens) -> None:
        self.call(partial(self._add_next_turn, scope, tokens))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                wait_s = 0.0 if self.scheduler.busy else self._next_chore_s - time.monotonic()
                try:
                    action = self._calls.get(timeout=max(0.0, wait_s))
                except queue.Empty:
                    action = self._step if self.scheduler.busy else self._chore
                if action is None:
                    break
                action()
            except Exception:
                logger.exception("the scheduler failed; its requests are answered with errors")
                self.scheduler.fail_all()
                self._next_chore_s = time.monotonic() + _EXPIRY_CHECK_S
        self.scheduler.fail_all()
        self._store.close()

    def _step(self) -> None:
        if pause_s := self.scheduler.step():
            time.sleep(pause_s)
        if time.monotonic() >= self._next_save_s:
            self._store.save_some()
            self._next_save_s = time.monotonic() + _BUSY_SAVE_S
        self._next_chore_s = time.monotonic() + _SETTLE_S
        self._log_progress()

    def _log_progress(self) -> None:
        now_s, prefills = time.monotonic(), self.scheduler.prefills()
        self._logged_s = {job: self._logged_s.get(job, now_s) for job in prefills}
        for job, prefill in prefills.items():
            if now_s - self._logged_s[job] >= PROGRESS_S:
                self._logged_s[job] = now_s
                logger.info("prefill workspace=%s computed=%d of=%d", *prefill)

    def _chore(self) -> None:
        more = self.scheduler.idle()
        self._next_chore_s = time.monotonic() + (0.0 if more else _EXPIRY_CHECK_S)
        self._next_save_s = self._next_chore_s + _BUSY_SAVE_S

    def _add_next_turn(self, scope: Scope, tokens: Tokens) -> None:
        self.scheduler.next_turns.add(scope, tokens)
        self._next_chore_s = min(self._next_chore_s, time.monotonic() + _SETTLE_S)
