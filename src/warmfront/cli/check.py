"""`warmfront check`: requests' blocks and markers, and what would keep them from caching."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.cli.reading import add_models, add_no_excerpts, load_request
from warmfront.diagnosis.check import Checkup, check
from warmfront.errors import InputError
from warmfront.logs.models_file import load_models
from warmfront.logs.reader import Problem, read_exchanges
from warmfront.prompt.model import PromptError
from warmfront.report.analysis import as_exchange
from warmfront.report.terminal.check import Checked, print_checkup, print_checkups
from warmfront.report.terminal.progress import print_problems
from warmfront.report.terminal.text import json_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a request's body, a log, a folder of logs or -"
    )
    parser.add_argument("--model", help="check each request as if it went to this model")
    parser.add_argument("--json", action="store_true", help="print JSON, with every block")
    add_models(parser)
    add_no_excerpts(parser)


def run(arguments: argparse.Namespace) -> int:
    catalog = load_models(arguments.models)
    checked: list[Checked] = []
    problems: list[Problem] = []
    for path in arguments.paths:
        before = len(checked)
        for exchange in _exchanges(path, problems):
            if arguments.model and exchange.request is not None:
                exchange.model = arguments.model
                exchange.request = {**exchange.request, "model": arguments.model}
            try:
                checkup = check(exchange, catalog)
            except PromptError as error:
                problems.append(Problem(exchange.file, exchange.line, str(error)))
                continue
            if not arguments.excerpts:
                faults = [each._replace(excerpt=None) for each in checkup.faults]
                checkup = replace(checkup, faults=faults)
            if checked:
                # Only a request on its own is drawn, and a log's blocks would fill the memory.
                checkup = replace(checkup, blocks=[])
            checked.append(Checked(exchange.file or path, exchange.line, checkup))
        if len(checked) == before:
            raise InputError(f"{path} holds no request's body, which is what `check` reads")
    print_problems(problems, everything=False)
    if arguments.json:
        print(json_text(_as_json(checked), indent=True))
    elif len(checked) == 1:
        print_checkup(checked[0].checkup)
    else:
        print_checkups(checked)
    return 1 if any(each.checkup.faults for each in checked) else 0


def _exchanges(path: str, problems: list[Problem]) -> Iterator[Exchange]:
    """A file is one request if it can be read as one, and else a log."""
    no_request: InputError | None = None
    if not Path(path).is_dir():
        try:
            exchange = as_exchange(load_request(path), path)
        except InputError as error:
            if path == "-":
                raise
            no_request = error
        else:
            yield exchange
            return
    try:
        for cache in read_exchanges([path], on_problem=problems.append):
            for each in cache:
                if isinstance(each, Exchange) and each.request is not None:
                    no_request = None
                    yield each
    except InputError as error:
        raise no_request or error from None


def _as_json(checked: list[Checked]) -> dict[str, Any]:
    def fields(checkup: Checkup) -> dict[str, Any]:
        known = {name: value for name, value in vars(checkup).items() if name != "blocks"}
        return known | {"faults": [fault._asdict() for fault in checkup.faults]}

    if len(checked) == 1:
        only = checked[0].checkup
        return fields(only) | {"blocks": [block._asdict() for block in only.blocks]}
    return {"requests": [{"file": file, "line": line, **fields(c)} for file, line, c in checked]}
