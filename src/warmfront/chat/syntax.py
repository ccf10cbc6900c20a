"""How tools, calls and thoughts are spelt in a model's text."""

import json
from typing import Any, NamedTuple

import msgspec

from warmfront.chat.vocabulary import well_formed
from warmfront.prompt.jsontext import Json

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

PLAIN_TOOLS_INTRO = """\
You can call the tools listed below. To call one, write:
<tool_call>
{"name": "the tool's name", "arguments": {"an argument": "its value"}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>.

Tools:"""
PLAIN_RESULT_OPEN = "<tool_response>\n"
PLAIN_RESULT_CLOSE = "\n</tool_response>"


class CallSyntax(NamedTuple):
    """A call is a JSON object between an opener and a closer. Llama's has neither."""

    opener: str
    closer: str
    arguments_key: str

    def start(self, name: str) -> str:
        """A call's JSON, up to its arguments."""
        return f'{{"name": {spaced_json(name)}, "{self.arguments_key}": '

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return f"{self.start(name)}{spaced_json(arguments)}}}"


class ToolSyntax(NamedTuple):
    """A definition is OpenAI's function object, with or without its `type` wrapper."""

    wrapped: bool
    indent: int | None

    def spell(self, tool: dict[str, Any]) -> str:
        function = as_function(tool)
        text = spaced_json({"type": "function", "function": function} if self.wrapped else function)
        # The standard library indents in pure Python, which is too slow for a hit's path.
        return msgspec.json.format(text, indent=self.indent) if self.indent else text


PLAIN_CALLS = CallSyntax("<tool_call>\n", "\n</tool_call>", "arguments")
PLAIN_TOOLS = ToolSyntax(wrapped=False, indent=None)

_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False)


def spaced_json(value: Json) -> str:
    """JSON as templates write it, which is the standard library's spelling."""
    return well_formed(_ENCODER.encode(value))


def as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A Messages tool in the shape that templates expect."""
    function = {key: tool[key] for key in ("name", "description") if key in tool}
    return function | {"parameters": tool["input_schema"]}
