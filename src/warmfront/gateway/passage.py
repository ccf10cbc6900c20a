"""One request's way through the pipeline. The proxy and both transports drive it alike:

    with Passage(pipeline, request, sender) as call:
        call.get_ready()
        send call.outgoing, and once more if call.suspects(status) and call.falls_back(response)
        call.began(status, headers), then call.feed(chunk) for each chunk

No method raises. After a fault of ours the client's own bytes go, and the response is relayed.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

import anyio

from warmfront.apis.anthropic.markers import pin_top_level
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import ResponseReader
from warmfront.apis.table import detect_dialect, find_route, model_in
from warmfront.cache.prices import Rates
from warmfront.diagnosis.pricing import rates_of
from warmfront.gateway import rejections
from warmfront.gateway.credits import redeems_credit
from warmfront.gateway.gemini_caches import Use
from warmfront.gateway.hold import Hold
from warmfront.gateway.pinger import Payload
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import Body, exchange_of, read_body
from warmfront.gateway.splice import RepeatedKeyError, splice
from warmfront.gateway.wire import Headers, Request, Sender, WholeResponse, caller_of, header
from warmfront.ledger.savings import Saving
from warmfront.monitor.worker import log_fault
from warmfront.policy.allowance import with_planned_lifetimes
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.pings import can_ping
from warmfront.policy.staking import marked_body, read_arrival
from warmfront.policy.volatile import put_last
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Feature, Marker, Prompt, PromptError

logger = logging.getLogger(__name__)

_CLIENT_LEFT, _UPSTREAM_FAILED = 499, 502
_INLINE_BYTES = 2**19
"""A larger body is read on a thread, so that other streams keep flowing."""


class _Bodies(NamedTuple):
    sent: Body
    stable: Body
    """With its tools in their earlier order, and without its volatile lines."""
    volatile: str = ""


class Passage:
    def __init__(self, pipeline: Pipeline, request: Request, sender: Sender) -> None:
        self.outgoing = request
        self._pipeline, self._original, self._sender = pipeline, request, sender
        self._caller, self._route = caller_of(request), find_route(request.url)
        self._hold: Hold | None = None
        self._use: Use | None = None
        self._unnamed = request
        self._arrived_s = pipeline.clock()
        self._added: tuple[Marker, ...] = ()
        self._reader: ResponseReader | None = None
        self._fell_back = self._closed = False
        self._status: int | None = None
        self._sent_s: float | None = None
        self._first_token_s: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)

    def get_ready(self) -> None:
        """Wait out any hold, and settle what `outgoing` is."""
        while wait_s := self._advance():
            time.sleep(wait_s)

    async def get_ready_async(self) -> None:
        # Valkey and the keep-warm cap each mean a wait for something outside the process.
        slow = self._pipeline.replicas or self._pipeline.pinger or self._is_large
        while wait_s := await anyio.to_thread.run_sync(self._advance) if slow else self._advance():
            await anyio.sleep(wait_s)

    def suspects(self, status: int) -> bool:
        """Whether to read this response whole, for `falls_back`."""
        gone = status == rejections.CACHE_GONE and self._use is not None
        return (status in rejections.STATUSES or gone) and self.outgoing is not self._original

    def falls_back(self, error: WholeResponse) -> bool:
        """Whether our change may have caused this error. If so, `outgoing` is now the original."""
        if not rejections.may_be_ours(error):
            return False
        self._fell_back = True
        self._send_original()
        return True

    def began(self, status: int, headers: Headers) -> None:
        self._status = status
        with self._guard("Reading a response"):
            self._reader = ResponseReader(header(headers, b"content-encoding"))
            if self._hold and status >= 300:
                self._hold.give_up()
            elif self._use and self._fell_back and self._pipeline.gemini:
                self._pipeline.gemini.refused(self._use)
                self._use = None
            elif self._hold and self._fell_back:
                self._pipeline.policy.markers_refused(self._hold.decision, self._pipeline.clock())
                logger.warning("The upstream rejected added markers, so the original was sent.")

    def feed(self, chunk: bytes) -> None:
        if self._reader is None or not chunk:
            return
        # No `_guard`, which would take longer than reading most chunks does.
        try:
            self._reader.feed(chunk)
            if self._first_token_s is None and self._reader.is_answering:
                self.answering()
            elif self._reader.opens_with_error and self._hold:
                self._hold.give_up()
        except Exception as error:
            self._reader = None
            log_fault("Reading a response", error)

    def answering(self) -> None:
        """Let those that wait for this request go. Only the first call counts."""
        if self._first_token_s is None and (self._status or 0) < 300:
            self._first_token_s = self._pipeline.clock()
            with self._guard("Ending a hold"):
                if self._hold:
                    self._hold.answering()

    def close(self, error: BaseException | None = None) -> None:
        """The response is over, or there will be none."""
        if self._closed:
            return
        self._closed = True
        with self._guard("Recording an exchange"):
            self._record(_UPSTREAM_FAILED if isinstance(error, Exception) else _CLIENT_LEFT)
        with self._guard("Ending a hold"):
            self._let_go()

    @property
    def _is_large(self) -> bool:
        return self._original.size_bytes > _INLINE_BYTES

    def _let_go(self) -> None:
        if self._hold:
            self._hold.give_up()
            self._hold.refund()

    def _advance(self) -> float:
        """How long to wait before asking again, or 0 once `outgoing` may go."""
        try:
            wait_s = 0.0 if self._pipeline.observes_only else self._plan()
        except Exception as error:
            if not isinstance(error, PromptError | RepeatedKeyError):
                log_fault("Placing markers", error)
            self._use = None
            self._send_original()
            wait_s = 0.0
        if not wait_s:
            self._sent_s = self._pipeline.clock()
        if self._closed:
            # The client left while this ran on a thread.
            self._let_go()
        return wait_s

    def _plan(self) -> float:
        # No parsed body outlives this call: it is twice the size of its text, and quick to redo.
        bodies = None
        if self._hold is None:
            if not (self._route and self._route.answers) or not (bodies := self._read()):
                return 0.0
            arrival = self._arrive(bodies.stable)
            self._hold = Hold(self._pipeline, arrival, mark=self._may_mark(bodies.sent, arrival))
        if wait_s := self._hold.wait_s():
            return wait_s
        if bodies := bodies or self._read():
            body, changed = bodies.sent, self._changed(bodies, self._hold.decision)
            if changed is not body:
                self.outgoing = self._original.with_body(splice(self._original.body, body, changed))
        self._hold.decision.drop_blocks()
        return 0.0

    def _changed(self, bodies: _Bodies, decision: Decision) -> Body:
        pipeline, scope, dialect = self._pipeline, self._caller.scope, decision.prompt.dialect
        self._added = decision.added
        if redeems_credit(bodies.sent):
            self._added = pipeline.policy.markers_of_refused(scope, bodies.sent)
        body = marked_body(bodies.stable, decision, self._added)
        if bodies.volatile:
            body = put_last(pin_top_level(body, decision.prompt), dialect, bodies.volatile)
        if pipeline.gemini and dialect == Dialect.GEMINI and not self._caller.sealed:
            self._use, named = pipeline.gemini.use(self._original, body, scope)
            # A cache is made from the body as it would go without one.
            self._unnamed = self._original
            if self._use and body is not bodies.sent:
                self._unnamed = self._original.with_body([encode(body)])
            return named
        return body

    def _may_mark(self, body: Body, arrival: Arrival) -> bool:
        # Nova's own format looks like Converse, but puts its markers elsewhere.
        lookalike = (
            arrival.sent.dialect == Dialect.CONVERSE and self._route and self._route.any_dialect
        )
        return not (self._caller.sealed or lookalike or redeems_credit(body))

    def _read(self) -> _Bodies | None:
        body, pipeline, scope = read_body(self._original), self._pipeline, self._caller.scope
        if body is None:
            return None
        if not (pipeline.stabilizes or pipeline.moves_volatile) or self._caller.sealed:
            return _Bodies(body, body)
        stable, dialect = body, detect_dialect(body, self._original.url)
        if pipeline.stabilizes:
            stable = pipeline.policy.restore_tools(body, dialect, scope)
        if not pipeline.moves_volatile:
            return _Bodies(body, stable)
        prompt = self._parse(stable, dialect)
        if prompt.faults or Feature.HELD_HISTORY in prompt.features:
            # What is appended to a history that the provider holds would stay there.
            return _Bodies(body, stable)
        return _Bodies(body, *pipeline.policy.lift_volatile(stable, prompt, scope))

    def _parse(self, body: Body, dialect: str) -> Prompt:
        policy = self._pipeline.policy
        return (policy.parse_large if self._is_large else policy.parse)(body, dialect)

    def _arrive(self, body: Body) -> Arrival:
        pipeline, about = self._pipeline, exchange_of(self._original, body)
        dialect, now_s = detect_dialect(body, about.url), pipeline.clock()
        rates = pipeline.catalog.rates(about.provider, about.model, now_s)
        pingable = (
            pipeline.pinger is not None
            and not self._caller.sealed
            and about.provider is not Provider.BEDROCK
            and can_ping(body, dialect)
        )
        prompt = self._parse(body, dialect)
        arrival = read_arrival(
            # Bedrock and Google name the model in the URL.
            prompt if prompt.model else replace(prompt, model=about.model),
            workspace=self._caller.scope,
            rules=pipeline.catalog.rules(about.provider, about.model),
            rates=rates,
            now_s=now_s,
            pingable=pingable,
            body=body,
        )
        return pipeline.policy.observe(arrival)

    def _send_original(self) -> None:
        self.outgoing, self._added = self._original, ()
        hold, self._hold = self._hold, None
        if hold is None:
            return
        with self._guard("Withdrawing markers"):
            hold.give_up()
            hold.refund()
            if body := read_body(self._original):
                # It arrives anew, since its own order of tools may give it other keys.
                hold = Hold(self._pipeline, self._arrive(body), mark=False)
                hold.go_unmarked()
                self._hold = hold

    def _record(self, unanswered_status: int) -> None:
        pipeline, sent = self._pipeline, self.outgoing
        reply = self._reader.finish() if self._reader else None
        if reply and reply.usage:
            self.answering()
        status: int | None = self._status or unanswered_status
        if status == 200 and reply and reply.failed:
            status = _UPSTREAM_FAILED
        # Where the reply says enough, the request is parsed later, on the monitor's thread.
        told = reply is not None and reply.usage and (reply.model or model_in(sent.url))
        exchange = exchange_of(sent, None if told else read_body(sent), reply, status)
        if exchange.request is None and exchange.usage is None and sent.method != "DELETE":
            return
        if exchange.stop_reason == "refusal" and (body := read_body(self._original)):
            pipeline.policy.note_refused(self._caller.scope, body, self._added)
        exchange.start_s = self._arrived_s if self._sent_s is None else self._sent_s
        exchange.first_token_s = self._first_token_s
        exchange.workspace = pipeline.monitor.workspace_id(self._caller.key)
        saved_usd = 0.0
        # One that was still held was never decided, and cost nothing.
        if self._sent_s is not None:
            exchange.marked_on_trial = bool(self._hold and self._hold.decision.marks_on_trial)
            with self._guard("Settling a request"):
                saved_usd = self._finish(exchange)
        pipeline.monitor.observe(
            exchange,
            ping_saved_usd=saved_usd,
            size_bytes=sent.size_bytes,
            read_request=partial(read_body, sent) if told else None,
        )

    def _finish(self, exchange: Exchange) -> float:
        """Returns what pings saved it."""
        pipeline, hold, usage = self._pipeline, self._hold, exchange.usage
        # A long prompt or fast mode multiplies prices, those of its pings too.
        rates = usage and rates_of(exchange, usage, pipeline.catalog)
        if hold is None:
            if usage and rates and self._route and self._route.answers:
                self._count(exchange, rates, rates.input_usd(usage), rates.input_usd(usage))
            return 0.0
        if usage is None and (self._status or 0) >= 300:
            return 0.0
        decision = hold.decision
        decision.arrival.rates = rates or decision.arrival.rates
        if usage and exchange.bill and not exchange.bill.splits_lifetimes:
            usage = with_planned_lifetimes(usage, decision.plan.usage)
        outcome = hold.settle(usage)
        if usage and rates:
            self._count(exchange, rates, outcome.direct_usd, outcome.paid_usd)
        else:
            pipeline.accounts.record(None)
        payload = None
        if usage and pipeline.pinger and decision.arrival.pingable:
            payload = Payload(self.outgoing, self._sender, exchange.workspace)
            pipeline.pinger.start()
        return pipeline.policy.finished(
            decision,
            usage,
            exchange.stop_reason,
            pipeline.clock(),
            payload=payload,
            payload_bytes=self.outgoing.size_bytes,
        )

    def _count(self, exchange: Exchange, rates: Rates, direct_usd: float, paid_usd: float) -> None:
        pipeline, workspace = self._pipeline, exchange.workspace
        if pipeline.gemini and self._use:
            payload = Payload(self._unnamed, self._sender, workspace)
            direct_usd += pipeline.gemini.finished(self._use, exchange, rates, payload)
        saving = Saving(self._arrived_s, workspace, exchange.model, direct_usd, paid_usd)
        pipeline.accounts.record(saving)

    @contextmanager
    def _guard(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._reader = None
            log_fault(task, error)
