"""Learn how a template lists tools, and write one tool's definition that way."""

import re
import secrets
from collections.abc import Callable, Iterator
from itertools import product
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from warmfront.chat.syntax import NAME, PLAIN_TOOLS, ToolSyntax, as_function, common_start
from warmfront.chat.template import Template, mark
from warmfront.chat.vocabulary import Piece, Vocabulary
from warmfront.prompt.jsontext import encode

Tool = dict[str, Any]

_KEPT_CHARS = 2**20
_SECRET = f"x{secrets.token_hex(16)}x"
_SCHEMA = {
    "type": "object",
    "properties": {"value": {"type": "string", "description": "Zq valué"}},
    "required": ["value"],
}
_PROBES = [
    {"name": f"{NAME}_{at}", "description": "Zq text", "input_schema": _SCHEMA} for at in "12"
]
_PROBE_START = re.compile(f"{NAME}|Zq text")


class Definitions(NamedTuple):
    probes: list[str]
    """How the tools that `write_probes` offers would be defined."""
    spell: Callable[[Tool], list[Piece]]


def write_probes(template: Template, shape: str) -> str:
    return _write(template, _PROBES, shape)


def candidates(template: Template, vocabulary: Vocabulary) -> Iterator[Definitions]:
    """JSON comes first, since it is written without running the template."""
    for ascii_only, wrapped, indent in product((False, True), (True, False), (None, 2, 4)):
        yield _as_json(ToolSyntax(wrapped, indent, ascii_only))
    if found := _probe_texts(template):
        yield Definitions(found, _TemplateWriter(template, vocabulary).spell)


def _as_json(syntax: ToolSyntax) -> Definitions:
    return Definitions(list(map(syntax.spell, _PROBES)), lambda tool: [syntax.spell(tool)])


def _write(template: Template, tools: list[Tool], shape: str = "U") -> str:
    functions = [{"type": "function", "function": as_function(tool)} for tool in tools]
    return template.write(shape, tools=functions)


def _probe_texts(template: Template) -> list[str]:
    """A definition runs from the tool's first word for as long as two alike stay alike."""
    text = write_probes(template, "U")
    starts = [found.start() for found in _PROBE_START.finditer(text)]
    if not starts:
        return []
    first, second = text[starts[0] :], text[starts[len(starts) // 2] :].partition(mark(0))[0]
    names = [str(tool["name"]) for tool in _PROBES]
    shared = common_start(first, second.replace(names[1], names[0]))
    return [shared.replace(names[0], name) for name in names] if names[0] in shared else []


class _TemplateWriter:
    """Has the template write a definition, where that is in a notation of its own.

    The control tokens in its source are first swapped for a secret, so that no tool's text can
    pass for one, alone or joined to the template's.
    """

    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.parse(template.source)
        source = "".join(
            f"<{_SECRET}{x}{_SECRET}>" if isinstance(x, int) else str(x) for x in pieces
        )
        self._template = Template(source, template.variables)
        probe = next(iter(_probe_texts(self._template)), NAME)
        self._before, _, self._after = _write(self._template, _PROBES[:1]).partition(probe)
        kept: LRUCache[bytes, str] = LRUCache(_KEPT_CHARS, lambda text: len(text) + 100)
        self._text = cached(kept, key=encode, lock=Lock())(self._run)

    def spell(self, tool: Tool) -> list[Piece]:
        parts = re.split(rf"<{_SECRET}(\d+){_SECRET}>", self._text(tool))
        return [int(part) if at % 2 else part for at, part in enumerate(parts) if part]

    def _run(self, tool: Tool) -> str:
        for each in (tool, tool | {"description": tool.get("description", "")}):
            text = _write(self._template, [each])
            if text.startswith(self._before) and text.endswith(self._after):
                return text.removeprefix(self._before).removesuffix(self._after)
        # Templates trip over valid schemas, and one tool must not cost a client all of them.
        return PLAIN_TOOLS.spell(tool) + "\n"
