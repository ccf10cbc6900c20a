"""The analysis behind `report` and `diff`, for Python callers."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from warmfront.apis.exchange import Exchange
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.compare import Comparison, compare
from warmfront.diagnosis.facts import prompt_of
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.overlap import without_copies
from warmfront.diagnosis.paths import public_path, public_rejection, public_stretch
from warmfront.diagnosis.results import Diagnosis, Miss, Unjudged
from warmfront.errors import InputError
from warmfront.ledger import Savings, read_savings
from warmfront.ledger.schema import FILE_NAME
from warmfront.logs.files import PathName, find_files
from warmfront.logs.formats.native import exchange_from_record
from warmfront.logs.models_file import load_models
from warmfront.logs.reader import Problem, Progress, read_exchanges
from warmfront.prompt.model import PromptError
from warmfront.report.groups import group_by
from warmfront.report.result import Report
from warmfront.report.summary import summarize


def analyze(
    paths: PathName | Iterable[PathName],
    *,
    separate: bool = False,
    models: PathName | None = None,
    progress: Progress | None = None,
    by: str | None = None,
    since_s: float | None = None,
    until_s: float | None = None,
    excerpts: bool = True,
    workers: int = 1,
) -> Report:
    """Explain and price every request in logs, folders of logs or state folders.

    `separate` gives each file a cache of its own. `models` names a file of prices and rules.
    Requests before `since_s` are left out, yet explain those after it.
    Raises InputError where `warmfront report` would exit with 2.
    """
    paths = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    catalog = load_models(models)
    diagnoses: list[Diagnosis] = []
    recorded: list[Diagnosis] = []
    layouts: list[Layout] = []
    problems: list[Problem] = []
    caches = read_exchanges(
        paths,
        separate=separate,
        on_problem=problems.append,
        progress=progress,
        workers=workers,
        sums=True,
    )
    for cache in caches:
        analyser = Analyser(catalog, hindsight=True)
        for item in cache:
            if isinstance(item, Diagnosis):
                recorded.append(item)
            elif diagnosis := _observe(analyser, item, problems.append):
                diagnoses.append(diagnosis)
        layouts += analyser.finish()
    _doubt_lines_without_responses(diagnoses)
    diagnoses = without_copies(diagnoses, recorded) if recorded else diagnoses
    problems.sort()
    if not diagnoses:
        cause = problems[0] if problems else f"{', '.join(map(str, paths))}: it holds no requests"
        raise InputError(f"nothing usable in {cause}")
    if since_s is not None or until_s is not None:
        diagnoses = _within(diagnoses, since_s or 0.0, math.inf if until_s is None else until_s)
        # A map's bill covers all of its requests, so it is kept only if the period holds them.
        layouts = [
            each for each in layouts if each.lies_within(since_s or 0.0, until_s or math.inf)
        ]
    if not excerpts:
        for each in diagnoses:
            each.miss = each.miss and _unquoted(each.miss)
            each.rejection = each.rejection and public_rejection(each.rejection)
    return Report(
        by=by,
        groups=group_by(diagnoses, by) if by else [],
        diagnoses=diagnoses,
        summary=summarize(diagnoses, catalog, layouts),
        problems=problems,
        files=list(dict.fromkeys(diagnosis.file for diagnosis in diagnoses)),
        savings=_savings(paths, since_s, until_s),
    )


def diff(
    first: Mapping[str, Any],
    second: Mapping[str, Any],
    *,
    models: PathName | None = None,
    excerpts: bool = True,
) -> Comparison:
    """Where two requests part, and what the second loses if it is sent right after the first.

    Each is a request's body, or a line of the log format, whose usage corrects the estimates.
    """
    exchanges = as_exchange(first, "the first request"), as_exchange(second, "the second request")
    found = compare(*exchanges, load_models(models))
    if excerpts:
        return found
    change = found.change and found.change._replace(
        before="", after="", path=public_path(found.change.path)
    )
    return replace(
        found,
        change=change,
        miss=found.miss and _unquoted(found.miss),
        first_rejections=tuple(map(public_rejection, found.first_rejections)),
        second_rejections=tuple(map(public_rejection, found.second_rejections)),
    )


def _doubt_lines_without_responses(diagnoses: list[Diagnosis]) -> None:
    """A prediction counts only in a log of requests alone. In any other, a response is missing."""
    if predicted := [each for each in diagnoses if each.by_prediction]:
        answered = {each.file for each in diagnoses if not (each.by_prediction or each.failed)}
        for each in predicted:
            if each.file in answered:
                each.by_prediction = False
                each.unjudged = None if each.miss else Unjudged.NO_RESPONSE


def _savings(paths: list[PathName], since_s: float | None, until_s: float | None) -> Savings | None:
    """Replicas share their ledgers' rows, but each keeps the savings of its own traffic."""
    folders = (file.parent for file in find_files(paths).ledgers if file.name == FILE_NAME)
    found = (read_savings(folder, since_s=since_s, until_s=until_s) for folder in folders)
    sums = [sum(column) for column in zip(*filter(None, found), strict=True)]
    return Savings(*sums) if sums else None


def _unquoted(miss: Miss) -> Miss:
    path, outline = miss.path and public_path(miss.path), tuple(map(public_stretch, miss.outline))
    return replace(miss, before=None, after=None, path=path, outline=outline)


def _within(diagnoses: list[Diagnosis], since_s: float, until_s: float) -> list[Diagnosis]:
    kept = [d for d in diagnoses if d.start_s is not None and since_s <= d.start_s < until_s]
    if not kept:
        if not (times_s := [each.start_s for each in diagnoses if each.start_s is not None]):
            raise InputError("the logs have no times")
        first, last = (datetime.fromtimestamp(pick(times_s), UTC) for pick in (min, max))
        raise InputError(
            "no request began in that period. "
            f"The logs run from {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC."
        )
    return kept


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


def as_exchange(value: Mapping[str, Any], which: str) -> Exchange:
    record = dict(value) if "request" in value else {"request": dict(value)}
    try:
        # A request to count tokens is left out of logs, but it can be compared.
        exchange = exchange_from_record(record) or exchange_from_record({**record, "url": None})
        prompt = exchange and prompt_of(exchange)
    except InputError as error:
        raise InputError(f"{which} cannot be read: {error}") from None
    if exchange is None or prompt is None:
        raise InputError(f"{which} has no body")
    return exchange
