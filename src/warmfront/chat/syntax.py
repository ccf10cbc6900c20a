"""How tools, calls and thoughts are spelt in a model's text, as data."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

from warmfront.chat.vocabulary import Piece, well_formed
from warmfront.prompt.jsontext import Json

NAME, CALL_ID, INDEX = "Zq_tool", "Zq0000000", "Zq_index"
"""Blanks in framing: a tool's name, a call's id and its number."""
BLANKS = re.compile(f"({NAME}|{CALL_ID}|{INDEX})")
OWN_ID_PREFIX = "toolu_"
CDATA = "<![CDATA[", "]]>"

PLAIN_TOOLS_INTRO = """\
You can call the tools listed below. To call one, write:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument": "its value"}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>.

Tools:"""
PLAIN_RESULT_OPEN = "<tool_response>\n"
PLAIN_RESULT_CLOSE = "\n</tool_response>"

_ATOM = re.compile(r"<[^<>]*>|\[[A-Z_/]+\]|\w+|.", re.DOTALL)
_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False)
_ASCII_ENCODER = json.JSONEncoder(check_circular=False, allow_nan=False)

Parse = Callable[[str], list[Piece]]
"""Finds the control tokens in framing."""


class ThoughtSyntax(NamedTuple):
    opener: str
    closer: str
    header_end: str = ""
    """Set where each part of a reply has a header that names its channel, as in gpt-oss."""


THOUGHTS = (
    ThoughtSyntax("<think>", "</think>"),
    ThoughtSyntax("[THINK]", "[/THINK]"),
    ThoughtSyntax("<|channel>thought", "<channel|>"),
    ThoughtSyntax("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|message|>"),
    ThoughtSyntax("<seed:think>", "</seed:think>"),
    ThoughtSyntax("<mm:think>", "</mm:think>"),
    ThoughtSyntax("<think:opensource>", "</think:opensource>"),
    ThoughtSyntax("<ifm|think>", "</ifm|think>"),
    ThoughtSyntax("<|START_THINKING|>", "<|END_THINKING|>"),
    ThoughtSyntax("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    ThoughtSyntax("<|content_thinking|>", "<|end_message|><|message_model|>"),
    ThoughtSyntax("to=self<|message|>", "<|eom|><|start|>assistant"),
    ThoughtSyntax("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
)


class FieldSyntax(NamedTuple):
    """Arguments written one by one: `opener key assign value closer`, with separators between."""

    opener: str
    assign: str
    assign_text: str
    """In place of `assign` before a string."""
    quote: str
    closer: str
    separator: str
    empty: str = ""
    """What stands for no arguments."""
    python_types: tuple[type, ...] = ()
    """Values that are written as Python prints them, and not as JSON."""
    nests: bool = False
    """Whether objects are written like the arguments themselves, with keys bare and sorted."""
    typed_assigns: tuple[tuple[type, str], ...] = ()
    """In place of `assign` before values of these types, where the syntax names the type."""
    cdata: bool = False
    """Whether a string with markup or a line break is wrapped as XML does it."""
    ascii_only: bool = False

    @property
    def other_assigns(self) -> list[str]:
        """All that may stand before a value that is no string."""
        return [self.assign, *(assign for _, assign in self.typed_assigns)]

    def spell(self, arguments: dict[str, Any], parse: Parse) -> Iterator[Piece]:
        yield from parse("" if arguments else self.empty)
        for at, key in enumerate(sorted(arguments, key=str.lower) if self.nests else arguments):
            value = arguments[key]
            yield from (*parse((self.separator if at else "") + self.opener), key)
            assigns = {**dict(self.typed_assigns), str: self.assign_text}
            yield from parse(assigns.get(type(value), self.assign))
            yield from (*self._value(value, parse), *parse(self.closer))

    def _value(self, value: Json, parse: Parse) -> Iterator[Piece]:
        if isinstance(value, str) and self.cdata and not {*"<&\n"}.isdisjoint(value):
            yield value.join(CDATA)
        elif isinstance(value, str):
            yield from (*parse(self.quote), value, *parse(self.quote))
        elif self.nests and isinstance(value, dict):
            yield from ("{", *self.spell(value, parse), "}")
        elif self.nests and isinstance(value, list):
            yield "["
            for at, item in enumerate(value):
                yield from (self.separator if at else "", *self._value(item, parse))
            yield "]"
        else:
            is_python = isinstance(value, self.python_types)
            yield str(value) if is_python else spaced_json(value, ascii_only=self.ascii_only)


class CallSyntax(NamedTuple):
    """A turn's calls are `opener call separator call ... closer`, and each is `head body tail`.

    With an `arguments_key`, the body is a JSON object that holds the name too. Otherwise it is the
    name, `after_name`, and the arguments: as `fields` says, or else as JSON.
    """

    head: str
    tail: str
    arguments_key: str = ""
    after_name: str = ""
    fields: FieldSyntax | None = None
    opener: str = ""
    separator: str = "\n"
    closer: str = ""
    first_index: int = 0
    counts_across_turns: bool = False
    """Whether calls are numbered through the whole conversation, and not afresh in each turn."""
    ascii_only: bool = False

    @property
    def frame(self) -> tuple[str, str]:
        """All of a call before its arguments and after them, with blanks."""
        if self.arguments_key:
            return f'{self.head}{{"name": "{NAME}", "{self.arguments_key}": ', "}" + self.tail
        return self.head + NAME + self.after_name, self.tail

    def spell(self, arguments: dict[str, Any], blanks: dict[str, str], parse: Parse) -> list[Piece]:
        if self.arguments_key:
            call = spaced_json(
                {"name": blanks[NAME], self.arguments_key: arguments}, ascii_only=self.ascii_only
            )
            return [*fill(parse(self.head), blanks), call, *fill(parse(self.tail), blanks)]
        start, end = (fill(parse(each), blanks) for each in self.frame)
        if self.fields:
            return [*start, *self.fields.spell(arguments, parse), *end]
        return [*start, spaced_json(arguments, ascii_only=self.ascii_only), *end]


class ToolSyntax(NamedTuple):
    """A definition is OpenAI's function object, with or without its `type` wrapper."""

    wrapped: bool
    indent: int | None
    ascii_only: bool = False

    def spell(self, tool: dict[str, Any]) -> str:
        function = as_function(tool)
        definition = {"type": "function", "function": function} if self.wrapped else function
        text = spaced_json(definition, ascii_only=self.ascii_only)
        # The standard library indents in pure Python, which is too slow for a hit's path.
        return msgspec.json.format(text, indent=self.indent) if self.indent else text


PLAIN_CALLS = CallSyntax("<tool_call>\n", "\n</tool_call>", "arguments")
PLAIN_TOOLS = ToolSyntax(wrapped=False, indent=None)


def fill(pieces: list[Piece], blanks: dict[str, str]) -> list[Piece]:
    """Framing with its blanks filled in. What fills them stays text."""
    return [
        BLANKS.sub(lambda found: blanks[found[0]], each) if isinstance(each, str) else each
        for each in pieces
    ]


def atoms(framing: str) -> list[str]:
    """The tags, words and single signs that framing is made of."""
    return _ATOM.findall(framing)


def common_start(first: str, second: str) -> str:
    return "".join(_common(atoms(first), atoms(second)))


def common_end(first: str, second: str) -> str:
    return "".join(_common(atoms(first)[::-1], atoms(second)[::-1])[::-1])


def spaced_json(value: Json, *, ascii_only: bool = False) -> str:
    """JSON as templates write it: the standard library's spelling. Some escape all but ASCII."""
    return well_formed((_ASCII_ENCODER if ascii_only else _ENCODER).encode(value))


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A Messages tool in the shape that templates expect."""
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return function | {"parameters": tool["input_schema"]}


def _common(first: list[str], second: list[str]) -> list[str]:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differing, len(second))]
