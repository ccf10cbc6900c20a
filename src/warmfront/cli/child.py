"""Runs a command as if nothing stood between it and whoever started us."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress

SIGNALLED = 128
"""A shell reports a command that a signal ended as this plus the signal's number."""

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_WITNESS_S = 0.1


def run_child(
    command: list[str], environment: Mapping[str, str], started: Callable[[], None]
) -> int:
    """Its exit status, or minus the signal that ended it. Raises OSError if it cannot start."""
    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    child = _Child()
    previous = {number: signal.signal(number, child.pass_on) for number in numbers}
    try:
        process = child.start(command, environment)
        started()
        return process.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        child.dismiss_witness()


def exit_status(status: int) -> int:
    """A shell stops a loop or a script only if its command was ended by Ctrl-C, so we are too."""
    if status == -signal.SIGINT:
        sys.stdout.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else SIGNALLED - status


class _Child:
    """A terminal signals the whole process group, and a parent often signals only us.

    The command must get each signal once, since a second Ctrl-C can mean "quit". A handler cannot
    tell the two cases apart, so an idle process in the group bears witness: a signal to the group
    ends it.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._witness = _start_witness()
        self._missed: list[int] = []

    def start(self, command: list[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(command, env=environment, close_fds=False)
        for number in self._missed:
            self._process.send_signal(number)
        return self._process

    def pass_on(self, number: int, _: object) -> None:
        if self._process is None:
            self._missed.append(number)
        elif not self._got_it_too(self._process, number):
            self._process.send_signal(number)

    def dismiss_witness(self) -> None:
        if self._witness:
            self._witness.communicate()

    def _got_it_too(self, process: subprocess.Popen[bytes], number: int) -> bool:
        if self._witness is None:
            # On Windows the console tells every process itself.
            return number == signal.SIGINT
        with suppress(subprocess.TimeoutExpired, ProcessLookupError):
            self._witness.wait(_WITNESS_S)
            self.dismiss_witness()
            self._witness = _start_witness()
            return os.getpgid(process.pid) == os.getpgrp()
        return False


def _start_witness() -> subprocess.Popen[bytes] | None:
    if sys.platform == "win32":
        return None
    return subprocess.Popen("ulimit -c 0; read _", shell=True, stdin=subprocess.PIPE)
