"""pi's sessions: a list or a tree of entries, each answer with its usage."""

from collections.abc import Iterable

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import object_at, text_at, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Unjudged
from warmfront.logs.formats.base import (
    Branches,
    LogFormat,
    Origin,
    billed_exchange,
    needed_count,
    only,
    placed,
)
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_CALL = "usage model provider timestamp"


class PiSession(LogFormat):
    name = "a pi session"
    skim = only(
        f"{_CALL} type id parentId cwd modelId uuid payload",
        message=only(f"{_CALL} role stopReason"),
    )

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._session = self._project = self._model = self._host = ""
        self._branches = Branches()
        self._places: dict[str, tuple[str, int]] = {}
        """For each entry, its thread and the line of the answer that it follows."""
        self._latest: tuple[str, int] | None = None

    def recognises(self, record: Fields) -> bool:
        if "type" not in record or "uuid" in record or "payload" in record:
            return False
        if self._latest or (record["type"] == "session" and "cwd" in record):
            return True
        return record["type"] == "message" and "role" in object_at(record, "message")

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        kind, call = record["type"], object_at(record, "message") or record
        if kind == "session":
            self._session, self._project = text_at(record, "id"), text_at(record, "cwd")
            self._latest = None
        session = self._session or self.origin.name
        place = self._places.get(text_at(record, "parentId")) or self._latest
        if place is None or kind == "compaction":
            place = self._branches.start(session), 0
        self._latest = self._places[text_at(record, "id") or "-"] = place
        answers = call.get("role") == "assistant"
        if answers or kind == "model_change":
            self._model = text_at(call, "model") or text_at(call, "modelId") or self._model
            self._host = text_at(call, "provider")
        exchange = self._exchange(record, call) if "usage" in call else None
        if exchange and (answers or kind == "usage"):
            # A request that only warms the cache renews its conversation's entry.
            exchange.conversation = self._branches.extend(session, *place, line)
            self._latest = self._places[text_at(record, "id") or "-"] = exchange.conversation, line
        elif exchange:
            exchange.conversation = self._branches.start(session)
            exchange.unjudged = Unjudged.SEVERAL_CALLS if kind == "message" else None
        return placed(exchange, line)

    def _exchange(self, record: Fields, call: Fields) -> Exchange | None:
        """None for one that was aborted before it was billed."""
        counts = object_at(call, "usage")
        written = token_count(counts, "cacheWrite")
        long = min(written, token_count(counts, "cacheWrite1h"))
        usage = Usage(
            needed_count(counts, "input"),
            token_count(counts, "cacheRead"),
            written - long,
            long,
            token_count(counts, "output"),
        )
        if not any(usage):
            return None
        exchange = billed_exchange(
            text_at(call, "provider") or self._host,
            text_at(call, "model") or self._model,
            Bill(usage, counts_cache=counts.get("cacheRead") is not None),
            parse_time_s(call.get("timestamp") or record.get("timestamp")),
        )
        exchange.project, exchange.client = self._project, "pi"
        exchange.stop_reason = text_at(call, "stopReason") or None
        # A fork copies entries, and migrating a version 1 file gives them ids.
        exchange.record_id = f"pi {record.get('timestamp')} {usage[:]}"
        return exchange
