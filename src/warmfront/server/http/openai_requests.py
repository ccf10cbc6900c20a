"""Reads an OpenAI Chat Completions request by translating it to the Messages dialect."""

from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.cache.rules import Rules
from warmfront.chat.base import ReplyOptions
from warmfront.prompt.jsontext import Fields
from warmfront.server.http.options import refuse_unsupported, reply_options
from warmfront.server.http.translation import (
    TOOL_CHOICES,
    Content,
    Function,
    OpenAIFields,
    Verbosity,
    call_block,
    content_blocks,
    messages_body,
    question_index,
    string_as_type,
    thought_block,
)
from warmfront.server.http.validation import validated
from warmfront.server.planning.request import (
    MAX_CHOICES,
    MAX_MESSAGES,
    MAX_STOP_SEQUENCES,
    MAX_TOP_LOGPROBS,
    CheckedRequest,
)


def _string_as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class _Called(BaseModel):
    name: str
    arguments: str | Fields | None = None


class _ToolCall(BaseModel):
    id: str
    function: _Called


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = []
    reasoning_content: str | None = None
    reasoning: str | Fields | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: Function


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _ChatToolChoice(BaseModel):
    type: Literal["auto", "none", "required", "function", "allowed_tools"] = "auto"
    function: Function | None = None
    allowed_tools: _AllowedTools | None = None


class _Schema(BaseModel):
    definition: Fields = Field({"type": "object"}, alias="schema")


class _ResponseFormat(_Schema):
    """llama.cpp takes the schema at this level too."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChoiceFields(OpenAIFields):
    """What Chat Completions shares with Completions."""

    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_string_as_list)] = (
        Field([], max_length=MAX_STOP_SEQUENCES)
    )


class _ChatRequest(ChoiceFields):
    """Other fields are refused by `refuse_unsupported`, or do not change the answer."""

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[_Tool] = Field([])
    tool_choice: Annotated[_ChatToolChoice, BeforeValidator(string_as_type)] = _ChatToolChoice()
    response_format: _ResponseFormat = _ResponseFormat.model_validate({})
    max_tokens: Annotated[int, Field(ge=1)] | None = Field(
        None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens", "n_predict")
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    reasoning_effort: str = "none"
    thinking_budget_tokens: Annotated[int, Field(ge=0)] | None = None
    verbosity: Verbosity | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


def read(body: Fields, rules: Rules, reads_images: bool) -> CheckedRequest:
    request = validated(_ChatRequest, body)
    refuse_unsupported(body, "n", "logprobs", "top_logprobs")
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs: it needs logprobs to be true")
    continues = request.messages[-1].role == "assistant"
    for name, wrong in (
        ("add_generation_prompt", continues),
        ("continue_final_message", not continues),
    ):
        if getattr(request, name) is wrong:
            raise ApiError(
                400, f"{name}: a last message is continued only if it is the assistant's"
            )
    question = question_index([message.role for message in request.messages])
    turns = (
        (message.role, _blocks(message, f"messages.{index}", reads_images, asked=index == question))
        for index, message in enumerate(request.messages)
    )
    tools = [tool.function.as_tool() for tool in request.tools]
    translated = messages_body(request.model, tools, turns, request.verbosity)
    return CheckedRequest(
        body=translated,
        prompt=parse_messages(translated),
        options=_options(request),
        max_tokens=request.max_tokens,
        stream=request.stream,
        choices=request.n,
        automatic_key=request.prompt_cache_key,
        long_retention=request.prompt_cache_retention == "24h",
        reports_usage=bool(request.stream_options.include_usage),
    )


def _blocks(message: _Message, path: str, reads_images: bool, *, asked: bool) -> list[Fields]:
    blocks = content_blocks(
        message.content, f"{path}.content", reads_images=reads_images, asked=asked
    )
    if message.role == "tool":
        if message.tool_call_id is None:
            raise ApiError(400, f"{path}.tool_call_id: Field required")
        return [{"type": "tool_result", "tool_use_id": message.tool_call_id, "content": blocks}]
    thought = message.reasoning_content or message.reasoning
    if thought and isinstance(thought, str) and message.role == "assistant":
        blocks.insert(0, thought_block(thought))
    calls = message.tool_calls or ()
    return blocks + [call_block(x.id, x.function.name, x.function.arguments) for x in calls]


def _options(request: _ChatRequest) -> ReplyOptions:
    choice, output = request.tool_choice, request.response_format
    if choice.type not in TOOL_CHOICES and getattr(choice, choice.type) is None:
        raise ApiError(400, f"tool_choice.{choice.type}: Field required")
    allowed = choice.allowed_tools
    return reply_options(
        request,
        thinking=request.reasoning_effort != "none",
        effort=request.reasoning_effort,
        output_schema=None if output.type == "text" else (output.json_schema or output).definition,
        thinking_budget_tokens=request.thinking_budget_tokens,
        top_logprobs=request.top_logprobs if request.logprobs else None,
        stop_sequences=tuple(request.stop),
        tool_choice=TOOL_CHOICES.get(allowed.mode if allowed else choice.type, "tool"),
        tool_name=choice.function.name if choice.function else None,
        allowed_tools=frozenset(x.function.name for x in allowed.tools) if allowed else None,
        parallel_calls=request.parallel_tool_calls,
    )
