"""Opens and migrates the SQLite files of a state folder.

A file's `user_version` counts the migrations that it has had. A newer file is refused, not changed.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from warmfront.errors import InputError

Migrations = Sequence[Sequence[str]]
"""The statements that make version 1, then those that make version 2, and so on."""


def create_private(file: Path) -> None:
    """Make a missing file that only its owner can read. SQLite gives its side files that mode."""
    with suppress(FileExistsError):
        file.touch(mode=0o600, exist_ok=False)


def connect_read_only(file: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, isolation_level=None)


def version_of(db: sqlite3.Connection, file: Path, migrations: Migrations) -> int:
    """0 while the file is empty. Raises `InputError` if it is newer than `migrations`."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    if version > len(migrations):
        raise InputError(
            f"{file} was written by a newer warmfront: its schema is version {version}, and this "
            f"release knows up to {len(migrations)}. Upgrade warmfront or use another state folder."
        )
    return int(version)


def apply_migrations(db: sqlite3.Connection, file: Path, migrations: Migrations) -> None:
    """Call it inside a write transaction, so that two processes cannot both migrate."""
    if missing := migrations[version_of(db, file, migrations) :]:
        for migration in missing:
            for statement in migration:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(migrations)}")


@contextmanager
def transaction(
    file: Path, migrations: Migrations, lock_timeout_s: float
) -> Iterator[sqlite3.Connection]:
    """Create or migrate the file, and hold its write lock.

    Raises `OSError` or `sqlite3.Error` if it cannot be written, and `InputError` if it is newer.
    """
    create_private(file)
    with closing(sqlite3.connect(file, lock_timeout_s)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        apply_migrations(db, file, migrations)
        yield db
