"""Exchanges in, diagnoses out: one cache, in time order, in bounded memory.

Each exchange goes one way. It is read into facts, its predecessor is found, its read is predicted
and compared with its bill, and the result is priced. It starts unjudged, and stays so unless that
comparison could be made.
"""

from collections.abc import Iterator

from warmfront.apis.api import Provider
from warmfront.apis.errors import Failure
from warmfront.apis.exchange import Exchange
from warmfront.apis.parts import Memo
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.by_bill import BillJudge
from warmfront.diagnosis.by_body import BodyJudge
from warmfront.diagnosis.explicit_caches import price_cache_call
from warmfront.diagnosis.facts import Moment, read_facts
from warmfront.diagnosis.judging import Context
from warmfront.diagnosis.layout.judge import LayoutJudge
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.limits import DEFAULT_LIMITS, Limits
from warmfront.diagnosis.mirror import LiveEntry
from warmfront.diagnosis.pricing import billed_cost, cost_of
from warmfront.diagnosis.recall import Recall, Sketch
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Diagnosis

_TICK_S = 1e-5
"""How far apart exchanges without times are taken to be: in order, and never near an expiry."""


class Analyser:
    """Not safe to share between threads. It keeps recent prompts in memory, and nothing else."""

    def __init__(
        self,
        catalog: Catalog | None = None,
        excerpts: bool = True,
        recall: Recall | None = None,
        *,
        hindsight: bool = False,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        """Without `excerpts`, no diagnosis quotes a prompt. `recall` spans a restart.

        With `hindsight`, the order of fixed and changing text is judged by `finish`, from all the
        exchanges, and not for each as it comes.
        """
        self._catalog = catalog or Catalog()
        self._memo, self._recall = Memo() if limits.shares_blocks else None, recall
        self._context = Context(excerpts, limits)
        self._layouts = LayoutJudge(self._context, hindsight=hindsight)
        self._by_body = BodyJudge(self._context, recall, self._layouts)
        self._by_bill = BillJudge(self._context)
        self._clock_s = 0.0

    def live_entries(self, now_s: float) -> Iterator[LiveEntry]:
        return self._by_body.replay.mirror.live(now_s)

    def finish(self) -> list[Layout]:
        """With `hindsight`: add the misses that only the whole log shows, and draw its prompts."""
        return self._layouts.finish()

    def take_sketches(self) -> list[Sketch]:
        """What its `recall` has not stored yet."""
        return self._recall.take_new(self._by_body.replay.mirror) if self._recall else []

    def observe(self, exchange: Exchange) -> Diagnosis:
        """Explain an exchange by those before it, and remember it for those to come.

        Where usage alone leaves a miss in doubt, the next request can add it to this diagnosis.
        """
        return self.trace(exchange)[0]

    def preview(self, exchange: Exchange) -> Diagnosis:
        """Explain an exchange that may yet be abandoned, so that none will be explained by it."""
        return self.trace(exchange, remember=False)[0]

    def trace(
        self, exchange: Exchange, *, remember: bool = True
    ) -> tuple[Diagnosis, TrackedRequest | None]:
        """As `observe`, with the request's keys and sizes if its body holds the whole prompt."""
        facts, diagnosis = read_facts(exchange, self._moment(exchange), self._catalog, self._memo)
        context, request = self._context, None
        if facts.bill is None and not _reached_the_model(diagnosis):
            diagnosis.by_prediction = False
        elif facts.cache_call:
            price_cache_call(facts, facts.cache_call, diagnosis, context.references)
            context.name_conversation(diagnosis)
            return diagnosis, None
        elif request := facts.request:
            self._by_body.judge(facts, request, diagnosis, remember=remember)
        else:
            self._by_bill.judge(facts, diagnosis)
        if not diagnosis.conversation:
            context.name_conversation(diagnosis)
        if facts.response_id and remember and diagnosis.provider is Provider.OPENAI:
            context.references.answered(facts, diagnosis.conversation)

        if facts.bill and diagnosis.billed:
            diagnosis.cost = billed_cost(facts.bill, diagnosis.billed, facts.tariff)
            if diagnosis.cost is None:
                diagnosis.unpriced_tier = facts.bill.terms.service_tier
        elif (predicted := diagnosis.predicted) and (rates := facts.tariff.rates(predicted.usage)):
            diagnosis.predicted = predicted._replace(cost=cost_of(predicted.usage, rates))
        return diagnosis, request

    def _moment(self, exchange: Exchange) -> Moment:
        start_s = exchange.start_s
        if start_s is None:
            self._clock_s += _TICK_S
            return Moment(self._clock_s, self._clock_s)
        visible_s = max(start_s, exchange.first_token_s) if exchange.first_token_s else start_s
        if visible_s > self._clock_s:
            self._clock_s = visible_s
        return Moment(start_s, visible_s)


def _reached_the_model(diagnosis: Diagnosis) -> bool:
    """Of a request with no bill. One whose answer was cut has left its prompt in the cache."""
    refused = diagnosis.rejection or (diagnosis.status or 0) >= 400
    return not diagnosis.failed or (diagnosis.failure is Failure.CUT and not refused)
