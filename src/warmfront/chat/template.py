"""Run a chat template on made-up conversations, to see what it writes between their contents.

No message of a user's ever reaches the template, so none can be taken for the marks used here.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from typing import Any, NoReturn

import jinja2
from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from warmfront.chat.syntax import BLANKS, CALL_ID, NAME
from warmfront.errors import InputError
from warmfront.prompt.jsontext import Json

THOUGHT_MARK = "Zq_thought"
_ANY_ID = re.compile(rf"{CALL_ID[:-1]}\d")
_ROLES = {"S": "system", "M": "system", "U": "user", "R": "tool"}


class Template:
    """A conversation's *shape* has a letter for each message: System, User, a tool's Result, a
    system message in Mid-conversation, or one of the assistant's. Those are an Answer, a Call, a
    Double call, or a Preface and its call. In lower case they begin with a thought."""

    def __init__(self, source: str, variables: Mapping[str, Json]) -> None:
        self._template = _compile(source)
        self.source = source
        self.variables = variables
        self.last_error = ""

    def write(
        self,
        shape: str,
        *,
        around: str = "{}",
        arguments: Json = None,
        call_id: str = CALL_ID,
        thought_block: bool = False,
        **variables: Json,
    ) -> str:
        """The prompt for a shape, or nothing if the template refuses it."""
        messages = [
            _message(letter, around.format(mark(at)), arguments, thought_block)
            for at, letter in enumerate(shape)
        ]
        _pair_ids(messages, call_id)
        # Some templates insist on a thought, even an empty one.
        for each in (messages, [{"reasoning_content": ""} | message for message in messages]):
            try:
                text = self._template.render(
                    {**self.variables, **variables}, messages=each, add_generation_prompt=True
                )
            except Exception as error:  # A template is a program, and may fail in any way.
                self.last_error = str(error)
            else:
                return _ANY_ID.sub(CALL_ID, text)
        return ""


def mark(position: int) -> str:
    """The content of a made-up conversation's message."""
    return f"Zq{position}qZ"


def between(text: str, left: str | None, right: str | None, *, blanks: bool = False) -> str | None:
    """What stands between two contents, if that is only framing. None stands for an end."""
    if not text or any(text.count(each) != 1 for each in (left, right) if each is not None):
        return None
    start = 0 if left is None else text.index(left) + len(left)
    stop = len(text) if right is None else text.index(right)
    gap = text[start:stop]
    return (
        None if stop < start or re.search("(?i)zq", BLANKS.sub("", gap) if blanks else gap) else gap
    )


@lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source, globals={"raise_exception": _raise})
    except TemplateError as error:
        raise InputError(f"The model's chat template is not valid Jinja: {error}") from error


def _pair_ids(messages: list[dict[str, Any]], call_id: str) -> None:
    """Each call gets an id of its own, since templates merge or number results by their ids."""
    ids = (f"{call_id[:-1]}{number}" for number in count())
    unanswered: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [next(ids) for _ in calls]
            for call, each in zip(calls, unanswered, strict=True):
                call["id"] = each
        elif message["role"] == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else next(ids)


def _message(letter: str, content: str, arguments: Json, thought_block: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": _ROLES.get(letter, "assistant"), "content": content}
    if letter == "R":
        return message | {"name": NAME}
    if letter in "CcDP":
        function = {
            "name": NAME,
            "arguments": {"value": content} if arguments is None else arguments,
        }
        calls = range(2 if letter == "D" else 1)
        message["tool_calls"] = [{"type": "function", "function": function} for _ in calls]
        message["content"] = content if letter == "P" else ""
    if letter.islower() and thought_block:
        thought = {"type": "thinking", "thinking": THOUGHT_MARK}
        message["content"] = [thought, {"type": "text", "text": message["content"]}]
    elif letter.islower():
        message |= dict.fromkeys(("reasoning_content", "thinking"), THOUGHT_MARK)
    return message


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
