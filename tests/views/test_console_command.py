"""`warmfront console`: logs, the playground and the key, with no model and no upstream."""

import argparse
import subprocess
import sys
import time
from contextlib import closing

import httpx2
import pytest
from playwright.sync_api import expect

from tests.monitor.traffic import diagnosis
from tests.views.pages import HOSTILE, assert_tidy, tab_to, two_faults, write_log
from warmfront.cli import console as command
from warmfront.cli import main
from warmfront.monitor import Monitor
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
    expect(page.locator(".presets button")).to_have_count(7)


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
        assert page.url == f"{url}#conversations"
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

    for preset, cause in zip(playground.locator(".presets button").all(), causes, strict=True):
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
    expect(playground.locator("#comparison h2")).to_have_text("Input cost of 3 requests")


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
