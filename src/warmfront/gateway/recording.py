"""Appends each exchange to a file in the log format, with its bodies and without any key."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

from warmfront.apis.codings import MAX_BODY_BYTES, Decoder
from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError
from warmfront.apis.reader import ResponseReader
from warmfront.errors import InputError
from warmfront.gateway.reading import Body, read_body
from warmfront.gateway.wire import Request, caller_of
from warmfront.monitor.worker import Worker
from warmfront.prompt.jsontext import Fields, Json, decode, encode

logger = logging.getLogger(__name__)

_QUEUE_BYTES = 4 * MAX_BODY_BYTES
_CLOSE_TIMEOUT_S = 30.0
_REMOVED = "[removed]"
_SECRET_FIELDS = ("authorization", "authorization_token", "api_key", "headers", "extra_headers")
_HOLDERS = ("tools", "mcp_servers")
"""Besides the body itself, the lists whose items can have those fields."""
_MIN_SECRET_CHARS = 12
"""A shorter value, such as a dummy key, could also be a word of the prompt."""


class Recorded(NamedTuple):
    line: Fields
    request: Request
    coding: str
    chunks: Sequence[bytes]


class Recording:
    def __init__(self, file: Path) -> None:
        try:
            self._file = open(file, "a+b", buffering=0, opener=partial(os.open, mode=0o600))  # noqa: SIM115
            self._file.seek(0)
            start = self._file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n")
            if start[:1] not in (b"", b"{") or file.suffix == ".gz":
                self._file.close()
                raise InputError(f"cannot record to {file}: it is not a plain JSON Lines file.")
            if start and self._last_byte() != b"\n":
                self._file.write(b"\n")
            if start:
                logger.warning("%s already had requests. The new ones follow them.", file)
        except OSError as error:
            raise InputError(f"cannot record to {file}: {error.strerror or error}.") from None
        self._warned = False
        self._worker: Worker[Recorded] = Worker(
            self._write, name="warmfront-recording", limit_bytes=_QUEUE_BYTES
        )

    def add(self, exchange: Exchange, request: Request, coding: str, chunks: list[bytes]) -> None:
        """`request` is as it was sent, so that it fits the bill. `chunks` are the response's."""
        line = {
            "time": _moment(exchange.start_s),
            "first_token_time": _moment(exchange.first_token_s),
            "method": None if request.method == "POST" else request.method,
            "url": exchange.url,
            "headers": {"anthropic-beta": ",".join(exchange.betas)} if exchange.betas else None,
            "status": exchange.status,
            "workspace": exchange.workspace,
        }
        size_bytes = request.size_bytes + sum(map(len, chunks))
        if not self._worker.put(Recorded(line, request, coding, chunks), size_bytes):
            self._warn("the disk is too slow")

    def close(self) -> None:
        if self._worker.close(_CLOSE_TIMEOUT_S):
            self._file.close()

    def _write(self, batch: list[Recorded]) -> None:
        for line, request, coding, chunks in batch:
            secrets, body = caller_of(request).key.split("\n"), read_body(request)
            if body:
                secrets += _take_secrets(body)
            line |= {"request": body, "response": _response(coding, b"".join(chunks))}
            text = encode({name: value for name, value in line.items() if value is not None})
            for secret in secrets:
                if len(secret) >= _MIN_SECRET_CHARS:
                    text = text.replace(encode(secret)[1:-1], _REMOVED.encode())
            try:
                self._file.write(text + b"\n")
            except OSError as error:
                self._warn(error.strerror or "it cannot be written")

    def _last_byte(self) -> bytes:
        self._file.seek(-1, os.SEEK_END)
        return self._file.read(1)

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning("The recording lacks some requests: %s.", reason)


def _response(coding: str, raw: bytes) -> Json:
    """A JSON body as it is, and a stream as its text. Bedrock's binary stream gives its fields."""
    try:
        raw = Decoder(coding).decode(raw)
    except RecordError:
        return None
    with suppress(ValueError, RecursionError):
        return decode(raw)
    if raw.startswith(b"\0"):
        reader = ResponseReader()
        reader.feed(raw)
        return reader.merged_fields()
    return raw.decode(errors="replace") or None


def _take_secrets(body: Body) -> Iterator[str]:
    """Blank the credentials that a body can hold, for MCP servers and routers, and yield them."""
    lists = (body[name] for name in _HOLDERS if isinstance(body.get(name), list))
    for holder in (body, *(item for items in lists for item in items if isinstance(item, dict))):
        for name in _SECRET_FIELDS:
            if value := holder.get(name):
                values = value.values() if isinstance(value, dict) else [value]
                yield from (each.rpartition(" ")[2] for each in values if isinstance(each, str))
                holder[name] = (
                    dict.fromkeys(value, _REMOVED) if isinstance(value, dict) else _REMOVED
                )


def _moment(seconds: float | None) -> str | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC).isoformat()
