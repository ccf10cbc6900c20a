"""Where two texts part, how alike they are, and what kind of thing differs."""

import re

from warmfront.diagnosis.results import Pattern
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Block

FORGOTTEN = "\uffff"
"""Stands for each character of a text of which only a digest was kept. It is no character."""
_SAMPLES = 24
_SAMPLE_CHARS = 32
_NEARBY_CHARS = 48
_EXCERPT_BEFORE_CHARS = 24
_EXCERPT_AFTER_CHARS = 48

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_TIMESTAMP = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[T _]\d\d?[:-]\d\d(?:[:-]\d\d(?:[.,]\d+)?)?)?"
    r"|\d\d?[/.-]\d\d?[/.-]\d{4}"
    r"|\b\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
    r"|\b20\d{6}T\d{6}"
    rf"|\b{_MONTH} +\d\d?\b(?:st|nd|rd|th)?(?:,? \d{{4}})?"
    rf"|\b\d\d?(?:st|nd|rd|th)? {_MONTH}(?:,? \d{{4}})?"
    r"|\b(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day\b"
    r"|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?=,? \w+ \w+ \d)"
    r"|\b(?:1[5-9]|2[01])\d{8}(?:\d{3}|\.\d+)?\b"
)
_ID = re.compile(
    r"(?<![\w-])(?=[\w-]*\d)[\w-]{6,}|\b(?:[0-9a-f]{8,}|(?=[a-f]*\d)[0-9a-f]{4,})\b|\d{4,}",
    re.ASCII,
)
_UUID = re.compile(r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", re.IGNORECASE)
_MOMENT = re.compile(r"\d[T _]\d\d?:\d\d:\d\d")
_NOW = re.compile(
    r"\b(?:today|current|now|it is|as of|generated|timestamp|(?:date|time)\W*(?::|is))",
    re.IGNORECASE,
)
_NAMED_ID = re.compile(
    r"\b(?:request|session|trace|run|user|conversation)[ _-]?id\W+(?:is )?((?=[\w-]*\d)[\w-]{4,})",
    re.IGNORECASE,
)


def text_of(block: Block) -> str:
    """A text block's text, and any other block's JSON."""
    text = block.content.get("text")
    return text if isinstance(text, str) else encode(block.content).decode()


def common_chars(before: str, after: str) -> int:
    """The length of the common start. Halving keeps the comparing out of Python."""
    low, high = 0, min(len(before), len(after))
    while low < high:
        middle = (low + high + 1) // 2
        if after.startswith(before[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def likeness(before: str, after: str) -> float:
    """Roughly the share of `before` that is found in `after`, from evenly spread samples."""
    length = min(_SAMPLE_CHARS, len(before) // 4)
    if length < 4:
        return float(before == after)
    stride = max(length, (len(before) - length) // (_SAMPLES - 1))
    starts = range(0, len(before) - length + 1, stride)
    # Most samples stand where they stood, and looking there first saves a search.
    found = sum(
        after.startswith(sample := before[start : start + length], start) or sample in after
        for start in starts
    )
    return found / len(starts)


def text_pattern(before: str, after: str, offset: int) -> Pattern | None:
    """What kind of thing stands at the first difference, in both texts."""
    if before.startswith(FORGOTTEN, offset):
        spot = spot_in_blank(before, after, offset)
        return spot[0] if spot else None
    if _differ_in_whitespace(before, after, offset):
        return Pattern.WHITESPACE
    for pattern, expression in ((Pattern.TIMESTAMP, _TIMESTAMP), (Pattern.ID, _ID)):
        if _covers(expression, before, offset) and _covers(expression, after, offset):
            return pattern
    return None


def spot_in_blank(before: str, after: str, offset: int) -> tuple[Pattern, int] | None:
    """What looks as if it varies, in the stretch of `after` that `before` has a blank for."""
    blank_chars = len(before) - offset - len(before[offset:].lstrip(FORGOTTEN))
    start = max(0, offset - _EXCERPT_BEFORE_CHARS)
    spot = volatile_spot(after[start : offset + blank_chars + _EXCERPT_BEFORE_CHARS])
    return spot and (spot[0], start + spot[1])


def without_stamps(text: str) -> str:
    """What is left of a text but for its times and ids."""
    return _ID.sub("", _TIMESTAMP.sub("", text))


def has_timestamp(text: str) -> bool:
    """Whether a text holds a date or a time, in any spelling that a finding calls a timestamp."""
    return _TIMESTAMP.search(text) is not None


def is_dated_line(text: str) -> bool:
    """Whether a text that came or went is little more than a timestamp."""
    return len(text) <= 2 * _NEARBY_CHARS and has_timestamp(text)


def volatile_spot(text: str) -> tuple[Pattern, int] | None:
    """The first thing in one text that looks as if the next request will differ there.

    Documents are full of dates, so one counts only to the second, or after words such as "today".
    """
    found = []
    for match in _TIMESTAMP.finditer(text):
        start = match.start()
        if _MOMENT.search(match[0]) or says_now(text, start):
            found.append((Pattern.TIMESTAMP, start))
            break
    ids = filter(None, (_UUID.search(text), _NAMED_ID.search(text)))
    found += [(Pattern.ID, match.start(match.lastindex or 0)) for match in ids]
    return min(found, key=lambda spot: spot[1], default=None)


def says_now(text: str, start: int) -> bool:
    """Whether words such as "today" or "the time is" lead up to a place."""
    earliest = max(0, start - _EXCERPT_BEFORE_CHARS)
    return _NOW.search(text, text.rfind("\n", earliest, start) + 1 or earliest, start) is not None


def excerpt(text: str, offset: int) -> str:
    start, end = max(0, offset - _EXCERPT_BEFORE_CHARS), offset + _EXCERPT_AFTER_CHARS
    shown = "…" * (start > 0) + text[start:end] + "…" * (end < len(text))
    if FORGOTTEN in shown:
        return ""
    # Half a surrogate pair is legal in JSON, and no terminal or database takes it.
    return shown.encode(errors="replace").decode()


def _differ_in_whitespace(before: str, after: str, offset: int) -> bool:
    if not (before[offset : offset + 1].isspace() or after[offset : offset + 1].isspace()):
        return False
    return "".join(before[offset:].split()) == "".join(after[offset:].split())


def _covers(expression: re.Pattern[str], text: str, offset: int) -> bool:
    start = max(0, offset - _NEARBY_CHARS)
    matches = expression.finditer(text, start, offset + _NEARBY_CHARS)
    return any(match.start() <= offset <= match.end() for match in matches)
