"""Run a chat template on made-up conversations, to see what it writes between their contents.

No user's text ever reaches the template, so none can be taken for the marks used here.
"""

import json
import re
from collections.abc import Mapping
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmfront.errors import InputError
from warmfront.prompt.jsontext import Json

PROBE_TOOL = "Zq_tool"
_CALL_ID = "Zq0000000"  # Mistral's templates insist on nine characters.
_ROLES = {"S": "system", "M": "system", "U": "user", "A": "assistant"}


class Template:
    """A conversation's *shape* has a letter for each message: System, User, Assistant, an
    assistant's Call, a tool's Result, or a system message in Mid-conversation."""

    def __init__(self, source: str, tokens: Mapping[str, str], day: date) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": day.strftime}
        try:
            self._template = environment.from_string(source, globals={**tokens, **helpers})
        except TemplateError as error:
            raise InputError(f"The model's chat template is not valid Jinja: {error}") from error
        self.source = source
        self.last_error = ""

    def write(self, shape: str, *, around: str = "{}", **variables: Json) -> str:
        """The prompt for a shape, or nothing if the template refuses it."""
        messages = [_message(letter, around.format(mark(at))) for at, letter in enumerate(shape)]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True, **variables)
        except Exception as error:  # A template is a program, and may fail in any way.
            self.last_error = str(error)
            return ""


def mark(position: int) -> str:
    """The content of a made-up conversation's message."""
    return f"Zq{position}qZ"


def between(text: str, left: str | None, right: str | None) -> str | None:
    """What stands between two contents, if that is only framing. None stands for an end."""
    if not text or any(text.count(each) != 1 for each in (left, right) if each is not None):
        return None
    start = 0 if left is None else text.index(left) + len(left)
    stop = len(text) if right is None else text.index(right)
    return None if stop < start or re.search("(?i)zq", text[start:stop]) else text[start:stop]


def _message(letter: str, content: str) -> dict[str, Any]:
    if letter == "R":
        return {"role": "tool", "content": content, "tool_call_id": _CALL_ID, "name": PROBE_TOOL}
    if letter == "C":
        function = {"name": PROBE_TOOL, "arguments": {"value": content}}
        call = {"id": _CALL_ID, "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": _ROLES[letter], "content": content}


def _to_json(value: Json, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` shows a trainer which text is the assistant's. It writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
