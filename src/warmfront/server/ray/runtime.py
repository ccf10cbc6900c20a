"""Starts a private Ray on this machine, or joins a cluster.

Ray reads its settings from the environment as it is imported, so it is imported only here, late.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from warmfront.engine.extras import install_command
from warmfront.errors import InputError

_CONNECT_TIMEOUT_S = 5
_OBJECT_STORE_BYTES = 80 * 2**20
# A socket's path may have about 100 bytes, and Ray adds some 70 to its folder's.
_MAX_TEMP_PATH = 16
_INLINE_BYTES = str(128 * 2**20)

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_COLOR_PREFIX": "0",
    "RAY_DEDUP_LOGS": "0",
    # Under `uv run`, Ray would upload the current folder to the cluster.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # A job travels within its call. In the object store, its prompt could be spilled to disk.
    "RAY_max_direct_call_object_size": _INLINE_BYTES,
    "RAY_task_rpc_inlined_bytes_limit": _INLINE_BYTES,
}
_LOCAL_ENVIRONMENT = {
    # Despite its name, on every system this is what keeps Ray's ports on loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Without a token, any user of this machine could run code through those ports.
    "RAY_AUTH_MODE": "token",
    # Serve's controller would print warnings about its own use of Ray.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def require_ray() -> None:
    if not (find_spec("ray") and find_spec("fastapi")):
        raise InputError(f"--replicas needs Ray Serve. Run: {install_command('ray')}")


@contextmanager
def local_ray() -> Iterator[None]:
    """A Ray that only this process can use, and of which nothing is left afterwards."""
    os.environ.update(_ENVIRONMENT | _LOCAL_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray
    from ray._private import services
    from ray._private.node import Node

    parent = None if len(tempfile.gettempdir()) <= _MAX_TEMP_PATH else "/tmp"
    with ExitStack() as stack:
        temp = tempfile.TemporaryDirectory(prefix="wf-", dir=parent, ignore_cleanup_errors=True)
        stack.enter_context(temp)
        groups = stack.enter_context(ExitStack())
        stack.callback(ray.shutdown, wait_for_processes=True)

        def start_in_own_session(*arguments: Any, **options: Any) -> subprocess.Popen[Any]:
            """A signal to our process group must not end Ray before the replicas have saved."""
            process = subprocess.Popen(*arguments, **options, start_new_session=True)
            groups.callback(_end_group, process)
            return process

        with ExitStack() as overrides:
            # Only on Linux do Ray's processes follow this one in death without sharing its group.
            if sys.platform == "linux":
                _override(overrides, services, "ConsolePopen", start_in_own_session)
            # Even with the dashboard and usage reports off, the dashboard's process would start
            # and query the clouds' metadata addresses. The monitor is for autoscaling.
            for step in ("start_api_server", "start_monitor"):
                _override(overrides, Node, step, lambda *_, **__: None)
            ray.init(
                "local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _temp_dir=temp.name,
            )
        yield


def _override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Replace a private name of Ray's until `stack` closes. If it is gone, Ray never starts."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _end_group(leader: subprocess.Popen[Any]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    os.environ.update(_ENVIRONMENT)
    import ray
    from ray.exceptions import AuthenticationError

    try:
        ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, AuthenticationError) as error:
        raise InputError(f"cannot join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_S).close()
    except ValueError:
        raise InputError("--ray takes auto, or the HOST:PORT of the cluster's head.") from None
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}.") from error
