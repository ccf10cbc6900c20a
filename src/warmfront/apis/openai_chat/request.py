"""A Chat Completions request."""

from collections.abc import Mapping
from typing import Any

from warmfront.apis.api import Dialect
from warmfront.apis.openai_chat.blocks import (
    read_message,
    read_tools,
    read_turns,
    to_prompt,
)
from warmfront.apis.parts import (
    Memo,
    Part,
    first_object,
    read_parts,
    required_list,
)
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import Prompt, Tier

_OWN_FIELDS = {
    "max_completion_tokens",
    "prompt_cache_key",
    "prompt_cache_options",
    "reasoning_effort",
    "response_format",
    "stream_options",
}


def recognises(body: Mapping[str, Any]) -> bool:
    if "messages" not in body:
        return False
    role, tool = first_object(body["messages"]).get("role"), first_object(body.get("tools"))
    if not _OWN_FIELDS.isdisjoint(body) or "function" in tool or role in ("system", "developer"):
        return True
    if "system" in body or "anthropic_version" in body or "input_schema" in tool:
        return False
    model = str(body.get("model") or "").lower().rpartition("/")[2]
    return model.startswith(("gpt-", "chatgpt-", "o1", "o3", "o4"))


def parse_chat(body: Mapping[str, Any], memo: Memo | None = None) -> Prompt:
    messages = required_list(body, "messages")
    parts = read_parts(memo, read_tools, [body.get("tools")])
    parts += read_turns(messages, memo, _read_chat_system, _read_chat_message)
    return to_prompt(Dialect.OPENAI_CHAT, body, parts)


def _read_chat_system(message: Json, index: int) -> Part:
    return read_message(message, ("messages", index), Tier.SYSTEM)


def _read_chat_message(message: Json, index: int) -> Part:
    return read_message(message, ("messages", index), Tier.MESSAGES)
