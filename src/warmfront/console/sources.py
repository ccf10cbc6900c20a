"""The console's answers, over a live ledger or over logs. Nothing here knows HTTP."""

import heapq
import math
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from warmfront.cache.catalog import Catalog
from warmfront.cache.names import undated
from warmfront.console import queries
from warmfront.console.queries import Selection
from warmfront.diagnosis.results import Diagnosis
from warmfront.diagnosis.totals import first_token_wait_s
from warmfront.errors import InputError
from warmfront.ledger import Savings, read_savings
from warmfront.ledger.database import connect_read_only
from warmfront.ledger.rollups import WINDOWS, Window, insert
from warmfront.ledger.rows import Row, to_diagnosis, to_row
from warmfront.ledger.schema import MIGRATIONS, checked_version, migrate
from warmfront.monitor.recorder import Monitor
from warmfront.prompt.jsontext import Fields, encode
from warmfront.report.findings import Finding
from warmfront.report.html.conversations import pack_conversations
from warmfront.report.html.figures import page_savings, step_s_for
from warmfront.report.result import failure_of, miss_json, usage_json
from warmfront.report.summary import summarize, why_unjudged
from warmfront.report.terminal.text import caution

MAX_ENTRIES = 200
_ROWS_AT_ONCE = 10_000


class ConsoleQuery(NamedTuple):
    window: str | None = None
    model: str | None = None
    workspace: str | None = None
    only_workspace: str | None = None
    """The one workspace that the caller may see, whatever it asks for. None for an admin."""


class Console(ABC):
    source: str
    """`serve`, `proxy`, `ledger` or `logs`."""
    windows: Mapping[str, Window] = WINDOWS
    timed = True

    def overview(self, query: ConsoleQuery) -> Fields:
        with self._connect() as db:
            newest_s = queries.newest_s(db, query.only_workspace)
            window = query.window or self._default_window(newest_s)
            selection = self._select(query, window)
            everything = selection._replace(model=None, workspace=query.only_workspace)
            return {
                "source": self.source,
                "timed": self.timed,
                "windows": list(self.windows),
                "window": window,
                "now_s": selection.now_s,
                "step_s": selection.window.step_s,
                "empty": newest_s is None,
                "only_workspace": query.only_workspace,
                **queries.choices(db, everything),
                **queries.figures(db, selection),
                **queries.findings(db, selection),
                "alerts": queries.alerts(db, selection),
                "recent": [
                    _exchange_json(row, self._original(row_id, row))
                    for row_id, row in queries.recent(db, selection)
                ],
                "failing": [failure_of(to_diagnosis(row)) for row in queries.outage(db, selection)],
                "gateway": page_savings(self._savings(selection)),
                **self._state(db, selection),
            }

    def misses(self, query: ConsoleQuery, finding: str) -> Fields:
        selection = self._select(query, query.window or list(self.windows)[-1])
        with self._connect() as db:
            found = queries.misses(db, selection, finding)
        return {"misses": [_miss_json(row, self._original(row_id, row)) for row_id, row in found]}

    def breakdown(self, query: ConsoleQuery, by: str, sort: str) -> Fields:
        selection = self._select(query, query.window or list(self.windows)[-1])
        with self._connect() as db:
            return queries.breakdown(db, selection, by, sort)

    def conversations(self) -> bytes | None:
        """Every request by conversation, as JSON. Only logs have it."""
        return None

    def _select(self, query: ConsoleQuery, window: str) -> Selection:
        if window not in self.windows:
            raise InputError(f"window must be one of: {', '.join(self.windows)}.")
        workspace = query.workspace if query.only_workspace is None else query.only_workspace
        return Selection(self.windows[window], self._now_s(), query.model, workspace)

    def _state(self, db: sqlite3.Connection, selection: Selection) -> Fields:
        """The fields that only a running server knows."""
        return {"problem": None, "cache": None, "waiting": None}

    @abstractmethod
    def _savings(self, selection: Selection) -> Savings | None: ...

    @abstractmethod
    def _connect(self) -> AbstractContextManager[sqlite3.Connection]: ...

    def _now_s(self) -> float:
        return time.time()

    def _default_window(self, newest_s: float | None) -> str:
        return _window_holding(newest_s) or "hour"

    def _original(self, row_id: int, row: Row) -> Diagnosis:
        """The exchange behind a row. Row ids would tell one workspace how busy the others are."""
        return to_diagnosis(row)


class LedgerConsole(Console):
    """Follows a ledger that any process may be writing."""

    source = "ledger"

    def __init__(self, file: Path) -> None:
        self._file = file

    def is_current(self) -> bool:
        """Whether the file can be read where it lies, and has recent exchanges or none yet."""
        with suppress(sqlite3.Error), closing(connect_read_only(self._file)) as db:
            if not (version := checked_version(db, self._file)):
                return True
            if (newest_s := queries.newest_s(db, None)) is None:
                return True
            return version == len(MIGRATIONS) and _window_holding(newest_s) is not None
        return False

    def _savings(self, selection: Selection) -> Savings | None:
        return read_savings(
            self._file.parent,
            since_s=selection.start_s,
            workspace=selection.workspace,
            model=selection.model,
        )

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        if self._file.exists():
            with closing(connect_read_only(self._file)) as db:
                # One snapshot, so that the figures of an answer agree with each other.
                db.execute("BEGIN")
                if checked_version(db, self._file) == len(MIGRATIONS):
                    yield db
                    return
        with closing(_empty_ledger()) as db:
            yield db


class LiveConsole(LedgerConsole):
    """Within the process that writes the ledger, where the cache itself can be seen."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__(monitor.ledger)
        self.source, self._monitor = monitor.source, monitor

    def workspace_of(self, credential: str) -> str | None:
        """The workspace of a provider's key, once the provider has accepted that key."""
        workspace = self._monitor.workspace_id(credential)
        with self._connect() as db:
            return workspace if queries.was_billed(db, workspace) else None

    def _state(self, db: sqlite3.Connection, selection: Selection) -> Fields:
        # Entries outlive a restart, at the provider or on disk, but this process's notes do not.
        started_s = self._monitor.started_s
        forgot = queries.cached_before(db, selection, started_s)
        cache = self._cache(selection) | {"restarted_s": started_s if forgot else None}
        waits_s = [
            selection.now_s - each.since_s
            for each in self._monitor.waiting.requests()
            if selection.workspace in (None, each.workspace)
        ]
        waiting = {"count": len(waits_s), "longest_s": max(waits_s)} if waits_s else None
        return {"problem": self._monitor.problem, "cache": cache, "waiting": waiting}

    def _cache(self, selection: Selection) -> Fields:
        view = self._monitor.cache()
        # A model's snapshot shares its entries with its alias.
        model = selection.model and undated(selection.model)
        entries = [
            entry
            for entry in view.entries
            if selection.workspace in (None, entry.workspace)
            and model in (None, undated(entry.model))
        ]
        # The cache's size would tell one workspace how much the others hold.
        whole = selection.workspace is None
        return {
            "count": len(entries),
            "prefills": [
                each._asdict()
                for each in view.prefills
                if selection.workspace in (None, each.workspace)
            ],
            "memory_bytes": view.memory_bytes if whole else None,
            "disk_bytes": view.disk_bytes if whole else None,
            "entries": [
                {
                    "id": self._monitor.digest(entry.key.hex())[:8],
                    "workspace": entry.workspace,
                    "model": entry.model,
                    "tokens": entry.tokens,
                    "size_bytes": entry.size_bytes,
                    "reads": entry.reads,
                    "ttl_s": entry.ttl_s,
                    "left_s": max(0, entry.expires_s - selection.now_s),
                    "tier": entry.tier,
                }
                for entry in heapq.nlargest(MAX_ENTRIES, entries, key=lambda each: each.tokens)
            ],
        }


class LogConsole(Console):
    """Logs in a ledger of their own, in memory. Its windows end where the logs do."""

    source = "logs"

    def __init__(
        self,
        diagnoses: Iterable[Diagnosis],
        savings: Savings | None = None,
        catalog: Catalog | None = None,
        *,
        complete: bool = True,
    ) -> None:
        """`complete` is whether every line of the logs could be read."""
        self._catalog, self._complete = catalog, complete
        self._diagnoses, self._whole_savings = list(diagnoses), savings
        self._packed: bytes | None = None
        times_s = [each.start_s for each in self._diagnoses if each.start_s is not None]
        self.timed = len(times_s) == len(self._diagnoses)
        if not self.timed:
            times_s = [float(count) for count in range(1, len(self._diagnoses) + 1)]
        self._end_s = max(times_s, default=time.time())
        whole = _covering(min(times_s, default=self._end_s), self._end_s)
        self.windows = {**(WINDOWS if self.timed else {}), "all": whole}
        self._db, self._using = _empty_ledger(), threading.Lock()
        for start in range(0, len(times_s), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            rows = [
                to_row(each if self.timed else _moved(each, time_s), "logs", time_s)
                for each, time_s in zip(self._diagnoses[some], times_s[some], strict=True)
            ]
            insert(self._db, rows, self.windows.values())

    @cached_property
    def _findings(self) -> list[Finding]:
        return summarize(self._diagnoses, self._catalog).findings

    def overview(self, query: ConsoleQuery) -> Fields:
        found = super().overview(query)
        cautions = {each.fix: caution(each) for each in self._findings}
        for finding in found["findings"]:
            finding["fix"] += cautions.get(finding["fix"], "")
        found["totals"]["clear"] &= self._complete
        return found

    def conversations(self) -> bytes | None:
        if self._packed is None and self._diagnoses:
            self._packed = encode(pack_conversations(self._diagnoses, self._findings))
        return self._packed

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with self._using:
            yield self._db

    def _savings(self, selection: Selection) -> Savings | None:
        whole = selection.window is self.windows["all"] and not selection.filters
        return self._whole_savings if whole else None

    def _now_s(self) -> float:
        return self._end_s

    def _default_window(self, newest_s: float | None) -> str:
        return "all"

    def _original(self, row_id: int, row: Row) -> Diagnosis:
        return self._diagnoses[row_id - 1]


def _window_holding(time_s: float | None) -> str | None:
    """The shortest that ends now."""
    age_s = math.inf if time_s is None else time.time() - time_s
    return next((name for name, w in WINDOWS.items() if age_s < w.step_s * w.buckets), None)


def _exchange_json(row: Row, diagnosis: Diagnosis) -> Fields:
    return {
        "id": f"{row.uid:016x}",
        "time_s": diagnosis.start_s,
        "file": diagnosis.file,
        "line": diagnosis.line,
        "model": diagnosis.model,
        "workspace": diagnosis.workspace,
        "status": diagnosis.status,
        "verdict": diagnosis.verdict,
        "failure": failure_of(diagnosis),
        "unjudged": diagnosis.unjudged and why_unjudged(diagnosis.unjudged),
        "by_prediction": diagnosis.by_prediction,
        "ping": diagnosis.ping,
        "usage": usage_json(diagnosis.usage),
        "first_token_s": first_token_wait_s(diagnosis),
        "cause": diagnosis.miss and diagnosis.miss.cause,
    }


def _miss_json(row: Row, diagnosis: Diagnosis) -> Fields:
    found = _exchange_json(row, diagnosis)
    if miss := diagnosis.miss:
        found |= miss_json(miss) | {"outline": [each._asdict() for each in miss.outline]}
    return found


def _moved(diagnosis: Diagnosis, start_s: float) -> Diagnosis:
    """With its first token as long after `start_s` as it was after its own start."""
    wait_s = first_token_wait_s(diagnosis)
    return replace(diagnosis, first_token_s=None if wait_s is None else start_s + wait_s)


def _covering(start_s: float, end_s: float) -> Window:
    step_s = step_s_for(end_s - start_s)
    return Window(step_s, int(end_s // step_s - start_s // step_s))


def _empty_ledger() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    migrate(db, Path(":memory:"))
    return db
