"""uvicorn's HTTP protocol, with what a proxy needs added.

It leans on attributes of uvicorn's that are not public, so its version is capped.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import httptools
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

logger = logging.getLogger(__name__)

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_SCOPE_KEY = "warmfront.connection"
_CONNECTION = (b"connection", b"proxy-connection")
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"
_MAX_EARLY_BYTES = 2**16


class Connection(HttpToolsProtocol):
    """httptools drops the body of a request that offers an upgrade, as Java's clients do.

    So such a head is parsed a second time, without the offer.
    """

    label: object = None
    """What `serve_tls` was given, on a connection that it made."""
    _declined: bytes | None = None
    _early: bytes | None = None
    """What has followed a CONNECT."""
    _tunnel: asyncio.Task[object] | None = None

    @contextmanager
    def taken_over(self) -> Iterator[Streams]:
        """The connection itself, for a tunnel or a WebSocket. It is closed afterwards."""
        reader = asyncio.StreamReader()
        protocol = asyncio.StreamReaderProtocol(reader)
        # This keeps uvicorn from answering the request itself.
        self.cycle.disconnected = True
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        if self._early is not None:
            reader.feed_data(self._early)
            self._tunnel = asyncio.current_task()
        if self not in self.connections:
            reader.feed_eof()
        try:
            yield reader, asyncio.StreamWriter(self.transport, protocol, reader, self.loop)
        finally:
            self.connections.discard(self)
            self.transport.close()

    async def serve_tls(self, plain: socket.socket, context: ssl.SSLContext, label: object) -> None:
        """Serve the same application on another socket. Raises OSError if the handshake fails."""
        inner = Connection(self.config, self.server_state, self.app_state, self.loop)
        inner.label = label
        await self.loop.connect_accepted_socket(lambda: inner, plain, ssl=context)

    def shutdown(self) -> None:
        if self._tunnel:
            self._tunnel.cancel()
        else:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self.cycle is None and data.startswith(_HTTP2_PREFACE):
            logger.warning(
                "A client spoke HTTP/2, and only HTTP/1.1 is served. Give the AWS SDK for "
                "JavaScript `requestHandler: new NodeHttpHandler()`."
            )
        while data and self._early is None:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self.send_400_response("Invalid HTTP request received.")
                return
            except httptools.HttpParserUpgrade as offer:
                head, self._declined, data = self._declined, None, data[offer.args[0] :]
                if head is None:
                    self._early = b""
                    break
                data = head + data
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        if self._early is not None:
            self._early += data
            if len(self._early) > _MAX_EARLY_BYTES:
                self.transport.close()

    def on_headers_complete(self) -> None:
        method = self.parser.get_method()
        if not self.parser.should_upgrade() or method == b"CONNECT":
            self.scope[_SCOPE_KEY] = self, self.url.decode("latin-1")  # type: ignore[literal-required]
            self.url = b"/" if method == b"CONNECT" else self.url
            super().on_headers_complete()
            self.cycle.keep_alive &= method != b"CONNECT"
            return
        # An offer takes both headers. `Upgrade` stays, so that the application can see it.
        fields = [
            (name, value.lower().replace(b"upgrade", b"te") if name in _CONNECTION else value)
            for name, value in self.headers
        ]
        start = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
        self._declined = b"\r\n".join([start, *map(b": ".join, fields), b"", b""])

    def on_message_complete(self) -> None:
        if self._declined is None:
            super().on_message_complete()


def connection_of(scope: Scope) -> tuple[Connection, str]:
    """A request's connection, and its target as the client wrote it: a path, a URL or a host."""
    connection, target = scope[_SCOPE_KEY]
    return connection, target
