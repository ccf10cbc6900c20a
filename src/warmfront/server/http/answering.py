"""Sees a request through, from its body to the last byte of its reply."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmfront.apis.answer import Admitted, Answer, Failed, Started
from warmfront.apis.anthropic.response import content
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.errors import ApiError
from warmfront.apis.openai_responses.response import output
from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.policy.arrival import Decision
from warmfront.policy.planner import Policy
from warmfront.prompt.jsontext import Fields
from warmfront.server.http.choices import Choices, OneReply, Writer
from warmfront.server.http.explaining import Explainer, Received, cache_headers
from warmfront.server.http.mailbox import Mailbox
from warmfront.server.http.request_queue import QueueSlot, RequestQueue
from warmfront.server.http.response_store import ResponseStore
from warmfront.server.http.wire import (
    error_response,
    json_response,
    new_id,
    parse_body,
)
from warmfront.server.http.workspaces import Workspaces
from warmfront.server.jobs import Job, JobEvent, Refused
from warmfront.server.planning.request import CheckedRequest, Endpoint
from warmfront.server.service import Backend
from warmfront.web.keys import presented_key

PING_S = 3.0
"""Clients drop a stream that is silent for long, as in a prefill or while a call is held back."""

# A smaller body is quicker to handle than to hand to a thread.
_INLINE_BYTES = 128 * 1024
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}

Result = TypeVar("Result")
_Inbox = asyncio.Queue[tuple[int, Sequence[JobEvent]] | None]
"""The number of a job with its events, and None when the client has left."""


@dataclass
class _InFlight:
    received: Received
    jobs: list[Job]
    answer: Answer
    writer: Writer
    inbox: _Inbox
    large: bool
    decision: Decision | None
    keep: Callable[[list[Fields]], None] | None
    """Stores its output for later requests to name."""
    diagnosis: Diagnosis | None = None
    started: Started | None = None
    """Or until then, what is expected of its prefill."""
    slot: QueueSlot | None = None
    refusal: ApiError | None = None
    """Why it failed, if not by a fault of the model."""
    stream_open: bool = False

    def displace(self, refusal: ApiError) -> None:
        self.refusal = refusal
        self.inbox.put_nowait((0, [Failed()]))


class Answerer:
    def __init__(self, service: Backend, workspaces: Workspaces, explainer: Explainer) -> None:
        self._service = service
        self._workspaces = workspaces
        self._explainer = explainer
        sizes = service.settings.side_stores
        self._policy = Policy(memory_bytes=sizes.policy_bytes) if sizes.auto_cache else None
        self._responses = ResponseStore(
            service.settings.clock,
            service.context_tokens,
            sizes.responses_bytes,
            sizes.kept_s,
        )
        self._queue = RequestQueue(service.settings.max_queue)

    @cached_property
    def _mailbox(self) -> Mailbox:
        return Mailbox(asyncio.get_running_loop())

    def workspace_of(self, request: Request) -> str:
        workspace = self._workspaces.of(presented_key(request.headers))
        if workspace is None:
            raise ApiError(401, "invalid x-api-key", code="invalid_api_key")
        return workspace

    async def count_tokens(self, endpoint: Endpoint, request: Request) -> Response:
        def count(service: Backend, body: Fields) -> Fields:
            body = body | {"max_tokens": 1}
            if endpoint.api.dialect is Dialect.OPENAI_RESPONSES:
                body = self._responses.expand(body, self.workspace_of(request)).body
            is_openai = endpoint.api.provider is Provider.OPENAI
            kind = {"object": "response.input_tokens"} if is_openai else {}
            return {
                **kind,
                "input_tokens": len(service.planner.prompt_ids(self._read(endpoint, body))),
            }

        return await self.compute(count, request)

    async def compute(
        self, work: Callable[[Backend, Fields], Fields], request: Request
    ) -> Response:
        """Answer a request that needs no pass of the model."""
        workspace, service = self.workspace_of(request), self._service
        raw = await self._queue.read_body(request, workspace)
        with self._queue.slot(workspace):
            result = await _compute(
                lambda: work(service, parse_body(raw, service.context_tokens)), slow=True
            )
        return json_response(result)

    async def answer(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            start_s, workspace = self._service.settings.clock(), self.workspace_of(request)
            raw = await self._queue.read_body(request, workspace)
            with self._queue.slot(workspace) as slot:
                call = await self._prepare(endpoint, raw, workspace, start_s)
                with self._running(call, slot, receive):
                    await self._relay(call, scope, receive, send)
                await self._prefill_next_turn(call)
        except ApiError as error:
            await error_response(endpoint.api, error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _prepare(
        self, endpoint: Endpoint, raw: bytes, workspace: str, start_s: float
    ) -> _InFlight:
        service, large = self._service, len(raw) > _INLINE_BYTES
        body = await _compute(partial(parse_body, raw, service.context_tokens), slow=large)
        own = None
        if endpoint.api.dialect is Dialect.OPENAI_RESPONSES:
            large = True  # A short body may name a long history.
            body, own = await _compute(partial(self._responses.expand, body, workspace), slow=True)
        checked = await _compute(partial(self._read, endpoint, body), slow=large)
        decision = self._place_markers(checked, workspace, start_s)
        if decision:
            checked = replace(checked, prompt=decision.prompt)
        inbox: _Inbox = asyncio.Queue()
        mailbox, planner = self._mailbox, service.planner

        def notify(number: int, job_events: Sequence[JobEvent]) -> None:
            mailbox.post(inbox.put_nowait, (number, job_events))

        def plan() -> list[Job]:
            return [
                planner.raw_job(checked, raw, workspace, partial(notify, number))
                for number, raw in enumerate(checked.raw_prompts)
            ] or [planner.job(checked, workspace, partial(notify, 0))]

        options = checked.options
        constrained = options.tool_choice in ("any", "tool") or options.output_schema is not None
        slow = large or constrained or bool(options.grammar or options.template_variables)
        jobs = await _compute(
            plan, slow=slow or checked.choices > 1 or len(checked.raw_prompts) > 1
        )
        on_trial = decision is not None and decision.marks_on_trial
        received = Received(endpoint.api, start_s, body, checked, jobs[0], on_trial)
        answer_id, model = new_id(endpoint.id_prefix), service.model_name
        answer = Answer(
            answer_id, model, start_s, checked.reports_usage, checked.echo, checked.call_fields
        )
        keep = partial(self._responses.keep, workspace, answer_id, own) if own else None
        writer: Writer = OneReply(endpoint.api, answer, checked.stream)
        if checked.raw_prompts or checked.choices > 1 or options.top_logprobs is not None:
            writer = Choices(checked, jobs, answer, planner.chat.vocabulary)
        return _InFlight(received, jobs, answer, writer, inbox, large, decision, keep)

    def _read(self, endpoint: Endpoint, body: Fields) -> CheckedRequest:
        service = self._service
        return endpoint.read(
            body, service.rules[endpoint.api.provider], service.planner.chat.reads_images
        )

    def _place_markers(
        self, checked: CheckedRequest, workspace: str, now_s: float
    ) -> Decision | None:
        if self._policy is None or checked.automatic_key is not None or checked.prompt.marker_slots:
            return None
        prompt = replace(checked.prompt, model=self._service.model_name)
        rules = self._service.rules[Provider.ANTHROPIC]
        arrival = self._policy.arrive(
            prompt, workspace=workspace, rules=rules, rates=None, now_s=now_s
        )
        return self._policy.decide(arrival, now_s)

    @contextmanager
    def _running(self, call: _InFlight, slot: QueueSlot, receive: Receive) -> Iterator[None]:
        """Run the job while the client listens, and put it on record however it ends."""
        worker = self._service.worker
        for job in call.jobs:
            worker.submit(job)
        call.slot, slot.displace = slot, lambda: call.displace(self._queue.overloaded())
        watcher = asyncio.create_task(_until_disconnect(receive, call.inbox))
        if self._policy and call.decision:
            self._policy.send(call.decision, call.received.start_s)
        try:
            yield
        finally:
            watcher.cancel()
            slot.displace = None
            for job in call.jobs if call.answer.stop is None else ():
                worker.cancel(job)
            if self._policy and call.decision:
                self._policy.withdraw(call.decision)
            self._explainer.record(call.received, call.answer, call.diagnosis, call.refusal)

    async def _relay(self, call: _InFlight, scope: Scope, receive: Receive, send: Send) -> None:
        checked, answer = call.received.checked, call.answer
        while answer.stop is None and not answer.failed:
            try:
                async with asyncio.timeout(PING_S if checked.stream else None):
                    letter = await call.inbox.get()
            except TimeoutError:
                await self._keep_alive(call, send)
                continue
            except asyncio.CancelledError:  # The server is stopping, and has waited long enough.
                if not call.stream_open:
                    raise ApiError(529, "The server is stopping.") from None
                letter = 0, [Failed()]
            if letter is None:
                return
            events = b""
            number, job_events = letter
            for update in job_events:
                if isinstance(update, Refused):
                    call.refusal, update = ApiError(400, update.message), Failed()
                if isinstance(update, Admitted):
                    call.started = update.expected
                    continue
                if isinstance(update, Started) and not answer.started_s:
                    await self._begin(call, update)
                events += call.writer.add(number, update)
            if answer.stop and call.keep:
                call.keep(output(answer))
            if checked.stream and (answer.started_s or call.stream_open):
                await _stream(call, send, events)
            elif answer.failed:
                raise call.refusal or ApiError(500, "The model failed on this request.")
        if not checked.stream:
            response = json_response(
                call.writer.whole(), headers=cache_headers(call.diagnosis, call.started)
            )
            await response(scope, receive, send)

    async def _keep_alive(self, call: _InFlight, send: Send) -> None:
        if not call.stream_open:
            diagnosis = call.diagnosis
            if call.started and not call.answer.started_s:
                explain = partial(self._explainer.explain, call.received, call.answer, call.started)
                diagnosis = await _compute(partial(explain, done=False), slow=call.large)
            await _open_stream(call, send, diagnosis)
        await _stream(call, send, call.received.api.keep_alive)

    async def _begin(self, call: _InFlight, started: Started) -> None:
        call.started = started
        if call.slot:
            call.slot.displace = None
        call.answer.started_s = now_s = self._service.settings.clock()
        explain = partial(self._explainer.explain, call.received, call.answer, started, done=True)
        call.diagnosis = await _compute(explain, slow=call.large)
        if self._policy and call.decision:
            self._policy.answering(call.decision, now_s)

    async def _prefill_next_turn(self, call: _InFlight) -> None:
        checked, job, worker = call.received.checked, call.received.job, self._service.worker
        if call.answer.stop is None:
            return
        plan = partial(self._service.planner.next_turn, checked, job, content(call.answer))
        # A reply that cannot be sent back as history, such as one nested too deeply, is left out.
        with suppress(ApiError):
            if tokens := await _compute(plan, slow=call.large):
                worker.next_turn(job, tokens)


async def _open_stream(call: _InFlight, send: Send, diagnosis: Diagnosis | None) -> None:
    call.stream_open = True
    headers = {"request-id": new_id("req_"), **_STREAM_HEADERS}
    headers |= cache_headers(diagnosis, call.started)
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


async def _stream(call: _InFlight, send: Send, events: bytes) -> None:
    if not call.stream_open:
        await _open_stream(call, send, call.diagnosis)
    more = call.answer.stop is None and not call.answer.failed
    await send({"type": "http.response.body", "body": events, "more_body": more})


async def _compute(work: Callable[[], Result], *, slow: bool) -> Result:
    """Do work on a request's content, whose faults are the client's."""
    try:
        return await asyncio.to_thread(work) if slow else work()
    except InputError as error:
        raise ApiError(400, str(error)) from None
    except RecursionError:
        raise ApiError(400, "The request is nested too deeply.") from None


async def _until_disconnect(receive: Receive, inbox: asyncio.Queue[Any]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    inbox.put_nowait(None)
