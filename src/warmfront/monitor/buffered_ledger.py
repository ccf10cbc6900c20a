"""Writes to the ledger when it can, and keeps a backlog while the disk is full or locked."""

import logging
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from warmfront.errors import InputError
from warmfront.ledger.rows import AlertRow, Row
from warmfront.ledger.writer import LedgerWriter, Retention
from warmfront.monitor.streaks import STREAK_GAP_S

_MAX_BACKLOG_ROWS = 5000
_PRUNE_EVERY_S = 600
_PRUNE_EVERY_SHARE = 0.02
_ROW_BYTES = 1000

_log = logging.getLogger(__name__)


class BufferedLedger:
    def __init__(self, file: Path, retention: Retention) -> None:
        """Raises `InputError` for a newer ledger, and nothing for one that cannot be written."""
        self.problem: str | None = None
        """Why the last write failed."""
        self._file = file
        self._writer = LedgerWriter(file, retention)
        self._rows: list[Row] = []
        self._alerts: dict[str, AlertRow] = {}
        self._prune_at_s = 0.0
        self._rows_between_prunes = retention.size_bytes * _PRUNE_EVERY_SHARE / _ROW_BYTES
        self._rows_since_prune = 0
        self.open_alerts: list[AlertRow] = []
        """Those that an earlier process left."""
        try:
            self.open_alerts = self._writer.open_alerts(time.time() - STREAK_GAP_S)
        except (OSError, sqlite3.Error) as error:
            self._record_problem(error)
        # Opened again on first use: an SQLite connection must not cross a fork.
        self._writer.close()

    def write(self, rows: Sequence[Row], alerts: Sequence[AlertRow]) -> int:
        """Write these and the backlog, and return how many rows had to be given up."""
        self._rows += rows
        self._alerts |= {alert.id: alert for alert in alerts}
        if not self._rows and not self._alerts:
            self._close_while_idle()
            return 0
        try:
            self._writer.append(self._rows, list(self._alerts.values()))
            self._rows_since_prune += len(self._rows)
            self._rows, self._alerts = [], {}
            self._prune_if_due()
        except (OSError, sqlite3.Error, InputError) as error:
            self._record_problem(error)
            self._writer.close()
            lost = max(0, len(self._rows) - _MAX_BACKLOG_ROWS)
            del self._rows[:lost]
            self._alerts = dict(list(self._alerts.items())[-_MAX_BACKLOG_ROWS:])
            return lost
        if self.problem is not None:
            _log.warning("The ledger can be written again.")
            self.problem = None
        return 0

    def close(self) -> None:
        self._writer.close()
        if self._rows:
            _log.warning("%d exchanges could not be written to %s.", len(self._rows), self._file)

    def _close_while_idle(self) -> None:
        """Rows grow old without traffic too. A closed ledger is one whole file, safe to copy."""
        with suppress(OSError, sqlite3.Error, InputError):
            if self._file.exists():
                self._prune_if_due()
        self._writer.close()

    def _prune_if_due(self) -> None:
        now_s = time.time()
        if now_s < self._prune_at_s and self._rows_since_prune < self._rows_between_prunes:
            return
        deadline_s = time.monotonic() + 0.25
        while (more := self._writer.prune(now_s)) and time.monotonic() < deadline_s:
            pass
        if not more:
            self._prune_at_s, self._rows_since_prune = now_s + _PRUNE_EVERY_S, 0

    def _record_problem(self, error: Exception) -> None:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        if self.problem is None:
            _log.warning(
                "Cannot write %s: %s. Requests are not affected, and writing will be retried.",
                self._file,
                reason,
            )
        self.problem = f"The ledger cannot be written: {reason}."
