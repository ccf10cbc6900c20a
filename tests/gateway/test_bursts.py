import json
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from support.gateway_harness import FIRST_EVENT, PATIENCE_S, ask, open_gateway, wait_until
from warmfront.apis.reader import ResponseReader
from warmfront.gateway.call import Call, Wait
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.wire import Request
from warmfront.monitor.recorder import Monitor
from warmfront.policy.bursts import HOLD_DEADLINE_S
from warmfront.testing import Clock, FakeProvider

FOLLOWERS = 4


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def gateway(kind, upstream, tmp_path, clock, monkeypatch):
    monkeypatch.setattr("warmfront.gateway.call.SETTLE_S", 0.01)
    with open_gateway(kind, upstream.url, tmp_path, clock=clock) as opened:
        yield opened


@pytest.fixture
def held(monkeypatch):
    """The requests that have been told to wait."""
    holds, next_step = set(), Call.next_step

    def watched(call):
        if isinstance(step := next_step(call), Wait):
            holds.add(call)
        return step

    monkeypatch.setattr(Call, "next_step", watched)
    return holds


@pytest.fixture
def pool():
    with ThreadPoolExecutor(FOLLOWERS + 1) as executor:
        yield executor


class Gate:
    """Keeps each request at the upstream until it is told how to answer it."""

    def __init__(self, upstream):
        self._answers, self._upstream = {}, upstream
        upstream.script = lambda visit: wait_until(lambda: self._answer_for(visit))(visit)

    def _answer_for(self, visit):
        return self._answers.get(self._upstream.visits.index(visit)) or self._answers.get(None)

    def open(self, number=None, answer=lambda visit: visit.answer()):
        self._answers[number] = answer


def burst(gateway, upstream, pool, held):
    calls = [pool.submit(gateway.post, ask("Leader?"))]
    wait_until(lambda: upstream.visits)
    calls += [pool.submit(gateway.post, ask(f"{number}?")) for number in range(FOLLOWERS)]
    wait_until(lambda: len(held) == FOLLOWERS)
    assert len(upstream.visits) == 1
    return calls


def test_followers_go_once_the_leader_starts_to_answer(gateway, upstream, pool, held):
    gate, followed = Gate(upstream), threading.Event()
    calls = burst(gateway, upstream, pool, held)

    def slow_stream(visit):
        visit.begin_stream()
        visit.write(FIRST_EVENT)
        followed.wait(PATIENCE_S)
        visit.write(b"")

    gate.open(0, slow_stream)
    wait_until(lambda: len(upstream.visits) == FOLLOWERS + 1)
    gate.open()
    followed.set()

    assert {call.result().status_code for call in calls} == {200}


@pytest.mark.parametrize(
    ("opening", "answer"),
    [
        (b': busy\n\nevent: ping\ndata: {"type": "ping"}\n\n', FIRST_EVENT),
        (
            b'event: response.created\ndata: {"type": "response.created"}\n\n',
            b'event: response.output_item.added\ndata: {"type": "response.output_item.added"}\n\n',
        ),
    ],
)
def test_a_stream_that_only_keeps_alive_or_announces_itself_is_no_answer(opening, answer):
    reader = ResponseReader()
    reader.feed(opening)
    assert not reader.is_answering

    reader.feed(answer)
    assert reader.is_answering


def test_a_program_may_open_streams_before_it_reads_any(gateway, upstream, monkeypatch):
    # The clock stands still, so no deadline ends the hold.
    monkeypatch.setattr("warmfront.gateway.transports._UNREAD_S", 0.01)

    with gateway.stream(ask("One?")) as first, gateway.stream(ask("Two?")) as second:
        assert first.read() == second.read()


def overloaded_in_stream(visit):
    visit.begin_stream()
    visit.write(b'event: error\ndata: {"type":"error","error":{"type":"overloaded_error"}}\n\n')
    visit.write(b"")


@pytest.mark.parametrize(
    "failure", [lambda v: v.answer(529), lambda v: v.reset(), overloaded_in_stream]
)
@pytest.mark.parametrize("kind", ["proxy"])
def test_one_follower_takes_over_from_a_leader_that_fails(gateway, upstream, pool, held, failure):
    gate = Gate(upstream)
    calls = burst(gateway, upstream, pool, held)

    gate.open(0, failure)
    wait_until(lambda: len(upstream.visits) == 2)
    held.clear()
    wait_until(lambda: len(held) == FOLLOWERS - 1)
    assert len(upstream.visits) == 2

    gate.open()
    assert {call.result().status_code for call in calls[1:]} == {200}


def test_nobody_waits_past_the_deadline(gateway, upstream, pool, held, clock):
    gate = Gate(upstream)
    burst(gateway, upstream, pool, held)

    clock.advance(HOLD_DEADLINE_S)

    wait_until(lambda: len(upstream.visits) == FOLLOWERS + 1)
    gate.open()


@pytest.mark.parametrize("kind", ["proxy"])
def test_a_leader_whose_client_leaves_hands_over(gateway, upstream, pool, held):
    upstream.script = lambda visit: visit.hang() if b"Leader" in visit.body else visit.answer()
    with httpx2.Client(timeout=httpx2.Timeout(PATIENCE_S, read=0.4)) as impatient:
        leaving = gateway._replace(client=impatient)
        leader = pool.submit(leaving.post, ask("Leader?"), f"{gateway.url}/v1/messages")
        wait_until(lambda: upstream.visits)

        assert gateway.post(ask("Next?")).status_code == 200
        assert isinstance(leader.exception(), httpx2.ReadTimeout)


@pytest.mark.parametrize(
    "request_for",
    [
        lambda n: {"body": ask() | {"system": "Too short to cache."}},
        lambda n: {"body": ask(), "headers": {"x-api-key": f"key-{n}"}},
        lambda n: {"body": ask(model=f"claude-sonnet-4-{n + 5}")},
    ],
    ids=["short", "other-key", "other-model"],
)
@pytest.mark.parametrize("kind", ["proxy"])
def test_nobody_waits_for_what_it_cannot_read(gateway, upstream, pool, held, request_for):
    gate = Gate(upstream)
    for number in range(2):
        pool.submit(gateway.post, **request_for(number))

    wait_until(lambda: len(upstream.visits) == 2)
    gate.open()
    assert not held


def test_a_cold_burst_writes_once(gateway, upstream, pool, held):
    gate, provider = Gate(upstream), FakeProvider()
    calls = burst(gateway, upstream, pool, held)

    gate.open(None, lambda visit: visit.answer_as(provider))

    assert {call.result().status_code for call in calls} == {200}
    assert [call.usage.written_tokens > 1000 for call in provider.calls] == [True] + [False] * 4


def test_a_waiting_request_holds_no_second_copy_of_its_text(tmp_path):
    pipeline = Pipeline(Monitor(tmp_path, "proxy"), clock=lambda: 1.8e9)
    bodies = [ask(f"{number} " * 100_000) for number in range(100, 300)]
    requests = [
        Request("https://api.anthropic.com", "/v1/messages", [], [json.dumps(body).encode()])
        for body in bodies
    ]
    tracemalloc.start()
    calls = [Call(pipeline, request, None) for request in requests]
    steps = [call.next_step() for call in calls]
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    pipeline.close()

    assert sum(isinstance(step, Wait) for step in steps) > 190
    assert held_bytes < sum(request.size_bytes for request in requests) / 3
