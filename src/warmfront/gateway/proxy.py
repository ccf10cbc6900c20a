"""The reverse proxy: an ASGI application in front of one upstream, or several by name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
from starlette.applications import Starlette
from starlette.requests import Request as WebRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from warmfront.apis.anthropic.response import error_body
from warmfront.apis.codings import MAX_BODY_BYTES
from warmfront.apis.errors import ApiError
from warmfront.console.routes import routes
from warmfront.gateway.aws import SigningError, unsigned
from warmfront.gateway.call import Call
from warmfront.gateway.drivers import Opened, drive_async
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import is_model_call
from warmfront.gateway.upstream import SILENCE_TIMEOUT_S, Target, Upstream, end_to_end
from warmfront.gateway.wire import Headers, Request, WholeResponse, header
from warmfront.prompt.jsontext import encode
from warmfront.web.guard import BrowserGuard

logger = logging.getLogger(__name__)

_OWN_PATHS = ("/health", "/metrics", "/console")
_UPSTREAM_ERRORS = (aiohttp.ClientError, OSError)

_Send = Callable[[Request], Awaitable[aiohttp.ClientResponse]]


def proxy_app(
    url: URL | Mapping[str, Target],
    pipeline: Pipeline,
    *,
    bound_host: str = "127.0.0.1",
    silence_timeout_s: float = SILENCE_TIMEOUT_S,
) -> ASGIApp:
    """Relay everything to `url`, but for `/health`, `/metrics` and `/console`.

    A mapping serves each target under `/NAME`, or under every path if its name is empty.
    """
    targets = {"": Target(url)} if isinstance(url, URL) else url
    pages = [Route("/health", _health), *routes(pipeline.monitor, bound_host=bound_host)]
    return BrowserGuard(_Proxy(targets, pipeline, pages, silence_timeout_s), bound_host=bound_host)


async def _health(_: WebRequest) -> Response:
    return JSONResponse({"status": "ok"})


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
        await self.start(status, [(b"content-type", b"application/json")])
        await self.write(encode(error_body(ApiError(status, f"warmfront: {message}"))), last=True)


class _Proxy:
    def __init__(
        self,
        targets: Mapping[str, Target],
        pipeline: Pipeline,
        pages: Sequence[BaseRoute],
        silence_timeout_s: float,
    ) -> None:
        self._targets, self._pipeline, self._silence_timeout_s = (
            targets,
            pipeline,
            silence_timeout_s,
        )
        self._pages = Starlette(routes=pages, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        self._upstreams = {
            name: Upstream(target, silence_timeout_s=self._silence_timeout_s)
            for name, target in self._targets.items()
        }
        self._loop = asyncio.get_running_loop()
        yield
        await asyncio.to_thread(self._pipeline.close)
        for upstream in self._upstreams.values():
            await upstream.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_own(scope["path"]):
            await self._pages(scope, receive, send)
            return
        client = _Client(receive, send)
        work = asyncio.ensure_future(self._answer(scope, client))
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

    async def _answer(self, scope: Scope, client: _Client) -> None:
        path = scope["raw_path"].decode("latin-1")
        name = "" if "" in self._upstreams else path[1:].partition("/")[0]
        upstream = self._upstreams.get(name)
        if not path.startswith("/"):
            await client.refuse(400, "the path must start with /")
        elif upstream is None:
            names = ", ".join(f"/{name}" for name in self._upstreams)
            await client.refuse(404, f"the base URL must end in a provider's name: {names}")
        elif "websocket" in header(scope["headers"], b"upgrade").lower():
            # On this status a client goes over to HTTP at once. On any other it retries first.
            await client.refuse(426, "WebSockets are not relayed: use HTTP")
        else:
            path = (upstream.base_path + path.removeprefix(name and f"/{name}")) or "/"
            query = scope["query_string"].decode("latin-1")
            try:
                await self._forward(upstream, path + (query and f"?{query}"), scope, client)
            except _UPSTREAM_ERRORS as error:
                # The error's own text may quote the URL, and a query may hold a key.
                reason = f"{upstream.origin} failed: {_describe(error)}"
                logger.warning("%s", reason)
                # Once begun, a response is left unfinished: the client must see it break off too.
                if not client.answered:
                    await client.refuse(504 if isinstance(error, TimeoutError) else 502, reason)

    async def _forward(
        self, upstream: Upstream, target: str, scope: Scope, client: _Client
    ) -> None:
        method, body = scope["method"], None
        headers: Headers = end_to_end(scope["headers"])
        if header(headers, b"content-length") or header(scope["headers"], b"transfer-encoding"):
            body = client.body()
        else:
            client.has_no_body()
        # A Bedrock API key needs no signature.
        sign = bool(upstream.signer) and "bearer " not in header(headers, b"authorization").lower()
        if sign:
            headers = unsigned(headers)
        if sign or is_model_call(method, target):
            chunks, whole = await _read_up_to_limit(body) if body else ([], True)
            if whole:
                request = Request(upstream.origin, target, headers, [b"".join(chunks)], method)
                chunks.clear()
                await self._call(partial(upstream.call, sign=sign), request, client)
                return
            if sign or body is None:
                await client.refuse(413, f"a body to sign may have {MAX_BODY_BYTES:,} bytes")
                return
            body = _chain(chunks, body)
        async with await upstream.send(method, target, headers, body) as response:
            await _relay(response, client, lambda chunk: None)

    async def _call(self, send: _Send, request: Request, client: _Client) -> None:
        if not is_model_call(request.method, request.target):
            async with await send(request) as response:
                await _relay(response, client, lambda chunk: None)
            return
        with Call(self._pipeline, request, partial(self._send_own, send)) as call:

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


def _is_own(path: str) -> bool:
    return path in _OWN_PATHS or path.startswith("/console/")


def _describe(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect ({error.os_error.strerror or type(error.os_error).__name__})"
    if isinstance(error, SigningError):
        return str(error)
    return "it timed out" if isinstance(error, TimeoutError) else "the connection broke"
