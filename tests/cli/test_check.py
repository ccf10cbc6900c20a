import json

import pytest

from tests.logs.samples import HANDBOOK, MARKER, request, response
from warmfront.cli import main

STAMP = "It is 2026-06-01 09:00:05. "
HEADER = "x-anthropic-billing-header: cc_version=2; cch=1;\n"


@pytest.fixture
def check(tmp_path, capsys):
    def check(body, *options):
        (tmp_path / "a.json").write_text(json.dumps(body))
        return main(["check", str(tmp_path / "a.json"), *options]), capsys.readouterr().out

    return check


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        (request(), []),
        (request(question=STAMP) | {"cache_control": MARKER}, []),
        (request(f"Returns made after 2024-03-01 close at 17:00 on Friday. {HANDBOOK}"), []),
        (request(STAMP + HANDBOOK), ["volatile"]),
        (request(f"Today is June 1, 2026. {HANDBOOK}"), ["volatile"]),
        (request(f"{HANDBOOK} Session ID: a81f03"), ["volatile"]),
        (request(model="claude-opus-4-6"), ["below_minimum"]),
        (request() | {"system": HANDBOOK}, ["no_marker"]),
        (request() | {"system": request()["system"] * 5}, ["rejected"]),
        (request(HEADER + HANDBOOK), ["system_prompt_dropped"]),
        ({"model": "gpt-5", "instructions": HANDBOOK, "input": STAMP}, []),
        ({"model": "gpt-5", "instructions": STAMP + HANDBOOK, "input": "Hi"}, ["volatile"]),
    ],
)
def test_a_fault_is_named_and_is_exit_1(check, body, kinds):
    status, out = check(body, "--json")

    assert [fault["kind"] for fault in json.loads(out)["faults"]] == kinds
    assert status == check(body)[0] == len(kinds)


def test_a_bill_corrects_the_sizes(check):
    line = {"request": request(), "response": response(uncached=9, written=2500)}
    system, question = json.loads(check(line, "--json")[1])["blocks"]

    assert (system["path"], system["tokens"], system["marker_ttl_s"]) == ("system.0", 2500, 300)
    assert question["marker_ttl_s"] is None


def test_volatile_text_is_quoted_unless_that_is_turned_off(check):
    body = request(STAMP + HANDBOOK)

    assert STAMP in check(body)[1]
    assert (
        "09:00" not in check(body, "--no-excerpts")[1] + check(body, "--no-excerpts", "--json")[1]
    )


def test_what_is_no_request_is_exit_2(check):
    assert check({"model": "claude-opus-5"})[0] == 2


def test_a_model_that_is_not_known_gets_no_all_clear(check):
    assert "No faults" in check(request())[1]

    status, out = check(request(), "--model", "claude-sonet-4-6")

    assert (status, "No faults" in out) == (0, False)
    assert "claude-sonet-4-6 is not known" in out
    assert check(request(), "--model", "claude-opus-4-6")[0] == 1


def test_several_files_and_logs_give_each_fault_once(tmp_path, capsys):
    bodies = [request(), *(request(f"It is 2026-06-01 09:00:0{n}. {HANDBOOK}") for n in range(3))]
    (one := tmp_path / "one.json").write_text(json.dumps(request(), indent=2))
    (log := tmp_path / "log.jsonl").write_text(
        "\n".join(json.dumps({"request": b}) for b in bodies)
    )

    assert main(["check", str(one), str(one)]) == 0
    assert main(["check", str(one), str(log)]) == 1
    out = capsys.readouterr().out
    assert "5 requests, 3 with faults" in out
    assert (out.count("volatile"), f"3 requests, first {log}:2" in out) == (1, True)

    main(["check", str(log), "--json"])
    checked = json.loads(capsys.readouterr().out)["requests"]
    assert [(each["line"], len(each["faults"])) for each in checked] == [
        (1, 0),
        (2, 1),
        (3, 1),
        (4, 1),
    ]


def test_a_log_without_bodies_is_exit_2(tmp_path):
    (log := tmp_path / "log.jsonl").write_text(f"{json.dumps({'response': response()})}\n" * 2)

    assert main(["check", str(log)]) == 2
