"""`report` and `simulate` end with one recommendation, and following it gives the promised bill."""

import io
import json
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime

import httpx2
import pytest

from tests.diagnosis.apps import prose
from tests.diagnosis.traffic import START_S, Log, request, text, user
from warmfront.cli import main
from warmfront.gateway import Transport
from warmfront.logs.formats.native import exchange_from_record
from warmfront.monitor import Monitor
from warmfront.testing import FakeProvider

RULES = prose(3000, "rules")
LAYOUTS = {
    "right": lambda n: request(RULES, user(prose(600, n), "Why?")),
    "chunks_first": lambda n: request(prose(600, n) + RULES, user("Why?")),
    "one_string": lambda n: request([text(RULES + prose(600, n))], user("Why?")),
    "stamped": lambda n: request(f"It is 2026-11-30 09:{n:02}:00.\n{RULES}", user(f"Why {n}?")),
    "unrelated": lambda n: request(prose(2000, n), user("Why?")),
}
REQUESTS = 20


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, layout, *options, wire="anthropic"):
        log = Log(wire)
        for number in range(REQUESTS):
            log.send(LAYOUTS[layout](number))
        (tmp_path / layout).write_text("\n".join(map(json.dumps, log.records)))
        status, out = main([command, layout, *options]), capsys.readouterr().out
        return status, json.loads(out) if "--json" in options else " ".join(out.split())

    return run


def test_fixed_text_last_fails_the_gate_and_is_drawn(run):
    status, out = run("report", "chunks_first", "--max-lost", "5")
    paid_usd = run("report", "right", "--json")[1]["totals"]["input_cost_usd"]

    assert status == 1
    assert "fixed_text_last at system.0.text, 19 requests" in out
    assert all(words in out for words in ("As sent", "Cheapest", "changes 100%", "Change Move"))
    for command in ("report", "simulate"):
        advice = run(command, "chunks_first", "--json")[1]["recommendation"]
        assert (advice["command"], advice["input_cost_usd"]) == (
            None,
            pytest.approx(paid_usd, rel=0.02),
        )


def test_a_healthy_log_has_a_map_and_no_advice(run):
    status, report = run("report", "right", "--json", "--max-lost", "1")

    [layout] = report["layouts"]
    assert (status, report["recommendation"], layout["best"]) == (0, None, layout["parts"])


def test_writes_that_nobody_reads_fail_the_gate(run):
    status, report = run("report", "unrelated", "--json", "--max-lost", "5")

    assert (status, report["findings"]) == (1, [])
    assert report["totals"]["unread_write_usd"] == pytest.approx(REQUESTS * 2000 * 0.75e-6)
    assert report["recommendation"]["input_cost_usd"] == pytest.approx(
        report["totals"]["uncached_input_cost_usd"]
    )


@pytest.mark.parametrize(
    ("layout", "flag"), [("stamped", "move-volatile"), ("one_string", "split")]
)
def test_the_advised_command_gives_the_bill_that_simulate_promised(run, tmp_path, layout, flag):
    provider, lines = FakeProvider(), []
    transport = Transport(provider.transport, **{flag.replace("-", "_"): True})
    with closing(httpx2.Client(transport=transport, headers={"x-api-key": "test"})) as client:
        for number in range(REQUESTS):
            body = LAYOUTS[layout](number) | {"max_tokens": 9}
            answer = client.post("http://127.0.0.1:9/v1/messages", json=body).json()
            lines.append({"response": answer})
    (tmp_path / "after").write_text("\n".join(map(json.dumps, lines)))
    direct = FakeProvider()
    with direct.client() as client, (tmp_path / "before").open("w") as file:
        for number in range(REQUESTS):
            body = LAYOUTS[layout](number) | {"max_tokens": 9}
            answer = client.post("http://127.0.0.1:9/v1/messages", json=body).json()
            time = datetime.fromtimestamp(START_S + number, UTC).isoformat()
            print(json.dumps({"time": time, "request": body, "response": answer}), file=file)

    promised = printed("simulate", "before")["recommendation"]

    assert promised["command"] == f"warmfront proxy UPSTREAM --{flag}"
    assert printed("report", "before")["recommendation"]["command"] == promised["command"]
    paid_usd = printed("report", "after")["totals"]["input_cost_usd"]
    assert promised["input_cost_usd"] == pytest.approx(paid_usd, rel=0.05)


def printed(*arguments):
    with redirect_stdout(io.StringIO()) as out:
        main([*arguments, "--json"])
    return json.loads(out.getvalue())


@pytest.mark.parametrize("wire", ["chat", "gemini"])
def test_a_provider_with_no_markers_is_told_of_none(run, wire):
    for layout in ("chunks_first", "stamped"):
        advice = run("report", layout, "--json", wire=wire)[1]["recommendation"]
        assert "mark" not in advice["change"]
    levers = run("simulate", "stamped", "--json", wire=wire)[1]["levers"]
    assert levers["move_volatile"]["saving_usd"] > 0


def test_instructions_are_not_told_to_take_a_marker(run, tmp_path):
    bodies = ({"model": "gpt-5.6", "instructions": RULES, "input": f"{n}?"} for n in range(4))
    (tmp_path / "log").write_text("\n".join(json.dumps({"request": body}) for body in bodies))

    assert "developer message" in printed("report", "log")["recommendation"]["change"]


def test_a_baseline_shows_what_changed(run):
    run("report", "right")
    out = run("report", "chunks_first", "--baseline", "right")[1]
    changed = run("report", "right", "--baseline", "chunks_first", "--json")[1]["baseline"]

    assert "read from the cache 79.1% -> 0.0%" in out
    assert "New fixed_text_last" in out
    assert changed["after"]["request_input_usd"] < changed["before"]["request_input_usd"] / 3
    assert changed["new_findings"] == []
    assert [each["cause"] for each in changed["gone_findings"]] == ["fixed_text_last"]


def test_a_ledger_gets_the_same_advice(run, tmp_path):
    run("report", "chunks_first")
    with closing(Monitor(tmp_path / "state", "proxy")) as monitor:
        for line in (tmp_path / "chunks_first").read_text().splitlines():
            # Without its times, since a ledger drops old rows.
            record = {name: json.loads(line)[name] for name in ("request", "response")}
            monitor.observe(exchange_from_record(record))
        assert monitor.flush()

    for command in ("report", "simulate"):
        advice = printed(command, "state")["recommendation"]
        assert (advice["change"][:19], advice["command"]) == ("Move the fixed text", None)
