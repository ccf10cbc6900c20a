"""Exports in CSV, as rows that read like the same export's JSON."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self

from warmfront.apis.fields import RecordError
from warmfront.logs.values import MAX_LINE_BYTES
from warmfront.prompt.jsontext import Fields

_COLUMNS = ("usage_date_utc", "num_model_requests", "usageDetails", "usage_details", "call_type")
_HEADER = re.compile(rf"^[^{{\n]*?\b(?:{'|'.join(_COLUMNS)})\b(?![\"']?:)", re.MULTILINE)
"""A line that names a column which tells a format."""
_HEAD_BYTES = 4096
_MOST_SEPARATORS = 2_000_000
_DECIMAL = re.compile(r"\d+\.0")


def is_table(head: bytes) -> bool:
    text = head[:_HEAD_BYTES].decode(errors="replace").lstrip()
    return not text.startswith(("{", "[")) and _HEADER.search(text.replace("\r", "\n")) is not None


def read_rows(
    stream: BinaryIO, on_problem: Callable[[int, str], None]
) -> Iterator[tuple[int, Fields]]:
    """Each row with its last line. An empty cell is null, and lines above the header are titles."""
    lines = _Lines(stream)
    header = next(filter(_HEADER.match, lines), "")
    delimiter = max(",;\t|", key=header.count)
    csv.field_size_limit(MAX_LINE_BYTES)
    try:
        names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            lines.start_row()
            if not any(cells := [cell.strip() for cell in row]) or cells == names:
                continue
            if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                fault = f"a row of {len(cells)} cells under a header of {len(names)} is left out"
                on_problem(lines.number, fault)
            else:
                yield lines.number, dict(zip(names, map(_value, cells), strict=False))
    except csv.Error as error:
        raise RecordError(f"not valid CSV on line {lines.number}: {error}") from None


class _Lines:
    """A file's lines, with a limit on how much of them one row may take."""

    def __init__(self, stream: BinaryIO) -> None:
        self._text = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
        self.number = 0
        self.start_row()

    def start_row(self) -> None:
        self._chars = self._separators = 0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if not (line := self._text.readline(MAX_LINE_BYTES + 1)):
            raise StopIteration
        self.number += 1
        self._chars += len(line)
        self._separators += sum(map(line.count, ",;\t|"))
        if self._chars > MAX_LINE_BYTES or self._separators > _MOST_SEPARATORS:
            limits = f"{MAX_LINE_BYTES >> 20} MiB or {_MOST_SEPARATORS:,} separators"
            raise RecordError(f"the row on line {self.number} has more than {limits}")
        return line


def _value(cell: str) -> str | None:
    """Data frames write a count as 13.0."""
    return cell[:-2] if _DECIMAL.fullmatch(cell) else cell or None
