"""The options of the commands that read logs, and the reading itself."""

import argparse
import os
from pathlib import Path
from typing import Any

from warmfront.apis.fields import RecordError
from warmfront.errors import InputError
from warmfront.logs.files import read_file
from warmfront.logs.values import parse_json
from warmfront.report.analysis import analyze
from warmfront.report.result import Report
from warmfront.report.terminal.progress import print_problems, progress_bar

_MOST_WORKERS = 8


def add_logs(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument(
        "paths", nargs=nargs, metavar="PATH", help="a log, a folder of logs, a state folder or -"
    )
    parser.add_argument("--separate", action="store_true", help="analyse each file on its own")
    add_models(parser)


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models", type=Path, metavar="FILE", help="a TOML file of your own prices and rules"
    )


def add_no_excerpts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-excerpts", action="store_false", dest="excerpts", help="quote no prompt text"
    )


def analyze_logs(
    arguments: argparse.Namespace, *, every_problem: bool = False, **options: Any
) -> Report:
    """`options` are those of `analyze`."""
    with progress_bar() as progress:
        options |= {"separate": arguments.separate, "models": arguments.models}
        report = analyze(arguments.paths, progress=progress, workers=_workers(), **options)
    print_problems(report.problems, everything=every_problem)
    return report


def _workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def load_request(name: str) -> dict[str, Any]:
    data = read_file(name)
    try:
        value = parse_json(data)
    except RecordError as error:
        raise InputError(f"{name}: {error}. Give a file that holds one request.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name}: not a JSON object. Give a file that holds one request.")
    return value
