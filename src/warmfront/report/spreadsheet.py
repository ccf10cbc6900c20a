"""The report as CSV: a row for each group, or without groups for each request."""

import csv
from collections.abc import Iterator
from typing import TextIO

from warmfront.prompt.jsontext import Fields
from warmfront.report.result import Report, group_json
from warmfront.report.terminal.text import plain

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_REQUEST = ("file", "line", "time", "provider", "model", "workspace", "project", "conversation")
_USAGE = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_ADDED = ("predicted_requests", "lost_seconds", "unbilled_input_estimate_usd")
_MISS = ("cause", "path", "pattern", "lost_tokens", "lost_usd", "fix")


def write_csv(report: Report, file: TextIO) -> None:
    # Quoted, text stays one cell where the reader also splits at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    rows = _group_rows(report) if report.by else _request_rows(report)
    for index, row in enumerate(rows):
        if not index:
            writer.writerow(report.by if name == "key" else name for name in row)
        writer.writerow(map(_cell, row.values()))


def _group_rows(report: Report) -> Iterator[Fields]:
    for row in map(group_json, report.groups):
        # New columns go last, since a spreadsheet may know the others by their place.
        verdicts, added = row.pop("verdicts"), {name: row.pop(name) for name in _ADDED}
        yield row | {"hit_requests": verdicts["hit"], "new_requests": verdicts["new"]} | added


def _request_rows(report: Report) -> Iterator[Fields]:
    for request in report.requests_json():
        billed, miss = request["billed"] or {}, request["miss"] or {}
        yield {
            **{name: request[name] for name in _REQUEST},
            **{name: billed.get(name) for name in _USAGE},
            "cost_usd": request["cost_usd"],
            **{name: miss.get(name) for name in _MISS},
            "unjudged": request["unjudged"],
            "verdict": request["verdict"],
            "by_prediction": request["by_prediction"],
        }


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts as a formula does, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
