"""A first pass over one file: tell its format, and find each exchange and its time.

Lines in warmfront's own format are left unparsed, since they hold nearly all the bytes.
"""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from io import BufferedReader
from typing import Any

import msgspec

from warmfront.apis.exchange import Exchange
from warmfront.apis.fields import RecordError, objects_at
from warmfront.apis.table import holds_prompt
from warmfront.logs.files import READ_ERRORS, SQLITE_MAGIC, describe_read_error, read_whole
from warmfront.logs.formats import FORMATS
from warmfront.logs.formats.base import LogFormat, Origin
from warmfront.logs.formats.native import Native
from warmfront.logs.formats.opencode import database_messages
from warmfront.logs.tables import is_table, read_rows
from warmfront.logs.values import (
    MAX_DOCUMENT_OBJECTS,
    MAX_LINE_BYTES,
    MAX_LINE_OBJECTS,
    MAX_RECORD_BYTES,
    check_objects,
    describe_json_error,
    parse_json,
    parse_time_s,
)
from warmfront.prompt.jsontext import Fields

_LEADING_TIME = re.compile(rb'\{"time": ?"([0-9T:.Z+ -]+)"')
_EXPORT_PREFIX = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+Z\s+(?=\{)")
"""CloudWatch puts a time before each line that it exports."""
_CASSETTE = re.compile(rb"(?:^|\r)(?:http_)?interactions:", re.MULTILINE)
_DOCUMENT = re.compile(rb'\s*(?:\[\s*[{\]]|\{[ \t]*[\r\n]|\{[^\n]*[,{\[]\s*\n[ \t]+["{])')
_WHOLE_EXPORT = re.compile(
    rb'(?:\xef\xbb\xbf)?\{\s*"(?:log|resourceSpans|batches|data|trace|info|sessionId|events)"'
)
"""A line that is a whole HAR file or the like, and so may be larger than any one exchange."""
_SEPARATORS = re.compile(r"[\s,\[\]]*")
_NEXT_RECORD = re.compile(r"^\{", re.MULTILINE)


class RawLine(msgspec.Struct, gc=False):
    line: int
    start_s: float | None
    offset: int
    size_bytes: int
    data: bytes | None
    """None where it can be read again from the file."""


class _Envelope(msgspec.Struct):
    time: Any = None
    request: msgspec.Raw = msgspec.Raw()
    response: msgspec.Raw = msgspec.Raw()
    # Other formats have a `request` or a `response` too, and one of these beside it.
    call_type: Any = None
    custom_id: Any = None
    logged_at: Any = None


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


class Scanner:
    def __init__(self, origin: Origin) -> None:
        self._name, self._on_problem = origin.name, origin.on_problem
        self._formats = [each(origin) for each in FORMATS]
        self._format: LogFormat | None = None
        """That of the last record, unless it was warmfront's own. The next is nearly always too."""
        self._entries = 0

    @property
    def is_companion(self) -> bool:
        return any(each.is_companion for each in self._formats)

    def finish(self) -> Iterator[Exchange]:
        """The exchanges that are complete only when the scan has ended."""
        return (exchange for each in self._formats for exchange in each.finish())

    def scan(self, stream: BufferedReader, *, in_place: bool) -> Iterator[RawLine | Exchange]:
        try:
            head = stream.peek().removeprefix(BOM_UTF8)
            if head.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
                raise RecordError("it is UTF-16 text; save it as UTF-8")
            if head.startswith(SQLITE_MAGIC):
                yield from self._numbered(database_messages(self._name))
            elif _DOCUMENT.match(head):
                yield from self._documents(read_whole(stream))
            elif b"interactions:" in head and _CASSETTE.search(head):
                yield from self._cassettes(read_whole(stream))
            elif is_table(head):
                yield from self._numbered(read_rows(stream, self._on_problem))
            elif b"{" in head and (b"\0" not in head or b'{"' in head[:64]):
                yield from self._lines(stream, in_place)
            else:
                raise RecordError(
                    "it holds no JSON, cassette or known CSV export"
                    if head.strip()
                    else "it is empty"
                )
        except RecordError as error:
            self._on_problem(0, str(error))
        except READ_ERRORS as error:
            self._on_problem(0, describe_read_error(error))

    def _lines(self, stream: BufferedReader, in_place: bool) -> Iterator[RawLine | Exchange]:
        line = end = 0
        while data := stream.readline(MAX_LINE_BYTES + 1):
            line, offset, end = line + 1, end, end + len(data)
            is_document = len(data) > MAX_LINE_OBJECTS and _WHOLE_EXPORT.match(data)
            if len(data) > MAX_LINE_BYTES and not data.endswith(b"\n"):
                rest = _rest_of_line(stream, line)
                if not is_document:
                    end += sum(map(len, rest))
                    self._on_problem(line, f"the line is longer than {MAX_LINE_BYTES >> 20} MiB")
                    continue
                data = b"".join([data, *rest])
                end = offset + len(data)
            try:
                if len(data) > MAX_LINE_OBJECTS:
                    check_objects(data, MAX_DOCUMENT_OBJECTS if is_document else MAX_LINE_OBJECTS)
                kept = None if in_place else data
                if match := _LEADING_TIME.match(data):
                    yield RawLine(line, parse_time_s(match[1].decode()), offset, len(data), kept)
                elif (last := self._format) and (record := _skimmed(data, last)):
                    yield from last.read(record, line)
                elif envelope := _envelope(data):
                    yield RawLine(line, parse_time_s(envelope.time), offset, len(data), kept)
                elif data.removeprefix(BOM_UTF8).strip():
                    prefix = _EXPORT_PREFIX.match(data)
                    yield from self._record(parse_json(data[prefix.end() if prefix else 0 :]), line)
            except RecordError as error:
                self._on_problem(line, str(error))

    def _documents(self, data: bytes) -> Iterator[Exchange]:
        """One JSON document, several in a row as `jq` prints them, or an array of them."""
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise RecordError(describe_json_error(error)) from None
        del data
        decode = json.JSONDecoder().raw_decode
        position = number = 0
        while (position := _skip_separators(text, position)) < len(text):
            number += 1
            try:
                record, position = decode(text, position)
                yield from self._record(record, number)
            except RecordError as error:
                self._on_problem(number, str(error))
            except (ValueError, RecursionError) as error:
                self._on_problem(getattr(error, "lineno", 0), describe_json_error(error))
                following = _NEXT_RECORD.search(text, position + 1)
                position = following.start() if following else len(text)

    def _numbered(self, records: Iterable[tuple[int, Fields]]) -> Iterator[Exchange]:
        for line, record in records:
            try:
                yield from self._record(record, line)
            except RecordError as error:
                self._on_problem(line, str(error))

    def _cassettes(self, data: bytes) -> Iterator[Exchange]:
        # PyYAML is slow to import, and only cassettes need it.
        from warmfront.logs.yaml_text import parse_yaml

        for document in parse_yaml(data):
            yield from self._record(document, 0)

    def _record(self, record: Any, line: int) -> Iterable[Exchange]:
        if not isinstance(record, dict):
            raise RecordError("not a JSON object")
        for each in self._formats:
            if each.recognises(record):
                self._format = None if isinstance(each, Native) else each
                return each.read(record, line)
        if isinstance(record.get("data"), list):
            # A page from an API. Entries are numbered across the pages of a file.
            page, first = objects_at(record, "data"), self._entries + 1
            self._entries += len(page)
            return self._numbered(enumerate(page, first))
        if holds_prompt(record) or "usage" in record:
            name = "request" if holds_prompt(record) else "response"
            raise RecordError(f'a bare {name}; log it as {{"{name}": ...}}')
        raise RecordError("the line has neither `request` nor `response`")


def _rest_of_line(stream: BufferedReader, line: int) -> Iterator[bytes]:
    size_bytes = MAX_LINE_BYTES
    while piece := stream.readline(2**20):
        if (size_bytes := size_bytes + len(piece)) > MAX_RECORD_BYTES:
            raise RecordError(f"line {line} is longer than {MAX_RECORD_BYTES >> 20} MiB")
        yield piece
        if piece.endswith(b"\n"):
            return


def _skimmed(data: bytes, form: LogFormat) -> Fields | None:
    """A line as a format needs it. None if it is another's, or has to be parsed with care."""
    try:
        record = _decoder(form.skim)(data)
    except (ValueError, RecursionError):
        return None
    return record if form.recognises(record) else None


@cache
def _decoder(shape: Any) -> Callable[[bytes], Fields]:
    return msgspec.json.Decoder(shape or dict).decode


def _envelope(data: bytes) -> _Envelope | None:
    """The top level of a line in warmfront's format, without building its bodies."""
    try:
        envelope = _decode_envelope(data)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    if envelope.call_type or envelope.custom_id is not None or envelope.logged_at:
        return None
    return envelope if len(envelope.request) or len(envelope.response) else None


def _skip_separators(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position
