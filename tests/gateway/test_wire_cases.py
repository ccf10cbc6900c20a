"""Requests that real clients send, and that a proxy can get wrong."""

import json
import socket
import time

import httpx2
import pytest

from support.gateway_harness import (
    FIRST_EVENT,
    KEY,
    LAST_EVENT,
    MESSAGE,
    Upstream,
    ask,
    ledger,
    prose,
    proxy_process,
    wait_until,
)
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import _open_socket, target_of
from warmfront.monitor import Monitor
from warmfront.web.runner import serving

MARK = {"type": "ephemeral"}


def sent(upstream):
    [visit] = upstream.visits
    return json.loads(visit.body)


@pytest.mark.parametrize("after", [[], [{"role": "assistant", "content": "Well"}]])
def test_a_turn_scoped_message_is_never_marked(proxy, upstream, after):
    body = ask()
    later = [{"role": "system", "clear_at": "next_user_message", "content": "Briefly."}, *after]
    proxy.post(body | {"messages": body["messages"] + later})

    question, *rest = sent(upstream)["messages"]
    assert (question["content"][0]["cache_control"], rest) == (MARK, later)


def test_explicit_mode_gains_no_breakpoint_past_the_clients_last(proxy, upstream):
    point = {"prompt_cache_breakpoint": {"mode": "explicit"}}
    system = {"role": "system", "content": [{"type": "text", "text": prose("s"), **point}]}
    body = {"model": "gpt-5.6", "prompt_cache_options": {"mode": "explicit"}}
    body["messages"] = [system, {"role": "user", "content": "Why?"}]
    proxy.post(body, "/v1/chat/completions")

    assert sent(upstream) == body


def test_a_global_marker_stays_and_only_what_follows_it_is_marked(proxy, upstream):
    system = [{"type": "text", "text": prose(name)} for name in "ab"]
    system[1]["cache_control"] = MARK | {"scope": "global"}
    proxy.post(ask() | {"system": system})

    assert sent(upstream)["system"] == system
    assert sent(upstream)["messages"][0]["content"][0]["cache_control"] == MARK


@pytest.mark.parametrize(
    ("error", "visits"),
    [
        ({"message": "Refused.", "code": "content_filter"}, 1),
        ({"message": "prompt is too long: 9 tokens > 8 maximum"}, 1),
        ({"message": "Your credit balance is too low."}, 1),
        ({"message": "max_tokens: 0 cannot go with cache_control"}, 2),
        ({"message": "Bad request."}, 2),
    ],
)
def test_an_error_with_another_cause_is_not_paid_for_twice(gateway, upstream, error, visits):
    upstream.script = lambda visit: visit.answer(400, json.dumps({"error": error}))

    response = gateway.post(ask())

    assert (response.status_code, response.json()) == (400, {"error": error})
    assert len(upstream.visits) == visits
    assert gateway.recorded(1)[0].status == 400


def test_a_websocket_is_turned_to_http_at_once(proxy, upstream):
    headers = {"connection": "Upgrade", "upgrade": "websocket"}

    assert proxy.client.get("/v1/responses", headers=headers).status_code == 426
    assert upstream.visits == []


@pytest.mark.parametrize("piece", [1, 37, 10_000])
@pytest.mark.parametrize(
    "framing",
    [b"content-length: 2\r\n\r\n{}", b"transfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"],
)
def test_an_offer_of_h2c_is_ignored_on_any_request_however_it_arrives(
    proxy, upstream, piece, framing
):
    head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\n"
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    with socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port), 30) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for data in (head + framing, head + offer + framing, head + offer + framing):
            for at in range(0, len(data), piece):
                client.sendall(data[at : at + piece])
                time.sleep(0.0002)
            answer = b""
            while not answer.endswith(MESSAGE.encode()):
                answer += client.recv(9999) or pytest.fail(answer)

    assert [(v.body, v.headers["http2-settings"]) for v in upstream.visits] == [(b"{}", None)] * 3


def test_each_path_leads_to_its_own_provider_alone(upstream, tmp_path):
    with Upstream() as other:
        targets = {"anthropic": target_of(upstream.url), "openai": target_of(f"{other.url}/base")}
        with serving(proxy_app(targets, Pipeline(Monitor(tmp_path, "proxy")))) as url:
            paths = ("/anthropic/v1/messages", "/openai/v1/x?a=1", "/v1/messages", "/openaix/v1")
            statuses = [
                httpx2.post(url + path, json=ask(), headers={"x-api-key": path}).status_code
                for path in paths
            ]

    assert statuses == [200, 200, 404, 404]
    assert [(v.target, v.headers["x-api-key"]) for v in upstream.visits + other.visits] == [
        ("/v1/messages", paths[0]),
        ("/base/v1/x?a=1", paths[1]),
    ]


def test_upstream_connections_are_kept_alive():
    with _open_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ())) as connection:
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


def test_sigterm_lets_a_stream_finish_and_a_held_request_is_recorded(upstream, tmp_path):
    upstream.script = lambda visit: (visit.begin_stream(), visit.hang())
    with (
        proxy_process(upstream.url, tmp_path) as process,
        httpx2.stream("POST", f"{process.url}/v1/messages", json=ask(), headers=KEY) as leader,
    ):
        with pytest.raises(httpx2.ReadTimeout):
            httpx2.post(f"{process.url}/v1/messages", json=ask("Who?"), headers=KEY, timeout=1)
        process.terminate()
        wait_until(lambda: _refuses(process.url))
        for chunk in (FIRST_EVENT, LAST_EVENT, b""):
            upstream.visits[0].write(chunk)

        assert leader.read() == FIRST_EVENT + LAST_EVENT
        assert process.wait(60) == 0

    assert len(upstream.visits) == 1
    assert sorted((row.status, bool(row.markers)) for row in ledger(tmp_path / "state")) == [
        (200, True),
        (499, False),
    ]
    assert "failed with" not in process.log.read_text()


def _refuses(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", httpx2.URL(url).port)) != 0
