"""The Anthropic Messages dialect."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from warmfront.apis.anthropic.markers import mark_block, mark_top_level
from warmfront.apis.api import Dialect
from warmfront.apis.parts import (
    Memo,
    Part,
    as_object,
    canonical,
    content_items,
    first_object,
    join,
    objects,
    read_parts,
    required_list,
)
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import Feature, JsonPath, Prompt, PromptError, Setting, Tier, dotted

ATTRIBUTION_PREFIX = "x-anthropic-billing-header:"

_CODE_REFUSAL = ": cache_control cannot be set on a tool call made from code, or on its result"
_ROLES = ("user", "assistant", "system")
_UNMARKABLE_KINDS = frozenset({"thinking", "redacted_thinking", "fallback", "mcp_tool_listing"})
_FEATURE_OF_KIND = {
    "image": Feature.IMAGE,
    "thinking": Feature.THINKING,
    "redacted_thinking": Feature.THINKING,
    "compaction": Feature.COMPACTION,
    "tool_addition": Feature.ADDED_TOOL,
}
_PARENT_KINDS = ("search_result", "mcp_tool_result")
_WEB_TOOLS = ("web_search", "web_fetch")
_SERVER_TOOLS = (*_WEB_TOOLS, "code_execution", "tool_search", "mcp_toolset", "advisor")


def parse_messages(
    body: Mapping[str, Any], memo: Memo | None = None, *, keeps_attribution: bool = False
) -> Prompt:
    """Read a request. A wrong shape raises `PromptError`; a wrong marker is listed in `faults`.

    Claude's hosts remove Claude Code's billing header. To other makers it is prompt text.
    """
    parts = read_parts(memo, _read_tools, [body.get("tools")])
    system = body.get("system")
    parts += [_read_whole_system(system)] if keeps_attribution else _read_system(system, memo)
    messages = required_list(body, "messages")
    whole = join(parts + read_parts(memo, _read_message, messages))
    if Feature.TRANSIENT in whole.features:
        whole = join(parts + _without_cleared(read_parts(None, _read_message, messages)))
    if Feature.ADDED_TOOL in whole.features and not parts[0].blocks:
        whole = join([_tools_preamble(whole), whole])
    if Feature.CODE_CALL in whole.features:
        _unmark_code_results(whole)
    if body.get("thread") is not None:
        whole.note(Feature.HELD_HISTORY)
    mark_top_level(whole, body.get("cache_control"))
    prompt = whole.prompt(Dialect.MESSAGES, body.get("model"), _settings(body, whole.features))
    if Feature.DEFERRED_TOOL not in whole.features:
        return prompt
    deferred = (canonical(tool) for tool in body["tools"] if tool.get("defer_loading"))
    return replace(prompt, deferred_tools=tuple(deferred))


def attribution(body: Mapping[str, Any]) -> str:
    """The system prompt's first text, if it starts with Claude Code's billing header."""
    system = body.get("system")
    text = system if isinstance(system, str) else first_object(system).get("text")
    return text if isinstance(text, str) and text.startswith(ATTRIBUTION_PREFIX) else ""


def _tools_preamble(whole: Part) -> Part:
    """A request's first tool brings the instructions on using tools, which open the prompt."""
    part, path = Part(), next(b.path for b in whole.blocks if b.kind == "tool_addition")
    part.add(Tier.TOOLS, "tools", "tool", path, {"type": "tool_addition"}, markable=False)
    return part


def _read_whole_system(value: Json) -> Part:
    part = Part()
    for path, raw in content_items(value, ("system",)):
        _add_content(part, Tier.SYSTEM, "system", raw, path)
    return part


def _read_tools(value: Json, _: int) -> Part:
    part = Part()
    tools = list(objects(value, ("tools",)))
    # Switching a web tool keeps the other tools' entry, wherever in the list it stands.
    tools.sort(key=lambda tool: str(tool[1].get("type")).startswith(_WEB_TOOLS))
    for path, raw in tools:
        if str(raw.get("type")).startswith(_SERVER_TOOLS):
            part.note(Feature.SERVER_TOOL)
        if raw.get("defer_loading"):
            part.note(Feature.DEFERRED_TOOL)
            if raw.get("cache_control") is not None:
                part.fault(
                    f"{dotted(path)}: cache_control cannot be set for tools with defer_loading"
                )
            continue
        content = canonical(raw)
        content.pop("defer_loading", None)
        if content.get("type") == "custom":
            del content["type"]
        part.add(Tier.TOOLS, "tools", "tool", path, content, markable=True)
        mark_block(part, raw.get("cache_control"), path)
    return part


def _read_system(value: Json, memo: Memo | None) -> list[Part]:
    if not isinstance(value, list):
        return read_parts(memo, _read_system_string, [value])
    start = int(bool(attribution({"system": value})))
    skipped = [_slots_only(_read_system_block(b, 0)) for b in value[:start] if "cache_control" in b]
    return skipped + read_parts(memo, _read_system_block, value[start:], start)


def _read_system_string(value: Json, _: int) -> Part:
    part = Part()
    for path, raw in content_items(value, ("system",)):
        if not value.startswith(ATTRIBUTION_PREFIX):
            _add_content(part, Tier.SYSTEM, "system", raw, path)
        elif "\n" in value.rstrip():
            # A gateway joined the header to the system prompt. Marked, it would be a first block
            # with that header, which the provider strips whole.
            part.add(Tier.SYSTEM, "system", "text", path, canonical(raw), markable=False)
    return part


def _read_system_block(raw: Json, index: int) -> Part:
    part, path = Part(), ("system", index)
    _add_content(part, Tier.SYSTEM, "system", as_object(raw, path), path)
    return part


def _read_message(message: Json, index: int) -> Part:
    role = as_object(message, ("messages", index)).get("role")
    if role not in _ROLES:
        raise PromptError(f"messages.{index}.role: Input should be 'user', 'assistant' or 'system'")
    if message.get("content") is None:
        raise PromptError(f"messages.{index}.content: Field required")
    part = Part()
    for path, raw in content_items(message["content"], ("messages", index, "content")):
        _add_content(part, Tier.MESSAGES, role, raw, path)
    if role == "system" and message.get("clear_at") == "next_user_message":
        part.note(Feature.TRANSIENT)
    return part


def _add_content(part: Part, tier: Tier, role: str, raw: dict[str, Any], path: JsonPath) -> None:
    kind = raw.get("type")
    if not isinstance(kind, str):
        raise PromptError(f"{dotted(path)}.type: Field required")
    content, control = canonical(raw), raw.get("cache_control")
    refusal = None
    if kind == "text":
        if not isinstance(raw.get("text"), str):
            raise PromptError(f"{dotted(path)}.text: Input should be a valid string")
        if not raw["text"]:
            refusal = ".text: cache_control cannot be set for empty text blocks"
    elif kind == "tool_result":
        if not content.get("is_error"):
            content.pop("is_error", None)
        control = _lift_marker(part, content, (*path, "content"), control, "tool_result")
    elif kind == "tool_use":
        if _is_code_call(content):
            part.note(Feature.CODE_CALL)
            refusal = _CODE_REFUSAL
        else:
            content.pop("caller", None)
    elif kind in ("document", "search_result"):
        control = _read_source(part, content, path, control)
    elif kind in _UNMARKABLE_KINDS:
        refusal = f".{kind}.cache_control: Extra inputs are not permitted"
    if kind in _PARENT_KINDS and isinstance(content.get("content"), list):
        control = _lift_marker(part, content, (*path, "content"), control, kind)
    if kind in _FEATURE_OF_KIND:
        part.note(_FEATURE_OF_KIND[kind])
    blank = kind == "text" and raw["text"].isspace()
    part.add(tier, role, kind, path, content, markable=refusal is None and not blank)
    if refusal is None:
        mark_block(part, control, path)
    elif control is not None:
        part.fault(dotted(path) + refusal)


def _is_code_call(tool_use: dict[str, Any]) -> bool:
    caller = tool_use.get("caller")
    return isinstance(caller, dict) and caller.get("type") != "direct"


def _read_source(part: Part, content: dict[str, Any], path: JsonPath, control: Json) -> Json:
    citations, source = content.get("citations"), content.get("source")
    if isinstance(citations, dict) and citations.get("enabled"):
        part.note(Feature.CITATIONS)
    if not isinstance(source, dict) or source.get("type") != "content":
        return control
    content["source"] = source = dict(source)
    return _lift_marker(part, source, (*path, "source", "content"), control, "document")


def _lift_marker(
    part: Part, parent: dict[str, Any], path: JsonPath, control: Json, kind: str
) -> Json:
    """Put a block's children in one spelling. A marker on the last child is the parent's."""
    children = list(content_items(parent.get("content"), path))
    parent["content"] = [canonical(child) for _, child in children]
    for position, (child_path, child) in enumerate(children, 1):
        if child.get("type") == "image":
            part.note(Feature.IMAGE)
        if child.get("cache_control") is None:
            continue
        if control is None and position == len(children):
            return child["cache_control"]
        part.fault(
            f"{dotted(child_path)}.cache_control: cache_control may not be specified within "
            f"`{kind}.content`. Instead, place it directly on `{kind}`"
        )
    return control


def _without_cleared(parts: list[Part]) -> list[Part]:
    """Leave out each transient system message that a later user turn has cleared."""
    users = (at for at, part in enumerate(parts) if part.blocks and part.blocks[0].role == "user")
    last_user = max(users, default=0)
    return [
        _slots_only(part) if at < last_user and Feature.TRANSIENT in part.features else part
        for at, part in enumerate(parts)
    ]


def _slots_only(part: Part) -> Part:
    """Content that the model never sees, whose markers still count against the limit."""
    unseen = Part()
    unseen.slots, unseen.faults, unseen.special = part.slots, part.faults, True
    return unseen


def _unmark_code_results(whole: Part) -> None:
    """The result of a call made from code never reaches the model, so it cannot be marked."""
    calls = {
        str(block.content.get("id"))
        for block in whole.blocks
        if block.kind == "tool_use" and not block.markable
    }
    for index, block in enumerate(whole.blocks):
        if block.kind == "tool_result" and str(block.content.get("tool_use_id")) in calls:
            whole.blocks[index] = block._replace(markable=False)
    markers, whole.markers = whole.markers, []
    for marker in markers:
        block = whole.blocks[marker.block]
        if block.kind == "tool_result" and not block.markable:
            whole.fault(dotted(block.path) + _CODE_REFUSAL)
        else:
            whole.markers.append(marker)


def _settings(body: Mapping[str, Any], features: frozenset[Feature]) -> Iterator[Setting]:
    if body.get("speed") not in (None, "standard"):
        yield Setting(Tier.SYSTEM, "speed", body["speed"])
    if Feature.CITATIONS in features:
        yield Setting(Tier.SYSTEM, "citations", True)
    yield from message_settings(body)
    if Feature.IMAGE in features:
        yield Setting(Tier.MESSAGES, "images", True)


def message_settings(fields: Mapping[str, Any], prefix: str = "") -> Iterator[Setting]:
    """Claude's settings that differ from their defaults, since stating a default is no change."""
    for name, default in (("tool_choice", "auto"), ("thinking", "disabled")):
        if isinstance(value := fields.get(name), dict):
            stated = {key: item for key, item in canonical(value).items() if item is not False}
            # It decides what the response shows, not what the model reads.
            stated.pop("display", None)
            if stated != {"type": default}:
                yield Setting(Tier.MESSAGES, prefix + name, stated)
    if isinstance(config := fields.get("output_config"), dict):
        for name, value in canonical(config).items():
            if (name, value) != ("effort", "high"):
                yield Setting(Tier.MESSAGES, f"{prefix}output_config.{name}", value)
