"""`warmfront check`: one request's blocks and markers, and what would keep it from caching."""

import argparse
from dataclasses import replace
from typing import Any

from warmfront.cli.reading import add_models, add_no_excerpts, load_request
from warmfront.diagnosis.check import Checkup, check
from warmfront.logs.models_file import load_models
from warmfront.report.analysis import as_exchange
from warmfront.report.terminal.check import print_checkup
from warmfront.report.terminal.text import json_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "request", metavar="REQUEST.json", help="a request's body, a line of a log, or -"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every block")
    add_models(parser)
    add_no_excerpts(parser)


def run(arguments: argparse.Namespace) -> int:
    exchange = as_exchange(load_request(arguments.request), arguments.request)
    checkup = check(exchange, load_models(arguments.models))
    if not arguments.excerpts:
        checkup = replace(checkup, faults=[each._replace(excerpt=None) for each in checkup.faults])
    if arguments.json:
        print(json_text(_as_json(checkup), indent=True))
    else:
        print_checkup(checkup)
    return 1 if checkup.faults else 0


def _as_json(checkup: Checkup) -> dict[str, Any]:
    return vars(checkup) | {
        "blocks": [block._asdict() for block in checkup.blocks],
        "faults": [fault._asdict() for fault in checkup.faults],
    }
