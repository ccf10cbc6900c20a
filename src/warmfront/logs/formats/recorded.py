"""What recordings of HTTP traffic share: other services' calls, and bodies as sent."""

from base64 import b64decode
from typing import Any

from warmfront.apis.codings import Decoder
from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, text_at
from warmfront.apis.gemini.caches import changed_cache
from warmfront.apis.reader import read_response
from warmfront.apis.table import find_route, holds_prompt
from warmfront.logs.formats.native import exchange_from_record, request_body
from warmfront.logs.values import MAX_RECORD_BYTES
from warmfront.prompt.jsontext import Fields

_OTHER_METHODS = ("GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_COMPRESSED = (b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def is_model_call(request: Fields, url: str) -> bool:
    method = text_at(request, "method").strip().upper()
    takes_prompt = method not in _OTHER_METHODS and find_route(url) is not None
    return takes_prompt or changed_cache(method, url) is not None


def as_bytes(body: Any) -> bytes:
    if isinstance(body, str):
        return body.encode(errors="replace")
    return body if isinstance(body, bytes) else b""


def from_base64(text: Any) -> bytes:
    try:
        return b64decode(text)
    except (TypeError, ValueError):
        raise RecordError("a body is not valid base64") from None


def recorded_exchange(record: Fields, sent: bytes, answered: bytes, coding: str) -> Exchange | None:
    """`record` has the other fields of the log format, and `coding` is the response's."""
    sent, answered = _plain(sent, ""), _plain(answered, coding)
    changes_cache = changed_cache(text_at(record, "method").upper(), record.get("url")) is not None
    billed = changes_cache or read_response(answered).bill is not None
    # Other services have paths such as /messages too.
    if not billed and (not sent.lstrip().startswith(b"{") or _is_web_apps(record)):
        return None
    request = request_body(sent)
    if not billed and not (request and holds_prompt(request)):
        return None
    return exchange_from_record({**record, "request": request, "response": answered})


def _is_web_apps(record: Fields) -> bool:
    """Many have a route of the same name as Ollama's."""
    return text_at(record, "url").partition("?")[0].endswith("/api/chat")


def _plain(body: bytes, coding: str) -> bytes:
    """Recorders keep the Content-Encoding header whether or not they decode, so the bytes tell."""
    if body.startswith(_COMPRESSED):
        return Decoder("gzip", MAX_RECORD_BYTES).decode(body)
    if coding in ("br", "zstd") and not body.lstrip().startswith((b"{", b"[", b"data:", b"event:")):
        return Decoder(coding, MAX_RECORD_BYTES).decode(body)
    return body
