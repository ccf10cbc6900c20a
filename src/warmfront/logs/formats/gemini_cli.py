"""Gemini CLI's chats: one document, or lines in which a message is written again as it grows."""

from collections.abc import Iterable
from pathlib import Path

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import object_at, objects_at, text_at, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.logs.formats.base import LogFormat, Origin, billed_exchange, needed_count, only
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_MESSAGE = "id type timestamp tokens model"
_UPDATES = frozenset(("$set", "$rewindTo", "$patch"))
_HASH_CHARS = 64


class GeminiChat(LogFormat):
    name = "a Gemini CLI chat"
    skim = only(f"{_MESSAGE} sessionId projectHash messages $set $rewindTo $patch uuid")

    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._session = self._project = ""
        self._messages: dict[object, Exchange] = {}

    def recognises(self, record: Fields) -> bool:
        if "projectHash" in record or record.get("type") == "gemini":
            return True
        is_message = "id" in record and "type" in record and "uuid" not in record
        return bool(self._session) and (is_message or not _UPDATES.isdisjoint(record))

    def read(self, record: Fields, line: int) -> Iterable[Exchange]:
        if "projectHash" in record:
            self._session = text_at(record, "sessionId") or self.origin.name
            folders = Path(self.origin.name).absolute().parents
            name = next((each.parent.name for each in folders if each.name == "chats"), "")
            name = name or text_at(record, "projectHash")
            self._project = name[:12] if len(name) == _HASH_CHARS else name
            found = self.each(objects_at(record, "messages"), self._exchange)
        else:
            messages = (
                objects_at(record["$set"], "messages") if object_at(record, "$set") else [record]
            )
            found = self.each(messages, self._exchange, line)
        for exchange in found:
            self._messages[exchange.record_id or exchange.line] = exchange
        return ()

    def finish(self) -> Iterable[Exchange]:
        return self._messages.values()

    def _exchange(self, message: Fields) -> Exchange | None:
        """One with no tokens is more of an answer that another message has the count of."""
        if message.get("type") != "gemini" or not (tokens := object_at(message, "tokens")):
            return None
        read = token_count(tokens, "cached")
        usage = Usage(
            max(needed_count(tokens, "input") - read, 0) + token_count(tokens, "tool"),
            read,
            output_tokens=token_count(tokens, "output") + token_count(tokens, "thoughts"),
        )
        if not any(usage):
            return None
        bill = Bill(usage, counts_cache=tokens.get("cached") is not None)
        time_s = parse_time_s(message.get("timestamp"))
        exchange = billed_exchange("gemini", text_at(message, "model"), bill, time_s)
        exchange.conversation, exchange.project = self._session or self.origin.name, self._project
        exchange.client = "gemini-cli"
        if message.get("id"):
            exchange.record_id = f"{message['id']} {time_s}"
        return exchange
