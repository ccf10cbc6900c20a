"""`warmfront console`: logs, the playground and the key, with no model and no upstream."""

import argparse
import json
import re
import subprocess
import sys
import time
from contextlib import closing

import httpx2
import pytest
from playwright.sync_api import expect

from tests.console.pages import HOSTILE, assert_tidy, request, tab_to, tile, two_faults, write_log
from tests.monitor.traffic import diagnosis, miss
from warmfront.cli import console as command
from warmfront.cli import main
from warmfront.diagnosis.results import Cause, Unjudged
from warmfront.monitor import Monitor
from warmfront.report.analysis import analyze
from warmfront.web.runner import serving


def console_app(*paths):
    """The same application, without the time that a process takes to start."""
    command.add_arguments(parser := argparse.ArgumentParser())
    return command.create_app(parser.parse_args(list(map(str, paths))))


@pytest.fixture(scope="module")
def bare():
    words = [sys.executable, "-m", "warmfront", "console", "--port", "0"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(word for word in process.stdout.readline().split() if "://" in word)
        finally:
            process.terminate()


@pytest.fixture
def record(page, tmp_path):
    """The console is open on a state folder before there is one. This records exchanges in it."""
    state = tmp_path / "state"
    with serving(console_app(state)) as url:
        page.goto(url)
        expect(page.locator("h1")).to_have_text("Waiting for the first request")
        with closing(Monitor(state, "transport")) as monitor:
            yield lambda *diagnoses: [*map(monitor.record, diagnoses), monitor.flush()]


def stamped_miss(**fields):
    return diagnosis(written=2000, miss=miss(), **fields)


def failure(**fields):
    return diagnosis(billed=None, predicted=None, cost=None, status=529, **fields)


@pytest.fixture
def playground(page, bare):
    page.goto(f"{bare}#playground")
    expect(page.locator(".outcome h2")).to_contain_text("B misses")
    return page


def test_with_no_logs_it_says_what_to_run(page, bare):
    page.goto(bare.removesuffix("/console"))

    expect(page.locator("pre")).to_contain_text(
        ["warmfront console", "warmfront proxy", "warmfront serve"]
    )
    assert_tidy(page)
    page.get_by_role("link", name="Learn the rules").click()
    expect(page.locator(".presets button")).to_have_count(8)


def test_old_logs_show_whole_once_the_key_is_given(page, tmp_path, monkeypatch):
    log = write_log(tmp_path / "old.jsonl", two_faults())
    monkeypatch.setenv("WARMFRONT_ADMIN_KEY", "a-long-enough-dummy-key")
    with serving(console_app(log)) as origin:
        url = f"{origin}/console"
        assert httpx2.get(f"{url}/api/conversations", trust_env=False).status_code == 401
        page.goto(url)
        key = page.get_by_label("Admin key")
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("That key was not accepted.")
        assert_tidy(page)
        key.fill("a-long-enough-dummy-key")
        key.press("Enter")

        expect(page.locator("h1")).to_have_text("$0.12 lost to 4 cache misses")
        page.reload()
        page.locator(".finding").first.click()
        expect(page.locator(".finding-body")).to_contain_text(f"{log}:4")
        expect(page.locator(".change").locator("del, ins")).to_have_text(["2", "3"])
        assert_tidy(page)
        page.get_by_role("link", name="Conversations").click()
        expect(page.locator(".conversation strong")).to_have_text(["clock", "pause"])
        assert page.url.startswith(f"{url}#conversations?")
        assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def test_a_ledger_in_use_is_followed(page, tmp_path):
    with closing(Monitor(tmp_path, "transport")) as monitor:
        monitor.record(diagnosis(written=2000))
        monitor.flush()
        with serving(console_app(tmp_path)) as url:
            page.goto(url)
            expect(page.locator(".lede")).to_contain_text("Live from the ledger")

            monitor.record(diagnosis(read=2000, ping=True))
            monitor.record(diagnosis(read=2000, ping_saved_usd=0.25))

            expect(page.locator("h1")).to_have_text("No cache misses in 2 requests")
            expect(page.locator("#keep-warm")).to_contain_text("$0.25 profit")
            expect(page.locator("#keep-warm b")).to_have_text(["$0.25", "$0.0021"])
            assert_tidy(page)


def test_a_ledger_older_than_a_week_is_shown_whole(tmp_path):
    with closing(Monitor(tmp_path, "transport")) as monitor:
        monitor.record(diagnosis(start_s=time.time() - 9 * 86400))

    with serving(console_app(tmp_path)) as url:
        overview = httpx2.get(f"{url}/console/api/overview", trust_env=False).json()

    assert (overview["window"], overview["totals"]["requests"]) == ("all", 1)


def test_a_missing_log_is_named(tmp_path, capsys):
    assert main(["console", "--port", "0", str(tmp_path / "absent.jsonl")]) == 2
    assert "absent.jsonl" in capsys.readouterr().err


def test_another_sites_page_gets_no_answer(bare):
    headers = {"origin": "https://elsewhere.example"}

    assert httpx2.get(f"{bare}/api/overview", headers=headers, trust_env=False).status_code == 403


def test_an_oversized_scenario_is_refused(bare):
    answer = httpx2.post(f"{bare}/api/playground", content=b" " * 2_000_001, trust_env=False)

    assert (answer.status_code, "takes 2 MB" in answer.text) == (400, True)


def test_each_lesson_shows_its_miss_and_its_fix_a_hit(playground):
    outcome = playground.locator(".outcome")
    causes = ["system prompt", "tools", "lookback", "expired", "under way", "tools", "expired"]

    for preset, cause in zip(playground.locator(".presets button").all()[:7], causes, strict=True):
        preset.click()
        expect(outcome.locator(".what")).to_contain_text(cause)
        playground.get_by_role("button", name="The fix").click()
        expect(outcome.locator("h2")).to_contain_text("B hits")
    assert_tidy(playground)


def test_the_keyboard_moves_markers_and_the_gap(playground):
    outcome = playground.locator(".outcome")
    playground.get_by_role("button", name="A 25-block turn").click()
    expect(outcome).to_contain_text("out of lookback")
    marker = playground.locator("#request-b").get_by_label("Marker on messages.2.content.5:")

    tab_to(playground, marker)
    playground.keyboard.press("Enter")

    expect(outcome).to_contain_text("B hits")
    expect(marker).to_be_focused()
    expect(playground.locator("#request-b .in-lookback")).to_have_count(29)
    assert playground.get_by_label("Request B as JSON").input_value().count("cache_control") == 2

    playground.get_by_label("Gap between requests").press("End")
    expect(playground.locator("#request-b .fate.read")).to_have_count(0)
    playground.get_by_label("Requests sent").press("ArrowRight")
    expect(playground.locator("#comparison h2")).to_have_text("Input cost of 300 requests")


def test_typing_changes_the_outcome_and_a_slip_is_explained(playground):
    playground.get_by_role("button", name="The fix").click()
    expect(playground.locator(".outcome")).to_contain_text("B hits")
    editor = playground.get_by_label("Request B as JSON")
    text = editor.input_value()
    editor.evaluate("(area, at) => area.setSelectionRange(at, at)", text.index("You answer"))

    editor.press_sequentially(HOSTILE)

    expect(playground.locator("#request-b .blocks")).to_contain_text(HOSTILE)
    expect(playground.locator(".outcome")).to_contain_text("The system prompt changed")
    expect(editor).to_have_value(text.replace("You answer", f"{HOSTILE}You answer"))
    expect(playground.locator("img")).to_have_count(0)

    editor.press('"')
    expect(playground.get_by_role("alert")).to_contain_text("Request B is not JSON")
    editor.press("Backspace")
    expect(playground.get_by_role("alert")).to_have_count(0)


def test_ones_own_requests_survive_a_reload_even_with_a_slip_which_is_shown_at_its_line(playground):
    editor = playground.get_by_label("Request B as JSON")
    text = json.dumps(request(), indent=2).replace('"max_tokens": 1', '"max_tokens": one')
    editor.fill(text)
    playground.reload()

    expect(playground.locator("h1")).to_have_text("Your own requests")
    expect(editor).to_have_value(text)
    expect(playground.locator("#request-b .gutter mark")).to_have_text("3")
    playground.get_by_role("button", name="Go to line 3").click()
    assert editor.evaluate("area => area.selectionStart") == text.index("one")
    assert "handbook" not in playground.url
    assert_tidy(playground)

    playground.get_by_role("button", name="A cold burst").click()
    editor.fill("{}")
    expect(playground.locator(".draft")).to_contain_text("not saved")
    playground.get_by_role("button", name="Your own", exact=True).click()
    expect(editor).to_have_value(text)
    playground.get_by_role("button", name="Forget them").click()
    expect(playground.locator("h1")).to_have_text("A timestamp at the top")
    assert playground.evaluate("localStorage.length") == 0


def test_a_million_requests_teach_the_same_lesson_and_a_gap_that_hides_it_says_so(playground):
    playground.get_by_label("Number of requests").fill("1000000")
    playground.get_by_label("Seconds between requests").fill("7.5")

    comparison = playground.locator("#comparison")
    expect(comparison.locator("h2")).to_have_text("Input cost of 1,000,000 requests")
    expect(comparison.locator("li")).to_contain_text(["more", "No cache", "5m marker", "1h marker"])
    expect(playground.locator("#by-gap .plot")).to_have_attribute(
        "aria-valuetext", re.compile(r"^7.5 s apart: 1h marker \$")
    )
    expect(playground.locator(".caveat")).to_have_count(0)
    playground.get_by_label("Seconds between requests").fill("300")
    expect(playground.locator(".caveat")).to_contain_text("outlasts the 5-minute lifetime")


def test_each_providers_rules_are_offered(playground):
    for name, field in [("Bedrock", "cachePoint"), ("OpenAI", "developer"), ("Gemini", "parts")]:
        playground.get_by_role("button", name=name, exact=True).click()
        expect(playground.get_by_label("Request A as JSON")).to_have_value(re.compile(field))
        expect(playground.locator(".playground")).to_have_attribute("aria-busy", "false")
        expect(playground.locator(".outcome")).to_contain_text("The system prompt changed")
    playground.get_by_role("button", name="A 25-block turn").click()
    expect(playground.locator(".caveat")).to_contain_text("a long turn does no harm")
    assert_tidy(playground)


def test_a_changed_model_a_marked_tool_result_and_a_refusal(playground):
    outcome, (first, second) = playground.locator(".outcome"), playground.locator("textarea").all()
    first.fill(json.dumps(request()))
    second.fill(json.dumps(request(model="claude-opus-4-1", question="And my bike?")))
    expect(outcome).to_contain_text("The model changed")

    inner = [{"type": "text", "text": "Bay 4.", "cache_control": {"type": "ephemeral"}}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": inner}
    second.fill(json.dumps(request(question=[result])))
    expect(outcome).to_contain_text("B hits")
    playground.locator("#request-b").get_by_label("Marker on messages.0.content.0: 5m").click()

    expect(outcome).to_contain_text("B is refused")
    expect(outcome).to_contain_text("must not come after")
    expect(playground.locator("#comparison, #by-gap")).to_have_count(0)


def test_the_playground_takes_ones_own_prices_and_rules(page, tmp_path):
    models = tmp_path / "models.toml"
    models.write_text(
        '[rules."claude-sonnet-4-6"]\nmin_tokens = 9000\n'
        '[prices."claude-sonnet-4-6"]\ninput = 1000\nread = 1\nwrite = 1250\noutput = 1\n'
    )
    with serving(console_app("--models", models)) as url:
        page.goto(f"{url}/console#playground?lesson=timestamp&variant=fixed")

        expect(page.locator(".caveat")).to_contain_text("below 9,000 tokens")
        expect(page.locator("#comparison b").first).to_have_text(re.compile(r"\$26\d\.\d\d"))


def test_failures_are_never_shown_as_health(page, record):
    record(*(failure() for _ in range(4)))

    expect(page.locator("h1")).to_have_text("Every request failed: 4 of 4")
    expect(page.locator("#recent .verdict.bad")).to_contain_text(["Failed with status 529"] * 4)
    expect(page.locator("main .good")).to_have_count(0)
    assert_tidy(page)

    record(*(diagnosis(read=2000) for _ in range(20)))
    expect(page.locator("h1")).to_have_text("4 of 24 requests failed")
    expect(page.locator(".failing")).to_have_count(0)
    record(*(failure() for _ in range(3)))
    expect(page.locator(".failing")).to_contain_text("The latest 3 requests failed with status 529")


@pytest.mark.parametrize(
    ("fields", "headline"),
    [
        ({"uncached": 900}, "Nothing was read from the cache in 3 requests"),
        ({"written": 2000}, "Nothing was read from the cache in 3 requests"),
        ({"read": 9, "unjudged": Unjudged.NO_CACHE_COUNTS}, "too little to rule out misses"),
        ({"read": 9, "dropped_system": True}, "The system prompt was dropped in 3 requests"),
    ],
)
def test_no_miss_is_not_yet_an_all_clear(page, record, fields, headline):
    record(*(diagnosis(**fields) for _ in range(3)))

    expect(page.locator("h1")).to_contain_text(headline)
    expect(tile(page, "Lost to misses").locator(".good")).to_have_count(0)
    expect(page.locator("#findings")).to_have_count(0)


def test_one_fault_in_many_workspaces_is_one_banner_which_clears_and_says_so(page, record):
    names = ["acme", "north", "zenith"]
    record(*(stamped_miss(workspace=w, conversation=f"a{n}") for n in range(4) for w in names))

    expect(page.locator(".alert .where a")).to_have_text(names)
    expect(page.locator(".alert")).to_have_count(1)
    assert_tidy(page)

    record(
        *(diagnosis(read=2000, workspace=w, conversation=f"b{n}") for n in range(5) for w in names)
    )

    expect(page.locator(".resolved")).to_contain_text("the cache is being read again")
    expect(page.locator(".alert")).to_have_count(0)


def test_a_timestamp_that_changes_once_a_minute_raises_a_banner(page, record):
    times_s = [time.time() - 180 + 5 * n for n in range(36)]
    record(
        *(
            diagnosis(read=2000, start_s=s) if n % 12 else stamped_miss(start_s=s)
            for n, s in enumerate(times_s)
        )
    )

    expect(page.locator(".alert")).to_contain_text("keeps being lost")
    expect(page.locator(".alert .tag")).to_have_text("timestamp")


def test_the_breakdown_sorts_and_the_address_keeps_the_view(page, record, tmp_path):
    record(
        *(stamped_miss(workspace="acme", model="dear") for _ in range(2)),
        *(diagnosis(read=2000, workspace="zenith", conversation=f"{n % 2}") for n in range(5)),
        diagnosis(written=500, miss=miss(Cause.EXPIRED, 500), workspace="zenith", conversation="0"),
        diagnosis(read=2000, ping=True, workspace="zenith", conversation="0"),
        failure(workspace="north"),
    )
    names = page.locator("#breakdown td:first-child")
    expect(names).to_have_text(["acme", "zenith", "north"])
    page.get_by_role("button", name="Failed", exact=True).click()
    expect(names).to_have_text(["north", "acme", "zenith"])
    page.go_back()
    page.get_by_role("button", name="Conversation", exact=True).click()
    expect(page.locator("#breakdown td:nth-child(2)")).to_have_text(
        ["acme", "zenith", "zenith", "north"]
    )
    assert_tidy(page)

    fields = ("requests", "failed_requests", "misses", "cost_usd", "lost_usd", "read_share")
    for by in ("workspace", "model", "conversation"):
        query = f"api/breakdown?by={by}&sort=cost_usd"
        shown = httpx2.get(f"{page.url.partition('#')[0]}/{query}", trust_env=False).json()
        reported = analyze(tmp_path / "state", by=by).groups
        for group, (key, _, totals) in zip(shown["groups"], reported, strict=True):
            assert group["key"] == key
            assert [group[f] for f in fields] == pytest.approx([getattr(totals, f) for f in fields])

    page.get_by_role("button", name="Day").click()
    page.get_by_label("Workspace", exact=True).select_option("acme")
    page.locator(".finding", has_text="timestamp").click()
    page.reload()
    expect(page.locator(".finding-body")).to_contain_text("Miss 1 of 2")
    expect(page.get_by_label("Workspace", exact=True)).to_have_value("acme")
    expect(page.get_by_role("button", name="Day")).to_have_attribute("aria-pressed", "true")
    record(stamped_miss(workspace="acme"))
    expect(page.locator(".finding-body")).to_contain_text("Miss 1 of 3")

    page.get_by_role("link", name="Playground").click()
    page.go_back()
    expect(page.locator(".finding-body")).to_be_visible()
    page.go_back()
    expect(page.locator(".finding-body")).to_have_count(0)
    page.go_back()
    expect(page.locator(".finding")).to_have_count(2)


def test_the_period_stays_as_it_was_first_shown_and_the_theme_is_remembered(page, tmp_path):
    with closing(Monitor(tmp_path, "transport")) as monitor:
        monitor.record(diagnosis(read=2000, start_s=time.time() - 7200))
        monitor.flush()
        with serving(console_app(tmp_path)) as url:
            page.goto(f"{url}/console#overview?window=all")
            expect(page).to_have_url(f"{url}/console#overview?window=day")
            page.get_by_label("Dark theme").click()
            monitor.record(diagnosis(read=2000))
            monitor.flush()
            page.reload()

            expect(page.locator("h1")).to_have_text("No cache misses in 2 requests")
            expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_with_keep_warm_every_view_has_the_same_totals(page, record, tmp_path, capsys):
    pings = [diagnosis(written=200_000, miss=miss(lost=200_000), ping=True)]
    pings += [diagnosis(read=200_000, ping=True)]
    record(stamped_miss(), *pings, diagnosis(read=200_000, ping_saved_usd=0.69))
    # $0.0075, $0.75 and twice $0.06 for the prompts, and $0.00153 more for each of the four.
    total = "$0.88"

    expect(page.locator("h1")).to_have_text("$0.0069 lost to 1 cache miss")
    expect(tile(page, "Input cost").locator(".figure")).to_have_text(total)
    tiles = page.locator(".tile").all_inner_texts()
    html = tmp_path / "report.html"
    assert main(["report", str(tmp_path / "state"), "--html", str(html)]) == 0
    page.goto(html.as_uri())
    assert page.locator(".tile").all_inner_texts() == tiles
    assert f"Cost       {total} for input" in capsys.readouterr().out
