"""The pages show the verdicts that they are given, and what a fault costs."""

import json
import re
import signal
import threading
import time
from contextlib import closing, suppress

import httpx2
import pytest
from playwright.sync_api import expect

from support import log_writers as writers
from support.gateway_harness import FIRST_EVENT, KEY, Upstream, ask, open_gateway, proxy_process
from tests.console.pages import assert_tidy, line, request, tile, write_log
from tests.console.test_command import console_app, failure, stamped_miss
from tests.diagnosis.apps import App
from tests.monitor.traffic import MODEL, diagnosis, miss
from warmfront.cli import main
from warmfront.diagnosis.results import Cause
from warmfront.ledger import savings
from warmfront.monitor import Monitor
from warmfront.web.runner import serving


@pytest.fixture
def record(page, tmp_path):
    with (
        closing(Monitor(tmp_path / "state", "proxy")) as monitor,
        serving(console_app(tmp_path / "state")) as url,
    ):

        def add(*diagnoses):
            for each in diagnoses:
                monitor.record(each)
            assert monitor.flush()

        add.url = f"{url}/console"
        page.goto(add.url)
        yield add


@pytest.fixture
def show(page, tmp_path):
    def open_report(lines):
        log, html = write_log(tmp_path / "log.jsonl", lines), tmp_path / "report.html"
        assert main(["report", str(log), "--html", str(html)]) == 0
        page.goto(html.as_uri())
        expect(page.locator("h1")).to_be_visible()

    return open_report


def test_alerts_give_their_cost_so_far_dearest_first_and_lead_to_their_findings(page, record):
    tools = miss(Cause.TOOLS_CHANGED, 3000, path="tools.0")
    record(*(diagnosis(written=3000, miss=tools, workspace="b") for _ in range(3)))
    record(*(each for _ in range(3) for each in (stamped_miss(), diagnosis(read=2000))))
    costs = page.locator(".alert .cost strong")
    expect(costs).to_contain_text(
        ["$0.031 (9,000 tokens) lost so far in 3", "$0.021 (6,000 tokens)"]
    )

    record(*(each for _ in range(7) for each in (stamped_miss(), diagnosis(read=2000))))

    expect(costs).to_contain_text(["$0.069 (20,000 tokens) lost so far in 10 misses", "$0.031"])
    page.set_viewport_size({"width": 1280, "height": 500})
    page.get_by_role("link", name="See the finding").last.click()
    opened = page.locator(".finding[aria-expanded=true]")
    expect(opened).to_contain_text("The tools changed")
    expect(opened).to_be_in_viewport()
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    expect(opened).to_be_in_viewport()
    page.set_viewport_size({"width": 1280, "height": 900})
    assert_tidy(page)


def test_a_filter_by_model_hides_no_outage_after_a_restart(page, record, tmp_path):
    record(diagnosis(read=2000))
    with closing(Monitor(tmp_path / "state", "proxy")) as restarted:
        for _ in range(3):
            restarted.record(failure())

    page.goto(f"{record.url}#overview?model={MODEL}")

    expect(page.locator("select[aria-label=Model]")).to_have_value(MODEL)
    expect(page.locator("#recent tbody tr")).to_have_count(1)
    expect(page.locator(".failing")).to_contain_text("The latest 3 requests failed with status 529")


def test_status_499_is_explained(page, record):
    record(diagnosis(billed=None, predicted=None, cost=None, status=499))

    expect(page.locator("#recent .verdict")).to_contain_text("the client giving up")


def test_a_long_name_leaves_the_figures_on_a_phone(page, record):
    record(stamped_miss(workspace="Customer success and onboarding for the northern region " * 2))
    lost = page.locator("#breakdown tbody td.number").first
    expect(lost).to_have_text("$0.0069")

    page.set_viewport_size({"width": 360, "height": 740})
    box = lost.bounding_box()
    page.set_viewport_size({"width": 1280, "height": 900})

    assert box["x"] + box["width"] <= 360


@pytest.mark.parametrize(
    ("paid_usd", "words"), [(0.020036, "made no difference"), (0.03, "lost $0.01"), (0.01, "saved")]
)
def test_a_loss_within_the_estimates_error_is_not_red(page, record, tmp_path, paid_usd, words):
    with savings.transaction(tmp_path / "state") as db:
        savings.add(db, [savings.Saving(time.time(), "acme", MODEL, 0.02, paid_usd)])
    record(diagnosis(read=2000))

    expect(page.locator(".savings")).to_contain_text(f"The proxy {words}")
    expect(page.locator(".savings .bad")).to_have_count(words.count("lost"))


def test_broken_streams_raise_the_banner_and_waiting_requests_show(page, tmp_path):
    with Upstream() as upstream, open_gateway("proxy", upstream.url, tmp_path) as gateway:
        upstream.script = lambda visit: (
            visit.begin_stream(),
            visit.write(FIRST_EVENT),
            visit.write(b""),
        )
        for _ in range(3):
            gateway.post(ask())
        page.goto(f"{gateway.url}/console")
        expect(page.locator(".failing")).to_contain_text(
            "3 requests failed with an answer that was cut off"
        )
        expect(page.locator("main .good")).to_have_count(0)

        release = threading.Event()
        upstream.script = lambda visit: (release.wait(60), visit.answer())
        sender = threading.Thread(target=gateway.post, args=(ask(system="other"),))
        sender.start()
        expect(page.locator(".waiting")).to_contain_text("1 request is waiting for the upstream")
        release.set()
        sender.join()
        expect(page.locator(".waiting")).to_have_count(0)


def test_a_frozen_proxy_is_not_live(page, tmp_path):
    with Upstream() as upstream, proxy_process(upstream.url, tmp_path) as process:
        httpx2.post(f"{process.url}/v1/messages", json=ask(), headers=KEY)
        page.goto(f"{process.url}/console")
        expect(page.locator(".lede")).to_contain_text("Live from")

        process.send_signal(signal.SIGSTOP)
        try:
            expect(page.locator(".lede")).to_contain_text("Last seen from")
        finally:
            with suppress(ProcessLookupError):
                process.send_signal(signal.SIGCONT)
        expect(page.locator(".lede")).to_contain_text("Live from")


@pytest.mark.parametrize(
    "lines",
    [
        writers.usage_export(0, 0, (10, 5000, 0, 9)),
        [{"request": request(), "response": {"model": MODEL}}] * 2,
    ],
    ids=["sums", "no usage"],
)
def test_what_is_unjudged_is_never_green(page, show, lines):
    show(lines)

    expect(page.locator(".request")).to_contain_text("Unjudged: the")
    expect(page.locator(".conversation-detail .good, .lede .good, .tile .good")).to_have_count(0)
    assert "Nothing reusable was lost" not in page.locator("main").inner_text()
    assert_tidy(page)


def test_a_log_of_requests_alone_says_that_it_is_estimated(page, show):
    show([{"request": request()}] * 2)

    expect(page.locator("h1")).to_have_text("No cache misses are predicted for 2 requests")
    expect(tile(page, "Estimated input cost")).to_be_visible()


def transcript(calls, times_s):
    turns = enumerate(zip(times_s, calls, strict=True))
    return [record for n, turn in turns for record in writers.claude_code(n, *turn)]


def test_the_findings_link_leads_to_unavoidable_ones_too(page, show):
    show(transcript([(3, 0, 5000, 9), (3, 0, 5100, 9)], [0, 9000]))

    target = page.get_by_role("link", name="Findings").get_attribute("href")
    expect(page.locator(target)).to_contain_text("Beyond your control")


def test_a_requests_fix_keeps_its_warning(page, show):
    show(transcript([(3, 0, 2000, 9), (3, 0, 2100, 9), (3, 2100, 90_000, 9)], [0, 600, 610]))

    expect(page.locator(".request .fix")).to_contain_text("On this traffic that does not pay")


def test_the_page_and_the_terminal_show_the_same_dollars(page, show, capsys):
    lines = [line(request(), 0, written=100_000)]
    lines[0]["response"]["usage"]["output_tokens"] = 10_000
    show(lines)

    amount = re.search(r"Cost +(\S+)", capsys.readouterr().out)[1]
    expect(tile(page, "Input cost").locator(".figure")).to_have_text(amount)
    expect(tile(page, "Input cost")).to_contain_text("Output cost another $0.15")


@pytest.fixture(scope="module")
def playground_url():
    with serving(console_app()) as url:
        yield f"{url}/console#playground"


def paste(page, *bodies):
    for letter, body in zip("ab", bodies, strict=True):
        page.locator(f"#request-{letter}-json").fill(json.dumps(body))


def test_the_playground_does_not_judge_a_history_that_the_provider_holds(page, playground_url):
    page.goto(playground_url)
    first = {"model": "gpt-5", "input": "Read this. " * 900}

    paste(page, first, {"model": "gpt-5", "input": "And?", "previous_response_id": "resp_1"})

    expect(page.locator(".outcome h2")).to_contain_text("B cannot be judged")
    expect(page.locator("#comparison")).to_have_count(0)


@pytest.mark.parametrize(
    ("retention", "gap_s", "outcome"),
    [
        ("24h", 7200, "B hits"),
        (None, 7200, "B misses"),
        ("in_memory", 900, "B misses"),
        (None, 900, "B hits"),
    ],
)
def test_the_playground_follows_the_retention(page, playground_url, retention, gap_s, outcome):
    page.goto(playground_url)
    body = {"model": "gpt-5", "input": "Read this. " * 900, "prompt_cache_retention": retention}

    paste(page, body, body)
    page.get_by_label("Seconds between requests").fill(str(gap_s))

    expect(page.locator(".playground")).to_have_attribute("aria-busy", "false")
    expect(page.locator(".outcome h2")).to_contain_text(outcome)


@pytest.mark.parametrize("rules", ["openai", "gemini"])
def test_lessons_speak_of_no_marker_or_write_where_there_is_none(page, playground_url, rules):
    for lesson in ("long_turn", "expiry", "cold_burst", "lifetimes"):
        page.goto("about:blank")
        page.goto(f"{playground_url}?lesson={lesson}&rules={rules}&variant=fixed")

        expect(page.locator(".lesson > p")).not_to_contain_text(re.compile("marker|write|one-hour"))


def test_a_second_tab_does_not_overwrite_saved_requests(browser, playground_url):
    with browser.new_context() as context:
        first, second = context.new_page(), context.new_page()
        for tab in (first, second):
            tab.goto(playground_url)
            expect(tab.locator(".outcome h2")).to_contain_text("B misses")

        paste(first, request(question="Mine"), request(question="Mine too"))
        expect(first.locator("h1")).to_have_text("Your own requests")
        second.locator("#request-a-json").fill(json.dumps(request(question="A doodle")))

        expect(second.locator(".draft")).to_contain_text("These edits are not saved")
        first.reload()
        expect(first.locator("#request-a-json")).to_have_value(re.compile("Mine"))


def test_the_report_draws_a_prompt_beside_its_right_order(page, show):
    app = App("retrieval", 0)
    show(app.records(app.wrong))

    sent, best = page.locator(".layout .parts").all()
    expect(sent).to_contain_text("changes in 100")
    expect(best.locator("li", has_text="marker")).to_contain_text("fixed")
    expect(page.locator(".recommendation")).to_contain_text("Move the fixed text")
    assert_tidy(page)
