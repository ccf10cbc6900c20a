"""`warmfront diff`: where two requests part, and what is lost."""

import argparse
from typing import Any

from warmfront.apis.fields import RecordError
from warmfront.cli.reading import add_models
from warmfront.diagnosis.compare import Comparison
from warmfront.errors import InputError
from warmfront.logs.files import read_file
from warmfront.logs.values import parse_json
from warmfront.report.analysis import diff
from warmfront.report.result import miss_json, usage_json
from warmfront.report.terminal.diff import print_comparison
from warmfront.report.terminal.text import json_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A.json", help="a request's body, a line of a log, or -")
    parser.add_argument("second", metavar="B.json", help="the request that follows it")
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_models(parser)


def run(arguments: argparse.Namespace) -> int:
    comparison = diff(_load(arguments.first), _load(arguments.second), models=arguments.models)
    if arguments.json:
        print(json_text(_as_json(comparison), indent=True))
    else:
        print_comparison(comparison)
    broken = comparison.miss or comparison.first_rejections or comparison.second_rejections
    return 1 if broken else 0


def _load(name: str) -> dict[str, Any]:
    data = read_file(name)
    try:
        value = parse_json(data)
    except RecordError as error:
        raise InputError(f"{name}: {error}. Give a file that holds one request.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name}: not a JSON object. Give a file that holds one request.")
    return value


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
