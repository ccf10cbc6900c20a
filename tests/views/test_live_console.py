"""The console in Chromium, with traffic through a real `serve` and a real `proxy`."""

import time
from contextlib import contextmanager

import anthropic
import pytest
from playwright.sync_api import expect

from tests.gateway.harness import proxy_process
from tests.server.harness import command
from tests.server.prompts import PASSAGE
from tests.views.pages import HANDBOOK, HOSTILE, assert_tidy, request, stamped, tile
from warmfront.testing import FakeProvider


@contextmanager
def proxy(folder, *flags):
    with (
        FakeProvider(clock=time.time).serve() as upstream,
        proxy_process(upstream, folder, *flags) as process,
    ):
        yield process


@pytest.fixture(params=["serve", "proxy"])
def server(request, tmp_path):
    """Its `url` and `log`, and a system prompt that is long enough for it to cache."""
    if request.param == "serve":
        with command(tmp_path / "state", "--min-tokens", 64, "--store-excerpts") as process:
            yield process, PASSAGE
    else:
        with proxy(tmp_path, "--store-excerpts") as process:
            yield process, HANDBOOK


def send(process, *bodies, key="dummy"):
    with anthropic.Anthropic(base_url=process.url, api_key=key, max_retries=0) as client:
        for body in bodies:
            client.messages.create(**body)


def expect_requests(page, count):
    expect(page.locator("#recent tbody tr")).to_have_count(count)


def test_a_timestamp_shows_as_a_finding_and_one_alert_and_healthy_traffic_as_neither(page, server):
    process, system = server
    page.goto(f"{process.url}/console")
    expect(page.locator("h1")).to_have_text("Waiting for the first request")
    expect(page.locator("pre").first).to_have_text(f"export ANTHROPIC_BASE_URL={process.url}")

    send(process, *(request(system, question=f"What is on page {n}?") for n in range(8)))

    expect_requests(page, 8)
    expect(page.locator("h1")).to_have_text("No cache misses in 8 requests")
    expect(page.locator(".alert, .finding")).to_have_count(0)
    expect(page.locator("#recent .verdict")).to_contain_text(["Hit"] * 7 + ["First write"])
    expect(page.locator("#entries").get_by_role("cell", name="7", exact=True)).to_be_visible()
    expect(tile(page, "First token on a hit")).to_contain_text("on a miss")

    send(process, *(request(stamped(n, system)) for n in range(5)))

    expect_requests(page, 13)
    expect(page.locator(".alert")).to_have_count(1)
    expect(page.locator(".alert")).to_contain_text("system.0.text")
    finding = page.locator(".finding", has=page.locator(".tag", has_text="timestamp"))
    expect(finding).to_contain_text("The system prompt changed")
    finding.click()
    expect(page.locator(".change p")).to_have_text("Point of change at system.0.text, character 23")
    expect(page.locator(".change").locator("del, ins")).to_have_text(["3", "4"])

    send(process, *(request(stamped(n, system)) for n in range(5, 8)))

    expect_requests(page, 16)
    expect(page.locator(".alert")).to_have_count(1)
    assert_tidy(page)


def test_an_update_keeps_the_focus_the_selected_text_and_the_open_finding(page, tmp_path):
    with proxy(tmp_path) as process:
        send(process, *(request(stamped(n)) for n in range(2)))
        page.goto(f"{process.url}/console")
        finding = page.locator(".finding", has_text="timestamp")
        finding.press("Enter")
        expect(page.locator(".finding-body")).to_contain_text("--store-excerpts")
        expect(page.locator(".excerpts")).to_have_count(0)
        page.locator(".change code").evaluate("code => getSelection().selectAllChildren(code)")

        # Dearer findings push the open one down the list.
        other = "Be brief, and give the date of each source. " * 900
        send(process, *(request(other + " " * n, HOSTILE) for n in range(2)), key="second")
        send(process, *(request(other + " " * n) for n in range(2)), key="second")

        expect_requests(page, 6)
        expect(finding.locator(".rank")).not_to_have_text("1")
        expect(finding).to_be_focused()
        assert page.evaluate("getSelection().toString()") == "system.0.text"

        page.get_by_label("Model", exact=True).select_option(HOSTILE)
        expect_requests(page, 2)
        expect(page.locator("img")).to_have_count(0)
        page.get_by_label("Model", exact=True).select_option("")
        page.get_by_role("button", name="Week").click()
        expect(page.locator("#timeline .plot")).to_have_attribute("aria-valuemax", "57")
        rows = []
        for index in (1, 2):
            page.get_by_label("Workspace", exact=True).select_option(index=index)
            expect(page.locator("main")).to_have_attribute("aria-busy", "false")
            rows.append(page.locator("#recent tbody tr").count())
        assert sorted(rows) == [2, 4]

    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#recent")).to_be_visible()
