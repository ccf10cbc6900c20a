"""Passes one HTTP request to its upstream and the response back, for both kinds of proxy."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import cache, partial

import aiohttp
from starlette.types import Receive, Scope, Send
from yarl import URL

from warmfront.apis.anthropic.response import error_body
from warmfront.apis.codings import MAX_BODY_BYTES
from warmfront.apis.errors import ApiError
from warmfront.apis.table import find_route
from warmfront.gateway import tunnels
from warmfront.gateway.aws import SigningError, signed_region, unsigned
from warmfront.gateway.call import Call
from warmfront.gateway.drivers import Opened, drive_async
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import is_model_call
from warmfront.gateway.upstream import SILENCE_TIMEOUT_S, Target, Upstreams, end_to_end
from warmfront.gateway.wire import Headers, Request, WholeResponse, header
from warmfront.prompt.jsontext import encode
from warmfront.web.protocol import connection_of

logger = logging.getLogger(__name__)

_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError)

_Send = Callable[[Request], Awaitable[aiohttp.ClientResponse]]


async def refuse(send: Send, status: int, message: str) -> None:
    headers = [(b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    body = encode(error_body(ApiError(status, f"warmfront: {message}")))
    await send({"type": "http.response.body", "body": body})


class _Client:
    """The caller's side of one request."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._body_read = asyncio.Event()
        self.answered = False
        self.finished = False

    async def body(self) -> AsyncIterator[bytes]:
        while not self._body_read.is_set():
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._body_read.set()
                # Half a body must never pass for a whole one. `left` ends the request.
                await asyncio.Future()
            if not message.get("more_body"):
                self._body_read.set()
            yield message.get("body", b"")

    def has_no_body(self) -> None:
        self._body_read.set()

    async def left(self) -> None:
        await self._body_read.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def start(self, status: int, headers: Headers) -> None:
        self.answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, chunk: bytes, *, last: bool = False) -> None:
        self.finished = last
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})

    async def refuse(self, status: int, message: str) -> None:
        self.answered = self.finished = True
        await refuse(self._send, status, message)


class Relay:
    def __init__(
        self,
        pipeline: Pipeline,
        *,
        trust: ssl.SSLContext | None = None,
        silence_timeout_s: float = SILENCE_TIMEOUT_S,
        transparent: bool = False,
    ) -> None:
        """With `transparent`, the client has not chosen this proxy, and must notice no change."""
        self.pipeline, self.trust = pipeline, trust or _system_trust()
        self.unverified: set[URL] = set()
        """The hosts whose certificates did not pass."""
        self._silence_timeout_s, self._transparent = silence_timeout_s, transparent

    @asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        self._upstreams = Upstreams(self.trust, self._silence_timeout_s)
        self._loop = asyncio.get_running_loop()
        yield
        await asyncio.to_thread(self.pipeline.close)
        await self._upstreams.close()

    async def serve(
        self, target: Target, scope: Scope, receive: Receive, send: Send, *, prefix: str = ""
    ) -> None:
        """The target's own path takes the place of `prefix` in the request's."""
        path = scope["raw_path"].decode("latin-1").removeprefix(prefix)
        query = scope["query_string"].decode("latin-1")
        path = (target.url.raw_path.rstrip("/") + path or "/") + (query and f"?{query}")
        headers = end_to_end(scope["headers"])
        head = Request(str(target.url.origin()), path, headers, [], scope["method"])
        client = _Client(receive, send)
        work = asyncio.ensure_future(self._answer(target, head, scope, client))
        watch = asyncio.ensure_future(client.left())
        # Dropping the upstream's connection stops it generating, and billing, for nobody.
        watch.add_done_callback(lambda _: client.finished or work.cancel())
        try:
            await work
        except asyncio.CancelledError:
            # Unless the client left, the server is stopping and has waited long enough.
            if not watch.done():
                logger.warning("Stopping, with a response unfinished.")
                if not client.answered:
                    await client.refuse(503, "the proxy is stopping")
        finally:
            watch.cancel()

    async def _answer(self, target: Target, head: Request, scope: Scope, client: _Client) -> None:
        try:
            if "websocket" in header(scope["headers"], b"upgrade").lower():
                await self._pass_websocket(target, head, scope, client)
            else:
                await self._forward(target, head, scope, client)
        except _UPSTREAM_ERRORS as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                self.unverified.add(target.url.origin())
            # The error's own text may quote the URL, and a query may hold a key.
            reason = f"{head.origin} failed: {_describe(error)}"
            logger.warning("%s", reason)
            # Once begun, a response is left unfinished: the client must see it break off too.
            if not client.answered:
                await client.refuse(504 if isinstance(error, TimeoutError) else 502, reason)

    async def _pass_websocket(
        self, target: Target, head: Request, scope: Scope, client: _Client
    ) -> None:
        agent = header(head.headers, b"originator") or header(head.headers, b"user-agent")
        can_use_http = agent.lower().startswith("codex") or not self._transparent
        if target.stand_in or (can_use_http and target.read and find_route(head.target)):
            # On this status a client goes over to HTTP at once. On any other it retries first.
            await client.refuse(426, "a WebSocket cannot be cached: use HTTP")
            return
        upstream = await tunnels.connect(target.url, self.trust, tls=target.url.scheme == "https")
        if self._transparent and target.read:
            logger.warning("a WebSocket to %s was passed on unread.", target.url.host)
        fields = [(b"host", head.origin.partition("://")[2].encode()), *head.headers]
        fields += [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
        start = f"{head.method} {head.target} HTTP/1.1".encode("latin-1")
        upstream[1].write(b"\r\n".join([start, *map(b": ".join, fields), b"", b""]))
        client.answered = client.finished = True
        with connection_of(scope)[0].taken_over() as streams:
            await tunnels.join(streams, upstream)

    async def _forward(self, target: Target, head: Request, scope: Scope, client: _Client) -> None:
        headers, body = head.headers, None
        if header(headers, b"content-length") or header(scope["headers"], b"transfer-encoding"):
            body = client.body()
        else:
            client.has_no_body()
        # A Bedrock API key needs no signature.
        sign = bool(target.signer) and "bearer " not in header(headers, b"authorization").lower()
        if sign:
            if (chosen := target.in_region(region := signed_region(headers))) is None:
                await client.refuse(400, f"the client chose {region}, but this is {target.region}")
                return
            target = chosen
            head = head._replace(origin=str(target.url.origin()), headers=unsigned(headers))
        if sign or (target.read and is_model_call(head.method, head.target)):
            chunks, whole = await _read_up_to_limit(body) if body else ([], True)
            if whole:
                request = head._replace(parts=[b"".join(chunks)])
                chunks.clear()
                await self._call(partial(self._upstreams.call, target, sign=sign), request, client)
                return
            if sign or body is None:
                await client.refuse(413, f"a body to sign may have {MAX_BODY_BYTES:,} bytes")
                return
            body = _chain(chunks, body)
        async with await self._upstreams.send(target, head, body) as response:
            await _relay(response, client, lambda chunk: None)

    async def _call(self, send: _Send, request: Request, client: _Client) -> None:
        if not is_model_call(request.method, request.target):
            async with await send(request) as response:
                await _relay(response, client, lambda chunk: None)
            return
        with Call(self.pipeline, request, partial(self._send_own, send)) as call:

            async def open_response(outgoing: Request) -> Opened[aiohttp.ClientResponse]:
                try:
                    response = await send(outgoing)
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, SigningError):
                    call.unreachable()
                    raise
                return Opened(response.status, response.raw_headers, response)

            status, headers, response, error = await drive_async(call, open_response, _read)
            if error is None:
                async with response:
                    await _relay(response, client, call.feed)
            else:
                await client.start(status, end_to_end(headers))
                await client.write(error, last=True)

    def _send_own(self, send: _Send, request: Request, timeout_s: float) -> WholeResponse:
        async def exchange() -> WholeResponse:
            async with asyncio.timeout(timeout_s):
                response = await send(request)
                return WholeResponse(response.status, response.raw_headers, await _read(response))

        return asyncio.run_coroutine_threadsafe(exchange(), self._loop).result(timeout_s)


async def _read(response: aiohttp.ClientResponse) -> bytes:
    async with response:
        return await response.read()


async def _relay(
    response: aiohttp.ClientResponse, client: _Client, watch: Callable[[bytes], None]
) -> None:
    await client.start(response.status, end_to_end(response.raw_headers))
    async for chunk in response.content.iter_any():
        await client.write(chunk, last=response.content.at_eof())
        watch(chunk)
    if not client.finished:
        await client.write(b"", last=True)


async def _read_up_to_limit(body: AsyncIterator[bytes]) -> tuple[list[bytes], bool]:
    chunks, size_bytes = [], 0
    async for chunk in body:
        chunks.append(chunk)
        size_bytes += len(chunk)
        if size_bytes > MAX_BODY_BYTES:
            return chunks, False
    return chunks, True


async def _chain(first: list[bytes], rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    first.reverse()
    while first:
        yield first.pop()
    async for chunk in rest:
        yield chunk


@cache
def _system_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def _describe(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect ({error.os_error.strerror or type(error.os_error).__name__})"
    if isinstance(error, SigningError):
        return str(error)
    return "it timed out" if isinstance(error, TimeoutError) else "the connection broke"
