"""`report --html`, opened from a file in Chromium."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.console.pages import (
    HANDBOOK,
    HOSTILE,
    assert_tidy,
    line,
    request,
    stamped,
    tab_to,
    tile,
    two_faults,
    write_log,
)
from warmfront.cli import main
from warmfront.report.analysis import analyze

EXAMPLE = Path(__file__).parents[2] / "examples" / "day.jsonl.gz"


@pytest.fixture
def show(page, tmp_path):
    def open_report(log):
        log = log if isinstance(log, Path) else write_log(tmp_path / "log.jsonl", log)
        html = tmp_path / "report.html"
        assert main(["report", str(log), "--html", str(html)]) == 0
        page.goto(html.as_uri())
        expect(page.locator("h1")).to_be_visible()
        return html

    return open_report


def test_findings_come_dearest_first_and_open_to_the_point_of_change(page, show):
    show(two_faults())

    expect(page.locator("h1")).to_have_text("$0.12 lost to 4 cache misses")
    expect(tile(page, "Input cost")).to_contain_text("$0.18")
    expect(tile(page, "Input cost")).to_contain_text("$0.025 more against $0.16 uncached")
    expect(tile(page, "Reads per write")).to_contain_text("0.08×✕Below the break-even of 0.28×")  # noqa: RUF001
    findings = page.locator(".finding")
    expect(findings.locator(".what strong")).to_have_text(
        ["The system prompt changed", "The entry expired"]
    )
    expect(findings.locator("b")).to_have_text(["$0.10", "$0.014"])
    expect(findings.first).to_contain_text("Move the date or time")

    findings.first.click()

    opened = page.locator(".finding-body")
    expect(opened.locator(".change p")).to_have_text(
        "Point of change at system.0.text, character 23"
    )
    expect(opened.locator("del")).to_have_text("0")
    expect(opened.locator("ins")).to_have_text("1")
    expect(opened.locator(".fate")).to_have_text(["Lost", "New"])
    expect(opened.locator(".in-lookback .marker")).to_have_text("◆ 5m marker")
    expect(opened.locator(".in-lookback")).to_have_count(1)
    assert_tidy(page)


def test_bars_are_drawn_to_scale(page, show):
    show(two_faults())
    page.get_by_role("button", name="pause 3 requests").click()
    plot = page.locator("#conversations .plot")
    plot.scroll_into_view_if_needed()
    top = plot.locator(".rule").last.inner_text()

    def fill_at(request, tokens):
        """Hit testing follows a clip path, so it tells which series shows at a point."""
        return plot.evaluate(
            """(plot, [x, y]) => {
                for (const layer of plot.querySelectorAll(".layer")) {
                    layer.style.pointerEvents = "auto";
                }
                const { left, bottom, width, height } = plot.getBoundingClientRect();
                return document.elementFromPoint(left + x * width, bottom - y * height).className;
            }""",
            [(request - 0.5) / 12, tokens / 5000],
        )

    assert top == "5K"
    assert [fill_at(n, 3900) for n in (1, 2, 3)] == [
        f"layer fill-{kind}" for kind in ("written", "read", "written")
    ]
    assert [fill_at(2, 4200), fill_at(4, 100)] == ["plot", "plot"]
    expect(plot.locator(".flag")).to_have_count(1)


def test_the_keyboard_alone_reaches_a_miss_and_its_conversation(page, show):
    show(two_faults())
    timeline = page.get_by_role("slider", name="Cost over time")
    bars, chosen = page.locator("#conversations .plot"), page.locator(".request")

    tab_to(page, timeline)
    page.keyboard.press("Home")
    expect(timeline.locator(".tip")).to_be_visible()
    assert "Lost to misses $0.10" in timeline.get_attribute("aria-valuetext")

    tab_to(page, page.locator(".finding").nth(1))
    page.keyboard.press("Enter")
    tab_to(page, page.get_by_role("button", name="Show in its conversation"))
    page.keyboard.press("Space")
    expect(bars).to_be_focused()
    expect(chosen).to_contain_text("The entry expired")

    page.keyboard.press("ArrowLeft")
    expect(bars).to_have_attribute(
        "aria-valuetext", "Request 2: Read 4,000, Written 0, Uncached 10"
    )
    expect(chosen).to_contain_text("Nothing reusable was lost")

    next_miss = page.get_by_role("button", name="Next miss")
    tab_to(page, next_miss)
    page.keyboard.press("Enter")
    expect(chosen).to_contain_text("Request 3 of 3")
    expect(next_miss).to_be_focused()


def test_hostile_text_stays_text(page, show, tmp_path):
    fields = {"conversation": HOSTILE, "written": 3000}
    model = f"<!--<script>{HOSTILE * 5}"
    changes = ("<svg onload=alert(2)>\u202e\x00", "</script><b>&amp;\u2028`")
    lines = [
        line(request(f"{text} {HANDBOOK}", model), n, **fields) for n, text in enumerate(changes)
    ]
    log = write_log(tmp_path / "<img src=x onerror=alert(3)>.jsonl", [*lines, HOSTILE])

    show(log)
    page.locator(".finding").click()

    excerpts = page.locator(".finding-body .excerpts dd")
    expect(excerpts.first).to_contain_text("<svg onload=alert(2)>‹U+202E›‹U+0000›")  # noqa: RUF001
    expect(excerpts.last).to_contain_text("</script><b>&amp;")
    expect(page.locator(".conversation-detail h3").first).to_have_text(HOSTILE)
    expect(page.locator("#models td").first).to_have_text(model)
    expect(page.locator("#problems td").first).to_have_text(f"{log}:3")
    expect(page.locator("img, [onload], [onerror]")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    assert_tidy(page)


def test_the_page_loads_nothing_and_its_policy_refuses_markup_and_calls(browser, show):
    html = show(two_faults())
    with browser.new_context() as context:
        page, loaded = context.new_page(), []
        page.on("request", lambda request: loaded.append(request.url))
        page.goto(html.as_uri())
        page.locator(".finding").first.click()

        assert loaded == [html.as_uri()]
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>markup</b>'")
        with pytest.raises(Exception, match="Failed to fetch"):
            page.evaluate("fetch('data:,anything')")


def test_every_finding_of_the_example_log_opens(page, show):
    show(EXAMPLE)
    summary = analyze(EXAMPLE).summary

    expect(page.locator("h1")).to_contain_text(f"${summary.totals.lost_usd:.2f} lost")
    for finding, button in zip(summary.findings, page.locator(".finding").all(), strict=False):
        button.click()
        expect(page.locator(".finding-body")).to_contain_text(
            f"{finding.example.miss.lost_tokens:,} tokens"
        )
        expect(page.locator(".finding-body .fate.lost").first).to_be_visible()
    assert_tidy(page)


@pytest.mark.parametrize(
    ("ends", "marked"), [(("", " \t"), ["", "␣⇥"]), (("Be nice.", "Be nicer."), ["nice", "nicer"])]
)
def test_a_small_change_can_be_seen(page, show, ends, marked):
    show([line(request(HANDBOOK + end), n, written=3000) for n, end in enumerate(ends)])

    expect(page.locator(".request").locator("del, ins")).to_have_text(marked)


def test_a_healthy_log_says_so(page, show):
    show([line(request(), 0, written=3000), line(request(), 5, read=3000)])

    expect(page.locator("h1")).to_have_text("No cache misses in 2 requests")
    expect(page.locator(".alarm, .bad, .flag")).to_have_count(0)
    assert_tidy(page)


def test_a_log_with_no_times_is_charted_in_its_order(page, show):
    show([line(request(stamped(n)), written=3000) for n in range(3)])

    timeline = page.get_by_role("slider", name="Cost in the log's order")
    assert timeline.get_attribute("aria-valuetext").startswith("Request 3: ")
    expect(page.locator("main")).not_to_contain_text("1970")
    assert_tidy(page)


def test_an_unpriced_model_is_counted_in_tokens_and_never_as_free(page, show):
    show([line(request(stamped(n), "home-made"), n, written=3000) for n in range(3)])

    expect(page.locator("h1")).to_have_text("6K tokens lost to 2 cache misses")
    expect(page.get_by_text("No price is known for home-made")).to_be_visible()
    expect(page.get_by_role("slider", name="Tokens over time")).to_be_visible()
    expect(page.locator("main")).not_to_contain_text("$")
    assert_tidy(page)


def test_predictions_are_not_passed_off_as_bills(page, show):
    show([{"request": request(stamped(n))} for n in range(2)])

    expect(page.get_by_text("predicted from the rules, not billed, for 2 requests")).to_be_visible()
    expect(page.locator(".request")).to_contain_text("Predicted, not billed")


def test_30000_requests_with_no_bodies_make_a_small_page(page, show):
    def turn(n):
        """Every thousandth comes after an hour's pause."""
        usage = {"read": 5000} if n % 1000 else {"written": 5000}
        return line(
            None, n + 3600 * (n // 1000), conversation=f"c{max(0, n // 100 - 199)}", **usage
        )

    html = show(map(turn, range(30_000)))

    assert html.stat().st_size < 3_000_000
    assert page.locator("*").count() < 1500
    page.locator("#conversations .plot").press("End")
    expect(page.locator(".request")).to_contain_text("Request 20,000 of 20,000")
    page.get_by_role("button", name="Previous miss").click()
    expect(page.locator(".request")).to_contain_text("Request 19,001 of 20,000")
    expect(page.locator(".request")).to_contain_text("There is no request body")
    page.get_by_label("Find a conversation").fill("C100")
    expect(page.locator(".conversation strong")).to_have_text(["c100"])
    assert_tidy(page)


def test_the_theme_follows_the_system_until_it_is_switched(page, show):
    page.emulate_media(color_scheme="dark")
    show(two_faults())

    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 19, 22)")
    page.get_by_role("button", name="Dark theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(247, 245, 241)")
    page.emulate_media(color_scheme="light")


def test_search_finds_a_request_by_the_place_that_the_terminal_prints(page, show, tmp_path, capsys):
    show(two_faults())
    place = f"{tmp_path / 'log.jsonl'}:7"
    assert place in capsys.readouterr().out

    for typed in (place, "log.jsonl:7"):
        page.get_by_role("searchbox").fill(typed)
        expect(page.locator(".conversation strong")).to_have_text(["pause"])
        expect(page.locator(".request")).to_contain_text("Request 3 of 3")
    page.get_by_role("searchbox").fill("log.jsonl:70")
    expect(page.locator("#conversations .nothing")).to_be_visible()
