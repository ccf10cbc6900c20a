"""The same request in two places counts once. Different requests with one id count apart."""

from collections.abc import Hashable

from xxhash import xxh3_64_intdigest

from warmfront.apis.exchange import Exchange
from warmfront.prompt.jsontext import encode

_UNIQUE_ID_CHARS = 16
"""Providers' ids are longer. A shorter one is a gateway's constant, or a counter."""

Rank = tuple[bool, int, int]


class CopyKeys:
    """Gives the exchanges of one file their keys, which are equal for copies in any file."""

    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._keys: dict[int, int] = {}

    def key(self, exchange: Exchange) -> int | None:
        """None where nothing could tell a copy from a request that was sent again."""
        usage, start_s = exchange.usage, exchange.start_s
        named = is_named(exchange)
        what: Hashable
        if named:
            what = exchange.record_id or (exchange.response_id, usage and usage.prompt_tokens)
            if start_s is None and exchange.request and not exchange.record_id:
                # A recording that is scrubbed of its times often has made-up ids too.
                what = what, xxh3_64_intdigest(encode(exchange.request))
        elif start_s is None:
            return None
        else:
            whose: Hashable = exchange.response_id
            if not whose:
                body = xxh3_64_intdigest(encode(exchange.request)) if exchange.request else 0
                whose = exchange.conversation, body
            # Formats keep a time to different precisions.
            what = round(start_s, 3), exchange.model, exchange.workspace, whose, usage and usage[:4]
        kind, same = hash(what), hash((what, start_s, usage))
        # Within a file, only a named record that agrees in everything is a copy.
        if same in self._keys and (exchange.record_id or (named and start_s is not None)):
            return self._keys[same]
        self._counts[kind] = count = self._counts.get(kind, 0) + 1
        self._keys[same] = key = hash((kind, count))
        return key


def is_named(exchange: Exchange) -> bool:
    return bool(exchange.record_id) or len(exchange.response_id) >= _UNIQUE_ID_CHARS


def rank(exchange: Exchange) -> Rank:
    """Of several copies, the fullest counts."""
    usage, has_body = exchange.usage, exchange.request is not None
    return (has_body, usage.output_tokens, usage.prompt_tokens) if usage else (has_body, -1, 0)
