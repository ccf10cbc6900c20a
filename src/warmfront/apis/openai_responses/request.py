"""A Responses request."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from warmfront.apis.anthropic.markers import mark_block
from warmfront.apis.api import Dialect
from warmfront.apis.openai_chat.blocks import (
    add_parts,
    read_message,
    read_tools,
    read_turns,
    to_prompt,
)
from warmfront.apis.parts import (
    Memo,
    Part,
    as_list,
    as_object,
    canonical,
    read_parts,
)
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import Prompt, Tier

_OWN_FIELDS = {"input", "instructions", "previous_response_id"}


def recognises(body: Mapping[str, Any]) -> bool:
    return "messages" not in body and not _OWN_FIELDS.isdisjoint(body)


def ping_body(body: Fields) -> Fields:
    ping = {key: value for key, value in body.items() if key not in ("stream", "stream_options")}
    options = {**(body.get("prompt_cache_options") or {}), "prewarm": True}
    # The limit is for a router that drops `prewarm`. It is the least that the API accepts.
    return {**ping, "prompt_cache_options": options, "store": False, "max_output_tokens": 16}


def parse_responses(body: Mapping[str, Any], memo: Memo | None = None) -> Prompt:
    parts = read_parts(memo, read_tools, [body.get("tools")])
    items = body.get("input")
    added = list(takewhile(_adds_tools, items)) if isinstance(items, list) else []
    parts += read_parts(memo, _read_added_tools, added)
    parts += read_parts(memo, _read_instructions, [body.get("instructions")])
    if isinstance(items, str):
        parts += read_parts(memo, _read_input_string, [items])
    else:
        items = as_list(items, ("input",))
        parts += read_turns(items, memo, _read_input_system, _read_item, len(added))
    return to_prompt(Dialect.OPENAI_RESPONSES, body, parts)


def _adds_tools(item: Json) -> bool:
    return isinstance(item, dict) and item.get("type") == "additional_tools"


def _read_added_tools(item: Json, index: int) -> Part:
    return read_tools(item.get("tools"), index, ("input", index))


def _read_instructions(value: Json, _: int) -> Part:
    part = Part()
    if isinstance(value, str) and value:
        content = {"text": value, "type": "text"}
        part.add(Tier.SYSTEM, "system", "text", ("instructions",), content, markable=False)
    return part


def _read_input_string(value: Json, _: int) -> Part:
    part = Part()
    content = {"text": value, "type": "text"}
    part.add(Tier.MESSAGES, "user", "text", ("input",), content, markable=False)
    return part


def _read_input_system(item: Json, index: int) -> Part:
    return read_message(item, ("input", index), Tier.SYSTEM)


def _read_item(item: Json, index: int) -> Part:
    path = ("input", index)
    kind = str(as_object(item, path).get("type") or "message")
    if kind == "message" and "role" in item:
        return read_message(item, path, Tier.MESSAGES)
    part, content = Part(), canonical(item)
    if kind.endswith("_output"):
        add_parts(part, item, "output", path, Tier.MESSAGES, "user", "call_id")
    if not part.blocks:
        if kind == "function_call":
            # The item's own id and status are bookkeeping, which clients send back or leave out.
            content = {key: content[key] for key in content if key not in ("id", "status")}
        role = "user" if kind.endswith("_output") else "assistant"
        kind = {"function_call": "tool_use", "reasoning": "thinking"}.get(kind, kind)
        part.add(Tier.MESSAGES, role, kind, path, content, markable=False)
    if not part.markers:
        mark_block(part, item.get("cache_control"), path)
    return part
