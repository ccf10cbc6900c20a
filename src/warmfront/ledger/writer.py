"""Appends to a ledger and keeps it within its limits. Several processes may share one."""

import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from warmfront.ledger import rollups
from warmfront.ledger.database import create_private
from warmfront.ledger.rows import AlertRow, Row
from warmfront.ledger.schema import checked_version, migrate
from warmfront.prompt.model import ONE_DAY_S

MIN_LEDGER_BYTES = 10**6

_BUSY_TIMEOUT_S = 0.5
_WAL_LIMIT_BYTES = 4 * 2**20
_MOST_ROWS_PRUNED = 10_000


class Retention(NamedTuple):
    days: int = 30
    size_bytes: int = 10**9


KEEP_ALL = Retention(days=10**6, size_bytes=2**62)


class LedgerWriter:
    """Its methods raise `OSError` or `sqlite3.Error` while the file cannot be written."""

    def __init__(self, file: Path, retention: Retention) -> None:
        self._file = file
        self._retention = retention
        self._db: sqlite3.Connection | None = None

    def open(self) -> sqlite3.Connection:
        """Create or migrate the file if need be. A newer one raises `InputError`."""
        if not self._file.exists():
            self.close()
            self._file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            create_private(self._file)
        if self._db is None:
            self._db = self._connect()
        return self._db

    def append(self, rows: Sequence[Row], alerts: Sequence[AlertRow] = ()) -> None:
        """Write all or nothing. An alert replaces its earlier state."""
        with self.open() as db:
            db.execute("BEGIN IMMEDIATE")
            # A newer replica may have migrated the file since it was opened.
            checked_version(db, self._file)
            rollups.insert(db, rows, rollups.WINDOWS.values())
            slots = ", ".join("?" * len(AlertRow._fields))
            db.executemany(f"REPLACE INTO alerts VALUES ({slots})", alerts)

    def open_alerts(self, since_s: float) -> list[AlertRow]:
        query = "SELECT * FROM alerts WHERE last_s >= ? AND resolved_s IS NULL"
        return list(map(AlertRow._make, self.open().execute(query, (since_s,))))

    def prune(self, now_s: float) -> bool:
        """Delete some of the oldest rows past a limit, and say whether more may be due."""
        cutoff_s = now_s - self._retention.days * ONE_DAY_S
        with self.open() as db:
            db.execute("BEGIN IMMEDIATE")
            checked_version(db, self._file)
            deleted = db.execute(
                """DELETE FROM exchanges WHERE id IN
                (SELECT id FROM exchanges WHERE start_s < ? ORDER BY start_s LIMIT ?)""",
                (cutoff_s, _MOST_ROWS_PRUNED),
            ).rowcount or self._shrink(db)
            db.execute(
                """DELETE FROM alerts
                WHERE last_s < (SELECT coalesce(min(start_s), ?) FROM exchanges)""",
                (now_s,),
            )
            rollups.drop_past(db, now_s)
            if deleted:
                rollups.drop_orphans(db)
        if deleted:
            # The pragma frees one page a step, and only a script is stepped to its end.
            db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")
        return deleted > 0

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self._file,
            timeout=_BUSY_TIMEOUT_S,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=32,
        )
        try:
            if checked_version(db, self._file) == 0:
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.executescript(
                f"""PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;
                PRAGMA journal_size_limit = {_WAL_LIMIT_BYTES}"""
            )
            migrate(db, self._file)
        except BaseException:
            db.close()
            raise
        return db

    def _shrink(self, db: sqlite3.Connection) -> int:
        """Delete the share of the rows by which the file is too large, and a little more."""
        used_bytes, rows = db.execute(
            """SELECT (page_count - freelist_count) * page_size,
                (SELECT max(id) FROM exchanges) - (SELECT min(id) FROM exchanges) + 1
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        ).fetchone()
        if not rows or used_bytes <= self._retention.size_bytes:
            return 0
        excess = 1.02 - self._retention.size_bytes / used_bytes
        return db.execute(
            "DELETE FROM exchanges WHERE id IN (SELECT id FROM exchanges ORDER BY id LIMIT ?)",
            (min(int(rows * excess) + 1, _MOST_ROWS_PRUNED),),
        ).rowcount
