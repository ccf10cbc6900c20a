"""What the CPU offers an engine. Its threads spin as they wait, so too many are ruinous."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def cpu_flags() -> set[str]:
    """The instruction sets, as Linux names them. Empty on other systems."""
    with suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
        return next((set(line.split()) for line in lines if line.startswith("flags")), set())
    return set()


def physical_cores() -> list[set[int]]:
    """The CPUs that this process may use, grouped by core. Needs `os.sched_getaffinity`."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    return list(cores.values())


def usable_cores() -> int:
    """How many physical cores this process may use, within its container's quota."""
    if not hasattr(os, "sched_getaffinity"):
        return _cores_off_linux()
    cores = len(physical_cores())
    return min(cores, quota_cores() or cores)


def _cores_off_linux() -> int:
    if sys.platform == "darwin":
        # Apple silicon's efficiency cores would hold up every pass. Intel Macs lack the first name.
        for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
            with suppress(OSError, ValueError):
                return int(
                    subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout
                )
    try:
        import psutil
    except ImportError:  # It is a dependency only on Windows.
        return os.cpu_count() or 1
    return int(psutil.cpu_count(logical=False) or os.cpu_count() or 1)


def quota_cores() -> int | None:
    """The limit that `docker run --cpus` or Kubernetes has set, which neither library reads."""
    try:
        quota_us, period_us = map(int, _QUOTA_FILE.read_text().split())
    except (OSError, ValueError):
        return None
    return max(quota_us // period_us, 1)
