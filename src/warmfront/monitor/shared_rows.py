"""A ledger row as replicas pass it to each other."""

from typing import Any

import msgspec

from warmfront.diagnosis.results import Unjudged
from warmfront.ledger.rows import Row, to_diagnosis, to_row
from warmfront.monitor.privacy import plain, scrub

_VERSION = 1
_UID_MASK = 2**63 - 1


def encode(row: Row) -> bytes:
    """Without excerpts, even where this replica stores them."""
    return msgspec.json.encode([_VERSION, _without_text(row) if row.cause else row])


def decode(message: bytes) -> Row:
    """Raises `ValueError` for anything but a row of this version."""
    version, row = msgspec.json.decode(message, type=tuple[int, Row])
    if version != _VERSION:
        raise ValueError(f"a shared row has version {version}")
    return _without_text(row if row.verdict else _from_older_release(row))


def _from_older_release(row: Row) -> Row:
    """It put its prediction in place of a missing bill."""
    if row.billed:
        return row
    counts = ("uncached_tokens", "read_tokens", "short_write_tokens", "long_write_tokens")
    zeros: dict[str, Any] = dict.fromkeys(counts, 0)
    unjudged = None if row.cause else Unjudged.NO_USAGE.value
    return row._replace(**zeros, unjudged=unjudged, estimated_input_usd=row.input_usd)


def _without_text(row: Row) -> Row:
    safe = scrub(to_diagnosis(row), plain, {row.model}, excerpts=False)
    rebuilt = to_row(safe, plain(row.source), row.start_s)
    return rebuilt._replace(uid=row.uid & _UID_MASK, conversation=plain(row.conversation))
