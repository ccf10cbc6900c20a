"""Diagnosis, in this process or in one of its own, where it takes no time from requests."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.limits import DEFAULT_LIMITS, Limits
from warmfront.diagnosis.mirror import LiveEntry
from warmfront.diagnosis.recall import Recall
from warmfront.diagnosis.results import Diagnosis
from warmfront.monitor.sketch_file import SketchFile
from warmfront.monitor.worker import log_fault

ReadRequest = Callable[[], dict[str, Any] | None]

STALL_S = 20.0
"""A child that takes longer over one call is ended. It is a low-priority process."""
_REST_S = 30.0
"""After that none is started for this long, so that stalls cannot hold up the ledger in turn."""
_WATCH_EVERY_S = 0.25
_NICENESS = 10
_CHILD = "from warmfront.monitor.analyst import answer_calls; answer_calls()"


class Settings(NamedTuple):
    excerpts: bool
    secret: bytes
    sketches: SketchFile
    limits: Limits = DEFAULT_LIMITS


class Analyst:
    """One thread at a time may call it."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._catalog, self._settings = catalog, settings
        self._analyser: Analyser | None = None

    def diagnose(self, exchange: Exchange, read_request: ReadRequest | None) -> Diagnosis:
        if self._analyser is None:
            recall = Recall(self._settings.secret, self._settings.sketches.read())
            self._analyser = Analyser(
                self._catalog, self._settings.excerpts, recall, limits=self._settings.limits
            )
        if read_request:
            exchange.request = read_request()
        return self._analyser.observe(exchange)

    def live_entries(self, now_s: float) -> list[LiveEntry]:
        return list(self._analyser.live_entries(now_s)) if self._analyser else []

    def save(self) -> bool:
        """Store the digests by which the next process will judge."""
        if self._analyser:
            self._settings.sketches.write(self._analyser.take_sketches())
        return True


class AnalystProcess:
    """An `Analyst` in a child, which ends with its parent and is replaced if it dies or stalls."""

    def __init__(self, load_catalog: Callable[[], Catalog], settings: Settings) -> None:
        self._settings = load_catalog, settings
        self._child = self._start()
        self._called_s: float | None = None
        self._rest_until_s = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="warmfront-watchdog", daemon=True).start()

    def diagnose(self, exchange: Exchange, read_request: ReadRequest | None) -> Diagnosis:
        diagnosis: Diagnosis = self._call("diagnose", exchange, read_request)
        return diagnosis

    def live_entries(self, now_s: float) -> list[LiveEntry]:
        entries: list[LiveEntry] = self._call("live_entries", now_s)
        return entries

    def save(self) -> bool:
        return bool(self._call("save"))

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._rest_until_s

    def give_up(self) -> None:
        """End the child. The call that waits for it raises, and so do all for a while."""
        self._rest_until_s = time.monotonic() + _REST_S
        self._child.kill()

    def close(self) -> None:
        self._closed.set()
        self.give_up()
        self._reap()

    def _reap(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_EVERY_S):
            called_s = self._called_s
            if called_s is not None and time.monotonic() - called_s > STALL_S:
                self.give_up()

    def _start(self) -> "subprocess.Popen[bytes]":
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C leaves it to finish what is queued.
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _CHILD], stdin=pipe, stdout=pipe, start_new_session=True
        )
        assert child.stdin
        pickle.dump(self._settings, child.stdin)
        child.stdin.flush()
        return child

    def _call(self, *call: object) -> Any:
        if self.is_resting:
            raise ChildProcessError
        if self._child.poll() is not None:
            self._reap()
            self._child = self._start()
        child, message = self._child, pickle.dumps(call)
        assert child.stdin
        assert child.stdout
        self._called_s = time.monotonic()
        try:
            child.stdin.write(message)
            child.stdin.flush()
            result = pickle.load(child.stdout)
        finally:
            self._called_s = None
        if result is None:
            raise ChildProcessError
        return result


def answer_calls() -> None:
    # A service manager signals every process of a service, and the parent still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(_NICENESS)
    calls, answers = sys.stdin.buffer, sys.stdout.buffer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        load_catalog, settings = pickle.load(calls)
        analyst = Analyst(load_catalog(), settings)
        while True:
            name, *arguments = pickle.load(calls)
            try:
                result = getattr(analyst, name)(*arguments)
            except Exception as error:
                log_fault("Diagnosis", error)
                result = None
            answers.write(pickle.dumps(result))
            answers.flush()
