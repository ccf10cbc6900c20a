"""The end of a request: its bill moves the allowance and the savings, and it is recorded."""

from dataclasses import dataclass, field
from functools import partial

from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import Response, ResponseReader
from warmfront.apis.table import model_in
from warmfront.cache.prices import Rates
from warmfront.diagnosis.pricing import rates_of
from warmfront.gateway.budget import Charge
from warmfront.gateway.gemini_caches import CacheUse
from warmfront.gateway.gemini_markers import MarkerUse
from warmfront.gateway.pinger import Payload
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import exchange_of, read_body
from warmfront.gateway.rewriting import Rewriter
from warmfront.gateway.wire import Sender
from warmfront.ledger.savings import Saving
from warmfront.monitor.worker import log_fault
from warmfront.policy.allowance import InputCost, with_planned_lifetimes
from warmfront.policy.arrival import Decision, Stage

UPSTREAM_FAILED = 502


@dataclass(slots=True, eq=False)
class CallProgress:
    """What has become of one request so far."""

    rewriter: Rewriter
    sender: Sender
    arrived_s: float
    decision: Decision | None = None
    charge: Charge | None = None
    """What is set aside for it under the keep-warm cap."""
    sent_s: float | None = None
    status: int | None = None
    first_token_s: float | None = None
    reader: ResponseReader | None = None
    coding: str = ""
    chunks: list[bytes] = field(default_factory=list)
    """The response as it came, if it is to be recorded."""

    def bill_early(self, pipeline: Pipeline) -> None:
        """A stream can last minutes, while other requests wait for its stake to come back."""
        decision = self.decision
        usage = self.reader.usage_so_far() if self.reader and decision else None
        if decision and decision.stake.worst_usd and usage:
            pipeline.policy.bill(decision, with_planned_lifetimes(usage, decision.plan.usage))


def record(pipeline: Pipeline, progress: CallProgress, reply: Response | None, status: int) -> None:
    rewriter, sent = progress.rewriter, progress.rewriter.outgoing
    if status == 200 and reply and reply.failed:
        status = UPSTREAM_FAILED
    # Where the reply says enough, the request is parsed later, on the monitor's thread.
    told = reply is not None and reply.usage and (reply.model or model_in(sent.url))
    exchange = exchange_of(sent, None if told else read_body(sent), reply, status)
    if exchange.request is None and exchange.usage is None and sent.method != "DELETE":
        return
    if exchange.stop_reason == "refusal" and (body := read_body(rewriter.original)):
        pipeline.policy.note_refused(rewriter.caller.scope, body, rewriter.added)
    if status == 200 and rewriter.bill_kind and not exchange.failure:
        pipeline.policy.note_bill(rewriter.bill_kind, exchange.usage is not None)
    exchange.start_s = progress.arrived_s if progress.sent_s is None else progress.sent_s
    exchange.first_token_s = progress.first_token_s
    exchange.workspace = pipeline.monitor.workspace_id(rewriter.caller.key)
    saved_usd = 0.0
    # One that was still held was never sent, and cost nothing.
    if progress.sent_s is not None:
        exchange.marked_on_trial = bool(progress.decision and progress.decision.marks_on_trial)
        try:
            saved_usd = _account(pipeline, progress, exchange)
        except Exception as error:
            log_fault("Accounting for a request", error)
    if pipeline.recording and progress.sent_s is not None:
        pipeline.recording.add(exchange, sent, progress.coding, progress.chunks)
    pipeline.monitor.observe(
        exchange,
        ping_saved_usd=saved_usd,
        size_bytes=sent.size_bytes,
        read_request=partial(read_body, sent) if told else None,
    )


def _account(pipeline: Pipeline, progress: CallProgress, exchange: Exchange) -> float:
    """Returns what pings saved it."""
    rewriter, decision, usage = progress.rewriter, progress.decision, exchange.usage
    if not (rewriter.route and rewriter.route.answers):
        return 0.0
    if decision and decision.stage is Stage.OVER and usage is None:
        return 0.0
    # With no bill, all that was set aside stands.
    charge, progress.charge = progress.charge, None
    # A long prompt or fast mode multiplies prices, those of its pings too.
    rates = usage and rates_of(exchange, usage, pipeline.catalog)
    cost = InputCost(*[rates.input_usd(usage)] * 2) if usage and rates else InputCost()
    if decision and usage:
        decision.arrival.rates = rates or decision.arrival.rates
        if exchange.bill and not exchange.bill.splits_lifetimes:
            usage = with_planned_lifetimes(usage, decision.plan.usage)
        cost = pipeline.policy.bill(decision, usage, failed=exchange.failure is not None)
        if charge:
            pipeline.accounts.amend(charge, cost.keep_warm_usd)
    saving, saved_usd = None, 0.0
    direct_usd = cost.direct_usd + _saved_by_gemini_cache(pipeline, progress, exchange, rates)
    if usage and rates:
        # It is not known what a provider charges for an answer that fails, so it saves nothing.
        direct_usd = min(direct_usd, cost.paid_usd) if exchange.failure else direct_usd
        saving = Saving(
            progress.arrived_s, exchange.workspace, exchange.model, direct_usd, cost.paid_usd
        )
    if decision:
        ping = None
        if usage and pipeline.pinger and decision.arrival.pingable:
            ping = Payload(rewriter.outgoing, progress.sender, exchange.workspace)
            pipeline.pinger.start()
        saved_usd = pipeline.policy.finish(
            decision, exchange.stop_reason, payload=ping, payload_bytes=rewriter.outgoing.size_bytes
        )
    pipeline.accounts.record(saving)
    return saved_usd


def _saved_by_gemini_cache(
    pipeline: Pipeline, progress: CallProgress, exchange: Exchange, rates: Rates | None
) -> float:
    use = progress.rewriter.gemini_use
    if isinstance(use, MarkerUse) and pipeline.gemini_markers:
        return pipeline.gemini_markers.finished(use, exchange, rates)
    if isinstance(use, CacheUse) and pipeline.gemini and rates:
        payload = Payload(
            progress.rewriter.without_gemini_cache, progress.sender, exchange.workspace
        )
        return pipeline.gemini.finished(use, exchange, rates, payload)
    return 0.0
