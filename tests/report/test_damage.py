"""No damage to traffic turns a miss or a failure into an all-clear, or raises the tokens read."""

import copy
import io
import json
import random
import re
from contextlib import closing, redirect_stdout
from itertools import pairwise

import pytest

from tests.diagnosis.world import World
from tests.logs.samples import write
from warmfront import analyze
from warmfront.console.sources import ConsoleQuery, LedgerConsole, LogConsole
from warmfront.logs.formats.native import exchange_from_record
from warmfront.monitor import Monitor
from warmfront.report.html.report import render_report
from warmfront.report.terminal.brief import brief_lines
from warmfront.report.terminal.report import print_report

CLEAR = ("hit", "new")
WIRES = ("anthropic", "converse", "chat", "responses", "gemini")
USAGE = ("usage", "usageMetadata")


def traffic(seed, wire):
    world = World(seed, wire)
    for _ in range(25):
        if world.rng.random() < 0.05:
            world.log.now_s += 4000
        world.step(fault_rate=0.3 * (seed % 4 > 0))
    names = {}
    for record, diagnosis in zip(world.log.records, world.log.diagnoses, strict=True):
        if seed % 2:
            record["conversation"] = names.setdefault(diagnosis.conversation, f"c{len(names)}")
    return world.log.records


def stream_start(record, wire):
    answer = record["response"]
    if wire == "anthropic":
        events = [{"type": "message_start", "message": answer}]
    elif wire == "gemini":
        events = [answer | {"candidates": [{"content": {}}]}]
    else:
        events = [{"model": answer.get("model"), "choices": [{"delta": {}}]}]
    return "".join(f"data: {json.dumps(each)}\n\n" for each in events)


def damage(record, wire, rng):
    if not isinstance(answer := record.get("response"), dict):
        return
    usage = next(answer[name] for name in USAGE if name in answer)
    match rng.randrange(11):
        case 0:
            record["response"] = {k: v for k, v in answer.items() if k not in USAGE}
        case 1:
            record["response"] = stream_start(record, wire)
        case 2:
            record["response"] = stream_start(record, wire) + 'data: {"type": "ping"}\n\ndata: {"ty'
        case 3:
            del record["response"]
        case 4:
            del record["request"]
        case 5:
            for name in [name for name in usage if re.search("cache|details", name, re.IGNORECASE)]:
                del usage[name]
        case 6:
            del record["first_token_time"]
        case 7:
            record.pop("conversation", None)
        case 8:
            del usage[rng.choice([name for name in usage if re.search("(?i)cache|details", name)])]
        case 9:
            del record["request"]
            record.pop("conversation", None)
        case 10:
            answer.pop("model", None)
            record["request"].pop("model", None)


def damaged(records, wire, seed):
    rng, records = random.Random(seed), copy.deepcopy(records)
    # A log with no response at all is judged by prediction, so one line keeps its own.
    for record in rng.sample(records[:-1], rng.choice([1, 3, 12])):
        damage(record, wire, rng)
    return records


def views(report):
    """For each view, whether it gives an all-clear, and the tokens that it shows as read."""
    totals = report.to_json()["totals"]
    with redirect_stdout(io.StringIO()) as screen:
        print_report(report)
    page = json.loads(re.search(r'application/json">(.*?)</script>', render_report(report))[1])
    console = LogConsole(report.diagnoses).overview(ConsoleQuery())["totals"]
    assert totals["verdicts"] == page["totals"]["verdicts"] == console["verdicts"]
    read = totals["cache_read_input_tokens"]
    return {
        "terminal": ("nothing reusable was lost" in screen.getvalue(), read),
        "run": ("No misses" in " ".join(brief_lines(report.summary)), read),
        "page": (page["totals"]["clear"], page["totals"]["cache_read_input_tokens"]),
        "console": (console["clear"], console["cache_read_input_tokens"]),
    }


def assert_no_better(whole, harmed):
    for before, after in zip(whole, harmed, strict=True):
        if before.verdict not in CLEAR:
            assert after.verdict not in CLEAR, (before, after)
        assert after.usage.read_tokens <= before.usage.read_tokens


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("wire", WIRES)
def test_damage_to_a_log(tmp_path, wire, seed):
    records = traffic(seed, wire)
    whole = analyze(write(tmp_path / "whole", records))
    shown = views(whole)

    for round_ in range(3):
        harmed = analyze(write(tmp_path / "harmed", damaged(records, wire, 3 * seed + round_)))

        lines = {each.line for each in harmed.diagnoses}
        assert len(lines) + len(harmed.problems) == len(records)
        assert_no_better([each for each in whole.diagnoses if each.line in lines], harmed.diagnoses)
        for name, (clear, read) in views(harmed).items():
            assert clear <= shown[name][0]
            assert read <= shown[name][1]


def monitored(state, records, restarts=()):
    """The ledger's diagnoses, and what the metrics of all processes add up to."""
    cuts, counted = [0, *sorted(restarts), len(records)], dict.fromkeys(("read", *CLEAR), 0)
    for start, end in pairwise(cuts):
        with closing(Monitor(state, "proxy")) as monitor:
            for record in records[start:end]:
                monitor.observe(exchange_from_record({"status": 200, "response": ""} | record))
        for family in monitor.metrics.registry.collect():
            for name, labels, value, *_ in family.samples:
                key = labels.get("verdict") or labels.get("kind")
                if (
                    name in ("warmfront_verdicts_total", "warmfront_tokens_total")
                    and key in counted
                ):
                    counted[key] += value
    return analyze(state).diagnoses, counted


@pytest.mark.parametrize("seed", [*range(4), 27])
@pytest.mark.parametrize("wire", WIRES)
def test_restarts_and_damage_in_a_gateway(tmp_path, monkeypatch, wire, seed):
    records, rng = traffic(seed, wire), random.Random(seed)
    monkeypatch.setattr("time.time", lambda: records[-1]["time"])
    whole, _ = monitored(tmp_path / "whole", records)
    for record in rng.sample(records, 3 * (seed > 1)):
        if "response" in record:
            record["response"] = stream_start(record, wire)

    harmed, counted = monitored(tmp_path / "harmed", records, rng.sample(range(len(records)), 5))

    assert_no_better(whole, harmed)
    live = LedgerConsole(tmp_path / "harmed" / "ledger.sqlite").overview(ConsoleQuery("week"))
    assert counted == {
        "read": sum(each.usage.read_tokens for each in harmed),
        **{name: sum(each.verdict == name for each in harmed) for name in CLEAR},
    }
    assert all(live["totals"]["verdicts"][name] == counted[name] for name in CLEAR)
