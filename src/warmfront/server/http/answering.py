"""Sees a request through, from its body to the last byte of its reply."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmfront.apis.answer import Answer, Failed, Started, Update
from warmfront.apis.anthropic.response import content
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.errors import ApiError
from warmfront.apis.openai_responses.response import output
from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.policy.arrival import Decision
from warmfront.policy.planner import Policy
from warmfront.prompt.jsontext import Fields
from warmfront.server.http.ask import Ask, Endpoint
from warmfront.server.http.explaining import Explainer, Received, miss_headers
from warmfront.server.http.response_store import ResponseStore
from warmfront.server.http.wire import (
    api_key,
    error_response,
    json_response,
    new_id,
    parse_body,
    read_body,
)
from warmfront.server.http.workspaces import Workspaces
from warmfront.server.service import Backend

PING_S = 3.0
"""Clients drop a stream that is silent for long, as in a prefill or while a call is held back."""

# A smaller body is quicker to handle than to hand to a thread.
_INLINE_BYTES = 128 * 1024
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}

Result = TypeVar("Result")


@dataclass
class _InFlight:
    received: Received
    answer: Answer
    inbox: asyncio.Queue[Sequence[Update] | None]
    """The job's updates, and None when the client has left."""
    large: bool
    decision: Decision | None
    keep: Callable[[list[Fields]], None] | None
    """Stores its output for later requests to name."""
    diagnosis: Diagnosis | None = None
    stream_open: bool = False


class Answerer:
    def __init__(self, service: Backend, workspaces: Workspaces, explainer: Explainer) -> None:
        self._service = service
        self._workspaces = workspaces
        self._explainer = explainer
        self._policy = Policy() if service.settings.auto_cache else None
        self._responses = ResponseStore(service.settings.clock, service.context_tokens)
        self._in_flight = 0

    def workspace_of(self, request: Request) -> str:
        workspace = self._workspaces.of(api_key(request.headers))
        if workspace is None:
            raise ApiError(401, "invalid x-api-key", code="invalid_api_key")
        return workspace

    async def count_tokens(self, endpoint: Endpoint, request: Request) -> Response:
        workspace, service = self.workspace_of(request), self._service

        def count(raw: bytes) -> int:
            body = parse_body(raw, service.context_tokens) | {"max_tokens": 1}
            if endpoint.api.dialect is Dialect.OPENAI_RESPONSES:
                body = self._responses.expand(body, workspace).body
            ask = endpoint.read(body, service.rules[endpoint.api.provider])
            return service.planner.count_tokens(ask)

        with self._place_in_queue():
            tokens = await _compute(partial(count, await read_body(request)), slow=True)
        is_openai = endpoint.api.provider is Provider.OPENAI
        kind = {"object": "response.input_tokens"} if is_openai else {}
        return json_response({**kind, "input_tokens": tokens})

    async def answer(self, endpoint: Endpoint, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            start_s, workspace = self._service.settings.clock(), self.workspace_of(request)
            with self._place_in_queue():
                call = await self._prepare(endpoint, await read_body(request), workspace, start_s)
                with self._running(call, receive):
                    await self._relay(call, scope, receive, send)
                await self._draft_next_turn(call)
        except ApiError as error:
            await error_response(endpoint.api, error)(scope, receive, send)
        except ClientDisconnect:
            pass

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self._in_flight >= self._service.settings.max_queue:
            raise ApiError(529, f"Overloaded: {self._in_flight} requests are in the queue.")
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1

    async def _prepare(
        self, endpoint: Endpoint, raw: bytes, workspace: str, start_s: float
    ) -> _InFlight:
        service, large = self._service, len(raw) > _INLINE_BYTES
        body = await _compute(partial(parse_body, raw, service.context_tokens), slow=large)
        own = None
        if endpoint.api.dialect is Dialect.OPENAI_RESPONSES:
            large = True  # A short body may name a long history.
            body, own = await _compute(partial(self._responses.expand, body, workspace), slow=True)
        ask = await _compute(
            partial(endpoint.read, body, service.rules[endpoint.api.provider]), slow=large
        )
        decision = self._place_markers(ask, workspace, start_s)
        if decision:
            ask = replace(ask, prompt=decision.prompt)
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[Sequence[Update] | None] = asyncio.Queue()

        def notify(updates: Sequence[Update]) -> None:
            with suppress(RuntimeError):  # The loop has closed, and nobody is listening.
                loop.call_soon_threadsafe(inbox.put_nowait, updates)

        options = ask.options
        constrained = options.tool_choice in ("any", "tool") or options.output_schema is not None
        slow = large or constrained or bool(options.grammar or options.template_variables)
        job = await _compute(partial(service.planner.job, ask, workspace, notify), slow=slow)
        on_trial = decision is not None and decision.marks_on_trial
        received = Received(endpoint.api, start_s, body, ask, job, on_trial)
        answer_id, model = new_id(endpoint.id_prefix), service.model_name
        answer = Answer(answer_id, model, start_s, ask.reports_usage, ask.echo, ask.call_fields)
        keep = partial(self._responses.keep, workspace, answer_id, own) if own else None
        return _InFlight(received, answer, inbox, large, decision, keep)

    def _place_markers(self, ask: Ask, workspace: str, now_s: float) -> Decision | None:
        if self._policy is None or ask.automatic_key is not None or ask.prompt.marker_slots:
            return None
        prompt = replace(ask.prompt, model=self._service.model_name)
        rules = self._service.rules[Provider.ANTHROPIC]
        arrival = self._policy.arrive(
            prompt, workspace=workspace, rules=rules, rates=None, now_s=now_s
        )
        return self._policy.decide(arrival, now_s)

    @contextmanager
    def _running(self, call: _InFlight, receive: Receive) -> Iterator[None]:
        """Run the job while the client listens, and put it on record however it ends."""
        worker = self._service.worker
        worker.submit(call.received.job)
        watcher = asyncio.create_task(_until_disconnect(receive, call.inbox))
        if self._policy and call.decision:
            self._policy.send(call.decision, call.received.start_s)
        try:
            yield
        finally:
            watcher.cancel()
            if call.answer.stop is None:
                worker.cancel(call.received.job)
            if self._policy and call.decision:
                self._policy.failed(call.decision)
            self._explainer.record(call.received, call.answer, call.diagnosis)

    async def _relay(self, call: _InFlight, scope: Scope, receive: Receive, send: Send) -> None:
        ask, answer, api = call.received.ask, call.answer, call.received.api
        while answer.stop is None and not answer.failed:
            try:
                async with asyncio.timeout(PING_S if ask.stream else None):
                    updates = await call.inbox.get()
            except TimeoutError:
                await _stream(call, send, api.keep_alive)
                continue
            except asyncio.CancelledError:  # The server is stopping, and has waited long enough.
                if not call.stream_open:
                    raise ApiError(529, "The server is stopping.") from None
                updates = [Failed()]
            if updates is None:
                return
            if isinstance(updates[0], Started):
                await self._begin(call, updates[0])
            events = b""
            for update in updates:
                answer.add(update)
                events += api.stream(answer, update) if ask.stream else b""
            if answer.stop and call.keep:
                call.keep(output(answer))
            if ask.stream and (answer.started_s or call.stream_open):
                await _stream(call, send, events)
            elif answer.failed:
                raise ApiError(500, "The model failed on this request.")
        if not ask.stream:
            response = json_response(api.whole(answer), headers=miss_headers(call.diagnosis))
            await response(scope, receive, send)

    async def _begin(self, call: _InFlight, started: Started) -> None:
        call.answer.started_s = now_s = self._service.settings.clock()
        explain = partial(self._explainer.explain, call.received, call.answer, started)
        call.diagnosis = await _compute(explain, slow=call.large)
        if self._policy and call.decision:
            self._policy.answering(call.decision, now_s)

    async def _draft_next_turn(self, call: _InFlight) -> None:
        ask, job, worker = call.received.ask, call.received.job, self._service.worker
        if call.answer.stop is None:
            return
        draft = partial(self._service.planner.next_turn, ask, job, content(call.answer))
        # A reply that cannot be sent back as history, such as one too deeply nested, has no draft.
        with suppress(ApiError):
            if tokens := await _compute(draft, slow=call.large):
                worker.draft(job.writes[-1].prefix.key, tokens)


async def _stream(call: _InFlight, send: Send, events: bytes) -> None:
    """The headers wait for the first events, so that they can name a miss unless it is slow."""
    if not call.stream_open:
        call.stream_open = True
        headers = {"request-id": new_id("req_"), **_STREAM_HEADERS, **miss_headers(call.diagnosis)}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw})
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
