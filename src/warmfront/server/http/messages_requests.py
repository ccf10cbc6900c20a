"""Checks a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from warmfront.apis.anthropic.prewarm import check_for_a_stateless_server
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.chat.base import ReplyOptions
from warmfront.prompt.model import Prompt, Tier
from warmfront.server.http.options import CommonFields, refuse_unsupported, reply_options
from warmfront.server.http.validation import validated
from warmfront.server.planning.request import (
    MAX_MESSAGES,
    MAX_MODEL_CHARS,
    MAX_STOP_SEQUENCES,
    CheckedRequest,
)


class _ToolChoice(BaseModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(BaseModel):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None
    effort: str | None = None


class _Diagnostics(BaseModel):
    previous_message_id: str | None = None


class _MessagesRequest(CommonFields):
    """All but the prompt. Other fields are refused by `refuse_unsupported`, or ignored."""

    model: str = Field(max_length=MAX_MODEL_CHARS)
    max_tokens: int = Field(ge=0)
    messages: list[Any] = Field(max_length=MAX_MESSAGES)
    temperature: Annotated[float, Field(ge=0, le=1)] | None = None
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = Field(
        [], max_length=MAX_STOP_SEQUENCES
    )
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    diagnostics: _Diagnostics | None = None
    mcp_servers: list[Any] = Field([])


def read(body: dict[str, Any], rules: Rules, reads_images: bool) -> CheckedRequest:
    request = validated(_MessagesRequest, body)
    refuse_unsupported(body)
    if any(map(_only_sets_effort, request.messages)):
        messages = [x | {"content": []} if _only_sets_effort(x) else x for x in request.messages]
        body = body | {"messages": messages}
    prompt = parse_messages(body)
    if faults := rejections(prompt, rules):
        raise ApiError(400, faults[0])
    if not prompt.blocks or prompt.blocks[-1].tier != Tier.MESSAGES:
        raise ApiError(400, "messages: at least one message with content is required")
    if request.mcp_servers:
        raise ApiError(400, "mcp_servers: this server does not connect to MCP servers")
    check_for_a_stateless_server(body)
    return CheckedRequest(
        body=body,
        prompt=prompt,
        options=_options(request, prompt),
        max_tokens=request.max_tokens,
        stream=request.stream,
        wants_diagnostics=request.diagnostics is not None,
        previous_id=request.diagnostics.previous_message_id if request.diagnostics else None,
    )


def _only_sets_effort(message: Any) -> bool:
    is_system = isinstance(message, dict) and message.get("role") == "system"
    return is_system and "output_config" in message and message.get("content") is None


def _options(request: _MessagesRequest, prompt: Prompt) -> ReplyOptions:
    choice = request.tool_choice
    if choice.type == "tool" and choice.name is None:
        raise ApiError(400, "tool_choice.tool.name: Field required")
    output_format = request.output_config.format or request.output_format
    thinking = request.thinking.type
    if thinking == "between_tools" and prompt.blocks[-1].kind != "tool_result":
        thinking = "disabled"
    return reply_options(
        request,
        effort=request.output_config.effort,
        stop_sequences=tuple(request.stop_sequences),
        tool_choice=choice.type,
        tool_name=choice.name,
        parallel_calls=not choice.disable_parallel_tool_use,
        thinking=thinking != "disabled",
        thinking_budget_tokens=request.thinking.budget_tokens,
        output_schema=output_format.json_schema if output_format else None,
    )
