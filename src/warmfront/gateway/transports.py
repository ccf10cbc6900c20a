"""The gateway inside the caller's process, as httpx2 transports for the official SDKs."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing, contextmanager
from functools import partial
from typing import Generic, TypeVar, Unpack, cast

import anyio
import httpx2

from warmfront.apis.codings import MAX_BODY_BYTES
from warmfront.gateway.call import Call
from warmfront.gateway.drivers import Opened, drive, drive_async
from warmfront.gateway.pipeline import Options, open_pipeline
from warmfront.gateway.reading import is_model_call
from warmfront.gateway.wire import Request, WholeResponse, keep_alive_options, tunnel_for

_Inner = TypeVar("_Inner", httpx2.BaseTransport, httpx2.AsyncBaseTransport)

_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)
"""As the SDKs set them on the transport that this one replaces."""
_UNREAD_S = 0.5


class _Gateway(Generic[_Inner]):
    _default: Callable[..., _Inner]

    def __init__(self, inner: _Inner | None = None, **options: Unpack[Options]) -> None:
        """`inner` does the sending."""
        self.pipeline = open_pipeline(**options)
        self._given: _Inner | None = inner
        self._by_origin: dict[str, _Inner] = {}

    def _inner(self, url: httpx2.URL) -> _Inner:
        if self._given:
            return self._given
        # A client that is given a transport no longer looks at HTTPS_PROXY itself.
        if (origin := _origin(url)) not in self._by_origin:
            made = type(self)._default(
                limits=_LIMITS, proxy=tunnel_for(origin), socket_options=keep_alive_options()
            )
            self._by_origin.setdefault(origin, made)
        return self._by_origin[origin]

    def _inners(self) -> list[_Inner]:
        return [self._given] if self._given else list(self._by_origin.values())


class Transport(_Gateway[httpx2.BaseTransport], httpx2.BaseTransport):
    """For `Anthropic(http_client=httpx2.Client(transport=Transport()))`, and OpenAI alike."""

    _default = httpx2.HTTPTransport

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        inner = self._inner(request.url)
        if not _is_for_us(request):
            return inner.handle_request(request)
        original = _from_httpx(request, request.read())
        call = Call(self.pipeline, original, self._ping)

        def send(outgoing: Request) -> Opened[httpx2.Response]:
            return _opened(inner.handle_request(_to_httpx(outgoing, original, request)))

        with _closing_on_error(call):
            return _watched(drive(call, send, _read), call)

    def close(self) -> None:
        self.pipeline.close()
        for inner in self._inners():
            inner.close()

    def _ping(self, request: Request, timeout_s: float) -> WholeResponse:
        ping = _ping_request(request, timeout_s)
        response = self._inner(ping.url).handle_request(ping)
        return WholeResponse(response.status_code, response.headers.raw, _read(response))


class AsyncTransport(_Gateway[httpx2.AsyncBaseTransport], httpx2.AsyncBaseTransport):
    """For `AsyncAnthropic(http_client=httpx2.AsyncClient(transport=AsyncTransport()))`."""

    _default = httpx2.AsyncHTTPTransport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        inner = self._inner(request.url)
        if not _is_for_us(request):
            return await inner.handle_async_request(request)
        original = _from_httpx(request, await request.aread())
        loop = asyncio.get_running_loop() if self.pipeline.pinger or self.pipeline.gemini else None
        call = Call(self.pipeline, original, partial(self._ping, loop))

        async def send(outgoing: Request) -> Opened[httpx2.Response]:
            return _opened(await inner.handle_async_request(_to_httpx(outgoing, original, request)))

        with _closing_on_error(call):
            return _watched(await drive_async(call, send, _read_async), call)

    async def aclose(self) -> None:
        await anyio.to_thread.run_sync(self.pipeline.close)
        for inner in self._inners():
            await inner.aclose()

    def _ping(
        self, loop: asyncio.AbstractEventLoop | None, request: Request, timeout_s: float
    ) -> WholeResponse:
        """The inner transport's connections belong to the loop that the request ran on."""

        async def send() -> WholeResponse:
            ping = _ping_request(request, timeout_s)
            response = await self._inner(ping.url).handle_async_request(ping)
            body = await _read_async(response)
            return WholeResponse(response.status_code, response.headers.raw, body)

        if loop is None or not loop.is_running():
            raise RuntimeError("the request's event loop has stopped")
        sending = asyncio.run_coroutine_threadsafe(send(), loop)
        try:
            return sending.result(timeout_s)
        finally:
            sending.cancel()


class _WatchedStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, call: Call) -> None:
        self._response, self._call = response, call
        # A program may open several streams before it reads any. The first would then never be
        # seen to answer, and the others would be held to the deadline.
        self._unread = threading.Timer(_UNREAD_S, call.answering)
        self._unread.daemon = True
        self._unread.start()

    def __iter__(self) -> Iterator[bytes]:
        self._unread.cancel()
        with self._call:
            for chunk in cast(httpx2.SyncByteStream, self._response.stream):
                self._call.feed(chunk)
                yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._unread.cancel()
        with self._call:
            async for chunk in cast(httpx2.AsyncByteStream, self._response.stream):
                self._call.feed(chunk)
                yield chunk

    def close(self) -> None:
        self._unread.cancel()
        self._call.close(GeneratorExit())
        self._response.close()

    async def aclose(self) -> None:
        self._unread.cancel()
        self._call.close(GeneratorExit())
        await self._response.aclose()


@contextmanager
def _closing_on_error(call: Call) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.PoolTimeout):
            call.unreachable()
        call.close(error)
        raise


def _opened(response: httpx2.Response) -> Opened[httpx2.Response]:
    return Opened(response.status_code, response.headers.raw, response)


def _read(response: httpx2.Response) -> bytes:
    with closing(response):
        return b"".join(cast(httpx2.SyncByteStream, response.stream))


async def _read_async(response: httpx2.Response) -> bytes:
    async with aclosing(response):
        return b"".join([chunk async for chunk in cast(httpx2.AsyncByteStream, response.stream)])


def _watched(opened: Opened[httpx2.Response], call: Call) -> httpx2.Response:
    status, _, response, body = opened
    unread = response if body is None else httpx2.Response(status, stream=httpx2.ByteStream(body))
    stream = _WatchedStream(unread, call)
    return httpx2.Response(
        status, headers=response.headers, stream=stream, extensions=response.extensions
    )


def _is_for_us(request: httpx2.Request) -> bool:
    length = request.headers.get("content-length", "")
    too_large = length.isdecimal() and int(length) > MAX_BODY_BYTES
    return is_model_call(request.method, request.url.raw_path.decode()) and not too_large


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _from_httpx(request: httpx2.Request, body: bytes) -> Request:
    target = request.url.raw_path.decode()
    return Request(_origin(request.url), target, request.headers.raw, [body], request.method)


def _to_httpx(outgoing: Request, original: Request, request: httpx2.Request) -> httpx2.Request:
    if outgoing is original:
        return request
    return httpx2.Request(
        "POST",
        request.url,
        headers=outgoing.headers,
        content=outgoing.body,
        extensions=request.extensions,
    )


def _ping_request(request: Request, timeout_s: float) -> httpx2.Request:
    return httpx2.Request(
        request.method,
        request.origin + request.target,
        headers=request.headers,
        content=request.body,
        extensions={"timeout": httpx2.Timeout(timeout_s).as_dict()},
    )
