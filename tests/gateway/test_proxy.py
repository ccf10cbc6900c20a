"""What is particular to the proxy: its routes, its guards and its command."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from support.gateway_harness import (
    FIRST_EVENT,
    LAST_EVENT,
    PATIENCE_S,
    Upstream,
    ask,
    ledger,
    open_gateway,
    proxy_process,
    unmarked,
    wait_until,
)
from warmfront.cli import main
from warmfront.gateway.upstream import upstream_url
from warmfront.gateway.wire import Request, caller_of, tunnel_for


def send_raw(proxy, head):
    with socket.create_connection(("127.0.0.1", httpx2.URL(proxy.url).port)) as client:
        client.sendall(head + b"\r\nconnection: close\r\n\r\n")
        return client.makefile("rb").read()


def test_its_own_pages_never_reach_the_upstream(proxy, upstream):
    for path in ("/health", "/metrics", "/console"):
        assert proxy.client.get(path, follow_redirects=True).status_code == 200
    assert proxy.client.get("/console/nothing").status_code == 404

    assert upstream.visits == []


@pytest.mark.parametrize("method", ["GET", "HEAD", "DELETE"])
def test_a_request_with_no_body_gains_none(proxy, upstream, method):
    assert proxy.client.request(method, "/v1/models?limit=2").status_code == 200

    (visit,) = upstream.visits
    assert (visit.command, visit.target, visit.body) == (method, "/v1/models?limit=2", b"")
    assert "transfer-encoding" not in visit.headers


def test_a_request_that_offers_http2_keeps_its_body(proxy, upstream):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AA"}
    for _ in range(2):
        assert proxy.post(ask(), headers=offer).status_code == 200

    assert [unmarked(json.loads(visit.body)) for visit in upstream.visits] == [ask()] * 2
    assert "upgrade" not in upstream.visits[0].headers


def test_a_body_past_the_limit_passes_unread(proxy, upstream, monkeypatch):
    monkeypatch.setattr("warmfront.gateway.relay.MAX_BODY_BYTES", 1000)
    body = json.dumps(ask("x" * 1_000_000)).encode()

    proxy.post(body)

    assert upstream.visits[0].body == body


def test_the_path_of_upstream_comes_first(upstream, tmp_path):
    with open_gateway("proxy", f"{upstream.url}/team/a/", tmp_path) as proxy:
        proxy.post(ask())

    assert upstream.visits[0].target == "/team/a/v1/messages"


def test_a_redirect_is_relayed_and_not_followed(proxy, upstream):
    with Upstream() as other:
        upstream.script = lambda visit: visit.answer(307, b"", [("location", other.url)])

        assert proxy.post(ask()).headers["location"] == other.url
        assert other.visits == []


def test_no_target_or_header_chooses_another_host(proxy, upstream):
    with Upstream() as other:
        host = other.url.removeprefix("http://").encode()
        targets = [b"//%s/x" % host, b"/@%s/x" % host, b"/../x", b"/\\%s" % host]
        for target in [*targets, b"http://%s/x" % host]:
            send_raw(proxy, b"GET %s HTTP/1.1\r\nhost: %s" % (target, host))

        assert other.visits == []
    assert [visit.target.encode() for visit in upstream.visits] == [*targets, b"/x"]
    assert {visit.headers["host"] for visit in upstream.visits} == {upstream.url[7:]}


def test_one_client_never_gets_the_cookie_of_another(upstream, tmp_path):
    upstream.script = lambda visit: visit.answer(headers=[("set-cookie", "session=1")])
    with open_gateway("proxy", upstream.url.replace("127.0.0.1", "localhost"), tmp_path) as proxy:
        for _ in range(2):
            send_raw(proxy, b"GET /v1/models HTTP/1.1\r\nhost: localhost")

    assert [visit.headers.keys() for visit in upstream.visits] == [["Host"], ["Host"]]


def test_headers_about_the_connection_stop_here(proxy, upstream):
    head = b"GET / HTTP/1.1\r\nhost: localhost\r\nproxy-authorization: x\r\nx-hop: 1\r\nx-end: 1"
    send_raw(proxy, head + b"\r\nconnection: X-Hop")

    assert upstream.visits[0].headers.keys() == ["Host", "x-end"]


@pytest.mark.parametrize("headers", [{"host": "site.example"}, {"origin": "https://site.example"}])
def test_pages_of_other_sites_are_refused(proxy, upstream, headers):
    assert proxy.post(ask(), headers=headers).status_code == 403
    assert upstream.visits == []


def test_the_environments_proxy_carries_only_tls(monkeypatch):
    monkeypatch.setenv("https_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("http_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "inside.example")

    assert tunnel_for("https://api.example") == "http://127.0.0.1:3128"
    assert tunnel_for("http://api.example") is None
    assert tunnel_for("https://inside.example") is None


def test_a_provider_is_known_by_name(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")

    assert str(upstream_url("Anthropic")) == "https://api.anthropic.com"
    assert upstream_url("bedrock").host == "bedrock-runtime.eu-west-1.amazonaws.com"


@pytest.mark.parametrize(
    ("target", "name", "value"),
    [
        ("/", b"X-Api-Key", b"k1"),
        ("/", b"authorization", b"Bearer k1"),
        ("/?alt=sse&key=k1", b"accept", b"*/*"),
    ],
)
def test_a_caller_is_known_by_its_bare_key(target, name, value):
    assert caller_of(Request("http://localhost", target, [(name, value)], [])).key == "k1"


def test_a_key_that_may_be_no_secret_names_no_workspace():
    def key_of(**headers):
        raw = [(name.replace("_", "-").encode(), value) for name, value in headers.items()]
        return caller_of(Request("http://localhost", "/", raw, [])).key

    signed = b"AWS4-HMAC-SHA256 Credential=k1/20261231/r/s, Signature="
    assert key_of(authorization=signed + b"1") == key_of(authorization=signed + b"2") == "\nk1"
    assert key_of(x_api_key=b"dummy", authorization=b"Bearer k1") == "\ndummy\nk1"
    assert key_of(x_api_key=b"k1", authorization=b"Bearer k1") == "k1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["claude"], "anthropic, openai"),
        (["http://"], "anthropic, openai"),
        (["http://localhost:port"], "anthropic, openai"),
        (["http://me:hidden@localhost"], "no user, password"),
        (["http://localhost?key=hidden"], "no user, password"),
        (["bedrock"], "set AWS_REGION"),
        (["http://localhost", "--keep-warm", "-1"], "dollars a day"),
        (["http://localhost", "--keep-warm", "nan"], "dollars a day"),
        (["http://localhost", "--observe", "--stabilize"], "changes nothing"),
    ],
)
def test_bad_usage_says_what_to_do(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("AWS_REGION", raising=False)
    monkeypatch.delenv("AWS_DEFAULT_REGION", raising=False)
    monkeypatch.setattr("warmfront.web.runner.log_to_stderr", lambda: None)
    monkeypatch.setattr("warmfront.cli.proxy.tune_process", lambda: None)

    assert main(["proxy", *flags, "--port", "0", "--state-dir", str(tmp_path)]) == 2

    said = capsys.readouterr().err
    assert message in said
    assert "hidden" not in said


def test_it_refuses_to_be_its_own_upstream(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("warmfront.web.runner.log_to_stderr", lambda: None)
    monkeypatch.setattr("warmfront.cli.proxy.tune_process", lambda: None)
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr("warmfront.web.runner.bind", lambda *_: listener)
    own = f"http://localhost:{listener.getsockname()[1]}"

    assert main(["proxy", own, "--state-dir", str(tmp_path)]) == 2
    assert "own address" in capsys.readouterr().err


FEW_FILES = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
"""


def test_streams_are_not_bounded_by_the_shells_limit_on_open_files(upstream, tmp_path):
    together = threading.Barrier(50)
    upstream.script = lambda visit: (together.wait(PATIENCE_S), visit.answer())
    with (
        proxy_process(upstream.url, tmp_path, "--observe", prelude=FEW_FILES) as process,
        httpx2.Client(base_url=process.url, timeout=PATIENCE_S) as client,
        ThreadPoolExecutor(50) as pool,
    ):
        responses = pool.map(lambda _: client.post("/v1/messages", json=ask()), range(50))

        assert {response.status_code for response in responses} == {200}


def test_the_command_keeps_no_key_and_no_prompt_whatever_happens(upstream, tmp_path):
    def script(visit):
        if visit.headers["x-case"] == "reset":
            return visit.reset()
        if visit.headers["x-case"] == "garbage":
            return visit.wfile.write(b"CANARY is no status line\r\n\r\n")
        if visit.headers["x-case"] == "echo":
            return visit.answer(400, json.dumps({"error": {"message": visit.body.decode()}}))
        return visit.answer()

    upstream.script = script
    with proxy_process(upstream.url, tmp_path, "--keep-warm", "1", "--stabilize") as process:
        assert process.url.startswith("http://127.0.0.1:")
        for turn, case in enumerate([*["fine"] * 6, "reset", "garbage", "echo"]):
            schema = {"type": "object", "properties": {"CANARY": {"description": f"CANARY{turn}"}}}
            body = ask("CANARY?", "CANARY", tools=[{"name": "CANARY", "input_schema": schema}])
            headers = {"x-api-key": "sk-CANARY", "x-case": case}
            httpx2.post(f"{process.url}/v1/messages?key=CANARY", json=body, headers=headers)
        pages = httpx2.get(f"{process.url}/metrics").content

    assert "tools_changed" in process.log.read_text()
    assert "Traceback" not in process.log.read_text()
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) >= 3
    assert not any(b"CANARY" in content for content in [*files, pages])


def test_stopping_lets_a_short_stream_end_and_cuts_the_rest_cleanly(upstream, tmp_path):
    stopping = threading.Event()

    def script(visit):
        if visit.headers["x-case"] == "silent":
            return visit.hang()
        visit.begin_stream()
        visit.write(FIRST_EVENT)
        if visit.headers["x-case"] == "long":
            return visit.hang()
        stopping.wait(PATIENCE_S)
        visit.write(LAST_EVENT)
        return visit.write(b"")

    def call(case):
        url, headers = f"{process.url}/v1/messages", {"x-case": case}
        return httpx2.post(url, json=ask(), headers=headers, timeout=PATIENCE_S)

    upstream.script = script
    with (
        proxy_process(upstream.url, tmp_path, "--observe", "--drain", "2") as process,
        ThreadPoolExecutor(3) as pool,
    ):
        short, long, silent = (pool.submit(call, case) for case in ("short", "long", "silent"))
        wait_until(lambda: len(upstream.visits) == 3)
        process.terminate()
        stopping.set()

        assert short.result().content == FIRST_EVENT + LAST_EVENT
        assert isinstance(long.exception(), httpx2.RemoteProtocolError)
        assert silent.result().status_code == 503
        assert process.wait(PATIENCE_S) == 0

    assert "Traceback" not in process.log.read_text()
    assert len(ledger(tmp_path / "state")) == 3
