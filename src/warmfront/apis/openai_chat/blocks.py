"""What OpenAI's two dialects share: tools, messages, markers and settings.

`cache_control` is read here too: routers pass it on to Claude, and OpenAI's own models refuse it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from warmfront.apis.anthropic.markers import mark_block, mark_top_level
from warmfront.apis.api import Dialect
from warmfront.apis.fields import text_at
from warmfront.apis.parts import (
    Memo,
    Part,
    Read,
    as_object,
    canonical,
    content_items,
    join,
    objects,
    read_parts,
)
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import (
    THIRTY_MINUTES_S,
    TWELVE_HOURS_S,
    Feature,
    JsonPath,
    Prompt,
    PromptError,
    Setting,
    Tier,
    dotted,
)

BREAKPOINT = "prompt_cache_breakpoint"
TTLS_S = {"30m": THIRTY_MINUTES_S, "12h": TWELVE_HOURS_S}

_SYSTEM_ROLES = ("system", "developer")
_ROLES = {
    **dict.fromkeys(_SYSTEM_ROLES, "system"),
    **dict.fromkeys(("user", "tool", "function"), "user"),
    "assistant": "assistant",
}
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("image_url", "input_image"), "image"),
    **dict.fromkeys(("file", "input_file"), "file"),
    "input_audio": "audio",
}
_MARKABLE_PARTS = _PART_KINDS.keys() - {"output_text"}
_PART_LIST_OUTPUTS = ("function_call_output", "custom_tool_call_output")
_CLIENT_TOOLS = (None, "function", "custom", "namespace", "local_shell", "apply_patch")
_DEFAULTS = (None, "auto", {"type": "text"})
_SETTINGS = (
    # All of these are rendered ahead of the messages, or choose the cache.
    "prompt_cache_key",
    "cache_salt",
    "response_format",
    "text.format",
    "text.verbosity",
    "verbosity",
    "reasoning_effort",
    "reasoning.effort",
)


def read_turns(
    items: Sequence[Json], memo: Memo | None, system: Read, other: Read, first: int = 0
) -> list[Part]:
    """The system messages that lead the list, from `first` on, are the system prompt."""
    start = next((at for at in range(first, len(items)) if not _is_system(items[at])), len(items))
    head = read_parts(memo, system, items[first:start], first)
    return head + read_parts(memo, other, items[start:], start)


def _is_system(item: Json) -> bool:
    return isinstance(item, dict) and item.get("role") in _SYSTEM_ROLES


def read_tools(value: Json, _: int, holder_path: JsonPath = ()) -> Part:
    part = Part()
    for path, raw in objects(value, (*holder_path, "tools")):
        if raw.get("type") not in _CLIENT_TOOLS:
            part.note(Feature.SERVER_TOOL)
        if not raw.get("defer_loading"):
            content = canonical(raw)
            if isinstance(content.get("function"), dict):
                content["function"] = canonical(content["function"])
            part.add(Tier.TOOLS, "tools", "tool", path, content, markable=False)
            mark_block(part, raw.get("cache_control"), path)
    return part


def read_message(message: Json, path: JsonPath, tier: Tier) -> Part:
    role = _ROLES.get(str(as_object(message, path).get("role")))
    if role is None:
        raise PromptError(f"{dotted(path)}.role: Input should be one of {', '.join(_ROLES)}")
    part = Part()
    if role == "assistant" and (thought := text_at(message, "reasoning_content")):
        # The makers that return it render it into the prompt when it is sent back.
        thought_path = (*path, "reasoning_content")
        part.add(tier, role, "thinking", thought_path, {"text": thought}, markable=False)
    add_parts(part, message, "content", path, tier, role, "tool_call_id")
    for call_path, call in objects(message.get("tool_calls"), (*path, "tool_calls")):
        content = canonical(call)
        content.pop("index", None)
        if isinstance(content.get("function"), dict):
            content["function"] = canonical(content["function"])
        part.add(tier, role, "tool_use", call_path, content, markable=False)
    mark_block(part, message.get("cache_control"), path)
    return part


def add_parts(
    part: Part,
    holder: dict[str, Any],
    field: str,
    holder_path: JsonPath,
    tier: Tier,
    role: str,
    id_field: str,
) -> None:
    """Add a message's content, or a tool's output, which is known by the id of its call."""
    value, call_id = holder.get(field), holder.get(id_field)
    if call_id is not None and not isinstance(value, str | list):
        return
    # A breakpoint stands in a list of parts, and other holders take only a string.
    takes_parts = holder.get("type") in _PART_LIST_OUTPUTS or (
        field == "content" and holder.get("role") not in ("assistant", "function")
    )
    for path, raw in content_items(value, (*holder_path, field)):
        name = str(raw.get("type"))
        kind = _PART_KINDS.get(name, name)
        markable = takes_parts and name in _MARKABLE_PARTS and raw.get("text") != ""
        if kind == "text":
            content = {"text": raw.get("text"), "type": "text"}
        else:
            content = canonical(canonical(raw, BREAKPOINT))
        if call_id is not None:
            content[id_field] = call_id
            kind = "tool_result" if kind == "text" else kind
            # A router takes a result's marker on the whole of it.
            markable &= isinstance(value, str) or path[-1] == len(value or ()) - 1
        part.add(tier, role, kind, path, content, markable=markable)
        if raw.get(BREAKPOINT) is not None:
            _mark(part, raw[BREAKPOINT], (*path, BREAKPOINT))
        else:
            mark_block(part, raw.get("cache_control"), path)


def _mark(part: Part, point: Json, path: JsonPath) -> None:
    if not isinstance(point, dict) or point.get("mode") != "explicit":
        part.fault(f"{dotted(path)}.mode: Input should be 'explicit'")
    elif (ttl := point.get("ttl") or "30m") not in tuple(TTLS_S):
        part.fault(f"{dotted(path)}.ttl: Input should be '30m' or '12h'")
    else:
        part.mark(TTLS_S[ttl], path)


def to_prompt(dialect: Dialect, body: Mapping[str, Any], parts: list[Part]) -> Prompt:
    whole = join(parts)
    mark_top_level(whole, body.get("cache_control"))
    held = any(body.get(name) for name in ("previous_response_id", "conversation", "prompt"))
    for feature, present in (
        (Feature.HELD_HISTORY, held),
        (Feature.EXPLICIT_ONLY, _field(body, "prompt_cache_options.mode") == "explicit"),
        (Feature.LONG_RETENTION, _field(body, "prompt_cache_options.ttl") == "12h"),
        (Feature.DAY_RETENTION, body.get("prompt_cache_retention") == "24h"),
        (Feature.IN_MEMORY, body.get("prompt_cache_retention") in ("in_memory", "in-memory")),
    ):
        if present:
            whole.note(feature)
    return whole.prompt(dialect, body.get("model"), _settings(body))


def _settings(body: Mapping[str, Any]) -> Iterator[Setting]:
    for name in _SETTINGS:
        if (value := _field(body, name)) not in _DEFAULTS:
            yield Setting(Tier.TOOLS, name, value)


def _field(body: Mapping[str, Any], name: str) -> Json:
    outer, _, inner = name.partition(".")
    value = body.get(outer)
    if not inner:
        return value
    return value.get(inner) if isinstance(value, dict) else None
