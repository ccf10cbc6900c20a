"""Creates, uses, extends and deletes Gemini's explicit caches, under a daily cap.

Upkeep runs on a thread of its own, so no request waits for it. Every cache has a short lifetime,
which is all that a killed process leaves behind.
"""

import logging
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.gemini.request import cached_content
from warmfront.cache.prices import Rates
from warmfront.gateway.accounts import Accounts
from warmfront.gateway.budget import Budget, BudgetError, micro_usd, new_charge
from warmfront.gateway.pinger import Payload, send_own
from warmfront.gateway.reading import Body, read_body
from warmfront.gateway.wire import Request
from warmfront.ledger.savings import Saving
from warmfront.monitor import Monitor
from warmfront.monitor.worker import Worker, log_fault
from warmfront.policy.gemini import (
    HEAD_FIELDS,
    CacheProposal,
    Prefixes,
    StoragePlanner,
    prefixes_of,
    storage_usd,
)
from warmfront.prompt.jsontext import Fields, encode

logger = logging.getLogger(__name__)

FILE_NAME = "gemini-caches.sqlite"

MAX_CACHES = 100
_MAX_BODY_BYTES = 10_000_000
_QUEUE_BYTES = 64_000_000
_MARGIN_S = 15
REFUSAL_S = 600
_CLOSE_TIMEOUT_S = 15.0
_PATH = re.compile(
    r"(?P<version>.*?)/(?P<place>projects/[^/]+/locations/[^/]+/)?"
    r"(?P<model>(?:publishers/google/)?models/[^/:]+):\w+"
)
_NAME = re.compile(r"(?:projects/[\w-]+/locations/[\w-]+/)?cachedContents/[\w-]+")


@dataclass(slots=True, eq=False)
class ExplicitCache:
    proposal: CacheProposal
    name: str
    model: str
    rates: Rates
    expires_s: float
    payload: Payload
    """The latest request that used it, without its body: a token may have been renewed."""


class CacheUse(NamedTuple):
    """One request's part in this."""

    scope: str
    prefixes: Prefixes
    stored: ExplicitCache | None


class GeminiCaches:
    def __init__(
        self, budget: Budget, monitor: Monitor, accounts: Accounts, clock: Callable[[], float]
    ) -> None:
        self._budget, self._monitor, self._accounts, self._clock = budget, monitor, accounts, clock
        self._lock = threading.Lock()
        self._planner = StoragePlanner()
        self._stored: dict[bytes, ExplicitCache] = {}
        self._refused: TTLCache[str, bool] = TTLCache(1000, REFUSAL_S, clock)
        self._closed = False
        self._worker: Worker[Callable[[], None]] = Worker(
            run_all, name="warmfront-gemini", limit_bytes=_QUEUE_BYTES
        )

    def use(self, request: Request, body: Body, scope: str) -> tuple[CacheUse | None, Body]:
        """The body with a cache's name in place of all that the cache holds, if there is one."""
        contents, path = body.get("contents"), _PATH.fullmatch(_path_of(request))
        if not path or not isinstance(contents, list) or not contents or cached_content(body):
            return None, body
        scope = f"{scope} {path['place']} {path['model']}"
        prefixes, until_s = prefixes_of(body, scope), self._clock() + _MARGIN_S
        with self._lock:
            found = filter(None, map(self._stored.get, reversed(prefixes.keys[:-1])))
            stored = next((each for each in found if each.expires_s > until_s), None)
        if stored:
            body = {name: value for name, value in body.items() if name not in HEAD_FIELDS}
            body |= {"contents": contents[stored.proposal.turns :], "cachedContent": stored.name}
        return CacheUse(scope, prefixes, stored), body

    def refused(self, use: CacheUse) -> None:
        """The upstream took the original, and not the request that named the cache."""
        with self._lock:
            self._refused[use.scope] = True
        if use.stored:
            self._worker.put(partial(self._delete, use.stored), 1)

    def finished(self, use: CacheUse, exchange: Exchange, rates: Rates, payload: Payload) -> float:
        """Returns what the cache saved this request. `payload` has the client's own body."""
        usage, stored, now_s = exchange.usage, use.stored, self._clock()
        if usage is None or not rates.storage_hour:
            return 0.0
        min_tokens = self._monitor.catalog.rules(Provider.GEMINI, exchange.model).min_tokens
        with self._lock:
            proposal = self._planner.observe(use.prefixes, usage, rates, min_tokens, now_s)
            allowed = use.scope not in self._refused
        if proposal and allowed and use.prefixes.sizes_bytes[proposal.turns] <= _MAX_BODY_BYTES:
            create = partial(self._create, use.scope, proposal, exchange.model, rates, payload)
            self._worker.put(create, payload.request.size_bytes)
        if stored is None:
            return 0.0
        stored.payload = _bodiless(payload)
        self._worker.put(partial(self._extend, stored), 1)
        return stored.proposal.saved_usd(usage, rates)

    def flush(self) -> None:
        self._worker.flush(_CLOSE_TIMEOUT_S)

    def close(self) -> None:
        self._closed = True
        self._worker.put(lambda: run_all([partial(self._delete, s) for s in self._live()]), 0)
        if not self._worker.close(_CLOSE_TIMEOUT_S):
            logger.warning("Stopping before every Gemini cache is deleted. They will expire.")

    def _live(self) -> list[ExplicitCache]:
        with self._lock:
            now_s = self._clock()
            self._stored = {key: s for key, s in self._stored.items() if s.expires_s > now_s}
            return list(self._stored.values())

    def _create(
        self, scope: str, proposal: CacheProposal, model: str, rates: Rates, payload: Payload
    ) -> None:
        if self._closed or len(self._live()) >= MAX_CACHES or proposal.key in self._stored:
            return
        body, path = read_body(payload.request), _PATH.fullmatch(_path_of(payload.request))
        assert body
        assert path
        place = path["place"] or ""
        fields = {name: body[name] for name in HEAD_FIELDS if name in body}
        if proposal.turns:
            fields["contents"] = body["contents"][: proposal.turns]
        fields |= {"model": place + path["model"], "ttl": f"{proposal.ttl_s}s"}
        token_usd, start_s = rates.input + storage_usd(rates, 1, proposal.ttl_s), self._clock()
        # The prefix's size is an estimate, so set aside the most that it is likely to be.
        charge = new_charge(2 * proposal.tokens * token_usd, start_s)
        if not self._budget.reserve(charge):
            return
        fields["displayName"] = "warmfront"
        exchange = self._send(payload, "POST", f"{place}cachedContents", fields)
        if exchange.usage and _NAME.fullmatch(name := exchange.response_id):
            proposal = proposal._replace(tokens=exchange.usage.prompt_tokens)
            stored = ExplicitCache(
                proposal, name, model, rates, start_s + proposal.ttl_s, _bodiless(payload)
            )
            with self._lock:
                self._stored[proposal.key] = stored
            self._spent(stored, proposal.tokens * token_usd)
            self._budget.amend(charge._replace(micro_usd=micro_usd(proposal.tokens * token_usd)))
            return
        with self._lock:
            self._refused[scope] = True
        if 400 <= (exchange.status or 0) < 500:
            self._budget.amend(charge._replace(micro_usd=0))

    def _extend(self, stored: ExplicitCache) -> None:
        now_s, proposal = self._clock(), stored.proposal
        left_s = stored.expires_s - now_s
        if self._closed or not 0 < left_s < 0.8 * proposal.ttl_s or stored not in self._live():
            return
        usd = storage_usd(stored.rates, proposal.tokens, proposal.ttl_s - left_s)
        if self._budget.reserve(new_charge(usd, now_s)):
            exchange = self._send(
                stored.payload, "PATCH", stored.name, {"ttl": f"{proposal.ttl_s}s"}
            )
            if exchange.status == 200:
                stored.expires_s = now_s + proposal.ttl_s
                self._spent(stored, usd)

    def _delete(self, stored: ExplicitCache) -> None:
        """The cap gets nothing back: it is not confirmed that deleting early ends the charge."""
        with self._lock:
            held = self._stored.pop(stored.proposal.key, None)
        if held:
            self._send(held.payload, "DELETE", held.name, None)

    def _send(self, payload: Payload, method: str, name: str, fields: Fields | None) -> Exchange:
        request = payload.request
        path, mark, query = request.target.partition("?")
        match = _PATH.fullmatch(path)
        assert match
        keys = "&".join(pair for pair in query.split("&") if pair.startswith("key="))
        target = f"{match['version']}/{name}{mark if keys else ''}{keys}"
        request = request._replace(method=method, target=target)
        request = request.with_body([encode(fields)] if fields else [])
        exchange = send_own(payload._replace(request=request), self._clock)
        self._monitor.observe(exchange, size_bytes=request.size_bytes)
        return exchange

    def _spent(self, stored: ExplicitCache, usd: float) -> None:
        workspace = stored.payload.workspace
        self._accounts.record(Saving(self._clock(), workspace, stored.model, 0.0, usd))


def run_all(jobs: list[Callable[[], None]]) -> None:
    for job in jobs:
        try:
            job()
        except BudgetError as error:
            logger.warning("No Gemini cache is made or extended: %s", error)
        except Exception as error:
            log_fault("Keeping a Gemini cache", error)


def _bodiless(payload: Payload) -> Payload:
    return payload._replace(request=payload.request.with_body([]))


def _path_of(request: Request) -> str:
    return request.target.partition("?")[0]
