"""Reads compressed bodies as they pass, to see their usage. What is relayed stays compressed."""

import sys
import zlib
from collections.abc import Callable

import brotli

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdDecompressor
else:
    from backports.zstd import ZstdDecompressor

MAX_BODY_BYTES = 64 * 2**20
"""Twice what the Claude API accepts. A larger body passes through unread."""

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class UnreadableBodyError(ValueError):
    """The coding is unknown, or a chunk expands past the limit."""


def decompressor(content_encoding: str) -> Callable[[bytes], bytes]:
    """A function to call on each chunk of one body, in order."""
    expand = _expander(content_encoding.strip().lower())

    def decompress(chunk: bytes) -> bytes:
        if len(plain := expand(chunk)) >= MAX_BODY_BYTES:
            raise UnreadableBodyError
        return plain

    return decompress


def _expander(coding: str) -> Callable[[bytes], bytes]:
    if coding in ("", "identity"):
        return bytes
    if coding in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        return lambda chunk: inflater.decompress(chunk, MAX_BODY_BYTES)
    if coding == "zstd":
        frame = ZstdDecompressor()
        return lambda chunk: frame.decompress(chunk, MAX_BODY_BYTES)
    if coding == "br":
        stream = brotli.Decompressor()
        return lambda chunk: stream.process(chunk, output_buffer_limit=MAX_BODY_BYTES)
    raise UnreadableBodyError
