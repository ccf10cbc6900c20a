"""The wire format of the Anthropic Messages API."""

from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, Field

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.exchange import Provider
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import prewarm_clash, rejections
from warmfront.chat.base import BlockStart, BlockStop, Delta, ReplyOptions
from warmfront.prompt.model import Tier
from warmfront.server.http.dialect import (
    MAX_MESSAGES,
    MAX_MODEL_CHARS,
    MAX_STOP_SEQUENCES,
    SIGNATURE,
    Answer,
    Ask,
    Dialect,
    content_block,
)
from warmfront.server.http.errors import ApiError, validated
from warmfront.server.scheduling.jobs import Failed, Finished, Started, Update

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None


class _Diagnostics(BaseModel):
    previous_message_id: str | None = None


class _Request(BaseModel):
    """All but the prompt. Fields that are not named here are accepted and ignored."""

    model: str = Field(max_length=MAX_MODEL_CHARS)
    max_tokens: int = Field(ge=0)
    messages: list[Any] = Field(max_length=MAX_MESSAGES)
    stream: bool = False
    temperature: float = Field(1.0, ge=0, le=1)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: Annotated[int, Field(ge=0)] | None = None
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = Field(
        [], max_length=MAX_STOP_SEQUENCES
    )
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    diagnostics: _Diagnostics | None = None
    mcp_servers: list[Any] = []
    thread: Any = None


def read(body: dict[str, Any], rules: Rules) -> Ask:
    request = validated(_Request, body)
    prompt = parse_messages(body)
    if faults := rejections(prompt, rules):
        raise ApiError(400, faults[0])
    if not prompt.blocks or prompt.blocks[-1].tier != Tier.MESSAGES:
        raise ApiError(400, "messages: at least one message with content is required")
    if request.mcp_servers:
        raise ApiError(400, "mcp_servers: this server does not connect to MCP servers")
    if request.thread:
        # On this code the SDK's tool runner goes on without a thread.
        message = "thread: this server keeps no threads. Send the whole conversation."
        raise ApiError(400, message, code="thread_unsupported_request")
    if request.max_tokens == 0 and (clash := prewarm_clash(body)):
        raise ApiError(400, f"max_tokens: 0 only warms the cache, and cannot go with this {clash}")
    return Ask(
        body=body,
        prompt=prompt,
        options=_options(request),
        max_tokens=request.max_tokens,
        stream=request.stream,
        wants_diagnostics=request.diagnostics is not None,
        previous_id=request.diagnostics.previous_message_id if request.diagnostics else None,
    )


def _options(request: _Request) -> ReplyOptions:
    choice = request.tool_choice
    if choice.type == "tool" and choice.name is None:
        raise ApiError(400, "tool_choice.tool.name: Field required")
    output_format = request.output_config.format or request.output_format
    return ReplyOptions(
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=request.top_k or None,
        stop_sequences=tuple(request.stop_sequences),
        tool_choice=choice.type,
        tool_name=choice.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        thinking=request.thinking.type != "disabled",
        thinking_budget_tokens=request.thinking.budget_tokens,
        output_schema=output_format.json_schema if output_format else None,
    )


def whole(answer: Answer) -> dict[str, Any]:
    return {
        "id": answer.id,
        "type": "message",
        "role": "assistant",
        "model": answer.model,
        "content": answer.content(),
        **_stop(answer),
        "usage": _usage(answer.usage),
        "diagnostics": answer.diagnostics,
    }


def stream(ask: Ask, answer: Answer, update: Update) -> bytes:
    index = len(answer.blocks) - 1
    match update:
        case Started():
            return _event("message_start", message=whole(answer))
        case BlockStart():
            block = content_block(update, "")
            return _event("content_block_start", index=index, content_block=block)
        case Delta(text):
            kind, name = _DELTAS[answer.blocks[-1][0].kind]
            return _event("content_block_delta", index=index, delta={"type": kind, name: text})
        case BlockStop() if answer.blocks[-1][0].kind == "thinking":
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            last = _event("content_block_delta", index=index, delta=signed)
            return last + _event("content_block_stop", index=index)
        case BlockStop():
            return _event("content_block_stop", index=index)
        case Finished():
            delta = _event("message_delta", delta=_stop(answer), usage=_usage(answer.usage))
            return delta + _event("message_stop")
        case Failed():
            return _event("error", error={"type": "api_error", "message": "The reply broke off."})


def error(fault: ApiError, request_id: str) -> dict[str, Any]:
    described: dict[str, Any] = {"type": fault.type, "message": str(fault)}
    if fault.code:
        described["details"] = {"error_code": fault.code}
    return {"type": "error", "error": described, "request_id": request_id}


def _stop(answer: Answer) -> dict[str, str | None]:
    reason, sequence = answer.stop or (None, None)
    return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_creation_input_tokens": usage.written_tokens,
        "cache_read_input_tokens": usage.read_tokens,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.short_write_tokens,
            "ephemeral_1h_input_tokens": usage.long_write_tokens,
        },
        "output_tokens": usage.output_tokens,
    }


def _event(name: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), orjson.dumps({"type": name, **fields}))


MESSAGES = Dialect(Provider.ANTHROPIC, "msg_", read, whole, stream, error, _event("ping"))
