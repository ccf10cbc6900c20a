"""How many threads an engine should start. They spin as they wait, so too many are ruinous."""

import os
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
_SIBLINGS_FILE = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


def usable_cores() -> int:
    """The physical cores that this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return max((os.cpu_count() or 1) // 2, 1)
    paths = [Path(_SIBLINGS_FILE.format(cpu)) for cpu in os.sched_getaffinity(0)]
    cores = len({path.read_text() if path.exists() else path for path in paths})
    return min(cores, quota_cores() or cores)


def quota_cores() -> int | None:
    """The limit that `docker run --cpus` or Kubernetes has set, which neither library reads."""
    try:
        quota_us, period_us = map(int, _QUOTA_FILE.read_text().split())
    except (OSError, ValueError):
        return None
    return max(quota_us // period_us, 1)
