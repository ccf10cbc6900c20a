"""What a cache holds at this moment, as its owner tells the console and the metrics."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from warmfront.diagnosis.mirror import LiveEntry

_PATIENCE_S = 1.0
_CHEAP_S = 0.005
_CPU_SHARE = 0.005


class Prefill(NamedTuple):
    """A prompt that is being computed."""

    workspace: str
    done_tokens: int
    total_tokens: int


class CacheView(NamedTuple):
    entries: Sequence[LiveEntry]
    memory_bytes: int | None = None
    disk_bytes: int | None = None
    prefills: Sequence[Prefill] = ()


class TimeLimitedView:
    """Takes a view on a thread of its own, and gives the last one if the new one is late."""

    def __init__(self, take: Callable[[], CacheView]) -> None:
        self._take, self._view = take, CacheView([])
        self._taking = threading.Lock()

    def __call__(self) -> CacheView:
        if self._taking.acquire(blocking=False):
            thread = threading.Thread(target=self._refresh, name="warmfront-entries", daemon=True)
            thread.start()
            thread.join(_PATIENCE_S)
        return self._view

    def _refresh(self) -> None:
        try:
            # Diagnosis logs its own faults, and a view that is a little old does no harm.
            with suppress(Exception):
                self._view = self._take()
        finally:
            self._taking.release()


class CacheSampler:
    """Lists a large cache less often, so that watching it takes little time from requests."""

    def __init__(self, take: Callable[[], CacheView]) -> None:
        self._take = take
        self._view = CacheView([])
        self._stale_s = 0.0

    def view(self) -> CacheView:
        if time.monotonic() >= self._stale_s:
            began_s = time.thread_time()
            view, now_s = self._take(), time.time()
            self._view = view._replace(entries=[e for e in view.entries if e.expires_s > now_s])
            if (cost_s := time.thread_time() - began_s) > _CHEAP_S:
                self._stale_s = time.monotonic() + cost_s / _CPU_SHARE
        return self._view
