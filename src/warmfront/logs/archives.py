"""Recorded HTTP traffic: HAR files, and the cassettes of vcrpy, Ruby's VCR and their ports."""

import json
import zlib
from base64 import b64decode
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import read_response
from warmfront.logs.exchanges import (
    endpoint_provider,
    exchange_from_record,
    holds_prompt,
    request_body,
)
from warmfront.logs.values import (
    MAX_RECORD_BYTES,
    Fields,
    RecordError,
    header,
    object_at,
    parse_json,
    parse_time_s,
    text_at,
)

_PHASES_BEFORE_RESPONSE = ("blocked", "dns", "connect", "send", "wait")
_OTHER_METHODS = ("GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE")
_COMPRESSED = (b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


def exchange_from_har_entry(entry: Fields) -> Exchange | None:
    """None for a call to anything but a model."""
    request, response = object_at(entry, "request"), object_at(entry, "response")
    url = text_at(request, "url")
    if not _is_model_call(request, url):
        return None
    start_s = parse_time_s(entry.get("startedDateTime"))
    phases_ms = map(object_at(entry, "timings").get, _PHASES_BEFORE_RESPONSE)
    # A phase that does not apply is -1.
    waited_s = sum(ms for ms in phases_ms if isinstance(ms, int | float) and ms > 0) / 1000
    return _exchange(
        {
            "time": start_s,
            "first_token_time": start_s + waited_s if start_s and waited_s else None,
            "url": url,
            "headers": request.get("headers"),
            "status": response.get("status"),
        },
        _har_body(object_at(request, "postData")),
        _har_body(object_at(response, "content")),
        header(response.get("headers"), "content-encoding"),
    )


def exchange_from_interaction(interaction: Fields) -> Exchange | None:
    """None for a call to anything but a model."""
    request, response = object_at(interaction, "request"), object_at(interaction, "response")
    url = text_at(request, "uri") or text_at(request, "url")
    if not _is_model_call(request, url):
        return None
    status = response.get("status") or response.get("status_code") or response.get("code")
    date = header(response.get("headers"), "date")
    return _exchange(
        {
            # Scrubbers put a word in place of the date.
            "time": date if date.endswith("GMT") else interaction.get("recorded_at"),
            "url": url,
            "headers": request.get("headers"),
            "status": status.get("code") if isinstance(status, dict) else _code(status),
        },
        _cassette_body(request),
        _cassette_body(response),
        header(response.get("headers"), "content-encoding"),
    )


def _is_model_call(request: Fields, url: str) -> bool:
    method = text_at(request, "method").strip().upper()
    return method not in _OTHER_METHODS and endpoint_provider(url) is not None


def _exchange(record: Fields, sent: bytes, answered: bytes, encoding: str) -> Exchange | None:
    sent, answered = _decompress(sent), _decompress(answered)
    reply = read_response(answered)
    if answered and not reply.fields and encoding in ("br", "zstd"):
        raise RecordError(
            f"the response is still compressed with {encoding}; record it decoded "
            "(decode_compressed_response in VCR)"
        )
    # Other services have paths such as /messages too.
    if reply.usage is None and not sent.lstrip().startswith(b"{"):
        return None
    request = request_body(sent)
    if reply.usage is None and not (request and holds_prompt(request)):
        return None
    return exchange_from_record({**record, "request": request, "response": reply.fields})


def _har_body(content: Fields) -> bytes:
    text = text_at(content, "text")
    if content.get("encoding") != "base64":
        return _bytes(text)
    # Polly.js keeps a list of the chunks.
    chunks = parse_json(text) if text.startswith("[") else [text]
    return b"".join(map(_from_base64, chunks))


def _cassette_body(message: Fields) -> bytes:
    if message.get("parsed_body") is not None:
        return json.dumps(message["parsed_body"], default=str, skipkeys=True).encode()
    body = message.get("body") or message.get("content")
    if not isinstance(body, dict):
        return _bytes(body)
    if body.get("base64_string"):
        return _from_base64(body["base64_string"])
    if "string" in body or "encoding" in body:
        return _bytes(body.get("string"))
    return _cassette_body({"parsed_body": body})


def _code(status: Any) -> Any:
    """go-vcr writes `200 OK`."""
    return status.partition(" ")[0] if isinstance(status, str) else status


def _bytes(body: Any) -> bytes:
    if isinstance(body, str):
        return body.encode(errors="replace")
    return body if isinstance(body, bytes) else b""


def _from_base64(text: Any) -> bytes:
    try:
        return b64decode(text)
    except (TypeError, ValueError):
        raise RecordError("a body is not valid base64") from None


def _decompress(body: bytes) -> bytes:
    """Recorders keep the Content-Encoding header whether or not they decode, so the bytes tell."""
    if not body.startswith(_COMPRESSED):
        return body
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        plain = stream.decompress(body, MAX_RECORD_BYTES)
    except zlib.error:
        raise RecordError("a compressed body is damaged") from None
    if stream.unconsumed_tail:
        raise RecordError(f"a body is larger than {MAX_RECORD_BYTES >> 20} MiB")
    return plain
