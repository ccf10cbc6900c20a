"""`warmfront diff`: where two requests part, and what is lost."""

import argparse
from typing import Any

from warmfront.cli.reading import add_models, add_no_excerpts, load_request
from warmfront.diagnosis.compare import Comparison
from warmfront.report.analysis import diff
from warmfront.report.result import miss_json, usage_json
from warmfront.report.terminal.diff import print_comparison
from warmfront.report.terminal.text import json_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", help="a request's body, a line of a log, or -")
    parser.add_argument("second", metavar="B.json", help="the request that follows it")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_models(parser)
    add_no_excerpts(parser)


def run(arguments: argparse.Namespace) -> int:
    first, second = load_request(arguments.first), load_request(arguments.second)
    comparison = diff(first, second, models=arguments.models, excerpts=arguments.excerpts)
    if arguments.json:
        print(json_text(_as_json(comparison), indent=True))
    else:
        print_comparison(comparison)
    broken = comparison.miss or comparison.first_rejections or comparison.second_rejections
    return 1 if broken else 0


def _as_json(comparison: Comparison) -> dict[str, Any]:
    change = comparison.change
    fields = ("cause", "path", "offset", "pattern", "before", "after")
    return {
        "change": change and {name: getattr(change, name) for name in fields},
        "miss": comparison.miss and miss_json(comparison.miss),
        "first": {
            "predicted": usage_json(comparison.first),
            "rejections": comparison.first_rejections,
        },
        "second": {
            "predicted": usage_json(comparison.second),
            "rejections": comparison.second_rejections,
        },
    }
