"""Keeps other sites' pages from calling a server through the user's browser."""

import ipaddress
from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from warmfront.apis.anthropic.response import error_body
from warmfront.apis.errors import ApiError
from warmfront.prompt.jsontext import encode


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class BrowserGuard:
    """ASGI middleware that answers 403 to a foreign `Origin` or, on loopback, a foreign `Host`.

    The `Host` check stops DNS rebinding, where a page reaches loopback under its own site's name.
    Off loopback any name may be right, and keys do that job.
    """

    def __init__(self, app: ASGIApp, *, bound_host: str, allow_origins: Iterable[str] = ()) -> None:
        self._allowed = frozenset(allow_origins)
        self._app = app
        self._loopback_only = is_loopback(bound_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reason = self._refusal(scope) if scope["type"] == "http" else None
        if reason is None:
            await self._app(scope, receive, send)
            return
        error = error_body(ApiError(403, reason))
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 403, "headers": headers})
        await send({"type": "http.response.body", "body": encode(error)})

    def _refusal(self, scope: Scope) -> str | None:
        host, origin, site, mode = _headers(
            scope["headers"], (b"host", b"origin", b"sec-fetch-site", b"sec-fetch-mode")
        )
        if self._loopback_only and not is_loopback(_hostname(host)):
            return "This server is bound to loopback: call it as localhost or 127.0.0.1."
        if origin in self._allowed:
            return None
        # Following a link gives the linking page nothing to read.
        followed_link = mode == "navigate" and scope["method"] == "GET"
        foreign_origin = origin != "" and origin.partition("://")[2] != host
        if foreign_origin or (site not in ("", "none", "same-origin") and not followed_link):
            return "Pages of other sites may not call this server."
        return None


def _headers(raw: Iterable[tuple[bytes, bytes]], names: tuple[bytes, ...]) -> list[str]:
    found = dict(raw)
    return [found.get(name, b"").decode("latin-1").lower() for name in names]


def _hostname(host_header: str) -> str:
    try:
        return urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return ""
