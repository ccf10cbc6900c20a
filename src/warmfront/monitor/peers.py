"""A ledger row as replicas pass it to each other."""

import msgspec

from warmfront.cache.prices import PriceBook
from warmfront.diagnosis.results import Diagnosis
from warmfront.ledger.rows import Row, to_diagnosis, to_row
from warmfront.monitor.privacy import plain, scrub

_VERSION = 1
_UID_MASK = 2**63 - 1


def encode(row: Row, diagnosis: Diagnosis, prices: PriceBook) -> bytes:
    """Without excerpts, even where this replica stores them."""
    if diagnosis.miss:
        row = _without_text(row, diagnosis, prices)
    return msgspec.json.encode([_VERSION, row])


def decode(message: bytes, prices: PriceBook) -> Row:
    """Raises `ValueError` for anything but a row of this version."""
    version, row = msgspec.json.decode(message, type=tuple[int, Row])
    if version != _VERSION:
        raise ValueError(f"a shared row has version {version}")
    return _without_text(row, to_diagnosis(row, "", 0), prices)


def _without_text(row: Row, diagnosis: Diagnosis, prices: PriceBook) -> Row:
    safe = scrub(diagnosis, plain, {diagnosis.model}, excerpts=False)
    rebuilt = to_row(safe, plain(row.source), row.start_s, prices)
    return rebuilt._replace(uid=row.uid & _UID_MASK, conversation=plain(row.conversation))
