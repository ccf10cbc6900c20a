"""The console in Chromium, with traffic through a real `serve` and a real `proxy`."""

import json
import queue
import sqlite3
import time
from contextlib import closing
from hashlib import sha256

import anthropic
import httpx2
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from support.gateway_harness import open_gateway, proxy_process, wait_until
from tests.console.pages import HANDBOOK, HOSTILE, assert_tidy, request, stamped, tile
from tests.monitor.traffic import diagnosis
from tests.programs import promtool
from tests.server.prompts import PASSAGE
from warmfront.cli import main
from warmfront.console.routes import routes as monitor_routes
from warmfront.console.sources import LiveConsole
from warmfront.diagnosis.mirror import LiveEntry
from warmfront.monitor import Monitor
from warmfront.monitor.cache_view import CacheView, Prefill
from warmfront.report.analysis import analyze
from warmfront.testing import FakeProvider
from warmfront.web.runner import serving


@pytest.fixture(scope="module")
def neighbour():
    """Another site on this machine: its address, and the alerts that were posted to it."""
    posts = queue.Queue()

    async def hook(incoming):
        posts.put(await incoming.json())
        return Response()

    routes = [Route("/", HTMLResponse("<p>Hello")), Route("/hook", hook, methods=["POST"])]
    with serving(Starlette(routes=routes)) as url:
        yield url, posts


@pytest.fixture(scope="module")
def proxy(tmp_path_factory, neighbour):
    names = tmp_path_factory.mktemp("names") / "names.txt"
    names.write_text(f"{sha256(b'dummy-of-search').hexdigest()} search\n")
    flags = ("--store-excerpts", "--alert-webhook", f"{neighbour[0]}/hook")
    flags += ("--workspace-names", str(names))
    with (
        FakeProvider(clock=time.time).serve() as upstream,
        proxy_process(upstream, tmp_path_factory.mktemp("proxy"), *flags) as process,
    ):
        yield process


def client(**options):
    """With no certificates to load, which takes longer than a request does."""
    return httpx2.Client(verify=False, trust_env=False, timeout=120, **options)


def send(server, key, *bodies):
    with anthropic.Anthropic(base_url=server.url, api_key=key, http_client=client()) as sdk:
        for body in bodies:
            sdk.with_options(max_retries=0).messages.create(**body)


def open_workspace(page, server, key):
    """The servers are shared with other tests, and a workspace's key shows it alone."""
    with client(headers={"x-api-key": key}) as http:
        wait_until(lambda: http.get(f"{server.url}/console").is_success)
    page.goto(f"{server.url}/console")
    page.evaluate("key => sessionStorage.setItem('warmfront-admin-key', key)", key)
    page.reload()


def expect_requests(page, count):
    expect(page.locator("#recent tbody tr")).to_have_count(count)


def break_the_cache(page, server, key, system):
    """Healthy traffic raises nothing. A timestamp is a finding and one alert within five."""
    send(server, f"{key}-other", request(system))
    send(server, key, request(system))
    open_workspace(page, server, key)
    send(server, key, *(request(system, question=f"What is on page {n}?") for n in range(5)))

    expect_requests(page, 6)
    expect(page.locator("h1")).to_have_text("No cache misses in 6 requests")
    expect(page.locator(".alert, .finding")).to_have_count(0)
    expect(page.locator("#recent .verdict")).to_contain_text(["Hit"] * 5 + ["New, first write"])
    expect(page.locator("#entries").get_by_role("cell", name="5", exact=True)).to_be_visible()
    expect(tile(page, "First token on a hit")).to_contain_text("on a miss")

    send(server, key, *(request(stamped(n, system)) for n in range(5)))

    expect_requests(page, 11)
    expect(page.locator(".alert")).to_have_count(1)
    expect(page.locator(".alert")).to_contain_text("system.0.text")
    finding = page.locator(".finding", has=page.locator(".tag", has_text="timestamp"))
    expect(finding).to_contain_text("The system prompt changed")
    finding.click()
    expect(page.locator(".change p")).to_have_text("Point of change at system.0.text, character 23")

    send(server, key, *(request(stamped(n, system)) for n in range(5, 7)))

    expect_requests(page, 13)
    expect(page.locator(".alert")).to_have_count(1)
    expect(page.locator("#past-alerts")).to_have_count(0)
    assert_tidy(page)


def test_a_timestamp_through_serve(page, served, key, monkeypatch):
    # Other tests have moved the shared server's clock ahead.
    monkeypatch.setattr(LiveConsole, "_now_s", lambda _: served.clock())
    break_the_cache(page, served, key, PASSAGE)

    expect(page.locator(".finding-body")).to_contain_text("No prompt text is stored")
    expect(page.locator("#entries tbody tr").first).to_contain_text("MB")
    expect(page.locator("main")).not_to_contain_text("$")


def test_a_timestamp_through_the_proxy(page, proxy, neighbour, key):
    break_the_cache(page, proxy, key, HANDBOOK)

    expect(page.locator(".change").locator("del, ins")).to_have_text(["5", "6"])
    expect(page.locator("h1")).to_contain_text("$")
    posted = neighbour[1].get(timeout=60)
    assert (posted["kind"], posted["pattern"]) == ("reads_at_zero", "timestamp")
    log = proxy.log.read_text()
    assert (
        log.count(f"ALERT reads_at_zero model=claude-sonnet-4-6 workspace={posted['workspace']}")
        == 1
    )
    for secret in ("Now:", "handbook", key):
        assert secret not in log + json.dumps(posted)


@pytest.fixture(params=["served", "proxy"])
def server(request):
    return request.getfixturevalue(request.param)


def test_promtool_accepts_what_a_running_server_exports(server, key):
    send(server, key, request(PASSAGE))

    def counted():
        text = httpx2.get(f"{server.url}/metrics", trust_env=False).content
        return b"warmfront_first_token_seconds_count" in text and text

    promtool("check", "metrics", stdin=wait_until(counted))


def test_another_sites_page_can_neither_read_nor_frame_them(browser, proxy, neighbour):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(neighbour[0])
        for path in ("/metrics", "/console/api/overview"):
            with pytest.raises(Exception, match="Failed to fetch"):
                page.evaluate("url => fetch(url)", f"{proxy.url}{path}")
        page.set_content(f'<iframe src="{proxy.url}/console"></iframe>')

        assert page.frames[1].url.startswith("chrome-error:")


def test_a_locked_ledger_fails_no_request_and_the_console_says_so(page, proxy, key):
    send(proxy, key, request())
    open_workspace(page, proxy, key)
    file = proxy.log.with_name("state") / "ledger.sqlite"
    with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        send(proxy, key, request())
        expect(page.get_by_role("alert")).to_contain_text("database is locked")
    send(proxy, key, request())

    expect_requests(page, 3)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_update_keeps_the_focus_the_selected_text_and_the_open_finding(page, tmp_path):
    with (
        FakeProvider(clock=time.time).serve() as upstream,
        open_gateway("proxy", upstream, tmp_path) as server,
    ):
        page.goto(f"{server.url}/console")
        expect(page.locator("h1")).to_have_text("Waiting for the first request")
        expect(page.locator("pre").first).to_have_text(f"export ANTHROPIC_BASE_URL={server.url}")
        send(server, "first", *(request(stamped(n)) for n in range(2)))
        finding = page.locator(".finding", has_text="timestamp")
        finding.press("Enter")
        page.locator(".change code").evaluate("code => getSelection().selectAllChildren(code)")

        # Dearer findings push the open one down the list.
        other = "Be brief, and give the date of each source. " * 900
        send(server, "second", *(request(other + " " * n) for n in range(2)))
        send(server, "second", request(model=HOSTILE))

        expect_requests(page, 5)
        expect(finding.locator(".rank")).not_to_have_text("1")
        expect(finding).to_be_focused()
        assert page.evaluate("getSelection().toString()") == "system.0.text"

        page.get_by_label("Model", exact=True).select_option(HOSTILE)
        expect_requests(page, 1)
        expect(page.locator("img")).to_have_count(0)
        page.get_by_label("Model", exact=True).select_option("")
        page.get_by_role("button", name="Week").click()
        expect(page.locator("#timeline .plot")).to_have_attribute("aria-valuemax", "57")
        rows = []
        for index in (1, 2):
            page.get_by_label("Workspace", exact=True).select_option(index=index)
            expect(page.locator("main")).to_have_attribute("aria-busy", "false")
            rows.append(page.locator("#recent tbody tr").count())
        assert sorted(rows) == [2, 3]

    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    expect(page.locator("#recent")).to_be_visible()


def test_the_operator_names_a_workspace_and_no_key_is_stored(page, proxy):
    send(proxy, "dummy-of-search", request())
    open_workspace(page, proxy, "dummy-of-search")

    expect(page.locator("#breakdown td:first-child")).to_have_text(["search"])
    state = proxy.log.with_name("state")
    assert "search" in [group.key for group in analyze(state, by="workspace").groups]
    assert not any(b"dummy-of-search" in file.read_bytes() for file in state.glob("*.sqlite"))


def unmarked(system, question):
    return request(question=question) | {"system": system}


def test_a_timestamp_is_counted_after_the_gateway_stops_marking_until_it_is_fixed(
    page, tmp_path, capsys
):
    with (
        FakeProvider(clock=time.time).serve() as upstream,
        open_gateway("proxy", upstream, tmp_path) as server,
    ):
        page.goto(f"{server.url}/console")
        clocks = (f"Now: 2026-12-01T09:{n // 60:02}:{n % 60:02}Z. " for n in range(100))
        send(server, "a", *(unmarked(c + HANDBOOK, f"Page {n}?") for n, c in enumerate(clocks)))

        expect(page.locator("h1")).to_contain_text("lost to 99 cache misses")
        expect(page.locator(".finding .tag")).to_have_text(["timestamp"])
        expect(page.locator(".alert")).to_have_count(1)
        metrics = httpx2.get(f"{server.url}/metrics", trust_env=False).text
        assert (
            'misses_total{cause="system_changed",model="claude-sonnet-4-6",origin="local"} 99'
            in metrics
        )
        report = analyze(tmp_path)
        assert (report.summary.totals.misses, report.diagnoses[-1].markers) == (99, 0)

        send(server, "a", *(unmarked(HANDBOOK, f"Line {n}?") for n in range(9)))

        expect(page.locator(".resolved")).to_contain_text("timestamp")
        expect(page.locator(".alert")).to_have_count(0)

    # The gateway's own writes went unread before the fix, and were read after it.
    report = analyze(tmp_path)
    totals, gateway = report.summary.totals, report.to_json()["gateway"]
    assert gateway["saved_usd"] == pytest.approx(totals.no_cache_input_usd - totals.input_usd)
    said = f"saved ${gateway['saved_usd']:.3f} against sending direct"
    with FakeProvider().serve() as upstream, open_gateway("proxy", upstream, tmp_path) as server:
        page.goto(f"{server.url}/console")

        expect(page.locator(".savings")).to_contain_text(said)
        expect(page.locator("#entries")).to_contain_text("before the restart")
        expect(page.locator("#entries")).not_to_contain_text("Nothing is cached")
    html = tmp_path / "report.html"
    assert main(["report", str(tmp_path), "--html", str(html)]) == 0
    assert "against sending direct" in capsys.readouterr().out
    page.goto(html.as_uri())
    expect(page.locator(".savings")).to_contain_text(said)


def test_a_server_shows_prompts_in_progress_and_counts_reads_from_its_restart(page, tmp_path):
    entries = [LiveEntry(b"key", "acme", "model", 2000, 0, 3600, time.time() + 3000, tier="disk")]
    prefills = [Prefill("acme", 512, 4000), Prefill("zenith", 0, 900)]
    with (
        closing(Monitor(tmp_path, "serve")) as monitor,
        serving(Starlette(routes=monitor_routes(monitor))) as url,
    ):
        monitor.watch_entries(lambda: CacheView(entries, prefills=prefills))
        page.goto(f"{url}/console#overview?workspace=acme")
        expect(page.locator("#prefills b")).to_have_text(["512 of 4,000 tokens"])

        monitor.record(diagnosis(written=2000, start_s=time.time() - 600))

        expect(page.locator("#entries")).to_contain_text("Reads since the restart")
        expect(page.locator("#prefills b")).to_have_count(1)
        assert_tidy(page)
