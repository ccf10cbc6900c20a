"""Gemini through OpenRouter, where a marker makes the router keep an explicit cache for 5 minutes.

Only the last marker counts, and each write is billed with its storage. So a prefix is marked once
it has repeated unread, and only while the daily cap holds the price of its next write.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from warmfront.apis.anthropic.markers import add_marker
from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.prices import Rates
from warmfront.gateway.accounts import Accounts
from warmfront.gateway.budget import Budget, BudgetError, new_charge
from warmfront.gateway.gemini_caches import MAX_CACHES, REFUSAL_S, run_all
from warmfront.gateway.reading import Body
from warmfront.ledger.savings import Saving
from warmfront.monitor import Monitor
from warmfront.monitor.worker import Worker
from warmfront.policy.gemini import CacheProposal, Prefixes, StoragePlanner, chat_prefixes
from warmfront.prompt.model import FIVE_MINUTES_S

_MAX_WRITES_UNREAD = 3
_QUEUE_JOBS = 1000
_CLOSE_TIMEOUT_S = 5.0


@dataclass(slots=True)
class _Marked:
    proposal: CacheProposal
    writes_unread: int = 0


class MarkerUse(NamedTuple):
    """One request's part in this."""

    scope: str
    prefixes: Prefixes
    marked: _Marked | None


class GeminiMarkers:
    def __init__(
        self, budget: Budget, monitor: Monitor, accounts: Accounts, clock: Callable[[], float]
    ) -> None:
        self._budget, self._monitor, self._accounts, self._clock = budget, monitor, accounts, clock
        self._lock = threading.Lock()
        self._prepaying = 0
        self._planner = StoragePlanner(fixed_ttl_s=FIVE_MINUTES_S)
        self._marked: TTLCache[bytes, _Marked] = TTLCache(MAX_CACHES, FIVE_MINUTES_S, clock)
        self._refused: TTLCache[str, bool] = TTLCache(1000, REFUSAL_S, clock)
        self._worker: Worker[Callable[[], None]] = Worker(
            run_all, name="warmfront-gemini-markers", limit_bytes=_QUEUE_JOBS
        )

    def use(self, body: Body, scope: str) -> tuple[MarkerUse, Body]:
        """The body with a marker on its longest prefix that is paid for, if there is one."""
        scope = f"{scope} {body.get('model')}"
        prefixes = chat_prefixes(body, scope)
        with self._lock:
            found = filter(None, map(self._marked.get, reversed(prefixes.keys[:-1])))
            marked = None if scope in self._refused else next(found, None)
        if marked:
            last = marked.proposal.turns - 1
            content = body["messages"][last]["content"]
            part = () if isinstance(content, str) else (len(content) - 1,)
            body = add_marker(body, ("messages", last, "content", *part), FIVE_MINUTES_S)
        return MarkerUse(scope, prefixes, marked), body

    def refused(self, use: MarkerUse) -> None:
        with self._lock:
            self._refused[use.scope] = True

    def finished(self, use: MarkerUse, exchange: Exchange, rates: Rates | None) -> float:
        """Returns what the marker saved this request. One with no bill counts as a write."""
        usage, marked, now_s = exchange.usage, use.marked, self._clock()
        rates = rates or self._monitor.catalog.rates(Provider.GEMINI, exchange.model, now_s)
        if not rates or not rates.storage_hour:
            return 0.0
        min_tokens = self._monitor.catalog.rules(Provider.GEMINI, exchange.model).min_tokens
        with self._lock:
            new = usage and self._planner.observe(use.prefixes, usage, rates, min_tokens, now_s)
            if new and new.key not in self._marked and use.scope not in self._refused:
                self._prepaying += self._worker.put(partial(self._prepay, _Marked(new)), 1)
            if marked is None:
                return 0.0
            wrote = not usage or usage.written_tokens > 0 or not usage.read_tokens
            marked.writes_unread = marked.writes_unread + 1 if wrote else 0
            if marked.writes_unread >= _MAX_WRITES_UNREAD:
                self._refused[use.scope] = True
            if marked.proposal.key in self._marked:
                self._marked[marked.proposal.key] = marked
            if wrote:
                self._prepaying += self._worker.put(partial(self._prepay, marked), 1)
        if usage is None or wrote:
            price_usd = marked.proposal.price_usd
            self._accounts.record(Saving(now_s, exchange.workspace, exchange.model, 0.0, price_usd))
            return 0.0
        return marked.proposal.saved_usd(usage, rates)

    @property
    def is_prepaying(self) -> bool:
        return self._prepaying > 0

    def flush(self) -> bool:
        self._worker.flush(_CLOSE_TIMEOUT_S)
        return True

    def close(self) -> None:
        self._worker.close(_CLOSE_TIMEOUT_S)

    def _prepay(self, marked: _Marked) -> None:
        """Set aside the price of the prefix's next write, or else stop marking it."""
        paid = False
        with suppress(BudgetError):
            paid = self._budget.reserve(new_charge(marked.proposal.price_usd, self._clock()))
        with self._lock:
            self._prepaying -= 1
            if paid:
                self._marked[marked.proposal.key] = marked
            else:
                self._marked.pop(marked.proposal.key, None)
