"""What a request says. Whatever cannot be read is still relayed."""

from contextlib import suppress
from typing import Any

import msgspec

from warmfront.apis.codings import Decoder
from warmfront.apis.exchange import Exchange, make_exchange
from warmfront.apis.fields import RecordError
from warmfront.apis.gemini.caches import changed_cache
from warmfront.apis.reader import Response
from warmfront.apis.table import find_route, holds_prompt
from warmfront.gateway.wire import Request, header

Body = dict[str, Any]

MAX_BLOCKS = 20_000
_MAX_BRACKETS = 1_000_000
"""More than any context window holds, and they would take seconds to decode."""
_UNCOUNTED_BYTES = 2**18
"""A body of this size is quick to read, whatever is in it."""


def is_model_call(method: str, target: str) -> bool:
    """Or one that changes what a Gemini cache costs."""
    return (
        find_route(target) is not None if method == "POST" else bool(changed_cache(method, target))
    )


def read_body(request: Request) -> Body | None:
    """None unless it is a JSON object with a prompt in it, within the limits."""
    with suppress(RecordError, ValueError, RecursionError):
        text = Decoder(header(request.headers, b"content-encoding")).decode(request.body)
        if len(text) > 2 * _MAX_BRACKETS and text.count(b"{") + text.count(b"[") > _MAX_BRACKETS:
            return None
        body = msgspec.json.decode(text)
        if not isinstance(body, dict) or not (holds_prompt(body) or request.method == "PATCH"):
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
    request: Request, body: Body | None, response: Response | None = None, status: int | None = None
) -> Exchange:
    betas = header(request.headers, b"anthropic-beta")
    return make_exchange(
        body, response, url=request.url, betas=betas, status=status, method=request.method
    )
