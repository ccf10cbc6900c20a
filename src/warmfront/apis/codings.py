"""Undoes a body's content coding, a chunk at a time."""

import sys
import zlib
from collections.abc import Callable

import brotli

from warmfront.apis.fields import RecordError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MAX_BODY_BYTES = 64 * 2**20
"""Twice what the Claude API accepts."""

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Decoder:
    """For the chunks of one body, in order."""

    def __init__(self, content_encoding: str, limit_bytes: int = MAX_BODY_BYTES) -> None:
        self._limit_bytes = limit_bytes
        self._expand = _expander(content_encoding.strip().lower())

    def decode(self, chunk: bytes) -> bytes:
        """Raises RecordError for an unknown coding, damage, or a chunk that grows too large."""
        if self._expand is None:
            raise RecordError("a body has an unknown content coding")
        try:
            plain = self._expand(chunk, self._limit_bytes)
        except (zlib.error, zstd.ZstdError, brotli.error, EOFError):
            raise RecordError("a compressed body is damaged") from None
        if len(plain) >= self._limit_bytes:
            raise RecordError(f"a body is larger than {self._limit_bytes >> 20} MiB")
        return plain


def _expander(coding: str) -> Callable[[bytes, int], bytes] | None:
    if coding in ("", "identity"):
        return lambda chunk, _: chunk
    if coding in ("gzip", "x-gzip", "deflate"):
        return zlib.decompressobj(_GZIP_OR_ZLIB).decompress
    if coding == "zstd":
        return zstd.ZstdDecompressor().decompress
    if coding == "br":
        stream = brotli.Decompressor()
        return lambda chunk, limit: stream.process(chunk, output_buffer_limit=limit)
    return None
