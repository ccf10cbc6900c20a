"""`--record`."""

import gzip
import json

import httpx2
import pytest

import warmfront
from support.gateway_harness import MESSAGE, ask, open_gateway, proxy_process
from warmfront.cli import main

KEY, TOKEN = "sk-test-0123456789abcdef", "mcp-token-0123456789"


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_a_recording_gives_the_ledgers_report(kind, upstream, provider, tmp_path):
    with open_gateway(
        kind, upstream.url, tmp_path / "state", record=tmp_path / "log.jsonl"
    ) as gateway:
        for number, system in enumerate("aab"):
            gateway.post(ask(f"{number}?", system, stream=number == 1))
            gateway.recorded(number + 1)

    recorded, kept = (
        warmfront.analyze(tmp_path / name).to_json() for name in ("log.jsonl", "state")
    )
    for name in ("requests", "cache_read_input_tokens", "cache_creation_input_tokens", "cost_usd"):
        assert recorded["totals"][name] == pytest.approx(kept["totals"][name])
    assert recorded["totals"]["cache_read_input_tokens"] > 1000
    sent = [json.loads(visit.body) for visit in upstream.visits]
    assert [line["request"] for line in lines(tmp_path / "log.jsonl")] == sent
    assert (tmp_path / "log.jsonl").stat().st_mode & 0o077 == 0


def test_no_key_is_recorded_wherever_it_stands(upstream, tmp_path):
    echo = json.dumps({"error": {"message": f"Incorrect API key {KEY} or token {TOKEN}"}})
    upstream.script = lambda visit: visit.answer(401, echo)
    server = {"type": "url", "name": "docs", "authorization_token": TOKEN}
    tool = {"type": "mcp", "headers": {"Authorization": f"Bearer {TOKEN}", "x-pin": "4711"}}
    with open_gateway("proxy", upstream.url, tmp_path, record=tmp_path / "log.jsonl") as gateway:
        gateway.post(ask(f"Is {KEY} valid?", mcp_servers=[server]), headers={"x-api-key": KEY})
        gateway.post(
            {"model": "gpt-5.6", "input": "Hi", "tools": [tool]}, f"/v1/responses?key={KEY}"
        )

    text = (tmp_path / "log.jsonl").read_text()
    assert [line["status"] for line in lines(tmp_path / "log.jsonl")] == [401, 401]
    assert not any(secret in text for secret in (KEY, TOKEN, '"4711"'))


def test_the_command_appends_a_compressed_answer_after_a_cut_line(upstream, tmp_path):
    (file := tmp_path / "log.jsonl").write_text('{"request": {"messages": []}}')
    packed = gzip.compress(MESSAGE.encode())
    upstream.script = lambda visit: visit.answer(200, packed, [("content-encoding", "gzip")])
    with proxy_process(upstream.url, tmp_path, "--record", file) as process:
        httpx2.post(f"{process.url}/v1/messages", json=ask())

    assert [line.get("response") for line in lines(file)] == [None, json.loads(MESSAGE)]


@pytest.mark.parametrize("name", ["app.py", "missing/log.jsonl"])
def test_a_file_that_is_no_log_is_left_alone(tmp_path, capsys, name):
    (tmp_path / "app.py").write_text("print()")
    flags = ["--port", "0", "--state-dir", str(tmp_path), "--record", str(tmp_path / name)]

    assert main(["proxy", "http://127.0.0.1:9", *flags]) == 2
    assert "cannot record to" in capsys.readouterr().err
    assert (tmp_path / "app.py").read_text() == "print()"


def test_it_says_when_it_adds_to_an_earlier_recording(upstream, tmp_path, caplog):
    for earlier in (False, True):
        with open_gateway("sync", upstream.url, tmp_path, record=tmp_path / "log.jsonl") as gateway:
            gateway.post(ask())

        assert ("already had requests" in caplog.text) == earlier
