"""The analysis behind `report` and `diff`, for Python callers."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.compare import Comparison, compare
from warmfront.diagnosis.evidence import prompt_of
from warmfront.diagnosis.results import Diagnosis
from warmfront.errors import InputError
from warmfront.logs.files import PathName
from warmfront.logs.formats.native import exchange_from_record
from warmfront.logs.models_file import load_models
from warmfront.logs.reader import Problem, Progress, read_exchanges
from warmfront.prompt.model import PromptError
from warmfront.report.result import Report
from warmfront.report.summary import summarize


def analyze(
    paths: PathName | Iterable[PathName],
    *,
    separate: bool = False,
    models: PathName | None = None,
    progress: Progress | None = None,
) -> Report:
    """Explain and price every request in logs, folders of logs or state folders.

    `separate` gives each file a cache of its own. `models` names a file of prices and rules.
    Raises InputError where `warmfront report` would exit with 2.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    catalog = load_models(models)
    diagnoses: list[Diagnosis] = []
    problems: list[Problem] = []
    caches = read_exchanges(paths, separate=separate, on_problem=problems.append, progress=progress)
    for cache in caches:
        analyser = Analyser(catalog)
        for item in cache:
            if isinstance(item, Diagnosis):
                diagnoses.append(item)
            elif diagnosis := _observe(analyser, item, problems.append):
                diagnoses.append(diagnosis)
    problems.sort()
    if not diagnoses:
        cause = problems[0] if problems else f"{', '.join(map(str, paths))}: it holds no requests"
        raise InputError(f"nothing usable in {cause}")
    return Report(
        diagnoses=diagnoses,
        summary=summarize(diagnoses, catalog),
        problems=problems,
        files=list(dict.fromkeys(diagnosis.file for diagnosis in diagnoses)),
    )


def diff(
    first: Mapping[str, Any], second: Mapping[str, Any], *, models: PathName | None = None
) -> Comparison:
    """Where two requests part, and what the second loses if it is sent right after the first.

    Each is a request's body, or a line of the log format, whose usage corrects the estimates.
    """
    return compare(_exchange(first, "first"), _exchange(second, "second"), load_models(models))


def _observe(
    analyser: Analyser, exchange: Exchange, on_problem: Callable[[Problem], None]
) -> Diagnosis | None:
    """A request that is no prompt is a problem, yet its bill still counts."""
    try:
        diagnosis = analyser.observe(exchange)
    except RecursionError:
        on_problem(Problem(exchange.file, exchange.line, "JSON nested too deeply"))
        return None
    if exchange.request is None or diagnosis.markers is not None:
        return diagnosis
    failed = (exchange.status or 0) >= 400
    if not failed and (fault := _prompt_fault(exchange)):
        on_problem(Problem(exchange.file, exchange.line, f"the request is no prompt: {fault}"))
    return diagnosis if diagnosis.billed or failed else None


def _prompt_fault(exchange: Exchange) -> str | None:
    try:
        prompt_of(exchange)
    except PromptError as error:
        return str(error)
    return None


def _exchange(value: Mapping[str, Any], which: str) -> Exchange:
    record = dict(value) if "request" in value else {"request": dict(value)}
    try:
        # A request to count tokens is left out of logs, but it can be compared.
        exchange = exchange_from_record(record) or exchange_from_record({**record, "url": None})
        prompt = exchange and prompt_of(exchange)
    except InputError as error:
        raise InputError(f"the {which} request cannot be read: {error}") from None
    if exchange is None or prompt is None:
        raise InputError(f"the {which} request has no body")
    return exchange
