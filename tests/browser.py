"""Fixtures for the tests that drive Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from support.chromium import NO_BACKGROUND_NETWORK
from tests.programs import program

PATIENCE_MS = 60_000

HURRY = "{ const later = setTimeout; setTimeout = (action, ms) => later(action, ms / 8); }"


# Not for longer: while Playwright runs, its event loop stops other tests from running theirs.
@pytest.fixture(scope="module")
def browser():
    executable = program("chromium", "chromium-browser", "google-chrome")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=NO_BACKGROUND_NETWORK)


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for a module's tests, since a new one costs more than most tests do."""
    faults = []

    def on_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    page = browser.new_page(viewport={"width": 1280, "height": 900}, timezone_id="UTC")
    page.set_default_timeout(PATIENCE_MS)
    page.add_init_script(HURRY)
    page.on("console", on_message)
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    return page, faults


@pytest.fixture
def page(tab):
    """A page that fails its test on a script error, a dialog or a breach of its security policy."""
    page, faults = tab
    faults.clear()
    yield page
    if page.url.startswith(("http", "file")):
        page.evaluate("sessionStorage.clear(); localStorage.clear()")
    page.goto("about:blank")
    assert faults == []
