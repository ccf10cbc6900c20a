"""Reads a request of OpenAI's Responses API by translating it to the Messages dialect.

A freeform tool becomes a function of one string, and a tool in a namespace gets a longer name.
A tool search that the client runs becomes a function named `tool_search`.
"""

import logging
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.errors import ApiError
from warmfront.apis.openai_responses.response import ECHOED, FREEFORM_KEY, SEARCH_CALL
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
from warmfront.server.planning.request import MAX_MESSAGES, CheckedRequest

logger = logging.getLogger(__name__)

_CALLS = ("function_call", "custom_tool_call")
_SEARCH, _SEARCH_RESULT = "tool_search", "tool_search_output"
_RESULTS = ("function_call_output", "custom_tool_call_output", _SEARCH_RESULT)
_SETTINGS = ("additional_tools", "configuration_update")
_FREEFORM = {
    "type": "object",
    "properties": {FREEFORM_KEY: {"type": "string"}},
    "required": [FREEFORM_KEY],
}


class _Named(BaseModel):
    type: str = ""
    name: str = ""
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return _SEARCH if self.type == _SEARCH else _full_name(self.namespace, self.name)


class _Item(_Named):
    """The fields of every kind of item that is read."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = []
    summary: Content = []
    output: Content = []
    call_id: str | None = None
    arguments: str | Fields | None = None
    input: str = ""
    tools: "list[_ResponsesTool] | _ToolUpdate" = Field([])
    reasoning: "_Reasoning | None" = None
    text: "_TextOptions | None" = None


class _InputFormat(BaseModel):
    syntax: str = ""
    definition: str = ""


class _ResponsesTool(Function):
    type: str
    name: str = ""
    execution: str | None = None
    format: _InputFormat = _InputFormat()
    tools: list["_ResponsesTool"] = Field([])


class _ToolUpdate(BaseModel):
    add: list[_ResponsesTool] = []
    remove: list[_ResponsesTool] = []
    replace: list[_ResponsesTool] | None = None


class _ResponsesToolChoice(_Named):
    type: Literal[
        "auto", "none", "required", "function", "custom", "tool_search", "allowed_tools"
    ] = "auto"
    mode: Literal["auto", "required"] = "auto"
    tools: list[_Named] = []


class _TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: Fields = Field({"type": "object"}, alias="schema")


class _TextOptions(BaseModel):
    format: _TextFormat | None = None
    verbosity: Verbosity | None = None


class _Reasoning(BaseModel):
    effort: str | None = None
    summary: str | None = None


class _ResponsesRequest(OpenAIFields):
    """Other fields are refused by `refuse_unsupported`, or do not change the answer."""

    input: list[_Item] = Field(max_length=MAX_MESSAGES)
    instructions: str = ""
    tools: list[_ResponsesTool] = Field([])
    tool_choice: Annotated[_ResponsesToolChoice, BeforeValidator(string_as_type)] = (
        _ResponsesToolChoice()
    )
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    store: bool = True


def read(body: Fields, rules: Rules, reads_images: bool) -> CheckedRequest:
    """`body` has its whole history in `input`, as `ResponseStore.expand` gives it."""
    request = validated(_ResponsesRequest, body)
    refuse_unsupported(body)
    tools = _offered_tools(request)
    _apply_updates(request)
    translated = messages_body(
        request.model,
        [tool for tool, _ in tools],
        _turns(request, reads_images, {tool["name"] for tool, _ in tools}),
        request.text.verbosity,
    )
    prewarm = isinstance(x := body.get("prompt_cache_options"), dict) and x.get("prewarm") is True
    return CheckedRequest(
        body=translated,
        prompt=parse_messages(translated),
        options=_options(request),
        max_tokens=0 if prewarm else request.max_output_tokens,
        stream=request.stream,
        automatic_key=request.prompt_cache_key,
        long_retention=request.prompt_cache_retention == "24h",
        echo={name: body[name] for name in ECHOED if body.get(name) is not None},
        call_fields={tool["name"]: fields for tool, fields in tools},
    )


def _offered_tools(request: _ResponsesRequest) -> list[tuple[Fields, Fields]]:
    """Those of the request and of its items. One that a search found is shown by that result."""
    listed = list(_tools(request.tools))
    offered = {tool["name"]: (tool, named) for tool, named in listed}
    if len(offered) < len(listed):
        return listed  # To be refused, as their names are not unique.
    for item in request.input:
        update = item.tools if isinstance(item.tools, _ToolUpdate) else _ToolUpdate(add=item.tools)
        if update.replace is not None:
            offered = {}
        for tool, _ in _tools(update.remove):
            offered.pop(tool["name"], None)
        for tool, named in _tools(update.add + (update.replace or [])):
            if item.type != _SEARCH_RESULT:
                offered[tool["name"]] = tool, named
            else:
                offered.setdefault(tool["name"], (tool | {"defer_loading": True}, named))
    return list(offered.values())


def _apply_updates(request: _ResponsesRequest) -> None:
    """The last `configuration_update` to name a setting decides it."""
    for item in (item for item in request.input if item.type == "configuration_update"):
        if item.reasoning and item.reasoning.effort:
            request.reasoning = request.reasoning.model_copy(
                update={"effort": item.reasoning.effort}
            )
        if item.text and item.text.format:
            request.text = request.text.model_copy(update={"format": item.text.format})


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _tools(tools: list[_ResponsesTool], namespace: str = "") -> Iterator[tuple[Fields, Fields]]:
    """Each definition, and the fields that name the tool in a call."""
    for tool in tools:
        definition = tool.as_tool() | {"name": _full_name(namespace, tool.name)}
        named = {"name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "namespace":
            yield from _tools(tool.tools, tool.name)
        elif tool.type == "function":
            yield definition, named
        elif tool.type == "custom":
            said = [tool.description or "", f"Put the whole input in `{FREEFORM_KEY}`."]
            if grammar := tool.format.definition:
                said.append(f"It must follow this {tool.format.syntax} grammar:\n{grammar}")
            definition |= {"description": "\n".join(said).strip(), "input_schema": _FREEFORM}
            yield definition | {"strict": True}, named | {"type": "custom_tool_call"}
        elif tool.type == _SEARCH and tool.execution == "client":
            yield definition | {"name": _SEARCH}, {"type": SEARCH_CALL, "execution": "client"}
        else:
            _log_left_out(tool.type[:64])


@lru_cache(maxsize=64)
def _log_left_out(kind: str) -> None:
    """Once for each kind, since a client offers the same tools on every turn."""
    logger.warning("Tools of type %r are left out of prompts: this server lacks them.", kind)


def _turns(
    request: _ResponsesRequest, reads_images: bool, offered: Collection[str]
) -> Iterator[tuple[str, list[Fields]]]:
    if request.instructions:
        yield "system", [{"type": "text", "text": request.instructions}]
    roles = [
        "tool"
        if item.type in _RESULTS
        else "system"
        if item.type in _SETTINGS
        else item.role or "assistant"
        for item in request.input
    ]
    question = question_index(roles)
    for index, (item, role) in enumerate(zip(request.input, roles, strict=True)):
        if blocks := _blocks(
            item, f"input.{index}", reads_images, offered, asked=index == question
        ):
            yield role, blocks


def _blocks(
    item: _Item, path: str, reads_images: bool, offered: Collection[str], *, asked: bool
) -> list[Fields]:
    if item.type in _SETTINGS:
        return []
    if item.type == _SEARCH_RESULT:
        return _found_tools(item, offered)
    if item.type == "message":
        if item.role is None:
            raise ApiError(400, f"{path}.role: Field required")
        return content_blocks(
            item.content, f"{path}.content", reads_images=reads_images, asked=asked
        )
    if item.type == "reasoning":
        text = "\n\n".join(part.text or "" for part in item.content or item.summary)
        return [thought_block(text)] if text else []
    if item.type == SEARCH_CALL:
        return [call_block(item.call_id or _SEARCH, _SEARCH, item.arguments)]
    if item.type not in (*_CALLS, *_RESULTS):
        if item.type.endswith("_call") and not item.call_id:
            return []  # A hosted tool ran elsewhere, and the answer that follows has its findings.
        raise ApiError(400, f"{path}.type: this server cannot read {item.type[:64]} items")
    if item.call_id is None:
        raise ApiError(400, f"{path}.call_id: Field required")
    if item.type in _RESULTS:
        output = content_blocks(item.output, f"{path}.output", reads_images=reads_images)
        return [{"type": "tool_result", "tool_use_id": item.call_id, "content": output}]
    arguments = item.arguments if item.type == "function_call" else {FREEFORM_KEY: item.input}
    return [call_block(item.call_id, item.full_name, arguments)]


def _found_tools(item: _Item, offered: Collection[str]) -> list[Fields]:
    names = [tool["name"] for tool, _ in _tools(item.tools if isinstance(item.tools, list) else [])]
    found = [{"type": "tool_reference", "tool_name": name} for name in names if name in offered]
    return [{"type": "tool_result", "tool_use_id": item.call_id or _SEARCH, "content": found}]


def _options(request: _ResponsesRequest) -> ReplyOptions:
    choice, output, reasoning = request.tool_choice, request.text.format, request.reasoning
    limited = choice.type == "allowed_tools"
    return reply_options(
        request,
        thinking=(reasoning.effort or reasoning.summary or "none") != "none",
        effort=reasoning.effort,
        output_schema=output.definition if output and output.type != "text" else None,
        tool_choice=TOOL_CHOICES.get(choice.mode if limited else choice.type, "tool"),
        tool_name=choice.full_name,
        allowed_tools=frozenset(tool.full_name for tool in choice.tools) if limited else None,
        parallel_calls=request.parallel_tool_calls,
    )
