"""Exports in CSV, as rows that read like the same export's JSON."""

import csv
import io
import re
from collections.abc import Iterator
from typing import BinaryIO

from warmfront.apis.fields import RecordError
from warmfront.logs.values import MAX_RECORD_BYTES
from warmfront.prompt.jsontext import Fields

_COLUMNS = ("usage_date_utc", "num_model_requests", "usageDetails", "usage_details", "call_type")
_HEADER = re.compile(rf"^[^{{\n]*?\b(?:{'|'.join(_COLUMNS)})\b(?![\"']?:)", re.MULTILINE)
"""A line that names a column which tells a format."""
_HEAD_BYTES = 4096
_DECIMAL = re.compile(r"\d+\.0")


def is_table(head: bytes) -> bool:
    text = head[:_HEAD_BYTES].decode(errors="replace").lstrip()
    return not text.startswith(("{", "[")) and _HEADER.search(text.replace("\r", "\n")) is not None


def read_rows(stream: BinaryIO) -> Iterator[tuple[int, Fields]]:
    """Each row with its last line. An empty cell is null, and lines above the header are titles."""
    lines = io.TextIOWrapper(stream, "utf-8-sig", errors="replace", newline="")
    start, header = next(((n, s) for n, s in enumerate(lines, 1) if _HEADER.match(s)), (0, ""))
    delimiter = max(",;\t|", key=header.count)
    csv.field_size_limit(MAX_RECORD_BYTES)
    names = [name.strip() for name in next(csv.reader([header], delimiter=delimiter), [])]
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            if any(cells := [cell.strip() for cell in row]) and cells != names:
                if len(cells) < len(names) - names.count("") or any(cells[len(names) :]):
                    raise RecordError(
                        f"line {start + rows.line_num} does not fit the header; reading ends"
                    )
                yield start + rows.line_num, dict(zip(names, map(_value, cells), strict=False))
    except csv.Error as error:
        raise RecordError(f"not valid CSV on line {start + rows.line_num}: {error}") from None


def _value(cell: str) -> str | None:
    """Data frames write a count as 13.0."""
    return cell[:-2] if _DECIMAL.fullmatch(cell) else cell or None
