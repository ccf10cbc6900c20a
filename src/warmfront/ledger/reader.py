"""Reads a ledger that may be live, read-only or left by a killed process."""

import heapq
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory

from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.ledger.database import connect_read_only
from warmfront.ledger.rows import COLUMNS, Row, to_diagnosis
from warmfront.ledger.schema import FILE_NAME, MIGRATIONS, checked_version, migrate

_SQLITE_MAGIC = b"SQLite format 3\0"


def find_ledger(path: Path) -> Path | None:
    """The ledger that `path` is, or that it holds as a state folder."""
    file = path / FILE_NAME if path.is_dir() else path
    if not file.is_file():
        return None
    # Known by name where possible: closing a file drops all of this process's locks on it.
    if file.name == FILE_NAME:
        return file
    with suppress(OSError), file.open("rb") as stream:
        if stream.read(len(_SQLITE_MAGIC)) == _SQLITE_MAGIC:
            return file
    return None


def read_ledger(*files: Path) -> Iterator[Diagnosis]:
    """Every exchange in order of its start, once even if replicas shared it. `line` is its id."""
    last = None
    for order, diagnosis in heapq.merge(*map(_read, files), key=itemgetter(0)):
        if order != last:
            yield diagnosis
        last = order


def _read(file: Path) -> Iterator[tuple[tuple[float, int], Diagnosis]]:
    name = str(file)
    try:
        with ExitStack() as stack:
            db = _open_current(file, stack)
            for values in db.execute(f"SELECT {COLUMNS}, id FROM exchanges ORDER BY start_s, uid"):
                row = Row._make(values[:-1])
                yield (row.start_s, row.uid), to_diagnosis(row, name, values[-1])
    except (OSError, sqlite3.Error, ValueError, TypeError) as error:
        raise InputError(f"cannot read the ledger {file}: {error}.") from error


def _open_current(file: Path, stack: ExitStack) -> sqlite3.Connection:
    """The file itself if that can be read as it is, else a private copy that can be changed."""
    # SQLite cannot open a write-ahead log in a read-only folder unless a writer has it open.
    with suppress(sqlite3.OperationalError):
        db = stack.enter_context(closing(connect_read_only(file)))
        if checked_version(db, file) == len(MIGRATIONS):
            return db
    copy = Path(stack.enter_context(TemporaryDirectory())) / FILE_NAME
    shutil.copyfile(file, copy)
    with suppress(FileNotFoundError):
        shutil.copyfile(f"{file}-wal", f"{copy}-wal")
    db = stack.enter_context(closing(sqlite3.connect(copy, isolation_level=None)))
    migrate(db, file)
    return db
