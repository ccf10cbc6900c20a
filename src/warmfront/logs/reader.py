"""Read logs of any format as exchanges, in the order of time.

Logs are written when a response ends, by many processes, so no file is taken to be in order.
A first pass notes each exchange's time and place. The second reads them sorted, one at a time.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError
from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.ledger import read_ledger
from warmfront.logs.files import (
    READ_ERRORS,
    Found,
    LogFile,
    PathName,
    describe_read_error,
    find_files,
    open_log,
)
from warmfront.logs.formats import FORMATS
from warmfront.logs.formats.native import exchange_from_record
from warmfront.logs.scanning import RawLine, Scanner
from warmfront.logs.spool import Spool
from warmfront.logs.values import parse_json

MAX_PROBLEMS_PER_FILE = 1000
"""Those beyond it are counted."""

Progress = Callable[[str, int, int | None], None]
"""Takes a stage, how many requests it has passed, and how many there are if that is known."""


class Problem(NamedTuple):
    file: str
    line: int
    """0 where it concerns the whole file."""
    message: str
    skipped_file: bool = False
    """The file was found in a folder and holds nothing usable."""

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"


def read_exchanges(
    paths: Iterable[PathName],
    *,
    separate: bool = False,
    on_problem: Callable[[Problem], None],
    progress: Progress | None = None,
) -> list[Iterator[Exchange] | Iterator[Diagnosis]]:
    """One iterator for each cache. A ledger's gives diagnoses, since it keeps no bodies.

    Files with times share a cache unless `separate`. InputError is raised, here or while
    iterating, for a named file with nothing usable and when no file has anything.
    """
    paths = list(paths)
    found = find_files(paths)
    if not found.logs and not found.ledgers:
        raise InputError(f"{', '.join(map(str, paths))}: there are no files here")
    reader = _Reader(found, on_problem, progress)
    merged: list[_Position] = []
    caches = [merged]
    for file in found.logs:
        entries, timed = reader.scan(file)
        if timed and not separate:
            merged += entries
        else:
            caches.append(entries)
    ledgers = [read_ledger(*found.ledgers)] if found.ledgers else []
    return [*(reader.replay(entries) for entries in caches if entries), *ledgers]


@dataclass(slots=True)
class _Source:
    file: LogFile
    unread: int = 0
    usable: bool = False
    problems: list[Problem] = field(default_factory=list)
    unlisted_problems: int = 0

    def note(self, line: int, message: str) -> None:
        if len(self.problems) < MAX_PROBLEMS_PER_FILE:
            self.problems.append(Problem(self.file.name, line, message))
        else:
            self.unlisted_problems += 1


class _Position(NamedTuple):
    order_s: float | None
    source: _Source
    line: int
    path: str | None
    """None for bytes in the spool."""
    offset: int
    size_bytes: int
    pickled: bool


class _Reader:
    def __init__(
        self, found: Found, on_problem: Callable[[Problem], None], progress: Progress | None
    ) -> None:
        self._found = found
        self._on_problem = on_problem
        self._progress = progress
        self._spool = Spool()
        self._hopeful_files = len(found.logs) + len(found.ledgers)
        self._scanned = self._replayed = 0
        self._messages: dict[tuple[str, int], tuple[int, _Position]] = {}
        self._copies: set[int] = set()
        """The offsets in the spool of messages that another transcript also holds."""

    def scan(self, file: LogFile) -> tuple[list[_Position], bool]:
        """The file's entries, and whether any has a time."""
        source = _Source(file)
        scanner = Scanner(source.note, self._found.find_body)
        entries = []
        try:
            with open_log(file.name) as (stream, in_place):
                for item in scanner.scan(stream):
                    entries.append(self._keep(item, source, in_place=in_place))
        except READ_ERRORS as error:
            source.note(0, describe_read_error(error))
        entries += (self._keep_message(each, source) for each in scanner.finish())
        source.unread = len(entries)
        if not entries:
            self._finish(source)
        return _with_order(entries)

    def replay(self, entries: list[_Position]) -> Iterator[Exchange]:
        # Popped from the end, so the index shrinks as the results grow.
        entries.sort(key=itemgetter(0))
        entries.reverse()
        while entries:
            entry = entries.pop()
            source = entry.source
            try:
                exchange = self._load(entry)
            except RecordError as error:
                source.note(entry.line, str(error))
            except OSError as error:
                source.note(entry.line, describe_read_error(error))
            else:
                source.usable |= exchange is not None
                if exchange is not None and not (entry.pickled and entry.offset in self._copies):
                    exchange.file, exchange.line = source.file.name, entry.line
                    yield exchange
            source.unread -= 1
            if not source.unread:
                self._finish(source)
            self._replayed += 1
            if self._progress:
                self._progress("Diagnosing", self._replayed, self._scanned)

    def _keep(self, item: RawLine | Exchange, source: _Source, *, in_place: bool) -> _Position:
        self._scanned += 1
        if self._progress:
            self._progress("Reading", self._scanned, None)
        if isinstance(item, RawLine):
            path = source.file.name if in_place else None
            offset = item.offset if in_place else self._spool.append(item.data)
            return _Position(item.start_s, source, item.line, path, offset, len(item.data), False)
        try:
            data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        except RecursionError:
            raise InputError(f"{source.file.name}:{item.line}: JSON nested too deeply") from None
        offset = self._spool.append(data)
        return _Position(item.start_s, source, item.line, None, offset, len(data), True)

    def _keep_message(self, exchange: Exchange, source: _Source) -> _Position:
        """Resumed sessions and subagents copy earlier messages. The fullest copy counts."""
        entry = self._keep(exchange, source, in_place=False)
        if exchange.response_id and exchange.usage:
            key = exchange.response_id, exchange.usage.prompt_tokens
            output_tokens, best = self._messages.get(key, (-1, None))
            if best and best.source is not source:
                if output_tokens >= exchange.usage.output_tokens:
                    self._copies.add(entry.offset)
                    return entry
                self._copies.add(best.offset)
            self._messages[key] = exchange.usage.output_tokens, entry
        return entry

    def _load(self, entry: _Position) -> Exchange | None:
        data = self._spool.read(entry.path, entry.offset, entry.size_bytes)
        if entry.pickled:
            # These bytes are the spool's own, never the user's.
            exchange: Exchange = pickle.loads(data)
            return exchange
        record = parse_json(data)
        if not isinstance(record, dict):
            raise RecordError("the file changed while it was read")
        return exchange_from_record(record)

    def _finish(self, source: _Source) -> None:
        name = source.file.name
        problems = sorted(source.problems)
        if source.usable:
            if source.unlisted_problems:
                problems.append(Problem(name, 0, f"{source.unlisted_problems:,} more bad lines"))
            for problem in problems:
                self._on_problem(problem)
            return
        cause = problems[0] if problems else Problem(name, 0, "it holds no call to a model")
        self._hopeful_files -= 1
        if source.file.named or not self._hopeful_files:
            *names, last = (each.name for each in FORMATS)
            raise InputError(f"nothing usable in {cause}. A log is {', '.join(names)} or {last}.")
        self._on_problem(cause._replace(skipped_file=True))


def _with_order(entries: list[_Position]) -> tuple[list[_Position], bool]:
    """An entry with no time keeps its place after the one before it."""
    first_s = next((entry.order_s for entry in entries if entry.order_s is not None), None)
    order_s = first_s or 0.0
    for index, entry in enumerate(entries):
        if entry.order_s is None:
            entries[index] = entry._replace(order_s=order_s)
        else:
            order_s = entry.order_s
    return entries, first_s is not None
