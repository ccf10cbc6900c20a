"""JSON values and times, as logs really spell them."""

import json
import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from warmfront.apis.fields import RecordError
from warmfront.prompt.jsontext import decode

MAX_RECORD_BYTES = 512 * 2**20
"""Of one body, or one file that is a single document."""
MAX_LINE_BYTES = 64 * 2**20
"""Of one line of JSON Lines or one row of CSV: twice the largest request that an API takes."""
MAX_LINE_OBJECTS = 500_000
MAX_DOCUMENT_OBJECTS = 4_000_000

_LAST_TIME_S = 4_102_444_800
"""The year 2100. A larger number counts milliseconds."""
_EPOCH = re.compile(r"\d{10,13}(?:\.\d+)?", re.ASCII)
_UNITS_S = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(rf"(\d*\.?\d+)({'|'.join(_UNITS_S)})")


def parse_json(data: bytes | str) -> Any:
    try:
        return decode(data)
    except (ValueError, RecursionError) as error:
        raise RecordError(describe_json_error(error)) from None


def check_objects(data: bytes, most: int) -> None:
    """Refuse JSON of so many small values that it would take many times its size to hold."""
    if len(data) < 2 * most:
        return
    count = data.count
    # What an escaped quote or a space follows is mostly within a string.
    objects = count(b"{") - count(b'{\\"') + count(b"[") // 3
    if objects + (count(b",") - count(b',\\"') - count(b", ")) // 5 > most:
        raise RecordError(f"JSON with more than about {most:,} objects; split it")


def describe_json_error(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return "JSON nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return f"not UTF-8 text (byte {error.start + 1})"
    if not isinstance(error, json.JSONDecodeError):
        return "a number with too many digits"
    if not error.doc.strip():
        return "it is empty"
    if error.msg.startswith("Unterminated") or not error.doc[error.pos :].strip():
        return "JSON that is cut off before its end"
    if error.msg == "Extra data" and error.doc[error.pos - 1 : error.pos + 1] == "\r{":
        return "lines end in a carriage return alone; save the file with LF or CRLF line ends"
    line = f"line {error.lineno}, " if error.lineno > 1 else ""
    return f"not valid JSON: {error.msg.removesuffix(' at')} at {line}column {error.colno}"


def parse_time_s(value: Any) -> float | None:
    """Read ISO 8601, an HTTP date, or seconds or milliseconds since the epoch. No zone is UTC."""
    if value is None or value == "":
        return None
    time_s: float | None
    if isinstance(value, str):
        try:
            # Some epoch numbers would pass for a compact date.
            moment = datetime.fromisoformat(value) if value[4:5] == "-" else _other_time(value)
        except ValueError:
            moment = _other_time(value)
        if moment is not None:
            time_s = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        else:
            time_s = parse_time_s(float(value)) if _EPOCH.fullmatch(value) else None
    elif isinstance(value, int | float) and 0 <= value < 1000 * _LAST_TIME_S:
        time_s = value / (1 if value < _LAST_TIME_S else 1000)
    else:
        time_s = None
    if time_s is None or not 0 <= time_s < _LAST_TIME_S:
        raise RecordError(f"the time {value!r:.40} is not ISO 8601, such as 2026-03-01T09:30:00Z")
    return time_s


def parse_duration_s(text: str) -> float | None:
    """Read `250ms`, `90s`, `10m`, `1h30m`, `7d` or `2w`."""
    text = text.lower().replace(" ", "")
    if not text or _DURATION.sub("", text):
        return None
    return sum(float(number) * _UNITS_S[unit] for number, unit in _DURATION.findall(text))


def _other_time(text: str) -> datetime | None:
    for parse in () if _EPOCH.fullmatch(text) else (_loose_iso_time, _http_time):
        with suppress(ValueError, OverflowError):
            return parse(text)
    return None


def _loose_iso_time(text: str) -> datetime:
    return datetime.fromisoformat(text.upper().strip().removesuffix(" UTC"))


def _http_time(text: str) -> datetime:
    # Slow to import, and only cassettes need it.
    from email.utils import parsedate_to_datetime

    return parsedate_to_datetime(text)


def header(headers: Any, name: str) -> str:
    """A header's values, from a mapping of strings or of lists, or from a list of pairs."""
    if not headers:
        return ""
    if isinstance(headers, dict):
        pairs = list(headers.items())
    elif isinstance(headers, list):
        pairs = [(h.get("name"), h.get("value")) if isinstance(h, dict) else h for h in headers]
    else:
        return ""
    found: list[Any] = []
    for pair in pairs:
        if isinstance(pair, list | tuple) and len(pair) == 2 and str(pair[0]).lower() == name:
            found += pair[1] if isinstance(pair[1], list) else [pair[1]]
    return ",".join(value for value in found if isinstance(value, str))
