"""Keeps Ray off the network: as it starts, it may probe routes and cloud metadata addresses."""

import socket
import subprocess

# A namespace of process ids too, so that nothing can outlive the command.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
_SCRIPT = 'ip link set lo up && "$@"; exit $?'


def is_isolated():
    """Whether loopback is this process's only network interface."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolated(command):
    """The command, run in a new network namespace that has loopback alone."""
    return [*_UNSHARE, "sh", "-c", _SCRIPT, "sh", *command]


def why_not_isolated():
    """Why no such namespace can be made here, or None if one can."""
    try:
        trial = subprocess.run(isolated(["true"]), capture_output=True, text=True, check=False)
    except OSError as error:
        return f"needs Linux's unshare: {error}"
    return f"cannot make a network namespace: {trial.stderr.strip()}" if trial.returncode else None
