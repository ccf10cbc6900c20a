"""The hosts that the proxy talks to."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from warmfront.errors import InputError
from warmfront.gateway.aws import Signer
from warmfront.gateway.wire import (
    CONNECT_TIMEOUT_S,
    PROVIDER_URLS,
    Headers,
    Request,
    header,
    keep_alive_options,
    tunnel_for,
    without,
)

SILENCE_TIMEOUT_S = 3600
"""Longer than any client waits by default, since how long to wait is the client's choice."""

_REGION_IN_HOST = re.compile(r"bedrock-runtime(?:-fips)?\.([a-z0-9-]+)\.")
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
    any_region: bool = False
    """Whether the user named only the service, so that a client may choose another region."""
    read: bool = True
    """If not, requests are only passed on."""
    stand_in: URL | None = None
    """Who answers in its place."""

    def in_region(self, region: str) -> "Target | None":
        """For a client that signed for this region. None if the URL is another region's."""
        if region in ("", self.region):
            return self
        host = self.url.raw_host or ""
        if not _REGION_IN_HOST.search(host):
            return self._replace(region=region)
        moved = self.url.with_host(host.replace(f".{self.region}.", f".{region}."))
        return self._replace(url=moved, region=region) if self.any_region else None


def aws_region(signer: Signer | None = None) -> str:
    """The environment's, or else the profile's. Empty if neither has a valid one."""
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    region = region or (signer and signer.region) or ""
    return region if re.fullmatch(r"[a-z0-9-]+", region) else ""


def target_of(text: str, signer: Signer | None = None) -> Target:
    url = upstream_url(text, signer)
    named = _REGION_IN_HOST.search(url.host or "")
    region = named[1] if named else aws_region(signer)
    if signer and not region:
        raise InputError("signing needs a region: set AWS_REGION, or one in the profile.")
    return Target(url, signer, region, any_region=text.lower() == "bedrock")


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


class Upstreams:
    """Sends requests as given: no header added, no cookie kept, no redirect followed."""

    def __init__(self, trust: ssl.SSLContext, silence_timeout_s: float) -> None:
        self._tunnel_for = lru_cache(maxsize=256)(tunnel_for)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_open_socket, ssl=trust),
            timeout=aiohttp.ClientTimeout(
                sock_connect=CONNECT_TIMEOUT_S, sock_read=silence_timeout_s
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_field_size=2**16,
        )

    async def send(
        self, target: Target, head: Request, body: AsyncIterable[bytes] | None
    ) -> aiohttp.ClientResponse:
        """The response, once its headers are in. The caller closes it."""
        (path, _, query), host = head.target.partition("?"), target.stand_in or target.url
        # Built from parts, so that nothing in a target can be read as a host.
        url = URL.build(
            scheme=host.scheme,
            authority=host.raw_authority,
            path=path,
            query_string=query,
            encoded=True,
        )
        return await self._session.request(
            head.method,
            url,
            headers=[(name.decode(), _field_text(value)) for name, value in head.headers],
            data=body,
            allow_redirects=False,
            proxy=None if target.stand_in else self._tunnel_for(head.origin),
        )

    async def call(
        self, target: Target, request: Request, *, sign: bool = False
    ) -> aiohttp.ClientResponse:
        if sign and target.signer:
            request = await asyncio.to_thread(target.signer.signed, request, target.region)
        return await self.send(target, request, _joined(request) if request.size_bytes else None)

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
