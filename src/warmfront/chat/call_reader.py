"""Read one call from text that is still growing, in any `CallSyntax`.

The steps are generators, which yield while they wait for more text. So each character is read
about once, and the result cannot depend on where the text was split.
"""

import ast
import re
from collections.abc import Collection, Generator, Mapping
from typing import Any, TypeVar

import msgspec

from warmfront.chat.schemas import Schema, admits, is_text, property_of
from warmfront.chat.syntax import (
    BLANKS,
    CALL_ID,
    CDATA,
    CallSyntax,
    FieldSyntax,
    atoms,
    spaced_json,
)
from warmfront.prompt.jsontext import Json, decode

Value = TypeVar("Value")
Step = Generator[None, None, Value]

_NOT_SPACE = re.compile(r"\S")
_NOT_NAME = re.compile(r"[^\w-]")
_NOT_SCALAR = re.compile(r"[^\w.+-]")
_JSON_SIGNS = re.compile(r'\\.|["{}]', re.DOTALL)
_OBJECT_START = re.compile(r'\s*\{\s*"name":\s*"([\w-]+)",\s*"(?:arguments|parameters)":')
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("nrtbf\\/'\"", "\n\r\t\b\f\\/'\"", strict=True))
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LONGEST_TAG = 128


class MalformedError(Exception):
    """The text is no call to a known tool."""


class CallReader:
    def __init__(
        self,
        syntax: CallSyntax,
        tools: Mapping[str, Schema],
        held: Collection[str],
        *,
        first: bool,
        name: str = "",
    ) -> None:
        """With a `name`, which a header gave, the text starts at the arguments."""
        self.name = name
        self.arguments: str | None = None
        """As JSON. Still None once read, if the turn's calls ended instead."""
        self._syntax, self._tools, self._held = syntax, tools, held
        self._text, self._at, self._ended = "", 0, False
        self._body_at: int | None = 0 if name else None
        self._steps = self._call(first)

    @property
    def rest(self) -> str:
        return self._text[self._at :]

    def read(self, text: str, *, ended: bool) -> bool:
        """Go on in all the text so far, and say whether the call is whole."""
        self._text, self._ended = text, ended
        try:
            next(self._steps)
        except StopIteration:
            return True
        except (ValueError, RecursionError):
            raise MalformedError from None
        return False

    def named(self) -> tuple[str, str] | None:
        """The tool, and what is written of the part that `input_grammar` covers, if it is due."""
        if self._body_at is None:
            return None
        if not self._syntax.arguments_key:
            return self.name, self._text[self._body_at :]
        start = _OBJECT_START.match(self._text, self._body_at)
        return (start[1], self._text[start.end() :]) if start else None

    def _call(self, first: bool) -> Step[None]:
        syntax = self._syntax
        if not self.name:
            if not first and syntax.closer.strip() and (yield from self._take(syntax.closer, 0)):
                return
            yield from self._expect((syntax.opener if first else syntax.separator) + syntax.head)
        if syntax.arguments_key:
            self._body_at = self._at
            arguments = self._unwrap((yield from self._object()))
        else:
            arguments = yield from self._named_arguments()
        # A model may stop before the tail, but fields without it might be only some of them.
        if not (yield from self._take(syntax.tail, 1 if syntax.fields else 0)):
            # Only history has the id that some templates write after the arguments.
            yield from self._expect(syntax.tail[-1] if CALL_ID in syntax.tail else syntax.tail)
        self.arguments = spaced_json(arguments)

    def _unwrap(self, call: dict[str, Any]) -> Json:
        name = call.pop("name", None)
        call.pop("type", None)
        # Any other key would be an argument in the wrong place, and lost.
        arguments = call.get("arguments", call.get("parameters")) if call else {}
        arguments = decode(arguments) if isinstance(arguments, str) else arguments
        if not (isinstance(name, str) and name in self._tools and isinstance(arguments, dict)):
            raise MalformedError
        self.name = name
        return arguments

    def _named_arguments(self) -> Step[Json]:
        syntax = self._syntax
        if self.name:
            return (yield from self._object())
        self.name = yield from self._word(_NOT_NAME)
        if self.name not in self._tools:
            raise MalformedError
        if syntax.fields is None:
            # An id may stand before the last tag. Models leave it out or make it up.
            yield from self._until(BLANKS.split(syntax.after_name)[-1].strip(), _LONGEST_TAG)
            self._body_at = self._at
            return (yield from self._object())
        self._body_at = self._at
        yield from self._expect(syntax.after_name)
        if (yield from self._peek()) == "{":
            return (yield from self._object())
        return (yield from self._fields(syntax.fields))

    def _fields(self, fields: FieldSyntax) -> Step[Json]:
        arguments: dict[str, Any] = {}
        first = atoms(fields.assign.lstrip())[0]
        sign = fields.assign.partition(first)[0] + first
        while True:
            start = self._at
            if (yield from self._take(self._syntax.tail, 1)):
                self._at = start
                return arguments
            yield from self._expect((fields.separator if arguments else "") + fields.opener)
            key = (yield from self._until(sign, _LONGEST_TAG)).strip()
            self._at -= len(sign)
            flagged = fields.assign_text != fields.assign
            is_string = flagged and (yield from self._take(fields.assign_text))
            if not is_string:
                yield from self._expect_one_of(fields.other_assigns)
            if fields.quote:
                arguments[key] = yield from self._literal(fields, outermost=True)
                yield from self._expect(fields.closer)
                continue
            text = yield from self._until(fields.closer.strip())
            text = text.removeprefix(fields.assign[len(fields.assign.rstrip()) :])
            text = text.removesuffix(fields.closer[: -len(fields.closer.lstrip())])
            if fields.cdata and text.startswith(CDATA[0]) and text.endswith(CDATA[1]):
                text, is_string = text.removeprefix(CDATA[0]).removesuffix(CDATA[1]), True
            arguments[key] = text if is_string else self._typed(text, key, flagged=flagged)

    def _typed(self, text: str, key: str, *, flagged: bool) -> Json:
        """A value that is written bare, so that only its schema tells `1` from `"1"`."""
        schema = property_of(self._tools[self.name], key)
        try:
            value = _bare(text.strip())
        except ValueError:
            return text
        if flagged or (self.name in self._held and not is_text(schema)):
            return value
        is_other = not isinstance(value, str) and (admits(schema, value) or not admits(schema, ""))
        return value if is_other else text

    def _literal(self, fields: FieldSyntax, *, outermost: bool = False) -> Step[Json]:
        """A value in JSON's or Python's notation, or with the syntax's own quotes."""
        if len(fields.quote) > 1 and (yield from self._take(fields.quote)):
            return (yield from self._until(fields.quote))
        sign = yield from self._peek()
        if sign in ("'", '"'):
            return (yield from self._string(sign, loose=outermost and sign == fields.quote))
        if sign not in ("[", "{"):
            return _scalar((yield from self._word(_NOT_SCALAR)))
        self._at += 1
        keys, values = [], []
        while not (yield from self._take("]" if sign == "[" else "}")):
            if sign == "{":
                if (yield from self._peek()) in ("'", '"', fields.quote[0]):
                    keys.append((yield from self._literal(fields)))
                    yield from self._expect(":")
                else:
                    keys.append((yield from self._until(":", _LONGEST_TAG)).strip())
            values.append((yield from self._literal(fields)))
            yield from self._take(",")
        return values if sign == "[" else dict(zip(keys, values, strict=True))

    def _string(self, quote: str, *, loose: bool) -> Step[str]:
        """Templates escape nothing, so a `loose` string ends only where the call can go on."""
        start = self._at = self._at + 1
        signs = re.compile(rf"\\.|{quote}", re.DOTALL)
        while (yield from self._find(signs))[0] != quote or (
            loose and not (yield from self._goes_on())
        ):
            pass
        return _ESCAPE.sub(_unescape, self._text[start : self._at - 1])

    def _goes_on(self) -> Step[bool]:
        """Whether another argument, another call or the end comes next. Takes nothing."""
        syntax, start = self._syntax, self._at
        assert syntax.fields is not None
        ways = [
            (syntax.fields.separator, syntax.fields.assign),
            (syntax.tail + syntax.separator + syntax.head, syntax.after_name),
        ]
        found = yield from self._take(syntax.tail + syntax.closer, 1)
        for before, after in ways:
            if not found and (yield from self._take(before)):
                found = bool((yield from self._word(_NOT_NAME))) and (yield from self._take(after))
            self._at = start
        return found

    def _object(self) -> Step[Json]:
        if (yield from self._peek()) != "{":
            raise MalformedError
        start, depth, in_string = self._at, 0, False
        while True:
            sign = (yield from self._find(_JSON_SIGNS))[0]
            in_string ^= sign == '"'
            depth += 0 if in_string else {"{": 1, "}": -1}.get(sign, 0)
            if not depth:
                # Strict: NaN or half a surrogate pair makes it no call.
                return msgspec.json.decode(self._text[start : self._at])

    def _expect(self, framing: str, enough: int | None = None) -> Step[None]:
        if not (yield from self._take(framing, enough)):
            raise MalformedError

    def _expect_one_of(self, framings: list[str]) -> Step[None]:
        for framing in framings:
            if (yield from self._take(framing)):
                return
        raise MalformedError

    def _take(self, framing: str, enough: int | None = None) -> Step[bool]:
        """Take framing, however it is spaced. The text may end after `enough` of its parts."""
        start = self._at
        for taken, atom in enumerate(each for each in atoms(framing) if not each.isspace()):
            if BLANKS.fullmatch(atom) or atom.isdigit():  # A number counts the calls.
                yield from self._word(_NOT_NAME)
                continue
            yield from self._peek()
            while not self._text.startswith(atom, self._at):
                could_grow = atom.startswith(self._text[self._at : self._at + len(atom)])
                if could_grow and not self._ended:
                    yield
                elif could_grow and enough is not None and taken >= enough:
                    self._at = len(self._text)
                    return True
                else:
                    self._at = start
                    return False
            self._at += len(atom)
        return True

    def _peek(self) -> Step[str]:
        """Skip whitespace, and give the next character, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)) and not self._ended:
            yield
        self._at = found.start() if found else len(self._text)
        return found[0] if found else ""

    def _word(self, end: re.Pattern[str]) -> Step[str]:
        yield from self._peek()
        start = self._at
        self._at = (yield from self._find(end)).start()
        return self._text[start : self._at]

    def _until(self, end: str, longest: float = float("inf")) -> Step[str]:
        start = searched = self._at
        while (stop := self._text.find(end, searched)) < 0:
            searched = max(start, len(self._text) - len(end))
            if self._ended or searched - start > longest:
                raise MalformedError
            yield
        if stop - start > longest:
            raise MalformedError
        self._at = stop + len(end)
        return self._text[start:stop]

    def _find(self, signs: re.Pattern[str]) -> Step[re.Match[str]]:
        """Take all up to a sign of one or two characters."""
        while not (found := signs.search(self._text, self._at)):
            if self._ended:
                raise MalformedError
            self._at = max(self._at, len(self._text) - 1)
            yield
        self._at = found.end()
        return found


def _scalar(text: str) -> Json:
    return msgspec.json.decode(_PYTHON_WORDS.get(text, text))


def _bare(text: str) -> Json:
    """JSON, or a list or dictionary as Python prints it, which some templates do."""
    try:
        return _scalar(text)
    except ValueError:
        if not text.startswith(("[", "{")):
            raise
    try:
        return decode(spaced_json(ast.literal_eval(text)))
    except (SyntaxError, TypeError, MemoryError, RecursionError):
        raise ValueError from None


def _unescape(found: re.Match[str]) -> str:
    return chr(int(found[1][1:], 16)) if len(found[1]) > 1 else _ESCAPED.get(found[1], found[0])
