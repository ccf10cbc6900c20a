"""The same request in two places counts once. Different requests with one id count apart."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from xxhash import xxh3_64_intdigest

from warmfront.apis.exchange import UNIQUE_ID_CHARS, Exchange
from warmfront.prompt.jsontext import encode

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
    return bool(exchange.record_id) or len(exchange.response_id) >= UNIQUE_ID_CHARS


def rank(exchange: Exchange) -> Rank:
    """Of several copies, the fullest counts."""
    usage, has_body = exchange.usage, exchange.request is not None
    return (has_body, usage.output_tokens, usage.prompt_tokens) if usage else (has_body, -1, 0)


class Organisations:
    """Tells overlapping downloads of one organisation's usage from the downloads of two.

    An export does not name its organisation, so two files can hold the same day and model.
    """

    def __init__(self) -> None:
        self._known: list[_Export] = []

    def claim(self, sums: list[Exchange]) -> None:
        """Put the organisation of a file's rows into their ids."""
        starts_s = [each.start_s or 0 for each in sums]
        period_s = min(starts_s, default=math.inf), max(starts_s, default=-math.inf)
        export = _Export({each.record_id: each for each in sums}, *period_s)
        fitting = (at for at, known in enumerate(self._known) if known.goes_with(export))
        if (number := next(fitting, len(self._known))) == len(self._known):
            self._known.append(export)
        else:
            self._known[number].add(export)
        for each in sums:
            each.record_id = f"{number} {each.record_id}"


@dataclass
class _Export:
    rows: dict[str, Exchange]
    first_s: float
    last_s: float

    def add(self, other: "_Export") -> None:
        self.rows |= other.rows
        self.first_s, self.last_s = min(self.first_s, other.first_s), max(self.last_s, other.last_s)

    def goes_with(self, other: "_Export") -> bool:
        """Whether the two may be of one organisation."""
        pairs = [(self.rows[key], row) for key, row in other.rows.items() if key in self.rows]
        if not pairs or any(
            a.usage == b.usage or a.may_be_superseded or b.may_be_superseded for a, b in pairs
        ):
            return True
        # One download may end in the middle of the day with which the next begins.
        earlier, later = sorted((self, other), key=attrgetter("first_s"))
        return earlier.first_s < earlier.last_s == later.first_s < later.last_s
