"""The forward proxy of `run`. It reads requests to model hosts, and tunnels all else unread.

A client names the host itself, so no request can go anywhere but where it would have gone. Where a
client cannot be served, its connections to that host are tunnelled too.
"""

import asyncio
import hmac
import logging
import socket
import ssl
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from warmfront.gateway import tunnels
from warmfront.gateway.relay import Relay
from warmfront.gateway.upstream import Target
from warmfront.gateway.wire import header
from warmfront.web.protocol import Connection, Streams, connection_of

logger = logging.getLogger(__name__)

USER = "warmfront"

_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_TLS_HEADER_BYTES = 5
_REJECTION_S = 2.0
"""A client that hangs up this soon, having asked nothing, has probably refused the certificate."""
_MAX_NOTED_HOSTS = 20


@dataclass(slots=True)
class _Opened:
    """One connection whose TLS ends here."""

    target: Target
    used: bool = False


class ForwardProxy:
    """ASGI middleware. Requests that are not for a proxy go on to `app`."""

    def __init__(
        self,
        app: ASGIApp,
        relay: Relay,
        *,
        password: str,
        targets: Mapping[str, Target],
        context: ssl.SSLContext,
        allowed: Collection[str] | None = None,
    ) -> None:
        """`targets` are the hosts to read, by name. `context` has a certificate for them.

        If `allowed` is given, it names the only other hosts that may be reached.
        """
        self.other_hosts: dict[str, None] = {}
        """The first few that were asked for, and are neither targets nor in `allowed`."""
        self._allowed = allowed
        self._app, self._relay, self._targets, self._context = app, relay, targets, context
        self._login = b"Basic " + b64encode(f"{USER}:{password}".encode())
        self._rejections: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, written = connection_of(scope) if scope["type"] == "http" else (None, "/")
        if connection and isinstance(opened := connection.label, _Opened):
            opened.used = True
            # A host that has been served is given up only after two hang-ups in a row.
            host = opened.target.url.raw_host or ""
            self._rejections[host] = -1 if self._rejections[host] <= 0 else self._rejections[host]
            await self._relay.serve(opened.target, scope, receive, send)
        elif connection is None or (written.startswith("/") and scope["method"] != "CONNECT"):
            await self._app(scope, receive, send)
        elif refusal := await self._serve(connection, written, scope, receive, send):
            await refusal(scope, receive, send)

    async def _serve(
        self, connection: Connection, written: str, scope: Scope, receive: Receive, send: Send
    ) -> PlainTextResponse | None:
        login = header(scope["headers"], b"proxy-authorization").encode("latin-1")
        if not hmac.compare_digest(login, self._login):
            challenge = {"proxy-authenticate": f'Basic realm="{USER}"'}
            return PlainTextResponse("This proxy is for one command only.", 407, challenge)
        connects = scope["method"] == "CONNECT"
        try:
            url = URL(f"https://{written}" if connects else written).origin()
        except ValueError:
            return PlainTextResponse("The request names no host.", 400)
        listed = self._targets.get(host := url.raw_host or "")
        target = listed._replace(url=url) if listed else Target(url, read=False)
        if not listed and host not in (self._allowed or ()):
            if len(self.other_hosts) < _MAX_NOTED_HOSTS:
                self.other_hosts[host] = None
            if self._allowed is not None:
                return PlainTextResponse("warmfront run --offline blocks this host.", 403)
        if not connects:
            # Some clients, such as older axios, send the whole URL in place of a CONNECT.
            await self._relay.serve(target, scope, receive, send)
            return None
        try:
            await self._connect(connection, target)
        except OSError as error:
            return PlainTextResponse(f"Cannot connect: {error.strerror or 'no answer'}", 502)
        except asyncio.CancelledError:
            # The server is stopping, and whatever still holds a tunnel has outlived the command.
            pass
        return None

    async def _connect(self, connection: Connection, target: Target) -> None:
        url, trust = target.url, self._relay.trust
        gave_up = self._rejections[url.raw_host or ""] > 0 or url in self._relay.unverified
        if not target.read or (gave_up and not target.stand_in):
            upstream = await tunnels.connect(url, trust)
            with connection.taken_over() as client:
                client[1].write(_ESTABLISHED)
                await tunnels.join(client, upstream)
            return
        with connection.taken_over() as client, suppress(OSError, asyncio.IncompleteReadError):
            client[1].write(_ESTABLISHED)
            hello = await _first_record(client[0])
            if self._speaks_our_protocol(hello) or target.stand_in:
                await self._open(connection, client, hello, target)
                return
            logger.warning("a client of %s does not use HTTP/1.1, so it went direct.", url.host)
            upstream = await tunnels.connect(url, trust)
            upstream[1].write(hello)
            await tunnels.join(client, upstream)

    async def _open(
        self, connection: Connection, client: Streams, hello: bytes, target: Target
    ) -> None:
        """Serve the tunnel's requests here, on a connection of their own."""
        ours, theirs = socket.socketpair()
        opened, start_s = _Opened(target), time.monotonic()
        inner = await asyncio.open_connection(sock=ours)
        inner[1].write(hello)
        handshake = asyncio.ensure_future(connection.serve_tls(theirs, self._context, opened))
        try:
            await tunnels.join(client, inner)
        finally:
            (failure,) = await asyncio.gather(handshake, return_exceptions=True)
        if not opened.used and time.monotonic() < start_s + _REJECTION_S:
            host = target.url.raw_host or ""
            self._rejections[host] += 2 if isinstance(failure, ssl.SSLError) else 1
            if self._rejections[host] > 0:
                logger.warning(
                    "a client of %s did not accept the certificate of this run. That connection "
                    "failed, and later ones to this host were not read.",
                    host,
                )

    def _speaks_our_protocol(self, hello: bytes) -> bool:
        """gRPC, for one, offers only HTTP/2. A trial handshake shows what would be chosen."""
        received = ssl.MemoryBIO()
        received.write(hello)
        trial = self._context.wrap_bio(received, ssl.MemoryBIO(), server_side=True)
        with suppress(ssl.SSLError):
            trial.do_handshake()
        return hello.startswith(_TLS_HANDSHAKE) and trial.selected_alpn_protocol() != "h2"


async def _first_record(reader: asyncio.StreamReader) -> bytes:
    """A client's first TLS record, or its first few bytes if it speaks something else."""
    head = await reader.readexactly(_TLS_HEADER_BYTES)
    length = int.from_bytes(head[-2:]) if head.startswith(_TLS_HANDSHAKE) else 0
    return head + await reader.readexactly(length)
