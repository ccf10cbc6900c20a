"""Keeps the allowance, the lessons and the savings on disk, away from the requests' path.

Processes that share a state folder share one allowance: each adds what it has earned or lost since
it last looked, and takes the sum.
"""

import logging
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from warmfront.errors import InputError
from warmfront.gateway.budget import Budget, BudgetError, Charge, micro_usd, new_charge
from warmfront.gateway.shared_policy import SharedPolicy
from warmfront.ledger import savings
from warmfront.ledger.savings import Saving, Savings
from warmfront.monitor import Monitor
from warmfront.monitor.worker import Worker
from warmfront.policy.allowance import DAILY_USD, Allowance

logger = logging.getLogger(__name__)

_DAY_S = 86_400
_DELAY_S = 0.1
_QUEUE_ITEMS = 100_000
_CLOSE_TIMEOUT_S = 5.0
_MODEL_CHARACTERS = 200


class Accounts:
    def __init__(
        self, monitor: Monitor, policy: SharedPolicy, budget: Budget, clock: Callable[[], float]
    ) -> None:
        self.total = Savings()
        """Of this process, up to the last `flush`."""
        self._monitor, self._policy, self._budget, self._clock = monitor, policy, budget, clock
        self._unwritten: list[Saving] = []
        self._warned: set[str] = set()
        self._recall()
        self._worker: Worker[Saving | Charge | None] = Worker(
            self._handle, name="warmfront-accounts", limit_bytes=_QUEUE_ITEMS, delay_s=_DELAY_S
        )

    def record(self, saving: Saving | None) -> None:
        """None is for a request with no known price, which still moves the allowance."""
        self._worker.put(saving and saving._replace(model=saving.model[:_MODEL_CHARACTERS]), 1)

    def reserve(self, usd: float) -> Charge | None:
        """Set money aside under the keep-warm cap, if there is room. It waits for the disk."""
        with suppress(BudgetError):
            if self._budget.reserve(charge := new_charge(usd, self._clock())):
                return charge
        self._warn("Keep-warm is writing with the short lifetime only: the cap has no room.")
        return None

    def settle(self, charge: Charge, usd: float) -> None:
        self._worker.put(charge._replace(micro_usd=micro_usd(usd)), 1)

    def flush(self) -> None:
        self._worker.flush(_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        self._worker.close(_CLOSE_TIMEOUT_S)

    def _recall(self) -> None:
        try:
            with savings.transaction(self._monitor.state_dir) as db:
                kept = dict(db.execute("SELECT name, value FROM kept"))
            if kept:
                self._policy.take_allowance(_stored(kept), 0.0)
                self._policy.recall(kept["lessons"])
        except (OSError, sqlite3.Error, InputError, KeyError, msgspec.DecodeError) as error:
            self._warn(f"Starting without what was learned before: {error}")

    def _handle(self, batch: list[Saving | Charge | None]) -> None:
        for item in batch:
            if isinstance(item, Charge):
                # If this fails, the larger amount that was set aside stands.
                with suppress(BudgetError):
                    self._budget.settle(item)
            elif item:
                self._unwritten.append(item)
                self._monitor.metrics.count_saving(item)
                direct_usd, paid_usd = self.total
                self.total = Savings(direct_usd + item.direct_usd, paid_usd + item.paid_usd)
        try:
            if batch or self._unwritten:
                self._write()
        except (OSError, sqlite3.Error, InputError) as error:
            del self._unwritten[:-_QUEUE_ITEMS]
            self._warn(f"Cannot store the savings and the allowance: {error}")

    def _write(self) -> None:
        earned_usd, lessons = self._policy.progress()
        with savings.transaction(self._monitor.state_dir) as db:
            savings.add(db, self._unwritten)
            savings.drop_before(db, time.time() - self._monitor.retention.days * _DAY_S)
            stored = _stored(dict(db.execute("SELECT * FROM kept WHERE name != 'lessons'")))
            stored.grant(self._clock())
            stored.balance_usd += earned_usd
            kept = {"balance_usd": stored.balance_usd, "granted_until_s": stored.granted_until_s}
            db.executemany("REPLACE INTO kept VALUES (?, ?)", {**kept, "lessons": lessons}.items())
        self._unwritten = []
        self._policy.take_allowance(stored, earned_usd)

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s", message)


def _stored(kept: dict[str, float]) -> Allowance:
    return Allowance(kept.get("balance_usd", DAILY_USD), kept.get("granted_until_s"))
