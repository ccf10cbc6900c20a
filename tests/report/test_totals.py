"""The terminal, JSON, HTML, console and metrics show the same figures for the same traffic."""

import json
import re
from dataclasses import asdict

import pytest

from tests.monitor.traffic import diagnosis, miss
from warmfront.console.sources import ConsoleQuery, LedgerConsole, LogConsole
from warmfront.diagnosis.results import Unjudged
from warmfront.diagnosis.totals import Totals, totals_by
from warmfront.monitor import Monitor
from warmfront.report.analysis import analyze
from warmfront.report.html.report import render_report
from warmfront.report.terminal.report import print_report

# Worked out from the prices in `diagnosis`: a write of 2,000 tokens costs $0.00903 with its output,
# a read $0.00213, and either $0.00753 with no cache. The two pings add their cost and nothing else.
EXPECTED = {
    "requests": 7,
    "misses": 2,
    "input_tokens": 40,
    "cache_read_input_tokens": 2000,
    "cache_creation_input_tokens": 4500,
    "output_tokens": 400,
    "lost_tokens": 2300,
    "cost_usd": 3 * 0.00903 + 2 * 0.00213,
    "uncached_cost_usd": 3 * 0.00753,
    "lost_usd": 0.0069,
    "read_ratio": 2000 / 2040,
    "write_amortization": 2000 / 4500,
    "break_even": 0.25 / 0.9,
}


def traffic():
    nothing = {"billed": None, "predicted": None, "cost": None}
    unbilled = diagnosis(read=2000, billed=None, cost=None, unjudged=Unjudged.NO_USAGE)
    return [
        diagnosis(written=2000),
        diagnosis(written=2000, miss=miss()),
        diagnosis(read=2000, ping=True),
        diagnosis(written=2000, ping=True, miss=miss()),
        diagnosis(read=2000, ping_saved_usd=0.0069),
        unbilled,
        diagnosis(model="local", cost=None, written=500, miss=miss(lost=300, lost_usd=None)),
        diagnosis(status=529, **nothing),
        diagnosis(status=None, rejection="Found 5.", **nothing),
    ]


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    monitor = Monitor(tmp_path_factory.mktemp("state"), "proxy")
    for each in traffic():
        monitor.record(each)
    monitor.close()
    return monitor


def in_json(monitor):
    totals = analyze(monitor.state_dir).to_json()["totals"]
    assert (totals["failed_requests"], totals["unbilled_requests"]) == (2, 1)
    return totals | {"misses": totals["missed_requests"]}


def in_html(monitor):
    page = render_report(analyze(monitor.state_dir))
    data = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    for parts in (data["series"], data["models"]):
        assert sum(each["cost_usd"] or 0 for each in parts) == pytest.approx(EXPECTED["cost_usd"])
    assert sum(each["requests"] for each in data["findings"]) == EXPECTED["misses"]
    assert sum(len(rows) for _, rows in data["packed"]["conversations"]) == EXPECTED["requests"]
    return data["totals"]


def in_console(monitor):
    overview = LedgerConsole(monitor.ledger).overview(ConsoleQuery())
    assert sum(each["requests"] for each in overview["findings"]) == EXPECTED["misses"]
    assert (overview["keep_warm"]["pings"], overview["keep_warm"]["missed_pings"]) == (2, 1)
    return overview["totals"]


def in_console_over_logs(monitor):
    return LogConsole(traffic()).overview(ConsoleQuery())["totals"]


def in_metrics(monitor):
    samples = [each for family in monitor.metrics.registry.collect() for each in family.samples]

    def total(name, **labels):
        named = (each for each in samples if each.name == f"warmfront_{name}_total")
        return sum(each.value for each in named if labels.items() <= each.labels.items())

    assert total("requests", result="error") == 2
    read, uncached = total("tokens", kind="read"), total("tokens", kind="uncached")
    written = total("tokens", kind="short_write") + total("tokens", kind="long_write")
    same = ("requests", "misses", "lost_tokens", "cost_usd", "uncached_cost_usd", "lost_usd")
    return {name: total(name) for name in same} | {
        "input_tokens": uncached,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "output_tokens": total("tokens", kind="output"),
        "read_ratio": read / (read + uncached),
        "write_amortization": read / written,
        "break_even": total("break_even_tokens")
        / (written - total("tokens", kind="short_write", model="local")),
    }


@pytest.mark.parametrize("view", [in_json, in_html, in_console, in_console_over_logs, in_metrics])
def test_every_view_has_the_same_figures(monitor, view):
    found = view(monitor)

    assert {name: found[name] for name in EXPECTED} == pytest.approx(EXPECTED)


def test_the_terminal_has_them_too(monitor, capsys):
    print_report(analyze(monitor.state_dir), everything=True)

    text = " ".join(capsys.readouterr().out.split())
    for words in (
        "7 requests in",
        "Cost $0.0268 for input, and $0.0045 for output.",
        "Wasted $0.0069 of input",
        "with no cache, input would cost $0.0181",
        "2,000 read from the cache (30.6% of the input), 4,500 written, 40 uncached, 400 output",
        "read 0.44 times on average. Writing pays from 0.28 reads.",
        "2 pings cost $0.0112 and saved $0.0069",
        "leave out 1 request to unpriced models: local",
        "2 requests failed",
    ):
        assert words in text


def test_groups_add_up_to_the_whole():
    diagnoses = traffic()

    by_model = totals_by((each.model, each) for each in diagnoses)

    assert [(each.requests, each.priced) for each in by_model.values()] == [(6, True), (1, False)]
    whole = asdict(Totals.of(diagnoses))
    assert asdict(sum(by_model.values(), Totals())) == pytest.approx(whole)
