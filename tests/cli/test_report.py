import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import warmfront
from tests.logs.samples import HANDBOOK, at, jsonl, request, response, write
from warmfront.cli import main
from warmfront.report.terminal.progress import progress_bar
from warmfront.report.terminal.text import json_text

EXAMPLE = Path(__file__).parents[2] / "examples" / "day.jsonl.gz"
HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold red]:smile:\r"


def questions(*systems, model="claude-sonnet-4-6"):
    """A call for each system prompt, billed as a cache would."""
    counts = [(21, 220), (17, 300), (20, 300)]
    return [
        {
            "time": at(10 * n),
            "request": request(system, f"Question {n}?", model),
            "response": response(
                uncached,
                *((0, 2895) if system in systems[:n] else (2895, 0)),
                output,
                model,
            ),
        }
        for n, (system, (uncached, output)) in enumerate(zip(systems, counts, strict=False))
    ]


HEALTHY = questions(HANDBOOK, HANDBOOK, HANDBOOK)
STAMPED = questions(*(f"It is 09:00:0{n}. {HANDBOOK}" for n in range(3)))


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(records, *options):
        write(Path("log.jsonl"), records)
        status = main(["report", "log.jsonl", *options])
        return status, *capsys.readouterr()

    return run


def test_three_calls_save_51_percent(run):
    status, out, err = run(HEALTHY, "--all")

    assert (status, err) == (0, "")
    assert out.splitlines()[2:5] == [
        "Cost       $0.0128 for input, and $0.0123 for output.",
        "Wasted     No misses: nothing reusable was lost.",
        "Change     These requests show nothing to change.",
    ]
    assert "Caching    saves 51%" in out
    assert "5,790 read from the cache (66.2% of the input)" in out
    assert "read 2.00 times on average. Writing pays from 0.28 reads." in out
    assert "predicted the cache read in 3 of 3 bills" in out


def test_json_totals(run):
    totals = json.loads(run(HEALTHY, "--json")[1])["totals"]

    expected = {
        "requests": 3,
        "input_tokens": 58,
        "cache_read_input_tokens": 5790,
        "cache_creation_input_tokens": 2895,
        "output_tokens": 820,
        "cost_usd": (58 * 3 + 2895 * 3.75 + 5790 * 0.3 + 820 * 15) / 1e6,
        "uncached_cost_usd": (8743 * 3 + 820 * 15) / 1e6,
        "lost_usd": 0,
        "read_ratio": 5790 / 5848,
        "write_amortization": 2,
    }
    assert {name: totals[name] for name in expected} == pytest.approx(expected)


def test_json_findings_and_requests(run):
    report = json.loads(run(STAMPED, "--json")[1])

    (finding,), (first, second, _) = report["findings"], report["requests"]
    place = {"cause": "system_changed", "path": "system.0.text", "pattern": "timestamp"}
    assert finding.items() >= (place | {"requests": 2, "lost_usd": 0.0199755}).items()
    assert (first["miss"], second["file"], second["line"]) == (None, "log.jsonl", 2)
    assert second["predicted"] == {"cache_read_input_tokens": 0, "estimated": False}
    assert second["miss"].items() >= (place | {"offset": 13, "lost_tokens": 2895}).items()
    assert [note["kind"] for note in report["notes"]] == ["writes_never_read"]
    assert report == warmfront.analyze("log.jsonl").to_json()


def test_the_docs_name_every_json_field_cause_and_pattern(run):
    docs = EXAMPLE.parents[1] / "docs/reference"
    report = json.loads(run(STAMPED, "--json")[1])
    last = report["requests"][-1]
    parts = (report, report["totals"], report["findings"][0], last, last["miss"])

    for page, names in (
        ("report.md", [name for part in parts for name in part]),
        ("causes.md", [*warmfront.Cause, *warmfront.Pattern]),
    ):
        text = (docs / page).read_text(encoding="utf-8")
        assert [name for name in names if f"`{name}`" not in text] == []


def test_a_finding_in_the_terminal(run):
    out = run(STAMPED)[1]

    assert "$0.0200  system_changed (timestamp) at system.0.text, 2 requests" in out
    assert "- It is 09:00:00. Answer" in out
    assert "+ It is 09:00:01. Answer" in out
    assert "log.jsonl:2, character 13" in out
    assert "Caching    costs 25% extra" in out


def test_too_few_reads_for_the_writes(run):
    records = [{"response": response(written=10_000)}, {"response": response(read=2000)}]

    assert "read 0.20 times on average, and writing pays only from 0.28" in " ".join(
        run(records)[1].split()
    )


def test_a_cache_that_is_never_used(run):
    assert "nothing was read or written in 2" in run([{"response": response(3000)}] * 2)[1]
    assert "Note" not in run([{"response": response(300)}] * 2)[1]


@pytest.mark.parametrize(("limit", "status"), [("61.1", 0), ("61%", 1), ("0", 1)])
def test_max_lost_is_a_gate(run, limit, status):
    outcome = run(STAMPED, "--max-lost", limit, "--json")

    assert outcome[0] == status
    assert json.loads(outcome[1])["totals"]["lost_percent"] == pytest.approx(61, abs=0.05)
    assert ("over the limit" in outcome[2]) == bool(status)


def test_a_healthy_log_passes_the_strictest_gate(run):
    assert run(HEALTHY, "--max-lost", "0")[0] == 0


@pytest.mark.parametrize("limit", ["-1", "101", "nan", "some"])
def test_a_limit_that_is_no_percentage(run, limit):
    with pytest.raises(SystemExit, match="2"):
        run(HEALTHY, f"--max-lost={limit}")


def test_an_unknown_model_is_never_free_until_it_is_given_a_price(run):
    records = questions(*(f"It is 09:00:0{n}. {HANDBOOK}" for n in range(3)), model="own")
    Path("own.toml").write_text("[prices.own]\ninput = 1\nread = 0\nwrite = 1\noutput = 0\n")

    status, out, _ = run(records, "--json", "--max-lost", "10")
    priced = json.loads(run(records, "--json", "--models", "own.toml")[1])

    report = json.loads(out)
    assert (status, report["unpriced"]) == (1, {"own": 3})
    assert (report["totals"]["cost_usd"], report["totals"]["lost_tokens"]) == (None, 5790)
    assert priced["totals"]["lost_usd"] == pytest.approx(5790 / 1e6)
    assert "unpriced models: own" in run(records)[1]


def test_requests_alone_get_predictions(run):
    report = json.loads(run([{"request": each["request"]} for each in HEALTHY], "--json")[1])

    predicted = report["requests"][1]["predicted"]
    assert predicted == {
        "cache_read_input_tokens": pytest.approx(2895, rel=0.05),
        "estimated": True,
    }
    assert report["totals"]["unbilled_requests"] == 3


@pytest.mark.parametrize(("options", "misses"), [([], 1), (["--separate"], 0)])
def test_files_share_a_cache_unless_separate(tmp_path, capsys, options, misses):
    write(tmp_path / "new.jsonl", STAMPED[1:2])
    write(tmp_path / "old.jsonl", STAMPED[:1])

    assert main(["report", str(tmp_path), "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["totals"]["missed_requests"] == misses


def test_bad_lines_are_named_and_the_rest_is_read(run):
    status, out, err = run([HEALTHY[0], 7, {"request": {"messages": 7}}, HEALTHY[1]])

    assert (status, out.split(",")[0]) == (0, "2 requests in log.jsonl")
    assert err.splitlines() == [
        "warmfront: log.jsonl:2: not a JSON object",
        "warmfront: log.jsonl:3: the request is no prompt: messages: Input should be a valid list",
    ]


@pytest.mark.parametrize(
    ("records", "options", "cause"),
    [
        ([], [], "it is empty"),
        ([{"request": {"messages": 7}}], [], "the request is no prompt"),
        (HEALTHY, ["absent.jsonl"], "no such file"),
        (HEALTHY, ["--html", "log.jsonl"], "is not an .html file"),
    ],
)
def test_unusable_input_is_exit_2(run, records, options, cause):
    status, out, err = run(records, *options)

    assert (status, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_logs_text_is_shown_and_never_obeyed(run, options):
    records = questions(f"a{HOSTILE}{HANDBOOK}", f"b{HOSTILE}{HANDBOOK}", model=HOSTILE)

    _, out, err = run([*records, records[0] | {"time": HOSTILE}], *options)

    assert "[bold red]:smile:" in out
    assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(("columns", "rows"), [(80, 24), (120, 30), (60, 40)])
def test_the_report_fits_the_screen(capsys, monkeypatch, columns, rows):
    monkeypatch.chdir(EXAMPLE.parent)
    for name, value in {"TTY_COMPATIBLE": 1, "TERM": "xterm", "NO_COLOR": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", str(rows))

    assert main(["report", EXAMPLE.name]) == 0

    lines = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out).splitlines()
    assert len(lines) < rows
    assert max(map(len, lines)) <= columns
    assert "system_changed (timestamp)" in "".join(lines)


def test_progress_shows_only_on_a_slow_read_in_a_terminal(monkeypatch):
    terminal, now_s = io.StringIO(), 0
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")

    with progress_bar(lambda: now_s) as progress:
        progress("Diagnosing", 1, 5000)
        assert terminal.getvalue() == ""
        now_s = 1
        progress("Diagnosing", 2500, 5000)
        assert "2,500 requests" in terminal.getvalue()


def test_a_process_reads_standard_input_and_imports_no_inference_library():
    command = [sys.executable, "-X", "importtime", "-m", "warmfront"]

    done = subprocess.run(
        [*command, "report", "-"], input=jsonl(HEALTHY).encode(), capture_output=True
    )
    helped = subprocess.run([*command, "--help"], capture_output=True)

    assert (done.returncode, helped.returncode) == (0, 0)
    assert b"3 requests in standard input" in done.stdout
    imported = {line.split()[-1] for line in (done.stderr + helped.stderr).decode().splitlines()}
    assert "warmfront.report.analysis" in imported
    assert not imported & {"openvino", "llama_cpp", "numpy", "tokenizers", "warmfront.engine"}


def test_the_python_api(tmp_path):
    report = warmfront.analyze([write(tmp_path / "log.jsonl", STAMPED)])

    assert report.summary.findings[0].cause is warmfront.Cause.SYSTEM_CHANGED
    assert [each.miss and each.miss.lost_tokens for each in report.diagnoses] == [None, 2895, 2895]
    assert all(getattr(warmfront, name) for name in warmfront.__all__)
    with pytest.raises(warmfront.InputError, match="no such file"):
        warmfront.analyze(tmp_path / "absent")


@pytest.mark.parametrize("indent", [False, True])
@pytest.mark.parametrize("value", ["plain", "caf\u00e9", "half a pair: \ud800", 2**70])
def test_any_value_prints_as_ascii_json(value, indent):
    text = json_text({"before": value}, indent=indent)

    assert text.isascii()
    assert json.loads(text) == {"before": value}


def test_it_names_the_file_that_it_wrote_and_the_period_that_a_log_covers(tmp_path, capsys):
    log, page = (
        str(Path(__file__).parents[2] / "examples/claude-code.jsonl.gz"),
        tmp_path / "a.html",
    )

    assert main(["report", log, "--html", str(page)]) == 0
    assert capsys.readouterr().out.endswith(f"Wrote {page}\n")
    assert main(["report", log, "--since", "2026-12-01"]) == 2
    assert "from 2026-11-17 09:00 to 2026-11-17 11:51 UTC" in capsys.readouterr().err


def test_json_does_not_wait_for_rich_to_be_imported():
    script = "import sys; from warmfront.cli import main; main(); sys.exit('rich' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, "report", "--json", EXAMPLE], capture_output=True
    )

    assert (done.returncode, json.loads(done.stdout)["totals"]["requests"]) == (0, 502)
