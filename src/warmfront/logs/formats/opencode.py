"""opencode's messages: exported, in its database, or in its older folder of files."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, object_at, objects_at, text_at, token_count
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.ledger.database import connect_read_only
from warmfront.logs.formats.base import (
    LogFormat,
    billed_exchange,
    needed_count,
    placed,
    stored_object,
)
from warmfront.logs.values import parse_time_s
from warmfront.prompt.jsontext import Fields

_MESSAGES = """
    SELECT message.rowid, message.session_id, message.data, part.data FROM message
    LEFT JOIN part ON part.message_id = message.id AND instr(part.data, '"step-finish"')
    WHERE instr(message.data, '"tokens"') ORDER BY message.rowid, part.id"""
_SESSION_MESSAGES = """
    SELECT rowid, session_id, time_created, data FROM session_message
    WHERE type IN ('assistant', 'compaction') AND instr(data, '"tokens"') ORDER BY rowid"""


class Opencode(LogFormat):
    name = "opencode's messages"

    def recognises(self, record: Fields) -> bool:
        if "info" in record:
            return "messages" in record or "parts" in record
        return "sessionID" in record and ("role" in record or "messageID" in record)

    def read(self, record: Fields, line: int) -> Iterator[Exchange]:
        if "messages" not in record:
            # A file of the older store. Its parts repeat its tokens, so theirs are left alone.
            self.is_companion = True
            yield from _steps(record if "info" in record else {"info": record}, line)
        for number, message in enumerate(objects_at(record, "messages"), 1):
            try:
                yield from _steps(message, number)
            except RecordError as error:
                self.origin.on_problem(number, str(error))


def database_messages(name: str) -> Iterator[tuple[int, Fields]]:
    """Each answer with its row, as an export has it. No other table is read."""
    try:
        with closing(connect_read_only(Path(name))) as db:
            tables = {table for (table,) in db.execute("SELECT name FROM sqlite_master")}
            first, second = {"message", "part"} <= tables, "session_message" in tables
            if not (first or second):
                raise RecordError("an SQLite database but not a warmfront ledger, nor opencode's")
            # An upgraded database holds both. Its copies are known by their times and tokens.
            yield from _first_version(db) if first else ()
            yield from _second_version(db, tables) if second else ()
    except sqlite3.Error as error:
        raise RecordError(f"cannot be read: {error}") from None


def _first_version(db: sqlite3.Connection) -> Iterator[tuple[int, Fields]]:
    for (row, session, data), rows in groupby(db.execute(_MESSAGES), itemgetter(0, 1, 2)):
        info = stored_object(data) | {"sessionID": session}
        yield row, {"info": info, "parts": [stored_object(each[3]) for each in rows]}


def _second_version(db: sqlite3.Connection, tables: set[str]) -> Iterator[tuple[int, Fields]]:
    """Here each answer is one request, and names its model in an object."""
    folders: dict[str, str] = {}
    for table in ("session", "session_v2"):
        with suppress(sqlite3.OperationalError):
            folders |= db.execute(f"SELECT id, directory FROM {table}") if table in tables else ()
    for row, session, created, data in db.execute(_SESSION_MESSAGES):
        info = stored_object(data)
        model = object_at(info, "model")
        info = {"time": {"created": created}, "path": {"cwd": folders.get(session)}} | info
        info |= {
            "sessionID": session,
            "modelID": model.get("id"),
            "providerID": model.get("providerID"),
        }
        yield row, {"info": info, "parts": []}


def _steps(message: Fields, line: int) -> Iterable[Exchange]:
    """A message keeps only its last step's tokens, so its steps count if it has any."""
    info = object_at(message, "info")
    if "tokens" not in info:
        return
    steps = [part for part in objects_at(message, "parts") if part.get("type") == "step-finish"]
    for step in steps or [info]:
        yield from placed(_exchange(info, object_at(step, "tokens")), line)


def _exchange(info: Fields, tokens: Fields) -> Exchange | None:
    """None for one that was aborted, or is still running."""
    cache, output = object_at(tokens, "cache"), token_count(tokens, "output")
    prompt = needed_count(tokens, "input"), token_count(cache, "read"), token_count(cache, "write")
    reasoning = token_count(tokens, "reasoning")
    # Releases before 1.14 count reasoning in the output too.
    if sum(prompt) + output + reasoning == token_count(tokens, "total") or reasoning > output:
        output += reasoning
    if not (any(prompt) or output):
        return None
    start_s = parse_time_s(object_at(info, "time").get("created"))
    bill = Bill(Usage(*prompt, 0, output), counts_cache=cache.get("read") is not None)
    exchange = billed_exchange(text_at(info, "providerID"), text_at(info, "modelID"), bill, start_s)
    exchange.conversation, exchange.client = text_at(info, "sessionID") or None, "opencode"
    exchange.project = text_at(object_at(info, "path"), "cwd")
    # A fork copies messages under new ids.
    exchange.record_id = f"opencode {start_s} {prompt}"
    return exchange
