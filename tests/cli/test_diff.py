import io
import json
import sys
from pathlib import Path

import pytest

import warmfront
from tests.diagnosis.traffic import MARKER, Chat, assistant, request, text, user, words
from tests.diagnosis.wires import WIRES
from warmfront.cli import main

SYSTEM = words(2500, "system")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(first, second, *options):
        for name, value in (("a.json", first), ("b.json", second)):
            Path(name).write_text(value if isinstance(value, str) else json.dumps(value, indent=2))
        return main(["diff", "a.json", "b.json", *options]), *capsys.readouterr()

    return run


def test_a_request_that_only_appends(run):
    status, out, _ = run(Chat("a").body(), Chat("a").talk().body())

    assert status == 0
    assert "Lost      nothing" in out


def test_a_change_after_the_last_marker_is_shown_and_is_no_break(run):
    status, out, _ = run(request(SYSTEM, user("One?")), request(SYSTEM, user("Two?")), "--json")

    result = json.loads(out)
    assert (status, result["miss"]) == (0, None)
    assert (result["change"]["path"], result["change"]["offset"]) == (
        "messages.0.content.0.text",
        0,
    )


def test_a_break(run):
    status, out, _ = run(*(request(f"Run 1000{n} {SYSTEM}", user("Hi")) for n in (1, 2)))

    assert status == 1
    assert "system_changed (id) at system.0.text, character 8" in out
    assert "- Run 10001 " in out
    assert "+ Run 10002 " in out
    assert "Move the per-request id" in out


def test_an_excerpt_stays_on_its_line_and_shows_control_characters(run):
    out = run(*(request(f"{n}\x1b[2J{chr(10) * 40}{SYSTEM}", user("Hi")) for n in "ab"))[1]

    assert "- a\\x1b[2J\\n\\n" in out
    assert len(out.splitlines()) == 7


@pytest.mark.parametrize("wire", WIRES)
def test_unlike_requests_are_still_compared(wire):
    first, second = (WIRES[wire]().record(Chat(n, words(2500, n)).body()) for n in "ab")

    comparison = warmfront.diff(first, second)

    assert comparison.miss.cause == comparison.change.cause == "system_changed"


def test_a_bill_corrects_the_estimates():
    first = request(SYSTEM, user("Hi"))
    usage = {"input_tokens": 4, "cache_creation_input_tokens": 3300}

    comparison = warmfront.diff(
        {"request": first, "response": {"usage": usage}}, request(f"{SYSTEM} ", user("Hi"))
    )

    assert comparison.first.written_tokens == 3300
    assert comparison.miss.lost_tokens == pytest.approx(3300, abs=5)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (request([text(SYSTEM)], user("a")), request([text(SYSTEM)], user("b")), "no_marker"),
        (request(words(500, 0), user("a")), request(words(500, 0), user("b")), "below_minimum"),
        (
            request(SYSTEM, user(words(99, 0)), cache_control=MARKER),
            request(SYSTEM, user(words(99, 0)), assistant(*"x" * 25), cache_control=MARKER),
            "out_of_lookback",
        ),
    ],
)
def test_a_loss_that_is_no_change(run, first, second, cause):
    status, out, _ = run(first, second, "--json")

    assert (status, json.loads(out)["miss"]["cause"]) == (1, cause)


def test_markers_that_the_api_would_reject(run):
    first = request(SYSTEM, user("a"))

    status, out, _ = run(first, request(SYSTEM, user(*(text(n, MARKER) for n in "abcd"))))

    assert status == 1
    assert "B: A maximum of 4 blocks with cache_control may be provided. Found 5." in out


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("", "b.json: it is empty"),
        ("{}\n{}\n", "Give a file that holds one request"),
        ("[]", "b.json: not a JSON object"),
        ({"model": "m"}, "the second request cannot be read: messages: Field required"),
        ({"request": None, "response": {"usage": {"input_tokens": 1}}}, "has no body"),
    ],
)
def test_what_is_no_request_is_exit_2(run, second, cause):
    status, out, err = run(request(SYSTEM, user("a")), second)

    assert (status, out) == (2, "")
    assert cause in err


def test_one_request_may_come_from_standard_input(tmp_path, monkeypatch):
    data = json.dumps(request(SYSTEM, user("a"))).encode()
    (tmp_path / "a.json").write_bytes(b"\xef\xbb\xbf" + data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))

    assert main(["diff", str(tmp_path / "a.json"), "-"]) == 0
