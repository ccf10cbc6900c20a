"""The options of the commands that read logs, and the reading itself."""

import argparse
from pathlib import Path

from warmfront.report.analysis import analyze
from warmfront.report.result import Report
from warmfront.report.terminal.progress import print_problems, progress_bar


def add_logs(parser: argparse.ArgumentParser, nargs: str = "+") -> None:
    parser.add_argument(
        "paths", nargs=nargs, metavar="PATH", help="a log, a folder of logs, a state folder or -"
    )
    parser.add_argument("--separate", action="store_true", help="give each file a cache of its own")
    add_models(parser)


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--models", type=Path, metavar="FILE", help="a TOML file of your own prices and rules"
    )


def analyze_logs(arguments: argparse.Namespace, *, every_problem: bool = False) -> Report:
    with progress_bar() as progress:
        report = analyze(
            arguments.paths, separate=arguments.separate, models=arguments.models, progress=progress
        )
    print_problems(report.problems, everything=every_problem)
    return report
