"""`warmfront report`: explain and price every cache miss in logs."""

import argparse
import atexit
import gc
import math
import sys
from pathlib import Path

from warmfront.cli.reading import add_logs, analyze_logs
from warmfront.errors import InputError
from warmfront.report.result import Report
from warmfront.report.terminal.text import json_text

_ALLOCATIONS_PER_COLLECTION = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_logs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every request")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page, which quotes prompt excerpts"
    )
    parser.add_argument(
        "--max-lost",
        type=_percent,
        metavar="PERCENT",
        help="exit with 1 if misses are more than this share of the input cost",
    )
    parser.add_argument("--all", action="store_true", help="show every finding and problem in full")


def run(arguments: argparse.Namespace) -> int:
    if arguments.html:
        _check_page_path(arguments.html)
    # Results pile up and hold no cycles. At its usual rate, and once more at exit, the collector
    # would take a seventh of the time to find that out.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    report = analyze_logs(arguments, every_problem=arguments.all)
    if arguments.html:
        _write_page(report, arguments.html)
    if arguments.json:
        _print_json(report)
    else:
        # Rich is slow to import, and scripts do not need it.
        from warmfront.report.terminal.report import print_report

        print_report(report, everything=arguments.all)
    if arguments.max_lost is None or report.lost_percent <= arguments.max_lost:
        return 0
    print(
        f"warmfront: misses are {report.lost_percent:.3g}% of the input, "
        f"over the limit of {arguments.max_lost:g}%",
        file=sys.stderr,
    )
    return 1


def _percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    return percent


def _check_page_path(path: Path) -> None:
    """`report --html *.jsonl` would otherwise put the page in place of the first log."""
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    if path.suffix.lower() not in (".html", ".htm") and path.is_file() and path.stat().st_size:
        raise InputError(f"{path} exists and is not an .html file. Give the page another name.")


def _write_page(report: Report, path: Path) -> None:
    from warmfront.report.html.report import render_report

    page = render_report(report)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def _print_json(report: Report) -> None:
    """A request a line, so that a long report is never held twice."""
    write = sys.stdout.write
    write(json_text(report.overview_json(), indent=True).removesuffix("\n}"))
    write(',\n  "requests": [')
    for index, request in enumerate(report.requests_json()):
        write(f"{',' if index else ''}\n    {json_text(request)}")
    write("\n  ]\n}\n")
