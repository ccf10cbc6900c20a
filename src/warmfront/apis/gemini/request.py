"""Gemini's generateContent dialect, which a request to create `cachedContents` shares."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from warmfront.apis.api import Dialect
from warmfront.apis.parts import (
    Memo,
    Part,
    as_object,
    canonical,
    join,
    objects,
    read_parts,
)
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import Feature, JsonPath, Prompt, PromptError, Tier

_KINDS = {
    "text": "text",
    "functionCall": "tool_use",
    "functionResponse": "tool_result",
    "inlineData": "file",
    "fileData": "file",
}
_OWN_FIELDS = {"contents", "systemInstruction", "system_instruction", "cachedContent"}
_OUTSIDE_THE_PROMPT = ("thought", "thoughtSignature")


def recognises(body: Mapping[str, Any]) -> bool:
    return "messages" not in body and not _OWN_FIELDS.isdisjoint(body)


def parse_gemini(body: Mapping[str, Any], memo: Memo | None = None) -> Prompt:
    """Field names may be in camel or snake case, and a list of one may be its only item."""
    system = next((name for name in _READ_SYSTEM if body.get(name) is not None), None)
    if body.get("contents") is None and system is None and body.get("tools") is None:
        raise PromptError("contents: Field required")
    parts = read_parts(memo, _read_tools, [_listed(body.get("tools"))])
    if system is not None:
        parts += read_parts(memo, _READ_SYSTEM[system], [body[system]])
    parts += read_parts(memo, _read_turn, _listed(body.get("contents")))
    whole = join(parts)
    if cached_content(body):
        whole.note(Feature.HELD_HISTORY)
    return whole.prompt(Dialect.GEMINI, str(body.get("model") or "").rpartition("/")[2], ())


def cached_content(body: Mapping[str, Any]) -> str | None:
    """The name of the explicit cache that a request uses."""
    name = body.get("cachedContent") or body.get("cached_content")
    return name if isinstance(name, str) else None


def _listed(value: Json) -> list[Json]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def _read_tools(value: Json, _: int) -> Part:
    part = Part()
    for group_path, group in objects(value, ("tools",)):
        for name, tools in canonical(group).items():
            path = (*group_path, name)
            if camel_case(name) == "functionDeclarations":
                for tool_path, tool in objects(_listed(tools), path):
                    part.add(
                        Tier.TOOLS, "tools", "tool", tool_path, canonical(tool), markable=False
                    )
            else:
                part.note(Feature.SERVER_TOOL)
                content = {camel_case(name): tools}
                part.add(Tier.TOOLS, "tools", "tool", group_path, content, markable=False)
    return part


def _read_system(name: str, value: Json, _: int) -> Part:
    return _read_content(value, (name,), Tier.SYSTEM)


_READ_SYSTEM = {
    name: partial(_read_system, name) for name in ("systemInstruction", "system_instruction")
}


def _read_turn(turn: Json, index: int) -> Part:
    return _read_content(turn, ("contents", index), Tier.MESSAGES)


def _read_content(value: Json, holder_path: JsonPath, tier: Tier) -> Part:
    part = Part()
    role = "system" if tier is Tier.SYSTEM else "user"
    if isinstance(value, str):
        part.add(tier, role, "text", holder_path, {"text": value}, markable=False)
        return part
    if as_object(value, holder_path).get("role") == "model" and tier is Tier.MESSAGES:
        role = "assistant"
    for path, raw in objects(_listed(value.get("parts")), (*holder_path, "parts")):
        content = {
            key: item
            for key, item in canonical(raw).items()
            if camel_case(key) not in _OUTSIDE_THE_PROMPT
        }
        kind = next((_KINDS[name] for name in map(camel_case, content) if name in _KINDS), "other")
        part.add(tier, role, kind, path, content, markable=False)
    return part
