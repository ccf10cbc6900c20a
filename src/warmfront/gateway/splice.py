"""Writes a change into the JSON text that a client sent, and leaves every other byte as it was.

Parsing and encoding again would respell numbers and escapes, and drop repeated keys. So the text
is opened only along the paths that changed, and all else is handed on as views of the original.
"""

import operator
import re
from typing import Any, NamedTuple

import msgspec

from warmfront.prompt.jsontext import Json

Part = bytes | memoryview

_SPACE = re.compile(rb"[ \t\r\n]*")
_KEY = re.compile(rb'[ \t\r\n]*("(?:[^"\\]|\\.)*")[ \t\r\n]*:[ \t\r\n]*')
_RAW_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])


class RepeatedKeyError(ValueError):
    """An object that must change repeats a key, so which value the upstream reads is unknown."""


class _Member(NamedTuple):
    """An item or a field. With its key and its spaces, it reaches from comma to comma."""

    start: int
    value_start: int
    value_end: int
    end: int


def splice(text: bytes, old: Json, new: Json) -> list[Part]:
    """Parts that join to `new`, given that `text` spells `old`.

    It is quickest where `new` shares its unchanged objects with `old`.
    """
    writer = _Writer(text)
    start, end = writer.skip_space(0), len(text)
    while text[end - 1] in b" \t\r\n":
        end -= 1
    writer.member(_Member(0, start, end, len(text)), old, new)
    return [writer.view[part] if isinstance(part, slice) else part for part in writer.parts]


class _Writer:
    def __init__(self, text: bytes) -> None:
        self._text = text
        self.view = memoryview(text)
        self.parts: list[bytes | slice] = []

    def skip_space(self, position: int) -> int:
        spaces = _SPACE.match(self._text, position)
        return spaces.end() if spaces else position

    def member(self, member: _Member, old: Json, new: Json) -> None:
        if new is old:
            self._copy(member.start, member.end)
            return
        self._copy(member.start, member.value_start)
        self._value(member.value_start, member.value_end, old, new)
        self._copy(member.value_end, member.end)

    def _copy(self, start: int, end: int) -> None:
        if self.parts and isinstance(last := self.parts[-1], slice) and last.stop == start:
            self.parts[-1] = slice(last.start, end)
        elif start < end:
            self.parts.append(slice(start, end))

    def _value(self, start: int, end: int, old: Json, new: Json) -> None:
        if type(old) is type(new) and isinstance(old, dict) and old:
            self._object(start, end, old, new)
        elif type(old) is type(new) and isinstance(old, list) and old:
            self._array(start, end, old, new)
        elif type(old) is type(new) and old == new:
            self._copy(start, end)
        elif isinstance(old, str):
            self._wrapped(start, end, old, new)
        else:
            self.parts.append(msgspec.json.encode(new))

    def _wrapped(self, start: int, end: int, old: str, new: Json) -> None:
        """Write what replaces a string, such as a text block, around the string's own spelling."""
        # No JSON text holds this byte unescaped.
        first, *rest = msgspec.json.encode(_replaced(new, old, msgspec.Raw(b"\0"))).split(b"\0")
        self.parts.append(first)
        for part in rest:
            self._copy(start, end)
            self.parts.append(part)

    def _object(self, start: int, end: int, old: dict[str, Any], new: dict[str, Any]) -> None:
        members = self._fields(start, end)
        self._copy(start, start + 1)
        for index, (key, value) in enumerate(new.items()):
            member = members.get(key)
            if index:
                self._comma(member, start)
            if member:
                self.member(member, old[key], value)
            else:
                self.parts.append(msgspec.json.encode({key: value})[1:-1])
        self._copy(end - 1, end)

    def _array(self, start: int, end: int, old: list[Any], new: list[Any]) -> None:
        # A conversation changes at its end, so what comes before is passed over in one piece.
        same = min(len(old), len(new)) - 1
        same = max(0, next((at for at in range(same) if old[at] is not new[at]), same))
        members, old, new = self._items(start, end, same), old[same:], new[same:]
        self._copy(start, members[0].start)
        for index, (value, origin) in enumerate(zip(new, _origins(old, new), strict=True)):
            if index:
                self._comma(None if origin is None else members[origin], start)
            if origin is None:
                self.parts.append(msgspec.json.encode(value))
            else:
                self.member(members[origin], old[origin], value)
        self._copy(end - 1, end)

    def _comma(self, member: _Member | None, bracket: int) -> None:
        """Take the member's own comma where it has one, so that a run of members is one part."""
        if member and member.start - 1 > bracket:
            self._copy(member.start - 1, member.start)
        else:
            self.parts.append(b",")

    def _items(self, start: int, end: int, skipped: int) -> list[_Member]:
        members, position = [], start + 1
        items, text = _RAW_ITEMS.decode(self.view[start:end]), self._text
        for raw in items[:skipped]:
            while text[position] in b" \t\r\n":
                position += 1
            position = text.index(b",", position + len(raw)) + 1
        for raw in items[skipped:]:
            value_start = self.skip_space(position)
            value_end = value_start + len(raw)
            members.append(_Member(position, value_start, value_end, self.skip_space(value_end)))
            position = members[-1].end + 1
        return members

    def _fields(self, start: int, end: int) -> dict[str, _Member]:
        members, position = {}, start + 1
        for key, raw in _RAW_FIELDS.decode(self.view[start:end]).items():
            named = _KEY.match(self._text, position)
            if not named or msgspec.json.decode(named[1]) != key:
                raise RepeatedKeyError
            if not self._text.startswith(raw, named.end()):
                raise RepeatedKeyError
            value_end = named.end() + len(raw)
            members[key] = _Member(position, named.end(), value_end, self.skip_space(value_end))
            position = members[key].end + 1
        if position != end:
            raise RepeatedKeyError
        return members


def _origins(old: list[Any], new: list[Any]) -> list[int | None]:
    """Which old item each new one came from: itself, else its equal, else the next left over.

    Any pairing gives the right value. A good one also keeps the spelling.
    """
    unclaimed = dict(enumerate(old))
    by_identity = {id(item): index for index, item in unclaimed.items()}
    origins: list[int | None] = []
    for index, item in enumerate(new):
        origin = index if unclaimed.get(index, unclaimed) is item else by_identity.get(id(item))
        origins.append(origin if origin in unclaimed else None)
        if origin is not None:
            unclaimed.pop(origin, None)
    for matches in (operator.eq, _same_but_for_a_marker, lambda *_: True):
        for index, item in enumerate(new):
            if origins[index] is None:
                origin = next((i for i, was in unclaimed.items() if matches(was, item)), None)
                if origin is not None:
                    origins[index] = origin
                    del unclaimed[origin]
    return origins


def _same_but_for_a_marker(old: Json, new: Json) -> bool:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return False
    return old.items() <= new.items() or new.items() <= old.items()


def _replaced(value: Json, old: str, new: msgspec.Raw) -> Json:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return new if value is old else value
