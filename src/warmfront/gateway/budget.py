"""A daily cap. Money is set aside on disk before it is spent, so no kill can lose count."""

import math
import secrets
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

from warmfront.errors import InputError
from warmfront.ledger.database import transaction

DAY_S = 86_400
FILE_NAME = "keep-warm.sqlite"

_MIGRATIONS = (("CREATE TABLE charges (id TEXT PRIMARY KEY, at_s REAL, micro_usd INTEGER)",),)
_LOCK_TIMEOUT_S = 5


class BudgetError(Exception):
    """What was spent cannot be known or recorded, so nothing more may be."""


class Charge(NamedTuple):
    id: str
    at_s: float
    micro_usd: int


def new_charge(usd: float, now_s: float) -> Charge:
    return Charge(secrets.token_hex(12), now_s, micro_usd(usd))


def micro_usd(usd: float) -> int:
    """Whole millionths add up exactly. Rounding up keeps the sum on the safe side."""
    return math.ceil(usd * 1e6)


class Budget(Protocol):
    def reserve(self, charge: Charge) -> bool:
        """Set money aside, unless the last 24 hours would then pass the cap."""

    def amend(self, charge: Charge) -> None:
        """Replace the amount set aside under the same id by what was billed."""


class FileBudget:
    """One cap for every thread and process that uses a state folder."""

    def __init__(self, state_dir: Path, usd_per_day: float, file_name: str = FILE_NAME) -> None:
        self._path = state_dir / file_name
        self.cap_micro_usd = math.floor(usd_per_day * 1e6)

    def reserve(self, charge: Charge) -> bool:
        with self._transaction() as database:
            database.execute("DELETE FROM charges WHERE at_s <= ?", (charge.at_s - DAY_S,))
            (spent,) = database.execute("SELECT total(micro_usd) FROM charges").fetchone()
            if spent + charge.micro_usd > self.cap_micro_usd:
                return False
            database.execute("INSERT INTO charges VALUES (?, ?, ?)", charge)
            return True

    def amend(self, charge: Charge) -> None:
        with self._transaction() as database:
            database.execute("REPLACE INTO charges VALUES (?, ?, ?)", charge)

    def charges(self, now_s: float) -> list[Charge]:
        """Those of the last 24 hours."""
        with self._transaction() as database:
            rows = database.execute("SELECT * FROM charges WHERE at_s > ?", (now_s - DAY_S,))
            return [Charge(*row) for row in rows]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with transaction(self._path, _MIGRATIONS, _LOCK_TIMEOUT_S) as database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise BudgetError(f"{self._path}: {error}") from error
        except InputError as error:
            raise BudgetError(str(error)) from error
