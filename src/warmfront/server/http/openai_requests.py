"""Reads an OpenAI Chat Completions request by translating it to the Messages dialect."""

from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, Field

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.cache.rules import Rules
from warmfront.chat.base import ReplyOptions
from warmfront.server.http.ask import MAX_MESSAGES, MAX_MODEL_CHARS, MAX_STOP_SEQUENCES, Ask
from warmfront.server.http.validation import validated

Json = dict[str, Any]


def _text_as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _string_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _string_as_mode(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


class _ContentPart(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    arguments: str | None = None


class _ToolCall(BaseModel):
    id: str
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[_ContentPart], BeforeValidator(_text_as_parts)] = []
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _ChatToolChoice(BaseModel):
    type: Literal["auto", "none", "required", "function"] = "auto"
    function: _Function | None = None


class _Schema(BaseModel):
    definition: Json = Field({"type": "object"}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema = _Schema.model_validate({})


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _ChatRequest(BaseModel):
    """Fields that are not named here are accepted and ignored."""

    model: str = Field(max_length=MAX_MODEL_CHARS)
    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[_Tool] = []
    tool_choice: Annotated[_ChatToolChoice, BeforeValidator(_string_as_mode)] = _ChatToolChoice()
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat = _ResponseFormat()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_string_as_list)] = (
        Field([], max_length=MAX_STOP_SEQUENCES)
    )
    reasoning_effort: str = "none"
    prompt_cache_key: str = ""
    n: int = 1


def read(body: Json, rules: Rules) -> Ask:
    request = validated(_ChatRequest, body)
    if request.n != 1:
        raise ApiError(400, "n: this server makes one choice for each request")
    for name in ("logprobs", "logit_bias", "audio", "functions", "web_search_options"):
        if body.get(name):
            raise ApiError(400, f"{name}: this server does not support {name}")
    translated = _translate(request)
    if not any(message["content"] for message in translated["messages"]):
        raise ApiError(400, "messages: at least one message with content is required")
    return Ask(
        body=translated,
        prompt=parse_messages(translated),
        options=_options(request),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stream=request.stream,
        automatic_key=request.prompt_cache_key,
        reports_usage=bool(request.stream_options.include_usage),
    )


def _translate(request: _ChatRequest) -> Json:
    system: list[Json] = []
    messages: list[Json] = []
    for index, message in enumerate(request.messages):
        role = {"developer": "system", "tool": "user"}.get(message.role, message.role)
        blocks = _blocks(message, f"messages.{index}")
        if role == "system" and not messages:
            system += blocks
        else:
            messages.append({"role": role, "content": blocks})
    if not messages:  # This API allows a prompt of system text alone, and templates do not.
        system, messages = [], [{"role": "user", "content": system}]
    tools = [
        {
            "name": tool.function.name,
            "description": tool.function.description,
            "input_schema": tool.function.parameters or {"type": "object", "properties": {}},
            "strict": tool.function.strict,
        }
        for tool in request.tools
    ]
    return {"model": request.model, "tools": tools, "system": system, "messages": messages}


def _blocks(message: _Message, path: str) -> list[Json]:
    blocks: list[Json] = []
    if message.reasoning_content and message.role == "assistant":
        blocks.append({"type": "thinking", "thinking": message.reasoning_content, "signature": ""})
    for index, part in enumerate(message.content):
        if part.type not in ("text", "refusal"):
            raise ApiError(400, f"{path}.content.{index}: this model cannot read {part.type} parts")
        if text := part.text or part.refusal:
            blocks.append({"type": "text", "text": text})
    if message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, f"{path}.tool_call_id: Field required")
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks}]
    for index, call in enumerate(message.tool_calls or ()):
        arguments = _arguments(call.function, f"{path}.tool_calls.{index}.function.arguments")
        name = call.function.name
        blocks.append({"type": "tool_use", "id": call.id, "name": name, "input": arguments})
    return blocks


def _arguments(function: _Function, path: str) -> Json:
    try:
        arguments = msgspec.json.decode(function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(400, f"{path}: Input should be a JSON object")
    return arguments


def _options(request: _ChatRequest) -> ReplyOptions:
    choice, output = request.tool_choice, request.response_format
    if choice.type == "function" and choice.function is None:
        raise ApiError(400, "tool_choice.function: Field required")
    modes: dict[str, Literal["auto", "none", "any", "tool"]] = {
        "auto": "auto",
        "none": "none",
        "required": "any",
        "function": "tool",
    }
    return ReplyOptions(
        temperature=request.temperature,
        top_p=request.top_p,
        seed=None if request.seed is None else request.seed % 2**64,
        stop_sequences=tuple(request.stop),
        tool_choice=modes[choice.type],
        tool_name=choice.function.name if choice.function else None,
        parallel_calls=request.parallel_tool_calls,
        thinking=request.reasoning_effort != "none",
        output_schema=None if output.type == "text" else output.json_schema.definition,
    )
