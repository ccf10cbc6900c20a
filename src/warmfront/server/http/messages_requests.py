"""Checks a Messages request."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from warmfront.apis.anthropic.prewarm import check_for_a_stateless_server
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.chat.base import ReplyOptions
from warmfront.prompt.model import Tier
from warmfront.server.http.ask import (
    MAX_MESSAGES,
    MAX_MODEL_CHARS,
    MAX_STOP_SEQUENCES,
    Ask,
)
from warmfront.server.http.validation import validated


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


class _MessagesRequest(BaseModel):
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


def read(body: dict[str, Any], rules: Rules) -> Ask:
    request = validated(_MessagesRequest, body)
    prompt = parse_messages(body)
    if faults := rejections(prompt, rules):
        raise ApiError(400, faults[0])
    if not prompt.blocks or prompt.blocks[-1].tier != Tier.MESSAGES:
        raise ApiError(400, "messages: at least one message with content is required")
    if request.mcp_servers:
        raise ApiError(400, "mcp_servers: this server does not connect to MCP servers")
    check_for_a_stateless_server(body)
    return Ask(
        body=body,
        prompt=prompt,
        options=_options(request),
        max_tokens=request.max_tokens,
        stream=request.stream,
        wants_diagnostics=request.diagnostics is not None,
        previous_id=request.diagnostics.previous_message_id if request.diagnostics else None,
    )


def _options(request: _MessagesRequest) -> ReplyOptions:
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
