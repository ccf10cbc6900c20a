"""Upstreams, clients and our own code that fail."""

import json
import socket
import sqlite3
from contextlib import closing

import httpx2
import pytest

from support.gateway_harness import FIRST_EVENT, MESSAGE, ask, open_gateway, wait_until
from warmfront.policy.planner import Policy

ERROR = b'{"type": "error",  "error": {"type": "overloaded_error", "message": "Busy"}}'


@pytest.mark.parametrize("status", [401, 429, 500, 529])
def test_an_error_comes_back_once_and_unaltered(gateway, upstream, status):
    headers = [("retry-after", "7"), ("anthropic-ratelimit-tokens-remaining", "0")]
    headers += [("set-cookie", "a=1"), ("set-cookie", "b=2"), ("content-length", str(len(ERROR)))]
    upstream.script = lambda visit: visit.answer(status, ERROR, headers[:-1])

    response = gateway.post(ask())

    assert (response.status_code, response.content) == (status, ERROR)
    assert response.headers.multi_items() == headers
    assert len(upstream.visits) == 1
    assert gateway.recorded(1)[0].status == status


@pytest.mark.parametrize("status", [400, 403, 413, 422])
def test_rejected_markers_are_withdrawn_and_stay_away(gateway, upstream, status):
    upstream.script = lambda v: (
        v.answer(status, ERROR) if b"cache_control" in v.body else v.answer()
    )
    first, second = json.dumps(ask("One?")).encode(), json.dumps(ask("Two?")).encode()

    assert gateway.post(first).text == MESSAGE
    assert gateway.post(second).text == MESSAGE

    assert [visit.body for visit in upstream.visits[1:]] == [first, second]
    assert [(row.status, row.markers) for row in gateway.recorded(2)] == [(200, 0), (200, 0)]


def test_a_request_that_is_wrong_in_itself_gets_its_own_error_and_markers_go_on(gateway, upstream):
    upstream.script = lambda visit: visit.answer(
        400, b"ours" if b"cache_c" in visit.body else ERROR
    )
    assert gateway.post(ask()).content == ERROR

    upstream.script = lambda visit: visit.answer()
    gateway.post(ask())
    assert b"cache_control" in upstream.visits[-1].body


@pytest.mark.parametrize(
    "broken",
    [
        "warmfront.apis.parts.Part.prompt",
        "warmfront.gateway.rewriting.marked_body",
        "warmfront.gateway.rewriting.splice",
        "warmfront.policy.planner.Policy.decide",
    ],
)
def test_a_fault_of_ours_sends_the_original(proxy, upstream, monkeypatch, caplog, broken):
    monkeypatch.setattr(broken, _fail)
    body = json.dumps(ask()).encode()

    assert proxy.post(body).text == MESSAGE
    assert [visit.body for visit in upstream.visits] == [body]
    assert "failed with ZeroDivisionError" in caplog.text
    assert "quotes the prompt" not in caplog.text
    assert proxy.recorded(1)[0].billed.output_tokens == 5


def test_faults_while_answering_leave_the_response_whole(gateway, monkeypatch):
    for name in ("answering", "finish"):
        monkeypatch.setattr(Policy, name, _fail)
    monkeypatch.setattr(gateway.pipeline.monitor, "observe", _fail)

    assert gateway.post(ask()).text == MESSAGE
    wait_until(lambda: gateway.pipeline.policy.is_idle)


def test_a_reset_in_mid_stream_reaches_the_client_as_a_broken_stream(gateway, upstream):
    upstream.script = lambda visit: (visit.begin_stream(), visit.write(FIRST_EVENT), visit.hang())

    with gateway.stream(ask(stream=True)) as response:
        chunks = response.iter_raw()
        assert next(chunks) == FIRST_EVENT
        upstream.visits[0].connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(httpx2.TransportError):
            next(chunks)

    assert gateway.recorded(1)[0].billed.written_tokens == 3000


def test_all_that_came_before_a_break_reaches_the_client(gateway, upstream):
    head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"

    def script(visit):
        visit.wfile.write(head + b"%x\r\n%s\r\n" % (len(FIRST_EVENT), FIRST_EVENT))
        visit.connection.shutdown(socket.SHUT_WR)

    upstream.script, chunks = script, []
    with gateway.stream(ask(stream=True)) as response, pytest.raises(httpx2.TransportError):
        chunks.extend(response.iter_raw())

    assert b"".join(chunks) == FIRST_EVENT


def test_a_locked_ledger_fails_no_request_and_loses_none(proxy, tmp_path):
    with closing(sqlite3.connect(proxy.pipeline.monitor.ledger)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [proxy.post(ask(f"{number}?")).text for number in range(3)] == [MESSAGE] * 3

    assert len(proxy.recorded(3)) == 3


def test_a_reset_before_any_answer_is_a_502_and_is_not_sent_twice(proxy, upstream):
    upstream.script = lambda visit: visit.reset()

    response = proxy.post(ask())

    assert (response.status_code, response.json()["error"]["type"]) == (502, "api_error")
    assert len(upstream.visits) == 1
    assert proxy.recorded(1)[0].status == 502


def test_an_upstream_that_is_down_is_a_502_that_names_it(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with open_gateway("proxy", url, tmp_path) as proxy:
            response = proxy.post(ask(), "/v1/messages?key=hidden")

    assert response.status_code == 502
    assert f"{url} failed: cannot connect" in response.text
    assert "hidden" not in response.text


def test_a_silent_upstream_is_a_504_in_the_end(upstream, tmp_path):
    upstream.script = lambda visit: visit.hang()

    with open_gateway("proxy", upstream.url, tmp_path, silence_timeout_s=0.2) as proxy:
        assert proxy.post(ask()).status_code == 504


def test_a_client_that_gives_up_on_a_hanging_upstream_frees_it(gateway, upstream):
    upstream.script = lambda visit: visit.hang()

    with pytest.raises(httpx2.ReadTimeout):
        gateway.post(ask(), timeout=httpx2.Timeout(60, read=0.3))

    wait_until(lambda: all(visit.abandoned for visit in upstream.visits))
    wait_until(lambda: gateway.pipeline.policy.is_idle)


def test_a_client_that_leaves_in_mid_stream_stops_the_upstream(gateway, upstream):
    upstream.script = lambda visit: (visit.begin_stream(), visit.write(FIRST_EVENT), visit.hang())

    with gateway.stream(ask(stream=True)) as response:
        next(response.iter_raw())

    wait_until(lambda: upstream.visits[0].abandoned)
    [row] = gateway.recorded(1)
    assert (row.billed.written_tokens, row.status) == (3000, 499)


def test_half_a_request_is_never_sent(proxy, upstream):
    with socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port)) as client:
        client.sendall(b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\n")
        client.sendall(b"content-length: 99\r\n\r\n{}")

    assert proxy.post(ask()).text == MESSAGE
    assert len(upstream.visits) == 1


def _fail(*_, **__):
    raise ZeroDivisionError("a message that quotes the prompt")
