"""Runs an ASGI application on a socket."""

import logging
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from warmfront.errors import InputError
from warmfront.web.protocol import Connection

_BACKLOG = 2048
_SHUTDOWN_GRACE_S = 5
# The proxy leaves a response unfinished when its upstream did.
_NOISE = "ASGI callable returned without completing"


def bind(host: str, port: int) -> socket.socket:
    """Take the address before any slow start-up work, so that a clash shows at once."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from error
    # Accepted connections inherit this. Without it a small event can wait 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def log_to_stderr() -> None:
    """Show warmfront's own log lines, and only warnings from its libraries."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("warmfront").setLevel(logging.INFO)
    logging.getLogger("uvicorn.error").addFilter(lambda line: not str(line.msg).startswith(_NOISE))


def serve(app: ASGIApp, listener: socket.socket, grace_s: int = _SHUTDOWN_GRACE_S) -> None:
    """Serve until SIGINT or SIGTERM, then return, so that the caller can save what it holds.

    After SIGTERM open requests have `grace_s` to finish. Ctrl-C waits the default at most.
    """
    # Uvicorn takes the signals only while its loop runs. One that comes before must not be lost,
    # and the one that it raises again afterwards must not end the process on the spot.
    server, signals = _server(app, grace_s), (signal.SIGINT, signal.SIGTERM)
    previous = {number: signal.signal(number, server.handle_exit) for number in signals}
    try:
        server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def serving(app: ASGIApp, listener: socket.socket | None = None) -> Iterator[str]:
    """Serve from a background thread, by default on a free loopback port, and yield the URL."""
    server = _server(app, _SHUTDOWN_GRACE_S)
    with listener or bind("127.0.0.1", 0) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while not server.started:
            if not thread.is_alive():
                raise RuntimeError("the server did not start")
            time.sleep(0.005)
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            grace_s = self.config.timeout_graceful_shutdown or 0
            self.config.timeout_graceful_shutdown = min(grace_s, _SHUTDOWN_GRACE_S)
        super().handle_exit(sig, frame)


def _server(app: ASGIApp, grace_s: int) -> uvicorn.Server:
    return _Server(
        uvicorn.Config(
            app,
            http=Connection,
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            proxy_headers=False,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=120,
            timeout_graceful_shutdown=grace_s,
        )
    )
