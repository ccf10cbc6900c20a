"""What a request and its response say. Whatever cannot be read is still relayed."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from warmfront.exchange import Exchange
from warmfront.gateway.codings import decompressor
from warmfront.gateway.wire import Headers, Request, header
from warmfront.logs.exchanges import endpoint_provider, holds_prompt, make_exchange
from warmfront.logs.responses import Reply, ResponseTee

Body = dict[str, Any]

_KEEP_ALIVES = re.compile(rb"(?:\s|:.*\n|event: ping\r?\ndata:.*\n)*")
_DELTAS = re.compile(rb"event: (?:content_block_delta|response\.\w+\.delta)\ndata: .*\n\n")
"""Nearly all of a stream, and nothing in them is recorded."""


def is_model_call(method: str, target: str) -> bool:
    return method == "POST" and endpoint_provider(target.partition("?")[0]) is not None


def read_body(request: Request) -> Body | None:
    """None unless it is a JSON object with a prompt in it."""
    # Each decompressor has an error type of its own.
    with suppress(Exception):
        text = decompressor(header(request.headers, b"content-encoding"))(request.body)
        body = msgspec.json.decode(text)
        if isinstance(body, dict) and holds_prompt(body):
            return body
    return None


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
