"""How fast the console loads over a large ledger, and what an open console costs the proxy.

python -m benchmarks.logs.console [--exchanges N] [--state-dir DIR]

It fills a ledger with a week of exchanges, starts a real `warmfront proxy` on it, and times the
real page in Chromium. Then it times the HTML report of 30,000 requests.
A `--state-dir` that has a ledger already is used as it is.
"""

import argparse
import http.client
import itertools
import json
import random
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, Page, sync_playwright
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from support.chromium import NO_BACKGROUND_NETWORK
from warmfront.apis.api import Provider
from warmfront.cache.prices import PriceBook
from warmfront.cache.usage import Usage
from warmfront.diagnosis.pricing import cost_of
from warmfront.diagnosis.results import Cause, Diagnosis, Estimate, Miss, Stretch
from warmfront.ledger.rows import Row, to_row
from warmfront.ledger.schema import FILE_NAME
from warmfront.ledger.writer import LedgerWriter, Retention
from warmfront.report.analysis import analyze
from warmfront.report.html.report import render_report
from warmfront.web.runner import serving

WEEK_S = 7 * 86400
WORKSPACES = 100
MODELS = ("claude-sonnet-4-5", "claude-haiku-4-5", "claude-opus-4-5", "claude-opus-4-1")
MISS_SHARE = 0.1
LOADS = 5
REPORT_REQUESTS = 30_000
CONSOLE = "http://127.0.0.1:{}/console"
ROUNDS = 2
ROUND_S = 6
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def template(model: str, cause: Cause | None, place: int, prices: PriceBook) -> Row:
    usage = Usage(20, 0, 30_500, 0, 300) if cause else Usage(20, 30_000, 500, 0, 300)
    rates = prices.rates("anthropic", model)
    stretch = Stretch(
        "messages.0.content.0", "user", "text", 3, 2500, None, False, False, True, False
    )
    miss = cause and Miss(
        cause=cause,
        lost_tokens=30_000,
        lost_usd=30_000 * (rates.short_write - rates.read),
        fix="Keep this block the same from one request to the next.",
        path=f"system.{place}.text",
        offset=118,
        outline=(stretch,) * 12,
    )
    diagnosis = Diagnosis(
        file="",
        line=0,
        provider=Provider.ANTHROPIC,
        model=model,
        workspace="",
        start_s=None,
        first_token_s=None,
        status=200,
        stop_reason="end_turn",
        conversation="0" * 24,
        markers=2,
        billed=usage,
        predicted=Estimate(usage),
        unjudged=None,
        estimated=False,
        cost=cost_of(usage, rates),
        miss=miss,
    )
    return to_row(diagnosis, "proxy", 0)


def week_of_rows(exchanges: int) -> Iterator[Row]:
    prices, chance, end_s = PriceBook(), random.Random(1), time.time()
    hits = [template(model, None, 0, prices) for model in MODELS]
    misses = [template(*each, prices) for each in itertools.product(MODELS, Cause, range(2))]
    for n in range(exchanges):
        row = chance.choice(misses if chance.random() < MISS_SHARE else hits)
        start_s = end_s - WEEK_S * (1 - n / exchanges)
        yield row._replace(
            uid=n,
            workspace=f"{chance.randrange(WORKSPACES):016x}",
            conversation=f"{n // 20:024x}",
            start_s=start_s,
            first_token_s=start_s + chance.uniform(0.5, 1.5) * (3 if row.cause else 1),
        )


def fill(file: Path, exchanges: int) -> None:
    rows = week_of_rows(exchanges)
    with closing(LedgerWriter(file, Retention())) as writer:
        while some := list(itertools.islice(rows, 20_000)):
            writer.append(some)
        writer.prune(time.time())


async def answer(request: Request) -> JSONResponse:
    await request.body()
    usage = {"input_tokens": 9, "cache_read_input_tokens": 50_000, "output_tokens": 1}
    return JSONResponse({"type": "message", "model": MODELS[0], "content": [], "usage": usage})


@contextmanager
def proxy(upstream: str, state_dir: Path) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "warmfront", "proxy", upstream, "--port", str(port)]
    command += ["--state-dir", str(state_dir)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None and not is_listening(port):
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def latencies_ms(port: int, duration_s: float) -> list[float]:
    """Of 200 KB requests, 50 a second."""
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": f"Turn {n}. " + "word " * 1000}
        for n in range(41)
    ]
    body = json.dumps({"model": MODELS[0], "max_tokens": 1, "messages": turns}).encode()
    headers = {"content-type": "application/json", "x-api-key": "benchmark"}
    found, end_s = [], time.perf_counter() + duration_s
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        while (start_s := time.perf_counter()) < end_s:
            connection.request("POST", "/v1/messages", body, headers)
            response = connection.getresponse()
            response.read()
            found.append((time.perf_counter() - start_s) * 1000)
            if response.status != 200:
                raise RuntimeError(f"the proxy answered {response.status}")
            time.sleep(max(0, start_s + 0.02 - time.perf_counter()))
    return found


def load(page: Page, url: str) -> float:
    """Seconds from navigating until the findings are on the screen."""
    start_s = time.perf_counter()
    page.goto(url, wait_until="commit")
    page.wait_for_function("document.querySelector('.finding')")
    page.evaluate(PAINTED)
    return time.perf_counter() - start_s


def switch(page: Page, field: str, value: str) -> float:
    """Seconds from the click until that view's answer is drawn."""
    start_s = time.perf_counter()
    with page.expect_response(f"**/api/*?*{field}={value}*") as response:
        page.get_by_role("button", name=value.capitalize(), exact=True).dispatch_event("click")
    response.value.finished()
    page.evaluate(PAINTED)
    return time.perf_counter() - start_s


def time_loads(browser: Browser, port: int) -> None:
    times_s = []
    for _ in range(LOADS):
        with browser.new_page(bypass_csp=True) as page:
            load_s = load(page, CONSOLE.format(port))
            views = (("window", "day"), ("window", "week"), ("by", "conversation"))
            times_s.append((load_s, *(switch(page, *view) for view in views)))
    print_times(("load", "to day", "to week", "by conversation"), times_s)


def time_proxy(browser: Browser, port: int) -> None:
    """The console polls every two seconds on the hour, and does the most work on the week."""
    found: dict[str, list[float]] = {"closed": [], "hour": [], "week": []}
    for _, (state, each) in itertools.product(range(ROUNDS), found.items()):
        with browser.new_page(bypass_csp=True) as page:
            if state != "closed":
                load(page, CONSOLE.format(port))
                switch(page, "window", state)
            each += latencies_ms(port, ROUND_S * (2 if state == "week" else 1))
    for state, each in found.items():
        print(
            f"{'console ' + state:<16} median {median(each):.2f} ms "
            f"({median(each) / median(found['closed']):.2f}x), "
            f"p95 {quantiles(each, n=20)[-1]:.2f} ms, of {len(each)} requests"
        )


def time_report(browser: Browser, folder: Path) -> None:
    """The HTML report on the ledger's kind of traffic, in conversations of a hundred requests."""
    rows = week_of_rows(REPORT_REQUESTS)
    with closing(LedgerWriter(folder / FILE_NAME, Retention())) as writer:
        writer.append([row._replace(workspace="", conversation=f"{row.uid % 300}") for row in rows])
    file = folder / "report.html"
    file.write_text(render_report(analyze(folder)), encoding="utf-8")
    times_s = []
    for _ in range(LOADS):
        with browser.new_page(bypass_csp=True) as page:
            load_s, start_s = load(page, file.as_uri()), time.perf_counter()
            page.evaluate("document.querySelector('.finding').click()")
            page.evaluate(PAINTED)
            times_s.append((load_s, time.perf_counter() - start_s))
    print(f"report           {file.stat().st_size / 1e6:.1f} MB for {REPORT_REQUESTS:,} requests")
    print_times(("load", "open a finding"), times_s)


def print_times(names: tuple[str, ...], times_s: list[tuple[float, ...]]) -> None:
    for name, each in zip(names, zip(*times_s, strict=True), strict=True):
        print(f"{name:<16} median {median(each):.2f} s, slowest {max(each):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--exchanges", type=int, default=1_000_000)
    parser.add_argument("--state-dir", type=Path)
    arguments = parser.parse_args()
    if (chromium := shutil.which("chromium")) is None:
        parser.error("chromium is not on PATH")
    upstream = Starlette(routes=[Route("/v1/messages", answer, methods=["POST"])])
    with TemporaryDirectory() as scratch, serving(upstream) as url, sync_playwright() as driver:
        file = (arguments.state_dir or Path(scratch)) / FILE_NAME
        if not file.exists():
            fill(file, arguments.exchanges)
        print(f"ledger           {file.stat().st_size / 1e6:.0f} MB")
        with proxy(url, file.parent) as port:
            latencies_ms(port, 2)
            browser = driver.chromium.launch(executable_path=chromium, args=NO_BACKGROUND_NETWORK)
            time_loads(browser, port)
            time_proxy(browser, port)
        time_report(browser, Path(scratch) / "report")


if __name__ == "__main__":
    main()
