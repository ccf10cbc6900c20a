"""Any request: which dialect it is in, and its prompt."""

from collections.abc import Callable, Mapping
from typing import Any

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.converse.request import parse_converse
from warmfront.apis.gemini.request import parse_gemini
from warmfront.apis.openai_chat.request import parse_chat, parse_responses
from warmfront.apis.parts import Memo
from warmfront.prompt.model import Dialect, Prompt, PromptError

_PARSERS: dict[Dialect, Callable[[Mapping[str, Any], Memo | None], Prompt]] = {
    Dialect.MESSAGES: parse_messages,
    Dialect.CONVERSE: parse_converse,
    Dialect.OPENAI_CHAT: parse_chat,
    Dialect.OPENAI_RESPONSES: parse_responses,
    Dialect.GEMINI: parse_gemini,
}
_URL_ENDINGS = {
    "/messages": Dialect.MESSAGES,
    "/converse": Dialect.CONVERSE,
    "/converse-stream": Dialect.CONVERSE,
    "/chat/completions": Dialect.OPENAI_CHAT,
    "/responses": Dialect.OPENAI_RESPONSES,
}
_OWN_FIELDS = {
    Dialect.CONVERSE: {"toolConfig", "inferenceConfig", "modelId", "additionalModelRequestFields"},
    Dialect.OPENAI_CHAT: {
        "max_completion_tokens",
        "prompt_cache_key",
        "prompt_cache_options",
        "reasoning_effort",
        "response_format",
        "stream_options",
    },
}
_GEMINI_FIELDS = {"contents", "systemInstruction", "system_instruction", "cachedContent"}
_RESPONSES_FIELDS = {"input", "instructions", "previous_response_id"}


def detect_dialect(body: Mapping[str, Any], url: str | None = None) -> Dialect:
    """Go by the URL's path where it tells, else by the body. Plain chat reads as Messages."""
    if url:
        path = url.partition("?")[0].rstrip("/")
        for ending, dialect in _URL_ENDINGS.items():
            if path.endswith(ending):
                return dialect
    if "messages" not in body and not _RESPONSES_FIELDS.isdisjoint(body):
        return Dialect.OPENAI_RESPONSES
    if "messages" not in body and not _GEMINI_FIELDS.isdisjoint(body):
        return Dialect.GEMINI
    for dialect, fields in _OWN_FIELDS.items():
        if not fields.isdisjoint(body):
            return dialect
    return _by_shape(body)


def parse_prompt(body: Mapping[str, Any], dialect: Dialect, memo: Memo | None = None) -> Prompt:
    """Read a request. With a memo, messages that were read before cost next to nothing."""
    try:
        return _PARSERS[dialect](body, memo)
    except RecursionError:
        raise PromptError("the request is nested too deeply") from None


def _by_shape(body: Mapping[str, Any]) -> Dialect:
    message, tool = _first(body.get("messages")), _first(body.get("tools"))
    for block in (_first(message.get("content")), _first(body.get("system"))):
        if block and "type" not in block:
            return Dialect.CONVERSE
    model = str(body.get("model") or "").lower().rpartition("/")[2]
    if "function" in tool or message.get("role") in ("system", "developer"):
        return Dialect.OPENAI_CHAT
    if "system" in body or "anthropic_version" in body or "input_schema" in tool:
        return Dialect.MESSAGES
    is_openai = model.startswith(("gpt-", "chatgpt-", "o1", "o3", "o4"))
    return Dialect.OPENAI_CHAT if is_openai else Dialect.MESSAGES


def _first(value: object) -> Mapping[str, Any]:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}
