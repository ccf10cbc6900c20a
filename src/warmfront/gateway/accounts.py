"""Keeps the allowance, the savings and what the policy learned on disk, off the requests' path.

Processes that share a state folder share one allowance. Each keeps a part of it in hand, so that
most requests need no disk. A stake that is larger goes through the folder before its request is
sent, so no two processes risk the same money.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from warmfront.errors import InputError
from warmfront.gateway.budget import Budget, BudgetError, Charge, micro_usd, new_charge
from warmfront.gateway.shared_policy import SharedPolicy
from warmfront.ledger import savings
from warmfront.ledger.savings import Saving, Savings
from warmfront.monitor import Monitor
from warmfront.monitor.worker import Worker
from warmfront.policy.allowance import DAILY_USD, Allowance
from warmfront.prompt.model import ONE_DAY_S

logger = logging.getLogger(__name__)

_DELAY_S = 0.1
_QUEUE_ITEMS = 100_000
_CLOSE_TIMEOUT_S = 5.0
_MODEL_CHARACTERS = 200
_MAX_IN_HAND_USD = 5.0
"""A process that is killed forfeits what it has in hand."""
_STORAGE_ERRORS = (OSError, sqlite3.Error, InputError)


class Accounts:
    def __init__(
        self,
        folder: Path,
        monitor: Monitor,
        policy: SharedPolicy,
        budget: Budget,
        clock: Callable[[], float],
    ) -> None:
        self.total = Savings()
        """Of this process, up to the last `flush`."""
        self._monitor, self._policy, self._budget, self._clock = monitor, policy, budget, clock
        self._folder = folder
        self._unwritten: list[Saving] = []
        self._warned: set[str] = set()
        self._writing = threading.Lock()
        self._recall()
        self._worker: Worker[Saving | Charge | None] = Worker(
            self._handle, name="warmfront-accounts", limit_bytes=_QUEUE_ITEMS, delay_s=_DELAY_S
        )

    def record(self, saving: Saving | None) -> None:
        """None is for a request with no known price, which still moves the allowance."""
        self._worker.put(saving and saving._replace(model=saving.model[:_MODEL_CHARACTERS]), 1)

    def confirm_stake(self, needs_from_others_usd: float) -> bool:
        """Store a stake, and tell whether other processes left enough. It waits for the disk."""
        self._store(_MAX_IN_HAND_USD)
        with self._policy.allowance() as allowance:
            return allowance.from_others_usd >= needs_from_others_usd - 1e-9

    def new_charge(self, usd: float) -> Charge:
        return new_charge(usd, self._clock())

    def reserve(self, charge: Charge) -> bool:
        """Set money aside under the keep-warm cap, if there is room. It waits for the disk."""
        with suppress(BudgetError):
            if self._budget.reserve(charge):
                return True
        self._warn("Keep-warm is writing with the short lifetime only: the cap has no room.")
        return False

    def amend(self, charge: Charge, usd: float) -> None:
        self._worker.put(charge._replace(micro_usd=micro_usd(usd)), 1)

    def flush(self) -> None:
        self._worker.flush(_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        self._worker.close(_CLOSE_TIMEOUT_S)
        with self._policy.allowance() as allowance:
            in_hand_usd = allowance.unsaved_usd
        if in_hand_usd:
            self._store(0.0)

    def _recall(self) -> None:
        try:
            with savings.transaction(self._folder) as db:
                kept = dict(db.execute("SELECT name, value FROM kept"))
            stored = _stored(kept)
            with self._policy.allowance() as allowance:
                allowance.balance_usd = stored.balance_usd
                allowance.granted_until_s = stored.granted_until_s
            if "lessons" in kept:
                self._policy.recall(kept["lessons"])
        except (*_STORAGE_ERRORS, msgspec.DecodeError) as error:
            self._warn(f"Starting without what was learned before: {error}")

    def _handle(self, batch: list[Saving | Charge | None]) -> None:
        for item in batch:
            if isinstance(item, Charge):
                # If this fails, the larger amount that was set aside stands.
                with suppress(BudgetError):
                    self._budget.amend(item)
            elif item:
                self._unwritten.append(item)
                self._monitor.metrics.count_saving(item)
                direct_usd, paid_usd = self.total
                self.total = Savings(direct_usd + item.direct_usd, paid_usd + item.paid_usd)
        if batch or self._unwritten:
            if self._store(_MAX_IN_HAND_USD, self._unwritten):
                self._unwritten = []
            del self._unwritten[:-_QUEUE_ITEMS]

    def _store(self, max_in_hand_usd: float, rows: list[Saving] | None = None) -> bool:
        """Add this process's part of the allowance to the folder's, and take a new part.

        With `rows`, those and what was learned are stored too.
        """
        kept: dict[str, object] = {} if rows is None else {"lessons": self._policy.learned()}
        with self._writing:
            with self._policy.allowance() as allowance:
                # A large part in hand stays there, or stakes would wait for this write.
                handed_usd = allowance.unsaved_usd
                handed_usd -= min(max_in_hand_usd, max(0.0, handed_usd))
                allowance.unsaved_usd -= handed_usd
                in_hand_usd = allowance.unsaved_usd
                expected_usd = allowance.balance_usd - in_hand_usd
            try:
                with savings.transaction(self._folder) as db:
                    if rows is not None:
                        savings.add(db, rows)
                        kept_s = self._monitor.retention.days * ONE_DAY_S
                        savings.drop_before(db, time.time() - kept_s)
                    stored = _stored(dict(db.execute("SELECT * FROM kept WHERE name != 'lessons'")))
                    stored.grant(self._clock())
                    total_usd = stored.balance_usd + handed_usd
                    share_usd = max(0.0, total_usd + in_hand_usd - DAILY_USD) / 2
                    taken_usd = min(max_in_hand_usd, share_usd) - in_hand_usd
                    kept["balance_usd"] = total_usd - taken_usd
                    kept["granted_until_s"] = stored.granted_until_s
                    db.executemany("REPLACE INTO kept VALUES (?, ?)", kept.items())
            except _STORAGE_ERRORS as error:
                with self._policy.allowance() as allowance:
                    allowance.unsaved_usd += handed_usd
                self._warn(f"Cannot store the savings and the allowance: {error}")
                return False
            with self._policy.allowance() as allowance:
                allowance.unsaved_usd += taken_usd
                allowance.balance_usd = total_usd - taken_usd + allowance.unsaved_usd
                allowance.from_others_usd += total_usd - expected_usd
                allowance.granted_until_s = stored.granted_until_s
        return True

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _stored(kept: dict[str, float]) -> Allowance:
    return Allowance(kept.get("balance_usd", DAILY_USD), kept.get("granted_until_s"))
