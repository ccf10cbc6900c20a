"""Check the shape of each block, and turn it into the text that a text model can read."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from warmfront.chat.base import UnsupportedError
from warmfront.chat.syntax import PLAIN_TOOLS
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import Block, JsonPath, Prompt, PromptError, Tier, dotted

Tools = dict[str, dict[str, Any]]
"""Definitions by name."""

NO_FETCHING = "this server fetches no URL or file. Send the image itself, in base64."

_TOOL_NAME = "^[a-zA-Z0-9_-]{1,128}$"
_TYPE_NAMES = {str: "string", dict: "dictionary", list: "list", bool: "boolean"}
_ONLY_ROLES = {
    "tool_use": "assistant",
    "thinking": "assistant",
    "redacted_thinking": "assistant",
    "tool_result": "user",
    "document": "user",
    "search_result": "user",
}


def read_tools(prompt: Prompt) -> Tools:
    """The tools that stand at the head of the prompt."""
    tools: Tools = {}
    for block in takewhile(lambda block: block.tier == Tier.TOOLS, prompt.blocks):
        _add_tool(tools, block.content, block.path)
    return tools


def read_all_tools(prompt: Prompt) -> Tools:
    """The same, and the deferred tools, which the model sees only once a result refers to them."""
    tools = read_tools(prompt)
    for tool in prompt.deferred_tools:
        _add_tool(tools, tool, ("tools",))
    return tools


def read_shown_tools(prompt: Prompt) -> Tools:
    """The tools whose definitions the model has been shown."""
    shown = read_tools(prompt)
    if prompt.deferred_tools:
        results = (block.content for block in prompt.blocks if block.kind == "tool_result")
        children = [child for result in results for child in result["content"]]
        names = {str(child.get("tool_name")) for child in children}
        shown |= {name: tool for name, tool in read_all_tools(prompt).items() if name in names}
    return shown


def _add_tool(tools: Tools, tool: dict[str, Any], path: JsonPath) -> None:
    if tool.get("type", "custom") != "custom":
        raise UnsupportedError(
            f"{dotted(path)}: the built-in tool {tool['type']!r} is not supported. "
            "This server runs no tools; define yours with a name and an input_schema."
        )
    path = (*path, "custom")
    name = _field(tool, "name", str, path)
    if not re.fullmatch(_TOOL_NAME, name):
        raise PromptError(f"{dotted(path)}.name: String should match pattern '{_TOOL_NAME}'")
    if name in tools:
        raise PromptError("tools: Tool names must be unique.")
    _field(tool, "description", str, path, default="")
    if _field(tool, "input_schema", dict, path).get("type", "object") != "object":
        raise PromptError(f"{dotted(path)}.input_schema.type: Input should be 'object'")
    tools[name] = tool


def check_role(block: Block) -> None:
    if (role := _ONLY_ROLES.get(block.kind, block.role)) != block.role:
        raise PromptError(
            f"{dotted(block.path)}: `{block.kind}` blocks can only be in `{role}` messages"
        )


def check_question(blocks: Sequence[Block], *, reads_images: bool) -> None:
    """Refuse media that the user is asking about now. Elsewhere a notice stands for it.

    Clients send their history again on every turn, so refusing there would end the conversation.
    """
    turn = list(takewhile(lambda block: block.role != "assistant", reversed(blocks)))
    asked = [block for block in turn if block.role == "user"]
    if any(block.kind == "tool_result" for block in asked):
        return
    for block in reversed(asked):
        if block.path[:2] != asked[0].path[:2] or not (media := _media(block.content)):
            continue
        if not (reads_images and block.kind == "image"):
            reads = "text and images" if reads_images else "text only"
            raise UnsupportedError(
                f"{dotted(block.path)}: {media} are not supported. This model reads {reads}."
            )
        if image_data(block.content) is None:
            raise UnsupportedError(f"{dotted(block.path)}: {NO_FETCHING}")


def image_data(content: Json) -> str | None:
    """The base64 of an image block that holds its file."""
    source = (
        content.get("source")
        if isinstance(content, dict) and content.get("type") == "image"
        else None
    )
    data = (
        source.get("data") if isinstance(source, dict) and source.get("type") == "base64" else None
    )
    return data if isinstance(data, str) else None


def read_call(block: Block) -> tuple[str, str, dict[str, Any]]:
    """The id, the name and the input of a `tool_use` block."""
    content, path = block.content, (*block.path, "tool_use")
    call_id, name = _field(content, "id", str, path), _field(content, "name", str, path)
    return call_id, name, _field(content, "input", dict, path)


def read_thought(block: Block) -> str:
    """Nothing for a redacted thought. No signature is checked: any model's thoughts are text."""
    if block.kind == "redacted_thinking":
        return ""
    return str(_field(block.content, "thinking", str, (*block.path, "thinking"))).strip("\n")


def read_result(block: Block, tools: Tools) -> str:
    path = (*block.path, "tool_result")
    _field(block.content, "tool_use_id", str, path)
    text = _children(block.content.get("content", []), (*block.path, "content"), tools)
    return f"Error: {text}" if _field(block.content, "is_error", bool, path, False) else text


def split_result(block: Block, tools: Tools) -> list[tuple[str, str | None]]:
    """A result's text in parts, each with the base64 of the image that follows it, if one does."""
    children = block.content.get("content", [])
    if not isinstance(children, list) or not any(map(image_data, children)):
        return [(read_result(block, tools), None)]
    read_result(block, tools)  # For its checks.
    parts: list[tuple[str, str | None]] = []
    start, lead = 0, "Error: " if block.content.get("is_error") else ""
    for at, data in enumerate([*map(image_data, children), None]):
        if data or at == len(children):
            parts.append((lead + _children(children[start:at], block.path, tools), data))
            start, lead = at + 1, ""
    return parts


def read_text(content: Mapping[str, Any], path: JsonPath) -> str:
    """The text of any block that is no call, thought or result."""
    kind = _field(content, "type", str, path)
    if kind == "text":
        return str(_field(content, "text", str, path))
    if media := _media(content):
        return f"[Left out: this model cannot read {media}.]"
    if kind == "document":
        return _document(content, path)
    if kind == "search_result":
        fields = {name: _field(content, name, str, (*path, kind)) for name in ("title", "source")}
        children = _field(content, "content", list, (*path, kind))
        return _tagged(kind, fields, _children(children, (*path, "content")))
    raise UnsupportedError(
        f"{dotted(path)}: `{kind}` blocks are not supported. This model reads text only."
    )


def _media(content: Mapping[str, Any]) -> str | None:
    """What to call a block that a text model cannot read."""
    source = content.get("source")
    if content["type"] == "document" and isinstance(source, dict):
        is_file = source.get("type") in ("base64", "url", "file")
        return "PDF and file documents" if is_file else None
    return {"image": "images", "audio": "audio clips"}.get(content["type"])


def _document(content: Mapping[str, Any], path: JsonPath) -> str:
    inner = (*path, "document")
    source = _field(content, "source", dict, inner)
    kind = _field(source, "type", str, (*inner, "source"))
    if kind == "text":
        text = _field(source, "data", str, (*inner, "source", "text"))
    elif kind == "content":
        text = _children(source.get("content", []), (*path, "source", "content"))
    else:
        raise PromptError(f"{dotted(inner)}.source.type: Input should be 'text' or 'content'")
    fields = {name: _field(content, name, str, inner, "") for name in ("title", "context")}
    return _tagged("document", fields, text)


def _children(children: Json, path: JsonPath, tools: Tools | None = None) -> str:
    """Only a result, which comes with `tools`, may hold more than text. That bounds the depth."""
    if isinstance(children, str):
        return children
    if not isinstance(children, list):
        raise PromptError(f"{dotted(path)}: Input should be a valid list")
    texts = []
    for index, child in enumerate(children):
        if not isinstance(child, dict):
            raise PromptError(f"{dotted(path)}.{index}: Input should be a valid dictionary")
        if tools is None and child.get("type") in ("document", "search_result"):
            raise PromptError(f"{dotted(path)}.{index}.type: Input should be 'text'")
        if tools is not None and child.get("type") == "tool_reference":
            texts.append(_referred_tool(child, (*path, index), tools))
        else:
            texts.append(read_text(child, (*path, index)))
    return "\n".join(texts)


def _referred_tool(reference: Mapping[str, Any], path: JsonPath, tools: Tools) -> str:
    name = _field(reference, "tool_name", str, (*path, "tool_reference"))
    if name not in tools:
        raise PromptError(f"{dotted(path)}: Tool reference {name!r} not found in available tools")
    return f"You can now call this tool: {PLAIN_TOOLS.spell(tools[name])}"


def _tagged(tag: str, fields: Mapping[str, str], text: str) -> str:
    header = "".join(f"{name.title()}: {value}\n" for name, value in fields.items() if value)
    return f"<{tag}>\n{header}{text}\n</{tag}>"


def _field(
    content: Mapping[str, Any], name: str, kind: type, path: JsonPath, default: Json = None
) -> Json:
    value = content.get(name)
    if value is None:
        if default is None:
            raise PromptError(f"{dotted(path)}.{name}: Field required")
        return default
    if not isinstance(value, kind):
        raise PromptError(f"{dotted(path)}.{name}: Input should be a valid {_TYPE_NAMES[kind]}")
    return value
