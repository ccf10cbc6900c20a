"""A request as it stands on the wire, and what its headers say about it."""

import re
import socket
import urllib.request
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from warmfront.gateway.splice import Part

Headers = Sequence[tuple[bytes, bytes]]

PROVIDER_URLS = {
    "anthropic": "https://api.anthropic.com",
    "openai": "https://api.openai.com",
    "gemini": "https://generativelanguage.googleapis.com",
    "openrouter": "https://openrouter.ai/api",
    "bedrock": "https://bedrock-runtime.{region}.amazonaws.com",
}
CONNECT_TIMEOUT_S = 30

_KEY_HEADERS = (b"x-api-key", b"api-key", b"x-goog-api-key", b"authorization")
_ACCOUNT_HEADERS = (
    b"anthropic-user-profile-id",
    b"anthropic-workspace-id",
    b"openai-organization",
    b"openai-project",
)
_BODY_PROOFS = frozenset(
    {
        b"content-digest",
        b"content-md5",
        b"digest",
        b"repr-digest",
        b"signature",
        b"x-amz-content-sha256",
    }
)
_AWS_KEY_ID = re.compile(r"AWS4-\S+ Credential=([^/]+)/")


class Request(NamedTuple):
    """A call to a provider, with its whole body in hand."""

    origin: str
    """Such as `https://api.anthropic.com`."""
    target: str
    """The path and query, still encoded."""
    headers: Headers
    parts: Sequence[Part]
    """A changed body is mostly views of the original, so holding both costs no more than one."""
    method: str = "POST"

    def __reduce__(self) -> tuple[type["Request"], tuple[object, ...]]:
        """Another process gets what it takes to read the body, and no key."""
        coding = [field for field in self.headers if field[0].lower() == b"content-encoding"]
        return Request, ("", "", coding, [self.body], self.method)

    def __repr__(self) -> str:
        # The rest holds a key and a prompt, and tracebacks with locals get logged.
        return f"<Request to {self.origin}>"

    @property
    def body(self) -> bytes:
        return b"".join(self.parts)

    @property
    def size_bytes(self) -> int:
        return sum(map(len, self.parts))

    @property
    def url(self) -> str:
        """Without the query, which may hold a key."""
        return self.origin + self.target.partition("?")[0]

    def with_body(self, parts: Sequence[Part]) -> "Request":
        kept = without(self.headers, {b"content-length", b"transfer-encoding"})
        length = (b"content-length", b"%d" % sum(map(len, parts)))
        return self._replace(headers=[*kept, length], parts=parts)


class WholeResponse(NamedTuple):
    """A whole response, still compressed if it came so."""

    status: int
    headers: Headers
    body: bytes


Sender = Callable[[Request, float], WholeResponse]
"""Sends a call of our own from any thread, the way that a client's went, within some seconds."""


def header(headers: Headers, name: bytes) -> str:
    """The value under a lower-case name, with repeats joined, or the empty string."""
    return ", ".join(value.decode("latin-1") for key, value in headers if key.lower() == name)


def without(headers: Iterable[tuple[bytes, bytes]], names: set[bytes]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in names]


def keep_alive_options() -> list[tuple[int, int, int]]:
    """Socket options, so that no router drops a connection while a model thinks in silence."""
    # macOS has its own name for the first.
    timers = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
    known = [(getattr(socket, name), n) for name, n in timers.items() if hasattr(socket, name)]
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *((socket.IPPROTO_TCP, *o) for o in known)]


def tunnel_for(origin: str) -> str | None:
    """The environment's HTTPS_PROXY. Only TLS goes through it, so it never sees a key."""
    parts = urlsplit(origin)
    if parts.scheme != "https" or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxies = urllib.request.getproxies()
    shared = proxies.get("all", "")
    tunnel = proxies.get("https") or (shared if shared.startswith("http") else None)
    return f"http://{tunnel}" if tunnel and "://" not in tunnel else tunnel


class Caller(NamedTuple):
    """Who sends a request, and whether its body may change."""

    key: str
    """The bare API key, which opens its workspace in the console. An AWS key's id is no secret,
    and one of several keys may be a dummy, so those get a name that no header can spell."""
    scope: str
    """A digest of all that chooses a cache at the provider, the same on every replica."""
    sealed: bool
    """A signature or a checksum covers the body, or it is compressed."""

    def __repr__(self) -> str:
        return "<Caller>"


def caller_of(request: Request) -> Caller:
    values = {name.lower(): value.decode("latin-1") for name, value in request.headers}
    query = parse_qs(request.target.partition("?")[2])
    keys = [_bare(values[name]) for name in _KEY_HEADERS if values.get(name)]
    keys += query.get("key", [])
    keys += [scope.partition("/")[0] for scope in query.get("X-Amz-Credential", [])]
    account = [request.origin, *(values.get(name, "") for name in _ACCOUNT_HEADERS), *keys]
    signed = values.get(b"authorization", "").startswith("AWS4-") or "X-Amz-Signature" in query
    sealed = (
        signed
        or values.get(b"content-encoding", "identity").lower() != "identity"
        or not _BODY_PROOFS.isdisjoint(values)
    )
    scope = sha256("\n".join(["warmfront-scope-v1", *account]).encode()).hexdigest()
    key = "\n".join(["", *keys]) if signed or len(set(keys)) > 1 else "".join(keys[:1])
    return Caller(key, scope, sealed)


def _bare(credential: str) -> str:
    if signed := _AWS_KEY_ID.match(credential):
        return signed[1]
    scheme, _, token = credential.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else credential
