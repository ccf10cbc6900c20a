"""Runs an ASGI application on a socket."""

import logging
import re
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from warmfront.errors import InputError

_BACKLOG = 2048
_SHUTDOWN_GRACE_S = 5
_UPGRADE = re.compile(rb"\r\nupgrade:", re.IGNORECASE)
_HEAD_BYTES = 16_384
# Declining an upgrade is normal, and the proxy leaves a response unfinished when its upstream did.
_NOISE = ("Unsupported upgrade", "No supported WebSocket", "ASGI callable returned without compl")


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


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM, then return, so that the caller can save what it holds."""
    # Uvicorn raises the signal again once it has stopped, which would end the process on the spot.
    signals = (signal.SIGINT, signal.SIGTERM)
    previous = {number: signal.signal(number, lambda *_: None) for number in signals}
    try:
        _server(app).run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def serving(app: ASGIApp) -> Iterator[str]:
    """Serve on a free loopback port from a background thread, and yield the URL."""
    server = _server(app)
    with bind("127.0.0.1", 0) as listener:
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


class _HttpProtocol(HttpToolsProtocol):
    """httptools drops the body of a request that offers an upgrade, as Java's clients do.

    Such a connection goes to h11, which reads it but is slower. Uvicorn has no public way to
    switch, so its version is capped.
    """

    def data_received(self, data: bytes) -> None:
        if self.cycle is not None or not _UPGRADE.search(data, 0, _HEAD_BYTES):
            super().data_received(data)
            return
        self.connections.discard(self)
        other = H11Protocol(self.config, self.server_state, self.app_state, self.loop)
        other.connection_made(self.transport)
        self.transport.set_protocol(other)
        other.data_received(data)


def _server(app: ASGIApp) -> uvicorn.Server:
    return uvicorn.Server(
        uvicorn.Config(
            app,
            http=_HttpProtocol,
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            proxy_headers=False,
            ws="none",
            backlog=_BACKLOG,
            timeout_keep_alive=120,
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_S,
        )
    )
