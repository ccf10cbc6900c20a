"""The GPU and the main memory, as far as they can be told without an inference library."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

_CPU_CACHE_BYTES = 2 * 2**30
_CPU_WORKING_BYTES = 4 * 2**30
_MEMORY_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")


def sees_nvidia_gpu() -> bool:
    """Asks the driver, which heeds CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return not failed and count.value > 0


def default_host_bytes() -> int:
    """A quarter of the machine's memory, or of its container's limit."""
    total = 16 * 2**30
    with suppress(AttributeError, ValueError):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(_MEMORY_LIMIT_FILE.read_text()))
    return total // 4


def memory_budgets(
    cache_bytes: int | None, working_bytes: int | None, pool_bytes: int | None = None
) -> tuple[int, int]:
    """Memory for entries and for running requests. Those not given share what a GPU has free."""
    if pool_bytes is None:
        return (
            _CPU_CACHE_BYTES if cache_bytes is None else cache_bytes,
            _CPU_WORKING_BYTES if working_bytes is None else working_bytes,
        )
    if cache_bytes is None:
        cache_bytes = pool_bytes // 2 if working_bytes is None else pool_bytes - working_bytes
    cache_bytes = max(cache_bytes, 0)
    return cache_bytes, max(pool_bytes - cache_bytes, 0) if working_bytes is None else working_bytes
