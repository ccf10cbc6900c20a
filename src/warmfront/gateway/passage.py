"""One request's way through the pipeline. The proxy and both transports drive it alike:

    with Passage(pipeline, request, sender) as call:
        call.get_ready()
        send call.outgoing, and once more if call.falls_back(status)
        call.began(status, headers), then call.feed(chunk) for each chunk

No method raises. After a fault of ours the client's own bytes go, and the response is relayed.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

import anyio

from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.reader import ResponseReader
from warmfront.apis.table import add_markers, detect_dialect, find_route, model_in
from warmfront.diagnosis.pricing import rates_of
from warmfront.gateway.credits import redeems_credit
from warmfront.gateway.hold import Hold
from warmfront.gateway.pinger import Payload
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.reading import Body, exchange_of, read_body
from warmfront.gateway.splice import RepeatedKeyError, splice
from warmfront.gateway.wire import Headers, Request, Sender, caller_of, header
from warmfront.monitor.worker import log_fault
from warmfront.policy.arrival import Arrival
from warmfront.policy.pings import can_ping
from warmfront.prompt.model import Marker, PromptError

logger = logging.getLogger(__name__)

_REJECTIONS = (400, 403, 413, 422)
"""None is billed. Bedrock answers 403 to a marker on a model that cannot cache."""
_CLIENT_LEFT, _UPSTREAM_FAILED = 499, 502
_INLINE_BYTES = 2**20
"""A larger body is read on a thread, so that other streams keep flowing."""


class Passage:
    def __init__(self, pipeline: Pipeline, request: Request, sender: Sender) -> None:
        self.outgoing = request
        self._pipeline, self._original, self._sender = pipeline, request, sender
        self._caller, self._route = caller_of(request), find_route(request.url)
        self._hold: Hold | None = None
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
        slow = self._pipeline.replicas is not None or self._original.size_bytes > _INLINE_BYTES
        while wait_s := await anyio.to_thread.run_sync(self._advance) if slow else self._advance():
            await anyio.sleep(wait_s)

    def falls_back(self, status: int) -> bool:
        """Whether our change may have caused this status. If so, `outgoing` is now the original."""
        if status not in _REJECTIONS or self.outgoing is self._original:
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
            elif self._hold and self._fell_back:
                self._pipeline.policy.markers_refused(self._hold.decision, self._pipeline.clock())
                logger.warning("The upstream rejected added markers, so the original was sent.")

    def feed(self, chunk: bytes) -> None:
        if self._reader is None or not chunk:
            return
        with self._guard("Reading a response"):
            self._reader.feed(chunk)
            if self._reader.is_answering:
                self.answering()
            elif self._reader.opens_with_error and self._hold:
                self._hold.give_up()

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
            if self._sent_s is not None:
                self._record(_UPSTREAM_FAILED if isinstance(error, Exception) else _CLIENT_LEFT)
        with self._guard("Ending a hold"):
            if self._hold:
                self._hold.give_up()

    def _advance(self) -> float:
        """How long to wait before asking again, or 0 once `outgoing` may go."""
        try:
            wait_s = 0.0 if self._pipeline.observes_only else self._plan()
        except Exception as error:
            if not isinstance(error, PromptError | RepeatedKeyError):
                log_fault("Placing markers", error)
            self._send_original()
            wait_s = 0.0
        if not wait_s:
            self._sent_s = self._pipeline.clock()
        if self._closed and self._hold:
            # The client left while this ran on a thread.
            self._hold.give_up()
        return wait_s

    def _plan(self) -> float:
        # No parsed body outlives this call: it is twice the size of its text, and quick to redo.
        bodies = None
        if self._hold is None:
            if not (self._route and self._route.answers) or not (bodies := self._read()):
                return 0.0
            arrival = self._arrive(bodies[1])
            self._hold = Hold(self._pipeline, arrival, mark=self._may_mark(bodies[0], arrival))
        if wait_s := self._hold.wait_s():
            return wait_s
        if bodies := bodies or self._read():
            body, stable = bodies
            decision = self._hold.decision
            self._added = decision.added
            if redeems_credit(body):
                self._added = self._pipeline.policy.markers_of_refused(self._caller.scope, body)
            changed = add_markers(stable, decision.prompt, self._added)
            if changed is not body:
                self.outgoing = self._original.with_body(splice(self._original.body, body, changed))
        self._hold.decision.drop_blocks()
        return 0.0

    def _may_mark(self, body: Body, arrival: Arrival) -> bool:
        # Nova's own format looks like Converse, but puts its markers elsewhere.
        lookalike = (
            arrival.sent.dialect == Dialect.CONVERSE and self._route and self._route.any_dialect
        )
        return not (self._caller.sealed or lookalike or redeems_credit(body))

    def _read(self) -> tuple[Body, Body] | None:
        """The body as sent, and with its tools in their earlier order."""
        body, pipeline = read_body(self._original), self._pipeline
        if body is None:
            return None
        if not pipeline.stabilizes or self._caller.sealed:
            return body, body
        dialect = detect_dialect(body, self._original.url)
        return body, pipeline.policy.restore_tools(body, dialect, self._caller.scope)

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
        prompt = pipeline.policy.parse(body, dialect)
        return pipeline.policy.arrive(
            # Bedrock and Google name the model in the URL.
            prompt if prompt.model else replace(prompt, model=about.model),
            workspace=self._caller.scope,
            rules=pipeline.catalog.rules(about.provider, about.model),
            rates=rates,
            now_s=now_s,
            pingable=pingable,
        )

    def _send_original(self) -> None:
        self.outgoing, self._added = self._original, ()
        hold, self._hold = self._hold, None
        if hold is None:
            return
        with self._guard("Withdrawing markers"):
            hold.give_up()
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
        if exchange.request is None and exchange.usage is None:
            return
        if exchange.stop_reason == "refusal" and (body := read_body(self._original)):
            pipeline.policy.note_refused(self._caller.scope, body, self._added)
        exchange.start_s, exchange.first_token_s = self._sent_s, self._first_token_s
        exchange.workspace = pipeline.monitor.workspace_id(self._caller.key)
        exchange.marked_on_trial = self._hold is not None and self._hold.decision.marks_on_trial
        saved_usd = 0.0
        with self._guard("Keeping warm"):
            saved_usd = self._finish(exchange)
        pipeline.monitor.observe(
            exchange,
            ping_saved_usd=saved_usd,
            size_bytes=sent.size_bytes,
            read_request=partial(read_body, sent) if told else None,
        )

    def _finish(self, exchange: Exchange) -> float:
        pipeline, usage = self._pipeline, exchange.usage
        if self._hold is None or usage is None:
            return 0.0
        decision, payload, now_s = self._hold.decision, None, pipeline.clock()
        if pipeline.pinger and decision.arrival.pingable:
            # A ping is billed as its request was: a long prompt or fast mode multiplies prices.
            decision.arrival.rates = rates_of(exchange, usage, pipeline.catalog)
            payload = Payload(self.outgoing, self._sender, exchange.workspace)
            pipeline.pinger.start()
        size_bytes = self.outgoing.size_bytes
        return pipeline.policy.finished(
            decision, usage, exchange.stop_reason, now_s, payload=payload, payload_bytes=size_bytes
        )

    @contextmanager
    def _guard(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._reader = None
            log_fault(task, error)
