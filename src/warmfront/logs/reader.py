"""Read logs of any format as exchanges, in the order of time.

Logs are written when a response ends, by many processes, so no file is taken to be in order.
A first pass notes each exchange's time and place. The second reads them sorted, one at a time.
"""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError
from warmfront.diagnosis.results import Diagnosis, Unjudged
from warmfront.errors import InputError
from warmfront.ledger import read_ledger
from warmfront.logs.copies import CopyKeys, Organisations, Rank, is_named, rank
from warmfront.logs.files import (
    Found,
    PathName,
    describe_read_error,
    find_files,
)
from warmfront.logs.formats import FORMATS
from warmfront.logs.formats.native import exchange_from_record
from warmfront.logs.scanning import RawLine
from warmfront.logs.spool import Spool
from warmfront.logs.values import parse_json
from warmfront.logs.workers import Scan, scan_files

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
    workers: int = 1,
    sums: bool = False,
) -> list[Iterator[Exchange] | Iterator[Diagnosis]]:
    """One iterator for each cache. A ledger's gives diagnoses, since it keeps no bodies.

    Files with times share a cache unless `separate`. InputError is raised, here or while
    iterating, for a named file with nothing usable and when no file has anything. With
    several `workers`, a large folder is read in that many processes. The rows of a usage export
    are refused unless `sums`, since they would pass for single requests.
    """
    paths = list(paths)
    found = find_files(paths)
    if not found.logs and not found.ledgers:
        raise InputError(f"{', '.join(map(str, paths))}: there are no files here")
    reader = _Reader(found, on_problem, progress)
    merged: list[_Position] = []
    caches = [merged]
    for scan in scan_files(found, workers):
        entries, timed = reader.index(scan)
        if not sums and entries and all(_is_sum(each.held) for each in entries):
            raise InputError(f"{scan.file.name} holds sums, not requests. Use `warmfront report`.")
        if timed and not separate:
            merged += entries
        else:
            caches.append(entries)
    ledgers = [read_ledger(*found.ledgers)] if found.ledgers else []
    return [*(reader.replay(entries) for entries in caches if entries), *ledgers]


@dataclass(slots=True)
class _Source:
    scan: Scan
    repeats: CopyKeys = field(default_factory=CopyKeys)
    unread: int = 0
    usable: bool = False


class _Position(Struct, gc=False):
    order_s: float | None
    source: _Source
    line: int
    held: Exchange | None
    """One with no body is smaller than what is said of it, so it stays in memory."""
    key: int | None = None
    path: str | None = None
    """None for bytes in the spool."""
    offset: int = 0
    size_bytes: int = 0
    pickled: bool = False
    start_s: float | None = None
    """Its own time, where `order_s` may be borrowed."""


class _Reader:
    def __init__(
        self, found: Found, on_problem: Callable[[Problem], None], progress: Progress | None
    ) -> None:
        self._on_problem = on_problem
        self._progress = progress
        self._spool = Spool()
        self._several_files = len(found.logs) > 1
        self._hopeful_files = len(found.logs) + len(found.ledgers)
        self._scanned = self._replayed = 0
        self._best: dict[int, Rank | None] = {}
        """By key, the fullest copy that the first pass saw. None once one has counted."""
        self._organisations = Organisations()
        self._loose_uses: Counter[str | None] = Counter()

    def index(self, scan: Scan) -> tuple[list[_Position], bool]:
        """The file's entries, and whether any has a time."""
        source = _Source(scan)
        entries = [self._keep(item, source) for item in scan.items]
        if sums := [
            (e, e.held) for e in entries if e.held and e.held.unjudged and _is_exported(e.held)
        ]:
            self._organisations.claim([held for _, held in sums])
            for entry, held in sums:
                entry.key = self._rank(held, source)
        scan.items, source.repeats = (), CopyKeys()
        source.unread, source.usable = len(entries), scan.is_companion
        if not entries:
            self._finish(source)
        return _with_order(entries)

    def replay(self, entries: list[_Position]) -> Iterator[Exchange]:
        # Popped from the end, so the index shrinks as the results grow.
        entries.sort(key=attrgetter("order_s"))
        entries.reverse()
        while entries:
            entry = entries.pop()
            source = entry.source
            try:
                exchange = entry.held or self._load(entry)
                counts = exchange and self._counts(exchange, entry)
            except RecordError as error:
                source.scan.note(entry.line, str(error))
            except RecursionError:
                source.scan.note(entry.line, "JSON nested too deeply")
            except OSError as error:
                source.scan.note(entry.line, describe_read_error(error))
            else:
                source.usable |= exchange is not None
                if exchange and counts:
                    exchange.file, exchange.line = source.scan.file.name, entry.line
                    if exchange.loose_conversation and self._loose_uses[exchange.conversation] < 2:
                        exchange.conversation = None
                    yield exchange
            source.unread -= 1
            if not source.unread:
                self._finish(source)
            self._replayed += 1
            if self._progress:
                self._progress("Diagnosing", self._replayed, self._scanned)

    def _keep(self, item: RawLine | Exchange, source: _Source) -> _Position:
        self._scanned += 1
        if self._progress:
            self._progress("Reading", self._scanned, None)
        name = source.scan.file.name
        if isinstance(item, RawLine):
            data = item.data
            path, offset = (name, item.offset) if data is None else (None, self._spool.append(data))
            return _Position(
                item.start_s,
                source,
                item.line,
                None,
                None,
                path,
                offset,
                item.size_bytes,
                False,
                item.start_s,
            )
        try:
            key = None if item.unjudged and _is_exported(item) else self._rank(item, source)
            if item.request is None:
                return _Position(item.start_s, source, item.line, item, key)
            data = pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
        except RecursionError:
            raise InputError(f"{name}:{item.line}: JSON nested too deeply") from None
        offset = self._spool.append(data)
        return _Position(item.start_s, source, item.line, None, key, None, offset, len(data), True)

    def _rank(self, exchange: Exchange, source: _Source) -> int | None:
        key = source.repeats.key(exchange)
        if exchange.loose_conversation and key not in self._best:
            self._loose_uses[exchange.conversation] += 1
        if key is not None:
            own = rank(exchange)
            self._best[key] = max(own, self._best.get(key) or own)
        return key

    def _counts(self, exchange: Exchange, entry: _Position) -> bool:
        """False for a copy of one that has counted, or of a fuller one that will."""
        key = entry.key
        is_raw = entry.held is None and not entry.pickled
        if is_raw and (self._several_files or is_named(exchange)):
            key = entry.source.repeats.key(exchange)
        if key is None:
            return True
        own = rank(exchange)
        if (best := self._best.get(key, own)) is None or own < best:
            return False
        self._best[key] = None
        return True

    def _load(self, entry: _Position) -> Exchange | None:
        data = self._spool.read(entry.path, entry.offset, entry.size_bytes)
        if entry.pickled:
            # These bytes are the spool's own, never the user's.
            exchange: Exchange = pickle.loads(data)
            return exchange
        record = parse_json(data)
        if not isinstance(record, dict):
            raise RecordError("the file changed while it was read")
        return exchange_from_record(record, entry.start_s)

    def _finish(self, source: _Source) -> None:
        scan, name = source.scan, source.scan.file.name
        problems = [Problem(name, *each) for each in sorted(scan.problems)]
        if source.usable:
            if scan.unlisted_problems:
                problems.append(Problem(name, 0, f"{scan.unlisted_problems:,} more bad lines"))
            for problem in problems:
                self._on_problem(problem)
            return
        cause = problems[0] if problems else Problem(name, 0, "it holds no call to a model")
        self._hopeful_files -= 1
        if scan.file.named or not self._hopeful_files:
            *names, last = sorted((each.name for each in FORMATS), key=str.lower)
            raise InputError(f"nothing usable in {cause}. A log is {', '.join(names)} or {last}.")
        self._on_problem(cause._replace(skipped_file=True))


def _is_sum(exchange: Exchange | None) -> bool:
    return exchange is not None and exchange.unjudged == Unjudged.SUM


def _is_exported(exchange: Exchange) -> bool:
    return exchange.record_id.startswith("sum ")


def _with_order(entries: list[_Position]) -> tuple[list[_Position], bool]:
    """An entry with no time keeps its place after the one before it."""
    first_s = next((entry.order_s for entry in entries if entry.order_s is not None), None)
    order_s = first_s or 0.0
    for entry in entries:
        if entry.order_s is None:
            entry.order_s = order_s
        else:
            order_s = entry.order_s
    return entries, first_s is not None
