"""What a request and its response say. Whatever cannot be read is still relayed."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from warmfront.apis.codings import decompressor
from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import Reply, ResponseTee
from warmfront.gateway.wire import Headers, Request, header
from warmfront.logs.exchanges import endpoint_provider, holds_prompt, make_exchange

Body = dict[str, Any]

MAX_BLOCKS = 20_000
_MAX_BRACKETS = 1_000_000
"""More than any context window holds, and they would take seconds to decode."""
_UNCOUNTED_BYTES = 2**18
"""A body of this size is quick to read, whatever is in it."""

_KEEP_ALIVES = re.compile(rb"(?:\s|:.*\n|event: ping\r?\ndata:.*\n)*")
_DELTAS = re.compile(rb"event: (?:content_block_delta|response\.\w+\.delta)\ndata: .*\n\n")
"""Nearly all of a stream, and nothing in them is recorded."""


def is_model_call(method: str, target: str) -> bool:
    return method == "POST" and endpoint_provider(target.partition("?")[0]) is not None


def read_body(request: Request) -> Body | None:
    """None unless it is a JSON object with a prompt in it, within the limits."""
    # Each decompressor has an error type of its own.
    with suppress(Exception):
        text = decompressor(header(request.headers, b"content-encoding"))(request.body)
        if len(text) > 2 * _MAX_BRACKETS and text.count(b"{") + text.count(b"[") > _MAX_BRACKETS:
            return None
        body = msgspec.json.decode(text)
        if not isinstance(body, dict) or not holds_prompt(body):
            return None
        if len(text) <= _UNCOUNTED_BYTES or _count_blocks(body) <= MAX_BLOCKS:
            return body
    return None


def _count_blocks(body: Body) -> int:
    """Tools and content blocks in any dialect, nested ones included. It stops past the limit."""
    count, waiting = 0, [*body.values()]
    while waiting and count <= MAX_BLOCKS:
        item = waiting.pop()
        if isinstance(item, list):
            # Its holder has been counted as one block.
            count += max(0, len(item) - 1)
            waiting += item
        elif isinstance(item, dict):
            waiting.append(item.get("content") or item.get("parts") or item.get("tools"))
    return count + 1


def exchange_of(
    request: Request, body: Body | None, reply: Reply | None = None, status: int | None = None
) -> Exchange:
    betas = {"anthropic-beta": header(request.headers, b"anthropic-beta")}
    return make_exchange(request=body, reply=reply, url=request.url, headers=betas, status=status)


class ResponseReader:
    """Watches a response go by. It gives up on a body that it cannot decompress."""

    def __init__(self, headers: Headers) -> None:
        self.is_answering = False
        """Whether the model has read the prompt, so that what it wrote is in the cache."""
        self.opens_with_error = False
        self._awaits_output = False
        self._tee = ResponseTee()
        self._decompress: Callable[[bytes], bytes] | None = None
        with suppress(ValueError):
            self._decompress = decompressor(header(headers, b"content-encoding"))

    def feed(self, chunk: bytes) -> None:
        try:
            plain = self._decompress(chunk) if self._decompress else b""
        except Exception:
            self._decompress, plain = None, b""
        self._tee.feed(_DELTAS.sub(b"", plain))
        if not self.is_answering and not self.opens_with_error:
            self._note_opening(plain)

    def finish(self) -> Reply:
        return self._tee.finish()

    def _note_opening(self, plain: bytes) -> None:
        # OpenAI announces a response as soon as it has taken the request.
        self._awaits_output |= plain.startswith(b"event: response.")
        if plain.startswith(b"event: error"):
            # An overloaded provider may answer 200 first.
            self.opens_with_error = True
        elif self._awaits_output:
            self.is_answering = b"response.output" in plain
        else:
            self.is_answering = not _KEEP_ALIVES.fullmatch(plain)
