import csv
import json
from pathlib import Path

import pytest

from support import log_writers as writers
from tests.logs.samples import HANDBOOK, at, request, response, write
from warmfront.cli import main

DAY_S = 86_400


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(records, *options):
        write(Path("log.jsonl"), records)
        assert main(["report", "log.jsonl", *options]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in options else " ".join(out.split())

    return run


def session(*gaps_s, name="s", start_s=0):
    """Each turn adds 1,000 tokens to 100,000, and reads nothing after five minutes."""
    records, at_s = writers.claude_code(0, start_s, (0, 0, 100_000, 1), session=name), start_s
    for n, gap_s in enumerate(gaps_s, 1):
        size, at_s = 100_000 + 1000 * n, at_s + gap_s
        read = size - 1000 if gap_s < 300 else 0
        records += writers.claude_code(n, at_s, (0, read, size - read, 1), session=name)
    return records


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("day", {"2026-06-01": 3, "2026-06-02": 1}),
        ("project", {"/home/ada/shop": 4}),
        ("cause", {"none": 3, "expired": 1}),
        (
            "conversation",
            {"/home/ada/shop 2026-06-01 10:00": 3, "/home/ada/shop 2026-06-02 10:00": 1},
        ),
    ],
)
def test_groups_add_up_to_the_totals(run, by, expected):
    records = session(10, 600) + session(name="t", start_s=DAY_S)
    report = run(records, "--by", by, "--json")

    assert {group["label"]: group["requests"] for group in report["groups"]} == expected
    assert sum(g["cost_usd"] for g in report["groups"]) == pytest.approx(
        report["totals"]["cost_usd"]
    )
    assert all(label in run(records, "--by", by) for label in expected)


def test_a_period_is_explained_by_what_came_before_it(run):
    report = run(session(DAY_S, DAY_S), "--since", "2026-06-02", "--until", "2026-06-02", "--json")

    assert [each["miss"]["cause"] for each in report["requests"]] == ["expired"]


@pytest.mark.parametrize("options", [(), ("--by", "workspace")])
def test_text_in_a_csv_stays_text(run, options):
    run([{"workspace": "=1+1;@A1\n", "response": response()}], "--csv", "out.csv", *options)
    [row] = csv.DictReader(Path("out.csv").read_text().splitlines())

    assert (row["workspace"], row["input_tokens"]) == ("'=1+1;@A1\\n", "5")


def test_no_output_quotes_a_prompt_if_told_not_to(run):
    def line(n):
        tool = {"name": "t", "input_schema": {"properties": {"hush": {"title": f"hush {n}"}}}}
        return {"time": at(n), "request": request(HANDBOOK) | {"tools": [tool]}}

    def outputs(*options):
        files = "--html", "out.html", "--csv", "out.csv"
        printed = [str(run([line(0), line(1)], *options, *each)) for each in (["--json"], files)]
        return ["hush" in text for text in (*printed, *(Path(f).read_text() for f in files[1::2]))]

    assert outputs() == [True] * 4
    assert outputs("--no-excerpts") == [False] * 4


def test_a_setting_comes_with_its_saving_and_a_long_pause_stands_apart(run):
    records = session(600, 600, 7200)
    pauses, long_pause = run(records, "--json")["findings"]

    assert "ENABLE_PROMPT_CACHING_1H=1" in pauses["fix"]
    # 201,000 tokens are read instead of written, and 205,000 are written for an hour.
    assert pauses["saving_usd"] == pytest.approx(0.201 * (3.75 - 0.30) - 0.205 * (6 - 3.75))
    assert (pauses["avoidable"], long_pause["avoidable"]) == (True, False)
    assert "would have saved $0.23" in run(records).partition("Beyond your control")[0]


def test_a_setting_that_would_not_pay_says_so(run):
    assert "would have cost $0.34 more" in run(session(600, 7200, 7200))


@pytest.mark.parametrize(
    ("usage", "reason"),
    [
        ({"input_tokens": 9000, "cache_read_input_tokens": None}, "no_cache_counts"),
        ({"prompt_tokens": 9000, "prompt_tokens_details": None}, "no_cache_counts"),
        ({"input_tokens": 9000, "cache_read_input_tokens": 0}, "no_request"),
    ],
)
def test_there_is_no_all_clear_for_what_cannot_be_judged(run, usage, reason):
    records = [{"conversation": "c", "response": response() | {"usage": usage}}] * 2

    assert run(records, "--json")["unjudged"] == {reason: 2}
    assert "No request could be judged" in run(records)


@pytest.mark.parametrize("usage", [None, {"input_tokens": None}, {"tokens_in": 3000}])
def test_usage_in_an_unknown_shape_is_not_zero(run, usage):
    report = run([{"request": request(), "response": {"usage": usage}}], "--json")

    assert (report["unjudged"], report["requests"][0]["billed"]) == ({"no_usage": 1}, None)
