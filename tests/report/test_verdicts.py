"""Verdicts rest on evidence, in logs of every kind."""

import gzip
import json
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from support import log_writers as writers
from support.log_writers import START_S, codex_line, iso, span
from tests.diagnosis.traffic import MARKER, words
from tests.logs.samples import MODEL, write
from warmfront import analyze
from warmfront.apis.frames import aws_frame
from warmfront.apis.reader import read_response
from warmfront.cli import main
from warmfront.logs.formats.native import exchange_from_record
from warmfront.monitor import Monitor

MANUAL = words(3000, "manual")
USAGE = {"input_tokens": 3, "cache_read_input_tokens": 3000, "cache_creation_input_tokens": 0}
START = {"type": "message_start", "message": {"model": MODEL, "usage": USAGE}}
CHUNK = {"model": "gpt-5", "choices": [{"delta": {"content": "Hi"}}]}
LAST_CHUNK = {"model": "gpt-5", "choices": [{"delta": {}, "finish_reason": "stop"}]}


def sse(*events):
    return "".join(f"data: {json.dumps(each)}\n\n" for each in events)


def ask(**fields):
    system = [{"type": "text", "text": MANUAL, "cache_control": MARKER}]
    messages = [{"role": "user", "content": "Why?"}]
    return {"model": MODEL, "system": system, "messages": messages} | fields


@pytest.fixture
def report(tmp_path):
    def read(*logs):
        return analyze([write(tmp_path / f"{n}", each) for n, each in enumerate(logs)]).to_json()

    return read


def verdicts(found):
    return [each["verdict"] for each in found["requests"]]


def causes(found):
    return [each["miss"] and each["miss"]["cause"] for each in found["requests"]]


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        (sse(START), "cut"),
        (sse(START, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}), "cut"),
        (sse(START, {"type": "error", "error": {"type": "overloaded_error"}}), "error"),
        (sse(START, {"type": "message_stop"}), None),
        (sse(CHUNK), "cut"),
        (sse(CHUNK, LAST_CHUNK), None),
        (sse(CHUNK) + "data: [DONE]\n\n", None),
        (sse(CHUNK, {"choices": [{"finish_reason": "error"}]}), "error"),
        (sse({"type": "response.created", "response": {"status": "in_progress"}}), "cut"),
        (sse({"type": "response.failed", "response": {"status": "failed"}}), "error"),
        (sse({"type": "response.incomplete", "response": {"status": "incomplete"}}), None),
        (sse({"candidates": [{}], "usageMetadata": {"promptTokenCount": 9}}), "cut"),
        (sse({"candidates": [{"finishReason": "STOP"}]}), None),
        (aws_frame("messageStart", {"role": "assistant"}), "cut"),
        (aws_frame("messageStop", {"stopReason": "end_turn"}), None),
        ('{"model": "gpt-5", "choi', "cut"),
        ("<!doctype html><p>Please log in", "web_page"),
    ],
)
def test_how_a_response_ended(body, failure):
    assert read_response(body).failure == failure


@pytest.mark.parametrize("ending", [[], [{"type": "error", "error": {}}]])
def test_streams_that_break_after_their_usage_failed_and_saved_nothing(tmp_path, capsys, ending):
    lines = [
        {"time": iso(n), "request": ask(), "response": sse(START, *ending)} for n in range(100)
    ]
    log = write(tmp_path / "log", lines)

    totals = analyze(log).to_json()["totals"]

    assert totals["failed_requests"] == totals["verdicts"]["failed"] == 100
    assert totals["cost_usd"] == totals["uncached_cost_usd"] == pytest.approx(0.0909)
    assert main(["report", str(log), "--max-lost", "5"]) == 1
    assert "Every request failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("response", "verdict"),
    [
        (sse(CHUNK, LAST_CHUNK), "unjudged"),
        ("<html>", "failed"),
        ("", "unjudged"),
        (None, "unjudged"),
    ],
)
def test_a_200_with_no_usage_reads_nothing(report, response, verdict):
    body = {"model": "gpt-5", "messages": [{"role": "user", "content": MANUAL}]}

    found = report(
        [{"time": iso(n), "status": 200, "request": body, "response": response} for n in range(3)]
    )

    assert verdicts(found) == [verdict] * 3
    assert (found["totals"]["cache_read_input_tokens"], found["totals"]["cost_usd"]) == (0, 0)


def test_without_usage_a_timestamp_is_still_a_miss_that_fails_the_gate(tmp_path):
    def line(n):
        messages = [{"role": "system", "content": f"Now: 09:00:0{n}\n{MANUAL}"}]
        body = {"model": "gpt-5", "messages": [*messages, {"role": "user", "content": "Hi"}]}
        return {"time": iso(n), "request": body, "response": sse(CHUNK, LAST_CHUNK)}

    found = analyze(write(tmp_path / "log", map(line, range(4))))

    assert [each.verdict for each in found.diagnoses] == ["unjudged", "miss", "miss", "miss"]
    assert 60 < found.lost_percent < 75


def test_only_a_log_of_requests_alone_is_judged_by_prediction(report, tmp_path, capsys):
    lines = [{"time": iso(n), "request": ask()} for n in range(2)]
    alone = report(lines)
    main(["report", str(tmp_path / "0")])
    written = {"input_tokens": 3, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 3000}
    mixed = report([lines[0] | {"response": {"usage": written}}, lines[1]])

    assert (verdicts(alone), alone["totals"]["predicted_requests"]) == (["new", "hit"], 2)
    assert "This is an estimate and no bill" in capsys.readouterr().out
    assert (verdicts(mixed), mixed["unjudged"]) == (["new", "unjudged"], {"no_response": 1})
    assert mixed["totals"]["cache_read_input_tokens"] == 0
    assert mixed["requests"][1]["predicted"]["cache_read_input_tokens"] == 3000


def session(name, calls, times_s, **options):
    turns = enumerate(zip(times_s, calls, strict=True))
    return [line for n, turn in turns for line in writers.WRITERS[name](n, *turn, **options)]


@pytest.mark.parametrize("name", ["codex", "claude_code", "pi", "opencode", "langfuse"])
@pytest.mark.parametrize(
    ("tokens", "verdict", "cause"), [(120_700, "miss", "expired"), (20_000, "unjudged", None)]
)
def test_a_shorter_prompt_after_a_pause(report, name, tokens, verdict, cause):
    found = report(session(name, [(3, 0, 121_000, 9), (3, 0, tokens, 9)], [0, 7200]))

    assert (verdicts(found)[1], causes(found)[1]) == (verdict, cause)
    assert found["totals"]["lost_tokens"] == (tokens if cause else 0)


def test_a_compaction_that_the_log_records_is_new(report):
    lines = session("codex", [(3, 0, 121_000, 9), (3, 0, 20_000, 9)], [0, 60])
    lines.insert(6, codex_line(50, "compacted"))

    assert verdicts(report(lines)) == ["new", "new"]


@pytest.mark.parametrize("first", ["low", None])
@pytest.mark.parametrize("pause_s", [60, 7200])
@pytest.mark.parametrize("new_file", [False, True])
def test_codex_resumes_with_another_effort(report, first, pause_s, new_file):
    before = writers.codex(0, 0, (3, 0, 9000, 9), effort=first)
    after = [before[0], *writers.codex(1, pause_s, (3, 0, 9500, 9), effort="high")]

    (finding,) = (report(before, after) if new_file else report(before + after))["findings"]

    assert (finding["cause"], finding["path"]) == ("settings_changed", "reasoning.effort")
    assert finding["avoidable"]


def test_codex_states_its_tier_apart_from_its_usage(report):
    def turn(n, tier=None):
        lines = writers.codex(n, 30 * n, (500, 0, 0, 10))
        settings = {"service_tier": tier}
        event = codex_line(
            30 * n, "event_msg", type="thread_settings_applied", thread_settings=settings
        )
        return [event, *lines] if tier else lines

    found = report([*turn(0), *turn(1, "priority"), *turn(2), *turn(3, "default")])

    costs = [each["cost_usd"] for each in found["requests"]]
    assert costs == pytest.approx([costs[0] * multiple for multiple in (1, 2, 2, 1)])


def export(*days):
    def bucket(day, tokens):
        row = {"model": MODEL, "uncached_input_tokens": tokens, "cache_read_input_tokens": 0}
        period = {"starting_at": iso(86_400 * day), "ending_at": iso(86_400 * (day + 1))}
        return period | {"results": [row | {"output_tokens": 0}]}

    return [{"data": [bucket(*each) for each in days]}]


@pytest.mark.parametrize(
    ("first", "second", "usd"),
    [
        ([(0, 9_550_000)], [(0, 4_800_000)], 43.05),
        ([(0, 10**6), (1, 10**6)], [(0, 2 * 10**6), (1, 3 * 10**6)], 21),
        ([(0, 10**6)], [(0, 10**6)], 3),
        ([(0, 10**6), (1, 10**6)], [(0, 10**6), (1, 2 * 10**6)], 9),
        ([(0, 10**6), (1, 10**6)], [(1, 2 * 10**6), (2, 10**6)], 12),
    ],
    ids=["two", "two over two days", "a copy", "a later download", "the next download"],
)
def test_exports_of_two_organisations_add_up_and_of_one_do_not(report, first, second, usd):
    found = report(export(*first), export(*second))

    assert found["totals"]["cost_usd"] == pytest.approx(usd)
    assert [each["kind"] for each in found["notes"]].count("sums_of_one_period") == (usd > 20)


def stream_json(calls, side=None):
    lines = [{"type": "system", "subtype": "init", "session_id": "s"}]
    for n, call in enumerate(calls):
        message = {
            "id": f"msg_s{n:020}",
            "model": MODEL,
            "usage": writers.claude_usage((*call[:3], 1)),
        }
        lines += [{"type": "assistant", "session_id": "s", "message": message}]
        lines += [{"type": "user", "session_id": "s", "message": {}}]
    names = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens", "outputTokens")
    sums = {MODEL: dict(zip(names, map(sum, zip(*calls, strict=True)), strict=True))}
    sums |= {"claude-haiku-4-5": dict(zip(names, side, strict=True))} if side else {}
    return [*lines, {"type": "result", "session_id": "s", "modelUsage": sums}]


CALLS = [(3, 0, 5000, 40), *((3, 5000 + 100 * n, 100, 50) for n in range(4))]


def test_stream_json_has_side_calls_only_in_its_sums(report):
    plain, with_side = report(stream_json(CALLS)), report(stream_json(CALLS, (2000, 0, 0, 100)))

    assert (verdicts(plain), plain["totals"]["output_tokens"]) == (["new"] + ["hit"] * 4, 240)
    assert with_side["totals"]["cost_usd"] - plain["totals"]["cost_usd"] == pytest.approx(0.0025)
    assert with_side["unjudged"] == {"sum": 1}


@pytest.mark.parametrize(
    ("output", "ids"), [("transcript", True), ("transcript", False), ("stream", True)]
)
def test_an_agents_log_and_the_state_folder_of_its_run_count_once(
    tmp_path, capsys, monkeypatch, output, ids
):
    monkeypatch.setattr("time.time", lambda: START_S + 100.0)
    with closing(Monitor(tmp_path / "state", "proxy")) as monitor:
        for n, call in enumerate(CALLS):
            answer = {
                "id": f"msg_s{n:020}" * ids,
                "model": MODEL,
                "usage": writers.claude_usage(call),
            }
            monitor.observe(exchange_from_record({"time": iso(10 * n + 1), "response": answer}))
    lines = session("claude_code", CALLS, range(0, 50, 10))
    log = write(
        tmp_path / "log", lines if output == "transcript" else stream_json(CALLS, (9, 0, 0, 9))
    )

    both = analyze([log, tmp_path / "state"]).to_json()["totals"]

    assert both == analyze(tmp_path / "state").to_json()["totals"]
    assert both["requests"] == 5
    assert main(["simulate", str(log), str(tmp_path / "state"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["requests"] == 5


def test_a_short_row_of_a_table_loses_no_other(tmp_path):
    header = (
        "usage_date_utc,model_version,usage_input_tokens_no_cache,usage_input_tokens_cache_read"
    )
    rows = [f"2026-06-01,{MODEL},10,0", "2026-06-02", f"2026-06-03,{MODEL},20,0"]
    (tmp_path / "log.csv").write_text("\n".join([header, *rows]))

    found = analyze(tmp_path / "log.csv")

    assert (found.summary.totals.uncached_tokens, [p.line for p in found.problems]) == (30, [3])


@pytest.mark.parametrize(
    "tool",
    [
        lambda v: {"name": "t", "parametersJsonSchema": {"secret_key": v}},
        lambda v: {"name": "t", "input_examples": [{"secret_key": v}]},
        lambda v: {"name": "t", "input_examples": [{"text": {"secret_key": v}}]},
        lambda v: {"type": "mcp", "headers": {"secret_key": v}},
        lambda v: {"name": "t", "secret_key": v},
    ],
)
def test_no_excerpts_shows_none_of_the_users_keys(tmp_path, capsys, tool):
    turns = [{"role": role, "content": words(50, role)} for role in ("user", "assistant", "user")]
    bodies = [ask(tools=[tool(value)], messages=turns) for value in ("a", "b")]
    log = write(tmp_path / "log", [{"request": body} for body in bodies])
    pair = [str(write(tmp_path / f"{n}.json", [body])) for n, body in enumerate(bodies)]
    files = ["--html", str(tmp_path / "r.html"), "--csv", str(tmp_path / "r.csv")]

    for command in (["report", str(log), *files], ["diff", *pair]):
        for options in ([], ["--json"]):
            main([*command, *options, "--no-excerpts"])

    shown = capsys.readouterr().out + "".join(f.read_text() for f in tmp_path.glob("r.*"))
    assert shown.count("tools_changed") >= 6
    assert "secret_key" not in shown


@pytest.mark.parametrize(
    ("start", "filler", "megabytes"),
    [
        (b"usage_date_utc,model_version\n", b",", 2000),
        (b"usage_date_utc,model_version\n", b'"\n",', 100),
        (b'{"request": {"messages": [', b"{},", 100),
        (b'{"request": {"messages": [', b"{},", 50),
        (b'{"request": {"system": "', b"a", 100),
        (b"[{}, ", b"[],", 100),
    ],
)
def test_a_huge_line_is_refused_in_little_memory(tmp_path, start, filler, megabytes):
    # Members of a gzip file join up.
    member = gzip.compress(filler * (10**6 // len(filler)))
    (tmp_path / "log.gz").write_bytes(gzip.compress(start) + member * megabytes)

    done = subprocess.run(
        [sys.executable, "-m", "warmfront", "report", tmp_path / "log.gz"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (1500 * 10**6,) * 2),
    )

    assert (done.returncode, "MemoryError" in done.stderr) == (2, False)
    assert "than" in done.stderr


def test_a_line_that_is_too_long_loses_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("warmfront.logs.scanning.MAX_LINE_BYTES", 1000)
    short = {"time": iso(0), "response": {"model": MODEL, "usage": USAGE}}

    found = analyze(write(tmp_path / "log", [{"request": ask()}, short]))

    assert ([d.line for d in found.diagnoses], [p.line for p in found.problems]) == ([2], [1])


def test_a_batch_row_of_litellm_is_a_sum_at_half_price(report):
    (row,) = writers.litellm(0, 0, (10**6, 0, 0, 0))

    totals = report([row | {"call_type": "aretrieve_batch"}])["totals"]

    assert (totals["cost_usd"], totals["requests"]) == (1.5, None)


@pytest.mark.parametrize("sum_beside", [0, 20_000])
def test_langchains_writes_in_langfuse(report, sum_beside):
    row = writers.langfuse(0, 0, (0, 0, 0, 2))[0]
    row["usageDetails"] = {
        "input": 0,
        "input_cache_creation": sum_beside,
        "input_ephemeral_1h_input_tokens": 20_000,
    }

    assert report([row])["totals"]["cost_usd"] == pytest.approx(0.12)


def test_small_faults_of_formats(report):
    patched = [*writers.gemini_cli(0, 0, (9, 0, 0, 9)), {"$patch": {"updates": []}}]
    (counted,) = export((0, 10))
    counted["data"][0]["results"] = [
        counted["data"][0]["results"][0] | {"requests": 7, "product": p} for p in "ab"
    ]
    (vertex,) = writers.opencode(0, 0, (10**5, 0, 0, 2))
    vertex["messages"][0]["info"] |= {"providerID": "google-vertex", "modelID": f"{MODEL}@default"}

    assert report(patched)["problems"] == []
    assert report([counted])["totals"]["requests"] == 14
    assert report([vertex])["totals"]["input_cost_usd"] == pytest.approx(0.3)


@pytest.mark.parametrize("model", [MODEL, "gpt-5"])
@pytest.mark.parametrize(
    "term", [{"service_tier": "warp"}, {"speed": "warp"}, {"inference_geo": "warp"}]
)
def test_a_term_of_sale_that_is_not_known_gets_no_price(report, model, term):
    found = report([{"response": {"model": model, "usage": USAGE | term}}])

    assert found["totals"]["cost_usd"] is None
    assert "warp" in next(iter(found["unpriced"]))


@pytest.mark.parametrize(("model", "noted"), [("gpt-5.6-sol", True), ("gpt-5", False)])
def test_writes_that_a_log_leaves_out_are_noted_where_they_cost(report, model, noted):
    lines = session("opencode", [(40_000, 0, 0, 9), (3000, 39_997, 0, 9)], [0, 30])
    for line in lines:
        line["messages"][0]["info"] |= {"providerID": "openai", "modelID": model}

    found = report(lines)

    assert [each["kind"] for each in found["notes"]] == ["writes_not_logged"] * noted
    assert verdicts(found) == ["new", "hit"]


def test_the_ai_sdks_cache_counts(report):
    values = {"gen_ai.request.model": MODEL, "gen_ai.usage.input_tokens": 9000}
    old = values | {"ai.usage.cachedInputTokens": 5000}
    details = {"cacheReadTokens": 5000, "cacheWriteTokens": 3000}
    new = values | {f"ai.usage.inputTokenDetails.{name}": n for name, n in details.items()}

    totals = report([span("a", 0, old), span("b", 1, new)])["totals"]

    assert (totals["cache_read_input_tokens"], totals["cache_creation_input_tokens"]) == (
        10_000,
        3000,
    )


def numbered(system, question):
    turns = enumerate([("system", system), ("user", question)])
    return {
        f"gen_ai.prompt.{n}.{k}": v
        for n, (role, text) in turns
        for k, v in (("role", role), ("content", text))
    }


def in_parts(system, question):
    messages = [{"role": "user", "parts": [{"type": "text", "content": question}]}]
    return {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": system}]),
        "gen_ai.input.messages": json.dumps(messages),
    }


@pytest.mark.parametrize("content", [numbered, in_parts])
@pytest.mark.parametrize("model", [MODEL, "gpt-5"])
@pytest.mark.parametrize("stamped", [False, True])
def test_the_prompts_that_spans_hold(report, content, model, stamped):
    def call(n):
        read = 0 if stamped or not n else 3000 if model == MODEL else 2944
        values = content(f"Now: 09:00:0{n * stamped}\n{MANUAL}", words(20, n))
        values |= {"gen_ai.request.model": model, "gen_ai.usage.input_tokens": 3020}
        values["gen_ai.usage.cache_read.input_tokens"] = read
        values["gen_ai.usage.cache_creation.input_tokens"] = (3000 - read) * (model == MODEL)
        return span("a", 10 * n, values, trace=f"t{n}")

    found = report(list(map(call, range(3))))

    assert verdicts(found) == ["new", *["miss" if stamped else "hit"] * 2]
    assert [each["pattern"] for each in found["findings"]] == ["timestamp"] * stamped


def test_spans_do_not_show_that_a_marker_is_missing(report):
    usage = {"gen_ai.usage.input_tokens": 3020, "gen_ai.usage.cache_read.input_tokens": 0}
    values = usage | {"gen_ai.request.model": MODEL}

    found = report(
        [span("a", n, values | numbered(MANUAL, str(n)), trace=str(n)) for n in range(2)]
    )

    assert (found["findings"], found["unjudged"]) == ([], {"no_markers": 1})


def test_opencode_2_and_the_copies_in_its_older_tables(tmp_path):
    with closing(sqlite3.connect(tmp_path / "opencode.db")) as db, db:
        db.executescript(
            """CREATE TABLE message (id, session_id, data);
            CREATE TABLE part (id, message_id, data);
            CREATE TABLE session_v2 (id, directory); INSERT INTO session_v2 VALUES ('s', '/shop');
            CREATE TABLE session_message (id, session_id, type, seq, time_created, data)"""
        )
        for n, call in enumerate(CALLS[:2]):
            info = writers.opencode(n, 30 * n, call)[0]["messages"][0]["info"]
            model = {"id": MODEL, "providerID": "anthropic"}
            data = json.dumps({"model": model, "tokens": info["tokens"], "time": info["time"]})
            db.execute(
                "INSERT INTO session_message VALUES (?1, 's', 'assistant', ?1, 0, ?2)", (n, data)
            )
            if not n:
                db.execute("INSERT INTO message VALUES (0, 's', ?)", (json.dumps(info),))

    found = analyze(tmp_path / "opencode.db")

    assert [(each.verdict, each.model) for each in found.diagnoses] == [
        ("new", MODEL),
        ("hit", MODEL),
    ]
    assert (found.diagnoses[1].project, found.problems) == ("/shop", [])


POINT, TEXT = {"cachePoint": {"type": "default"}}, {"text": MANUAL}


@pytest.mark.parametrize(
    ("model", "content", "tools", "refused"),
    [
        (MODEL, [TEXT, {"document": {"format": "txt"}}, POINT], [], True),
        (MODEL, [TEXT, {"document": {"format": "pdf"}}, POINT], [], False),
        (MODEL, [{"document": {"format": "txt"}}, TEXT, POINT], [], False),
        ("nova-pro-v1:0", [TEXT], [{"toolSpec": {"description": MANUAL}}, POINT], True),
        (MODEL, [TEXT], [{"toolSpec": {"description": MANUAL}}, POINT], False),
    ],
)
def test_check_knows_where_bedrock_refuses_a_point(
    tmp_path, capsys, model, content, tools, refused
):
    body = {"modelId": model, "messages": [{"role": "user", "content": content}]}
    file = write(tmp_path / "request", [body | {"toolConfig": {"tools": tools}}])

    assert main(["check", str(file)]) == refused
    assert ("rejected" in capsys.readouterr().out) == refused
