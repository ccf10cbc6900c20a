"""Says why a request missed: in a header, in the API's `diagnostics` field, and on record."""

import logging
import threading
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote

from cachetools import TTLCache

from warmfront.apis.answer import Answer, Started
from warmfront.apis.api import Api, Provider
from warmfront.apis.errors import ApiError, Failure
from warmfront.apis.exchange import Exchange
from warmfront.apis.table import parse_prompt
from warmfront.cache.bill import Bill
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.change import content_change
from warmfront.diagnosis.limits import Limits
from warmfront.diagnosis.pricing import cost_of
from warmfront.diagnosis.results import Cause, Diagnosis
from warmfront.monitor import Monitor
from warmfront.prompt.model import Feature, Prompt, unshared_bytes
from warmfront.server.jobs import Job
from warmfront.server.planning.request import CheckedRequest
from warmfront.server.service import Backend

logger = logging.getLogger(__name__)

MISS_HEADER = "warmfront-cache-miss"
REUSED_HEADER = "warmfront-reused-tokens"

_MAX_PATH_CHARS = 300


class Received(NamedTuple):
    """A request as it arrived, and as the server understood it."""

    api: Api
    start_s: float
    body: dict[str, Any]
    checked: CheckedRequest
    job: Job
    marked_on_trial: bool


class _Earlier(NamedTuple):
    prompt: Prompt
    block_ends: list[int]


class Explainer:
    """Runs the same analysis as `warmfront report`, on exact token counts."""

    def __init__(self, service: Backend, monitor: Monitor) -> None:
        self._model = service.model_name
        self._monitor = monitor
        monitor.catalog.rates(Provider.ANTHROPIC, self._model)  # The first look-up is slow.
        sizes, most = service.settings.side_stores, service.settings.side_stores.diagnostics_bytes
        monitor.limit_memory(sizes.monitor_bytes)
        self._analysers = {
            provider: Analyser(
                Catalog(rules, monitor.catalog.prices),
                excerpts=monitor.store_excerpts,
                limits=Limits.within(sizes.analysis_bytes),
            )
            for provider, rules in service.rules.items()
        }
        self._earlier: TTLCache[tuple[str, str], _Earlier] = TTLCache(
            most,
            sizes.kept_s,
            service.settings.clock,
            lambda each: min(most, unshared_bytes(each.prompt)),
        )
        self._lock = threading.Lock()

    def explain(
        self, received: Received, answer: Answer, started: Started, *, done: bool
    ) -> Diagnosis | None:
        """Diagnose a request by its real or expected usage. A fault must not cost it its answer."""
        if received.checked.raw_prompts:
            return None  # The analysis knows only prompts of blocks.
        try:
            # With no time of first token, its entries count as visible from its start. That is
            # true here, where readers wait for a writer.
            exchange = self._exchange(received, 200)
            exchange.request, exchange.prompt = received.body, self._prompt(received)
            exchange.bill, exchange.evicted = Bill(started.usage), started.evicted
            exchange.marked_on_trial = received.marked_on_trial
            analyser = self._analysers[received.api.provider]
            with self._lock:
                if not done:
                    return analyser.preview(exchange)
                if received.checked.wants_diagnostics:
                    answer.diagnostics = self._since_previous(received)
                    earlier = _Earlier(received.checked.prompt, received.job.tokens.cuts.tolist())
                    self._earlier[received.job.workspace, answer.id] = earlier
                return analyser.observe(exchange)
        except Exception as error:
            logger.error("A request could not be diagnosed: %s", type(error).__name__)
            return None

    def record(
        self,
        received: Received,
        answer: Answer,
        diagnosis: Diagnosis | None,
        refusal: ApiError | None,
    ) -> None:
        """Put a request on record, however it ended."""
        facts: dict[str, Any] = {
            "first_token_s": answer.started_s,
            "stop_reason": answer.stop.reason if answer.stop else None,
        }
        if diagnosis:
            # It was diagnosed before it had any output.
            rates = self._monitor.catalog.rates(received.api.provider, self._model)
            cost = cost_of(answer.usage, rates) if rates else None
            if not answer.stop:
                facts["failure"] = Failure.ERROR if answer.failed else Failure.CUT
            facts["reused_tokens"] = answer.reused_tokens
            self._monitor.record(replace(diagnosis, billed=answer.usage, cost=cost, **facts))
            return
        if answer.started_s:
            status, bill = 200, Bill(answer.usage)
        elif refusal:
            status, bill = refusal.status, None
        else:
            status, bill = 500 if answer.failed else 499, None
        self._monitor.observe(replace(self._exchange(received, status), bill=bill, **facts))

    def _exchange(self, received: Received, status: int) -> Exchange:
        return Exchange(
            provider=received.api.provider,
            model=self._model,
            start_s=received.start_s,
            status=status,
            workspace=received.job.workspace,
        )

    def _prompt(self, received: Received) -> Prompt:
        prompt = received.checked.prompt
        if received.api.provider is Provider.OPENAI:
            # The body holds all the history that it names.
            prompt = parse_prompt(
                received.body | {"previous_response_id": None}, received.api.dialect
            )
            long = {Feature.LONG_RETENTION}
            features = (
                prompt.features | long
                if received.checked.long_retention
                else prompt.features - long
            )
            prompt = replace(prompt, features=features)
        return replace(prompt, model=self._model)

    def _since_previous(self, received: Received) -> dict[str, Any] | None:
        if received.checked.previous_id is None:
            return None
        earlier = self._earlier.get((received.job.workspace, received.checked.previous_id))
        if earlier is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        change = content_change(earlier.prompt, received.checked.prompt)
        if change is None:
            return None
        if change.cause is Cause.SETTINGS_CHANGED:
            return {"cache_miss_reason": {"type": "unavailable"}}
        kept_tokens = ([0, *earlier.block_ends])[min(change.block, len(earlier.block_ends))]
        missed_tokens = earlier.block_ends[-1] - kept_tokens
        reason = {"type": change.cause, "cache_missed_input_tokens": missed_tokens}
        return {"cache_miss_reason": reason}


def cache_headers(diagnosis: Diagnosis | None, started: Started | None) -> dict[str, str]:
    """The miss is of the contract, and the count is of the real work."""
    reused = {REUSED_HEADER: str(started.reused_tokens)} if started else {}
    if diagnosis is None or (miss := diagnosis.miss) is None:
        return reused
    details = {
        # A path may spell out keys that the client chose.
        "path": miss.path and quote(miss.path[:_MAX_PATH_CHARS], errors="replace"),
        "offset": miss.offset,
        "pattern": miss.pattern,
        "lost_tokens": miss.lost_tokens,
    }
    stated = (f"{name}={value}" for name, value in details.items() if value is not None)
    return {MISS_HEADER: "; ".join([miss.cause, *stated]), **reused}
