"""`warmfront console`: logs, the playground and the key, with no model and no upstream."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import pytest
from playwright.sync_api import expect

from tests.views.pages import HOSTILE, assert_tidy, tab_to, two_faults, write_log
from warmfront.cli import main


@contextmanager
def console(*paths, **environment):
    words = [sys.executable, "-m", "warmfront", "console", "--port", "0", *paths]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            yield next(word for word in process.stdout.readline().split() if "://" in word)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def bare():
    with console() as url:
        yield url


@pytest.fixture
def playground(page, bare):
    page.goto(f"{bare}#playground")
    expect(page.locator(".outcome h2")).to_contain_text("B misses")
    return page


def test_with_no_logs_it_says_what_to_run(page, bare):
    page.goto(bare.removesuffix("/console"))

    expect(page.locator("pre")).to_contain_text(["warmfront console", "warmfront proxy", "warmfront serve"])
    assert_tidy(page)
    page.get_by_role("link", name="Learn the rules").click()
    expect(page.locator(".presets button")).to_have_count(7)


def test_old_logs_show_whole_once_the_key_is_given(page, tmp_path):
    log = write_log(tmp_path / "old.jsonl", two_faults())
    with console(log, WARMFRONT_ADMIN_KEY="a-long-enough-dummy-key") as url:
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


def test_a_missing_log_is_named(tmp_path, capsys):
    assert main(["console", "--port", "0", str(tmp_path / "absent.jsonl")]) == 2
    assert "absent.jsonl" in capsys.readouterr().err


def test_another_sites_page_gets_no_answer(bare):
    headers = {"origin": "https://elsewhere.example"}

    assert httpx2.get(f"{bare}/api/overview", headers=headers, trust_env=False).status_code == 403


def test_an_oversized_scenario_is_refused(bare):
    answer = httpx2.post(f"{bare}/api/playground", content=b" " * 2_000_001, trust_env=False)

    assert answer.status_code == 413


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
