"""A host that the proxy talks to."""

import asyncio
import os
import re
import socket
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from warmfront.errors import InputError
from warmfront.gateway.aws import Signer
from warmfront.gateway.wire import (
    PROVIDER_URLS,
    Headers,
    Request,
    header,
    keep_alive_options,
    tunnel_for,
    without,
)

CONNECT_TIMEOUT_S = 30
SILENCE_TIMEOUT_S = 3600
"""Longer than any client waits by default, since how long to wait is the client's choice."""

_HOP_BY_HOP = {
    b"connection",
    b"expect",
    b"host",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
}


class Target(NamedTuple):
    """Where requests go, and who signs them there."""

    url: URL
    signer: Signer | None = None
    region: str = ""


def aws_region(signer: Signer | None = None) -> str:
    """The environment's, or else the profile's. Empty if neither has a valid one."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or (signer and signer.region) or ""
    return region if re.fullmatch(r"[a-z0-9-]+", region) else ""


def target_of(text: str, signer: Signer | None = None) -> Target:
    url = upstream_url(text, signer)
    named = re.search(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.", url.host or "")
    region = named[1] if named else aws_region(signer)
    if signer and not region:
        raise InputError("signing needs a region: set AWS_REGION, or one in the profile.")
    return Target(url, signer, region)


def upstream_url(text: str, signer: Signer | None = None) -> URL:
    """Read UPSTREAM: a URL, or the name of a provider."""
    spelled = PROVIDER_URLS.get(text.lower(), text)
    if text.lower() == "bedrock":
        if not (region := aws_region(signer)):
            raise InputError(
                "`bedrock` needs a region: set AWS_REGION, or give the endpoint's URL."
            )
        spelled = spelled.format(region=region)
    # No message repeats the text, which may hold a key.
    try:
        url = URL(spelled)
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise InputError(
            f"UPSTREAM must be an http:// or https:// URL, or one of {', '.join(PROVIDER_URLS)}."
        )
    if url.user or url.password or url.query_string or url.fragment:
        raise InputError(
            "UPSTREAM may have a path, but no user, password, query or fragment. "
            "Let each client send its own key."
        )
    return url


def end_to_end(headers: Headers) -> list[tuple[bytes, bytes]]:
    """Leave out the headers that describe one connection."""
    named = {name.strip().encode("latin-1") for name in header(headers, b"connection").split(",")}
    return without(headers, _HOP_BY_HOP | {name.lower() for name in named})


class Upstream:
    """Sends requests as given: no header added, no cookie kept, no redirect followed."""

    def __init__(self, target: Target, *, silence_timeout_s: float = SILENCE_TIMEOUT_S) -> None:
        url, self.signer, self._region = target
        self.origin = str(url.origin())
        self.base_path = url.raw_path.rstrip("/")
        self._url = url
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_open_socket),
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_TIMEOUT_S, sock_read=silence_timeout_s
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            proxy=tunnel_for(self.origin),
            max_field_size=2**16,
        )

    async def send(
        self, method: str, target: str, headers: Headers, body: AsyncIterable[bytes] | None
    ) -> aiohttp.ClientResponse:
        """The response, once its headers are in. The caller closes it."""
        path, _, query = target.partition("?")
        # Built from parts, so that nothing in a target can be read as a host.
        url = URL.build(
            scheme=self._url.scheme,
            authority=self._url.raw_authority,
            path=path,
            query_string=query,
            encoded=True,
        )
        fields = [(name.decode(), _field_text(value)) for name, value in headers]
        return await self._session.request(
            method, url, headers=fields, data=body, allow_redirects=False
        )

    async def call(self, request: Request, *, sign: bool = False) -> aiohttp.ClientResponse:
        if sign and self.signer:
            request = await asyncio.to_thread(self.signer.signed, request, self._region)
        body = _joined(request) if request.size_bytes else None
        return await self.send(request.method, request.target, request.headers, body)

    async def close(self) -> None:
        await self._session.close()


async def _joined(request: Request) -> AsyncIterator[bytes]:
    """Join the parts only as they are written, so that the copy does not last for the stream."""
    yield request.body


def _open_socket(address: tuple[Any, ...]) -> socket.socket:
    connection = socket.socket(*address[:3])
    for option in keep_alive_options():
        with suppress(OSError):
            connection.setsockopt(*option)
    return connection


def _field_text(value: bytes) -> str:
    """aiohttp writes UTF-8, so a value in Latin-1 keeps its letters but not its bytes."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
