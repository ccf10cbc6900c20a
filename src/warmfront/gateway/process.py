"""Settings for a process that does nothing but proxy. The transports leave their host's alone."""

import ctypes
import gc
import platform
import sys
from contextlib import suppress

_OPEN_FILES = 10_240
_M_ARENA_MAX = -8
_SWITCH_S = 0.00005
_YOUNG_OBJECTS = 50_000


def tune_process() -> None:
    """Call it before any thread starts."""
    # The imports are most of the objects, and a collection that walks them stalls every stream.
    gc.freeze()
    # A body is many objects that counting frees, and each collection that meets one stalls too.
    gc.set_threshold(_YOUNG_OBJECTS)
    # The event loop must win the interpreter back after each system call, and waits this long.
    sys.setswitchinterval(_SWITCH_S)
    if platform.libc_ver()[0] == "glibc":
        # With one heap, diagnosis reuses the memory that the event loop's bodies leave behind.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    if sys.platform != "win32":
        import resource

        # A stream takes two sockets, and a shell's usual limit is 1,024 files, or 256 on macOS.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < most:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
