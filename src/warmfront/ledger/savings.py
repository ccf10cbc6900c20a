"""What a gateway has saved or lost against sending direct, and what it keeps across restarts."""

import sqlite3
from collections.abc import Iterable
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import NamedTuple

from warmfront.errors import InputError
from warmfront.ledger import database

FILE_NAME = "savings.sqlite"

_LOCK_TIMEOUT_S = 2
_MINUTE_S = 60
_VERSION_1 = (
    """CREATE TABLE savings (
        minute INTEGER, workspace TEXT, model TEXT, direct_usd REAL, paid_usd REAL,
        PRIMARY KEY (minute, workspace, model)
    ) WITHOUT ROWID""",
    "CREATE TABLE kept (name TEXT PRIMARY KEY, value)",
)
_MIGRATIONS = (_VERSION_1,)


class Savings(NamedTuple):
    """Of input, for the models with a known price."""

    direct_usd: float = 0.0
    """What the same requests would have cost with no gateway."""
    paid_usd: float = 0.0
    """With the gateway's own pings and explicit caches."""

    @property
    def saved_usd(self) -> float:
        """Negative for a loss."""
        return self.direct_usd - self.paid_usd


class Saving(NamedTuple):
    """That of one exchange."""

    start_s: float
    workspace: str
    model: str
    direct_usd: float
    paid_usd: float


def read_savings(
    state_dir: Path,
    *,
    since_s: float | None = None,
    until_s: float | None = None,
    workspace: str | None = None,
    model: str | None = None,
) -> Savings | None:
    """The sums, to the minute. None if no gateway has settled a request that fits."""
    if not (file := state_dir / FILE_NAME).is_file():
        return None
    query = f"""SELECT count(*), total(direct_usd), total(paid_usd) FROM savings
        WHERE minute > coalesce(?1 / {_MINUTE_S}.0 - 1, -1e18)
        AND minute < coalesce(?2 / {_MINUTE_S}.0, 1e18)
        AND workspace = coalesce(?3, workspace) AND model = coalesce(?4, model)"""
    try:
        with closing(database.connect_read_only(file)) as db:
            if not database.version_of(db, file, _MIGRATIONS):
                return None
            count, *sums = db.execute(query, (since_s, until_s, workspace, model)).fetchone()
    except sqlite3.Error as error:
        raise InputError(f"cannot read {file}: {error}.") from error
    return Savings(*sums) if count else None


def transaction(state_dir: Path) -> AbstractContextManager[sqlite3.Connection]:
    return database.transaction(state_dir / FILE_NAME, _MIGRATIONS, _LOCK_TIMEOUT_S)


def add(db: sqlite3.Connection, savings: Iterable[Saving]) -> None:
    db.executemany(
        """INSERT INTO savings VALUES (?, ?, ?, ?, ?) ON CONFLICT (minute, workspace, model)
        DO UPDATE SET
        direct_usd = direct_usd + excluded.direct_usd, paid_usd = paid_usd + excluded.paid_usd""",
        [(int(each.start_s // _MINUTE_S), *each[1:]) for each in savings],
    )


def drop_before(db: sqlite3.Connection, cutoff_s: float) -> None:
    db.execute("DELETE FROM savings WHERE minute < ?", (cutoff_s // _MINUTE_S,))
