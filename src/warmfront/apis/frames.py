"""How streams frame their JSON payloads. A reader holds one payload at most."""

from typing import Protocol
from zlib import crc32

from warmfront.prompt.jsontext import Fields, encode

MAX_PAYLOAD_BYTES = 64 * 2**20
"""A larger event or body is skipped."""

_ERROR = b'{"type":"error"}'
"""Stands for an error that only its framing calls one."""
_PRELUDE_BYTES = 12
_CHECKSUM_BYTES = 4


def sse(data: Fields, name: str | None = None) -> bytes:
    """One server-sent event."""
    return (b"event: %b\n" % name.encode() if name else b"") + b"data: %b\n\n" % encode(data)


def aws_frame(event: str, fields: Fields) -> bytes:
    """One message of an AWS event stream. A header's type 7 is a string."""
    named = {":event-type": event, ":content-type": "application/json", ":message-type": "event"}
    headers = b"".join(
        len(name).to_bytes(1) + name.encode() + b"\x07" + len(value).to_bytes(2) + value.encode()
        for name, value in named.items()
    )
    payload = encode(fields)
    lengths = (16 + len(headers) + len(payload)).to_bytes(4) + len(headers).to_bytes(4)
    message = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return message + crc32(message).to_bytes(4)


class Framing(Protocol):
    def feed(self, chunk: bytes) -> list[bytes]:
        """The payloads that this chunk completes."""

    def finish(self) -> list[bytes]:
        """Those that the end of the body completes."""


def framing_for(first_byte: int) -> Framing:
    """Logs often lose the content type, and the first byte that is no white space tells as much."""
    if first_byte in b"{[":
        return WholeBody()
    # A frame starts with its length in four bytes, and none is near 32 MB.
    return AwsEventStream() if first_byte <= 1 else ServerSentEvents()


class WholeBody:
    def __init__(self) -> None:
        self._body: bytearray | None = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._body is None or len(self._body) + len(chunk) > MAX_PAYLOAD_BYTES:
            self._body = None
        else:
            self._body += chunk
        return []

    def finish(self) -> list[bytes]:
        return [bytes(self._body)] if self._body else []


class ServerSentEvents:
    def __init__(self) -> None:
        self._partial_line = bytearray()
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial_line:
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
        if len(self._partial_line) <= MAX_PAYLOAD_BYTES:
            self._partial_line += rest
        payloads = []
        for line in lines:
            if line.startswith(b"data:") and len(self._data) <= MAX_PAYLOAD_BYTES:
                self._data += line[5:]
            elif line.rstrip() in (b"event: error", b"event:error"):
                payloads.append(_ERROR)
            elif self._data and not line.strip():
                payloads.append(bytes(self._data))
                self._data.clear()
        return payloads

    def finish(self) -> list[bytes]:
        return self.feed(b"\n\n")


class AwsEventStream:
    """Frames of: total length, length of headers, a checksum, headers, payload, a checksum."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._lost = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if self._lost:
            return []
        buffer = self._buffer
        buffer += chunk
        payloads = []
        while len(buffer) >= _PRELUDE_BYTES:
            frame_bytes = int.from_bytes(buffer[:4])
            if not _PRELUDE_BYTES + _CHECKSUM_BYTES <= frame_bytes <= MAX_PAYLOAD_BYTES:
                # Nothing marks where the next frame starts.
                self._lost = True
                break
            if len(buffer) < frame_bytes:
                break
            start = _PRELUDE_BYTES + int.from_bytes(buffer[4:8])
            payload = bytes(buffer[start : frame_bytes - _CHECKSUM_BYTES])
            payloads.append(_ERROR if b":exception-type" in buffer[:start] else payload)
            del buffer[:frame_bytes]
        return payloads

    def finish(self) -> list[bytes]:
        return []
