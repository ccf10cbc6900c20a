"""`warmfront report`: explain and price every cache miss in logs."""

import argparse
import atexit
import gc
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from warmfront.cli.options import percent
from warmfront.cli.reading import add_logs, add_no_excerpts, analyze_logs
from warmfront.errors import InputError
from warmfront.logs.values import parse_duration_s, parse_time_s
from warmfront.prompt.model import ONE_DAY_S
from warmfront.report.baseline import compare_reports
from warmfront.report.groups import GROUPINGS
from warmfront.report.result import Report
from warmfront.report.spreadsheet import write_csv
from warmfront.report.terminal.brief import gate
from warmfront.report.terminal.text import json_text, plain

_ALLOCATIONS_PER_COLLECTION = 1_000_000
_DATE = re.compile(r"\d{4}-?\d\d-?\d\d")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_logs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every request")
    parser.add_argument(
        "--html", type=Path, metavar="FILE", help="also write a page, which quotes prompt excerpts"
    )
    parser.add_argument(
        "--csv", type=Path, metavar="FILE", help="also write a row for each request, or each group"
    )
    parser.add_argument(
        "--by", choices=GROUPINGS, metavar="KEY", help=f"group by {', '.join(GROUPINGS)}"
    )
    parser.add_argument(
        "--since",
        type=_when_s,
        metavar="WHEN",
        help="start at this date or time in UTC, or at an age such as 7d",
    )
    parser.add_argument(
        "--until", type=_until_s, metavar="WHEN", help="end then; a date includes its whole day"
    )
    add_no_excerpts(parser)
    parser.add_argument(
        "--max-lost",
        type=percent,
        metavar="PERCENT",
        help="exit with 1 if misses are more than this share of the input cost",
    )
    parser.add_argument(
        "--baseline", metavar="OLD", help="an earlier log or folder: also show what has changed"
    )
    parser.add_argument("--all", action="store_true", help="show every finding and problem in full")


def run(arguments: argparse.Namespace) -> int:
    logs = [*arguments.paths, *filter(None, [arguments.baseline])]
    if arguments.html:
        _check_output(arguments.html, (".html", ".htm"), logs)
    if arguments.csv:
        _check_output(arguments.csv, (".csv",), logs)
    # Results pile up and hold no cycles. At its usual rate, and once more at exit, the collector
    # would take a seventh of the time to find that out.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    report = analyze_logs(
        arguments,
        every_problem=arguments.all,
        by=arguments.by,
        since_s=arguments.since,
        until_s=arguments.until,
        excerpts=arguments.excerpts,
    )
    if arguments.baseline:
        earlier = argparse.Namespace(**vars(arguments) | {"paths": [arguments.baseline]})
        before = analyze_logs(earlier, excerpts=arguments.excerpts).summary
        report = replace(report, baseline=compare_reports(before, report.summary))
    if arguments.html:
        from warmfront.report.html.report import render_report

        page = render_report(report)
        with _writing(arguments.html) as file:
            file.write(page)
    if arguments.csv:
        with _writing(arguments.csv) as file:
            write_csv(report, file)
    if arguments.json:
        _print_json(report)
    else:
        # Rich is slow to import, and scripts do not need it.
        from warmfront.report.terminal.report import print_report

        print_report(report, everything=arguments.all)
        for path in filter(None, (arguments.html, arguments.csv)):
            print(f"Wrote {plain(str(path))}")
    if arguments.max_lost is None:
        return 0
    if report.summary.unjudged:
        print("warmfront: --max-lost covers only the requests that can be judged", file=sys.stderr)
    if fault := gate(report.summary, arguments.max_lost):
        print(f"warmfront: {fault}", file=sys.stderr)
    return 1 if fault else 0


def _when_s(text: str) -> float:
    if (age_s := parse_duration_s(text)) is not None:
        return time.time() - age_s
    with suppress(InputError):
        if (time_s := parse_time_s(text)) is not None:
            return time_s
    raise argparse.ArgumentTypeError(f"{text!r} is not such as 2026-03-01, 2026-03-01T09:30 or 7d")


def _until_s(text: str) -> float:
    return _when_s(text) + (ONE_DAY_S if _DATE.fullmatch(text) else 0)


def _check_output(path: Path, suffixes: tuple[str, ...], logs: list[str]) -> None:
    """`report --html *.jsonl` would otherwise put the page in place of the first log."""
    if not path.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    if not (path.is_file() and path.stat().st_size):
        return
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{path} exists and is not an {suffixes[0]} file. Give another name.")
    if path.resolve() in (Path(log).resolve() for log in logs):
        raise InputError(f"{path} is one of the logs. Give another name.")


@contextmanager
def _writing(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("w", encoding="utf-8", errors="replace", newline="") as file:
            yield file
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
