"""Diagnosis, in this process or in one of its own, where it takes no time from requests."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.mirror import LiveEntry
from warmfront.diagnosis.results import Diagnosis
from warmfront.monitor.worker import log_fault

ReadRequest = Callable[[], dict[str, Any] | None]

_NICENESS = 10
_CHILD = "from warmfront.monitor.analyst import answer_calls; answer_calls()"


class Analyst:
    """One thread at a time may call it."""

    def __init__(self, catalog: Catalog, *, excerpts: bool) -> None:
        self._analyser = Analyser(catalog, excerpts=excerpts)

    def diagnose(self, exchange: Exchange, read_request: ReadRequest | None) -> Diagnosis:
        if read_request:
            exchange.request = read_request()
        return self._analyser.observe(exchange)

    def live_entries(self, now_s: float) -> list[LiveEntry]:
        return list(self._analyser.live_entries(now_s))


class AnalystProcess:
    """An `Analyst` in a child, which ends with its parent and is started again if it dies."""

    def __init__(self, load_catalog: Callable[[], Catalog], *, excerpts: bool) -> None:
        self._settings = load_catalog, excerpts
        self._child = self._start()

    def diagnose(self, exchange: Exchange, read_request: ReadRequest | None) -> Diagnosis:
        diagnosis: Diagnosis = self._call("diagnose", exchange, read_request)
        return diagnosis

    def live_entries(self, now_s: float) -> list[LiveEntry]:
        entries: list[LiveEntry] = self._call("live_entries", now_s)
        return entries

    def close(self) -> None:
        with suppress(OSError), self._child:
            self._child.kill()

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
        if self._child.poll() is not None:
            self.close()
            self._child = self._start()
        child, message = self._child, pickle.dumps(call)
        assert child.stdin
        assert child.stdout
        child.stdin.write(message)
        child.stdin.flush()
        if (result := pickle.load(child.stdout)) is None:
            raise ChildProcessError
        return result


def answer_calls() -> None:
    # A service manager signals every process of a service, and the parent still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform != "win32":
        os.nice(_NICENESS)
    calls, answers = sys.stdin.buffer, sys.stdout.buffer
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        load_catalog, excerpts = pickle.load(calls)
        analyst = Analyst(load_catalog(), excerpts=excerpts)
        while True:
            name, *arguments = pickle.load(calls)
            try:
                result = getattr(analyst, name)(*arguments)
            except Exception as error:
                log_fault("Diagnosis", error)
                result = None
            answers.write(pickle.dumps(result))
            answers.flush()
