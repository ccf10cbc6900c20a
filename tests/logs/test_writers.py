import json
import sqlite3
from contextlib import closing

import pytest

from support import log_writers as writers
from support.log_writers import START_S, WRITERS, codex_line, codex_usage, iso, span
from tests.logs.samples import (
    HANDBOOK,
    MODEL,
    jsonl,
    read_caches,
    read_clean,
    request,
    response,
    write,
)
from warmfront import analyze
from warmfront.apis.codings import zstd
from warmfront.cli import main
from warmfront.errors import InputError
from warmfront.logs import workers

CALLS = [(3, 0, 5000, 40), (3, 5000, 700, 50), (3, 0, 6400, 60)]
TIMES_S = [0, 30, 2400]


def records(name, calls=CALLS, times_s=TIMES_S, **options):
    turns = enumerate(zip(times_s, calls, strict=False))
    return [record for n, turn in turns for record in WRITERS[name](n, *turn, **options)]


def counts(*paths):
    usages = (each.usage for each in read_clean(*paths))
    return [(u.uncached_tokens, u.read_tokens, u.written_tokens, u.output_tokens) for u in usages]


@pytest.fixture
def log(tmp_path):
    return lambda lines, name="log": write(tmp_path / name, lines)


@pytest.mark.parametrize("name", WRITERS)
def test_counts_come_back_as_lines_an_array_zstd_and_overlapping_files(tmp_path, log, name):
    calls = [(u + w, r, 0, o) for u, r, w, o in CALLS] if name == "gemini_cli" else CALLS
    whole = records(name, calls)
    assert counts(log(whole)) == calls

    (tmp_path / "array").write_text(json.dumps(whole, indent=1))
    (tmp_path / "packed").write_bytes(zstd.compress(jsonl(whole).encode()))
    assert counts(tmp_path / "array") == counts(tmp_path / "packed") == calls

    log(records(name, calls[:2]), "earlier")
    assert sorted(counts(tmp_path)) == sorted(calls)


@pytest.mark.parametrize(
    "name", ["claude_code", "codex", "pi", "opencode", "litellm", "otel", "langfuse"]
)
def test_a_pause_shows_as_an_expiry(log, name):
    report = analyze(log(records(name)))

    assert [each.start_s - START_S for each in report.diagnoses] == TIMES_S
    assert [(each.cause, each.lost_tokens) for each in report.summary.findings] == [
        ("expired", 5700)
    ]


def test_a_call_in_two_formats_counts_once_and_keeps_its_body(tmp_path, log):
    log(records("claude_code"), "a"), log(records("claude_trace"), "b")

    assert [each.request is not None for each in read_clean(tmp_path)] == [True] * 3


def test_overlapping_files_count_once_yet_a_burst_counts_whole(tmp_path, log):
    line = {"time": iso(0), "request": request(), "response": response()}
    other = line | {"request": request(question="Bye")}
    log([line, line], "a"), log([line, line, other], "b")

    assert len(read_clean(tmp_path)) == 3


def test_one_id_for_every_answer(tmp_path, log):
    for session, times_s in (("a", TIMES_S), ("b", [5, 35, 2405])):
        lines = records("claude_code", times_s=times_s, session=session)
        for line in lines[1::2]:
            line["message"]["id"] = "relay"
        log([*lines, lines[-1] | {"uuid": "more", "parentUuid": "a2"}], session)

    assert sorted(counts(tmp_path)) == sorted(CALLS * 2)


def test_several_processes_read_what_one_does(tmp_path, log, monkeypatch):
    for name in WRITERS:
        log([*records(name, session=name), "bad"], name)
    log([{"time": iso(0), "response": response()}], "own")
    monkeypatch.setattr(workers, "LEAST_SHARED_BYTES", 0)

    assert read_caches(tmp_path, workers=2) == read_caches(tmp_path)


def test_codex_counts_each_response_once(log):
    first, second = writers.codex(0, 0, CALLS[0]), writers.codex(1, 30, CALLS[1])
    recorded = [codex_line(35, "token_usage_record", usage=codex_usage(c)) for c in CALLS[1:]]
    overflow = writers.codex(7, 90, (0, 0, 0, 0))
    lines = [*first, first[-1], *second[:-1], recorded[0], second[-1], recorded[1], *overflow]

    assert counts(log(lines)) == CALLS


def test_a_codex_fork_leaves_its_parents_requests_out(log):
    parent, child = "00000000-0001-7", "00000000-0005-7"
    copied = writers.codex(0, 0, CALLS[0], session=parent)
    own = writers.codex(1, 9, CALLS[1])
    lines = [
        codex_line(0, "session_meta", id=child, forked_from_id=parent),
        codex_line(0, "event_msg", type="task_started", turn_id="00000000-0002-7"),
        *copied,
        codex_line(9, "event_msg", type="task_started", turn_id="00000000-0006-7"),
        copied[-1],
        *own,
    ]

    assert [(e.conversation, e.usage.read_tokens) for e in read_clean(log(lines))] == [
        (child, 5000)
    ]


def test_codex_shows_a_change_of_effort(log):
    lines = writers.codex(0, 0, CALLS[0]) + writers.codex(1, 30, CALLS[2], effort="high")
    [finding] = analyze(log(lines)).summary.findings

    assert finding.cause == "settings_changed"
    assert "model_reasoning_effort" in finding.fix


def test_pi_bills_abandoned_branches_and_summaries(log):
    lines = records("pi")
    lines[3]["parentId"] = lines[1]["id"]
    summary = {"type": "compaction", "id": "c", "timestamp": iso(2500)}
    lines += [summary | {"usage": lines[1]["message"]["usage"]}, *writers.pi(5, 2600, (0, 0, 0, 0))]
    found = read_clean(log(lines))

    assert len({each.conversation for each in found}) == 3
    assert [each.model for each in found] == [MODEL] * 4


def test_opencodes_database_counts_steps_and_no_fork(tmp_path):
    messages = [record["messages"][0] for record in records("opencode")]
    messages[1]["parts"] += messages.pop()["parts"]
    with closing(sqlite3.connect(tmp_path / "opencode.db")) as db, db:
        db.execute("CREATE TABLE message (id, session_id, data)")
        db.execute("CREATE TABLE part (id INTEGER PRIMARY KEY, message_id, data)")
        for n, message in enumerate([*messages, messages[0]]):
            db.execute(
                "INSERT INTO message VALUES (?, ?, ?)", (n, n // 2, json.dumps(message["info"]))
            )
            parts = [(n, json.dumps(part)) for part in message["parts"]]
            db.executemany("INSERT INTO part VALUES (NULL, ?, ?)", parts)
    (tmp_path / "auth.json").write_text('{"key": "k3y"}')

    assert counts(tmp_path) == counts(tmp_path / "opencode.db") == CALLS


def test_litellm_leaves_out_what_no_provider_billed(log):
    [row] = writers.litellm(0, 0, CALLS[0])
    others = ({"cache_hit": "True"}, {"status": "failure"}, {"call_type": "aembedding"})

    assert counts(log([row, *(row | other | {"request_id": "b"} for other in others)])) == CALLS[:1]


@pytest.mark.parametrize(("system", "kept"), [(HANDBOOK, True), ("a litellm_truncated z", False)])
def test_litellm_keeps_a_body_only_if_it_is_whole(log, system, kept):
    [row] = writers.litellm(0, 0, CALLS[0])
    row |= {"call_type": "anthropic_messages", "proxy_server_request": request(system)}

    assert (read_clean(log([row]))[0].request is not None) == kept


def test_litellms_two_logs_of_one_call_count_once(tmp_path, log):
    [row] = writers.litellm(0, 0.25, CALLS[0])
    row["request_id"] = "short"
    messages = [{"role": "system", "content": request()["system"]}]
    (
        log([row], "spend"),
        log([row | {"startTime": START_S + 0.2500001, "messages": messages}], "payload"),
    )

    assert [each.request for each in read_clean(tmp_path)] == [{"messages": messages}]


def test_a_fresh_id_for_each_call_gives_no_all_clear(log):
    rows = [writers.litellm(0, 9 * n, (3, 0, 5000 + n, 9), session=f"s{n}")[0] for n in range(3)]

    assert analyze(log(rows)).summary.unjudged == {"no_conversation": 2}


def test_a_span_whose_input_is_the_remainder_already(log):
    names = ("prompt", "prompt_details.cache_read", "prompt_details.cache_write", "completion")
    values = {f"llm.token_count.{name}": n for name, n in zip(names, CALLS[1], strict=True)}

    assert counts(log([span("a", 0, values)] * 2)) == [CALLS[1]]


def test_langfuse_details_that_lie_inside_the_input(log):
    usage = {"input": 5003, "prompt_details.cache_read": 5000, "output": 9, "total": 5012}
    usage["completion_details.reasoning"] = 4
    row = {"trace_id": "t", "type": "GENERATION", "start_time": iso(0), "usage_details": usage}

    assert counts(log([{"data": [row]}])) == [(3, 5000, 0, 9)]


def test_an_openai_batch_costs_half_and_its_input_is_no_fault(log):
    usage = {"prompt_tokens": 10**6, "prompt_tokens_details": {"cached_tokens": 500_000}}
    body = {"id": "a", "model": "gpt-4.1", "created": START_S, "usage": usage}
    results = [{"custom_id": "1", "response": {"status_code": 200, "body": body}}]
    failure = {"custom_id": "2", "response": None, "error": {}}
    report = analyze([log([*results, failure]), log([{"custom_id": "1", "body": {}}], "input")])

    assert report.summary.totals.cost_usd == pytest.approx((1 + 0.25) / 2)
    assert (report.summary.unjudged, report.problems) == ({"batch": 1}, [])


def test_a_dashboards_csv_is_sums_at_the_short_prompts_price(tmp_path):
    path = tmp_path / "usage.csv"
    path.write_text(
        "\ufeffstart_time;model;num_model_requests;input_tokens;input_cached_tokens;output_tokens\n"
        f"{START_S};gpt-5.5;13.0;2000000.0;1000000.0;0.0\n{START_S + 60};;;;;\n"
        ";;13;2000000;1000000;0\n"
    )
    totals = analyze(path).to_json()["totals"]

    assert (totals["requests"], totals["missed_requests"], totals["cost_usd"]) == (13, 0, 5.5)


def test_an_export_that_does_not_count_requests(log):
    assert analyze(log(records("usage_export"))).to_json()["totals"]["requests"] is None


def test_sums_are_not_replayed_as_requests(log, capsys):
    assert main(["simulate", str(log(records("usage_export")))]) == 2
    assert "holds sums" in capsys.readouterr().err


def test_a_cost_export_is_refused(log):
    with pytest.raises(InputError, match="a cost export"):
        analyze(log([{"start_time": START_S, "results": [{"amount": {"value": 1}}]}]))


@pytest.mark.parametrize(
    ("name", "field"),
    [("codex", "input_tokens"), ("pi", "input"), ("opencode", "input"), ("gemini_cli", "input")],
)
def test_a_null_count_is_a_problem_and_no_zero(tmp_path, name, field):
    text = jsonl(records(name, [(3, 0, 0, 9), (4, 0, 0, 9)]))
    number = "3" if name == "gemini_cli" else "4"
    (tmp_path / "log").write_text(text.replace(f'"{field}": {number}', f'"{field}": null'))
    [cache], [problem] = read_caches(tmp_path)

    assert len(cache) == 1
    assert f"no `{field}`" in problem.message
