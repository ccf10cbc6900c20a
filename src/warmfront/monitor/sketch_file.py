"""The digests of recent requests, kept in the state folder for the next process."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from warmfront.diagnosis.recall import MOST_SKETCHES, Sketch
from warmfront.errors import InputError
from warmfront.ledger.database import transaction

FILE_NAME = "digests-v1.sqlite"
_MIGRATIONS = (("CREATE TABLE IF NOT EXISTS sketches (name PRIMARY KEY, start_s, data)",),)
_LOCK_TIMEOUT_S = 0.5
_MOST_BYTES = 16 * 2**20

_log = logging.getLogger(__name__)


class SketchFile:
    """It only helps diagnosis, so a file that cannot be used is done without."""

    def __init__(self, state_dir: Path, keep_s: float) -> None:
        self._file, self._keep_s = state_dir / FILE_NAME, keep_s
        self._warned = False

    def read(self) -> list[Sketch]:
        """Oldest first."""
        found = []
        if self._file.exists():
            with self._guard(), self._open() as db:
                self._prune(db)
                for (data,) in db.execute("SELECT data FROM sketches ORDER BY start_s"):
                    found.append(msgspec.msgpack.decode(data, type=Sketch))
        return found

    def write(self, sketches: Sequence[Sketch]) -> None:
        if rows := [(s.name, s.start_s, msgspec.msgpack.encode(s)) for s in sketches]:
            with self._guard(), self._open() as db:
                db.executemany("REPLACE INTO sketches VALUES (?, ?, ?)", rows)
                self._prune(db)

    def _prune(self, db: sqlite3.Connection) -> None:
        db.execute(
            """DELETE FROM sketches WHERE start_s < ? OR rowid IN (SELECT rowid FROM (
                SELECT rowid, count(*) OVER newer AS place, sum(length(data)) OVER newer AS size
                FROM sketches WINDOW newer AS (ORDER BY start_s DESC)
            ) WHERE place > ? OR size > ?)""",
            (time.time() - self._keep_s, MOST_SKETCHES, _MOST_BYTES),
        )

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        with transaction(self._file, _MIGRATIONS, _LOCK_TIMEOUT_S) as db:
            db.execute("PRAGMA secure_delete = ON")
            yield db

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, InputError, msgspec.DecodeError) as error:
            if not self._warned:
                _log.info("Cannot use %s (%s), so a restart may hide a miss.", self._file, error)
            self._warned = True
