"""The provider that answers `warmfront run --offline`."""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress

from warmfront.apis.fields import object_at
from warmfront.cache.catalog import Catalog
from warmfront.prompt.jsontext import decode, encode
from warmfront.testing import FakeProvider
from warmfront.testing.loopback import HttpReply, serve


def offline_provider(catalog: Catalog) -> AbstractContextManager[str]:
    """Serves on a loopback port, and gives its URL."""
    provider = FakeProvider(clock=time.time, rules=catalog.rule_book)

    def answer(method: str, url: str, headers: Mapping[str, str], raw: bytes) -> HttpReply:
        asking = _asking_for_usage(url, raw)
        reply = provider.answer(method, url, headers, asking or raw)
        if asking is None:
            return reply
        # A client that did not ask for usage may expect a choice in every chunk.
        empty, idle = b'"choices":[]', b'"choices":[{"index":0,"delta":{}}]'
        return reply._replace(chunks=[chunk.replace(empty, idle) for chunk in reply.chunks])

    return serve(answer)


def _asking_for_usage(url: str, raw: bytes) -> bytes | None:
    """A Chat Completions stream is judged by its usage, which it has only if it asks."""
    with suppress(ValueError, RecursionError):
        body = decode(raw) if url.partition("?")[0].endswith("/chat/completions") else None
        if isinstance(body, dict) and body.get("stream"):
            options = object_at(body, "stream_options")
            if not options.get("include_usage"):
                return encode(body | {"stream_options": {**options, "include_usage": True}})
    return None
