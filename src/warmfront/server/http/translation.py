"""What OpenAI's two request formats share, and its form in the Messages dialect."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator

from warmfront.apis.errors import ApiError
from warmfront.chat.content import NO_FETCHING
from warmfront.prompt.jsontext import Fields
from warmfront.server.http.options import CommonFields

TOOL_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
Verbosity = Literal["low", "medium", "high"]

_VERBOSITIES = {"low": "Keep your answers short.", "high": "Give detailed answers."}
_MEDIA: dict[str, Fields] = {
    "image_url": {"type": "image"},
    "input_image": {"type": "image"},
    "file": {"type": "document", "source": {"type": "file"}},
    "input_file": {"type": "document", "source": {"type": "file"}},
    "input_audio": {"type": "audio"},
}
_DATA_URL = re.compile(r"data:([^;,]{0,99})[^,]{0,99};base64,", re.IGNORECASE)
_TEXTS = ("text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text")


def _text_as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def string_as_type(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


class _ImageUrl(BaseModel):
    url: str


class _ContentPart(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | _ImageUrl | None = None


Content = Annotated[list[_ContentPart], BeforeValidator(_text_as_parts)]


class Function(BaseModel):
    name: str
    description: str | None = None
    parameters: Fields | None = None
    strict: bool | None = None

    def as_tool(self) -> Fields:
        return {
            "name": self.name,
            "description": self.description,
            "input_schema": self.parameters or {"type": "object", "properties": {}},
            "strict": self.strict,
        }


class OpenAIFields(CommonFields):
    parallel_tool_calls: bool = True
    prompt_cache_key: str = ""
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] = "in_memory"


def content_blocks(
    content: Content, path: str, *, reads_images: bool, asked: bool = False
) -> list[Fields]:
    """Media that the model cannot read are refused in what is `asked`, or else become notices."""
    blocks: list[Fields] = []
    for index, part in enumerate(content):
        if reads_images and _MEDIA.get(part.type, {}).get("type") == "image":
            blocks.append(_image_block(part, f"{path}.{index}", asked=asked))
        elif part.type in _MEDIA and not asked:
            blocks.append(_MEDIA[part.type])
        elif part.type not in _TEXTS:
            raise ApiError(400, f"{path}.{index}: this model cannot read {part.type} parts")
        elif text := part.text or part.refusal:
            blocks.append({"type": "text", "text": text})
    return blocks


def _image_block(part: _ContentPart, path: str, *, asked: bool) -> Fields:
    url = part.image_url.url if isinstance(part.image_url, _ImageUrl) else part.image_url or ""
    if found := _DATA_URL.match(url):
        source = {"type": "base64", "media_type": found[1], "data": url[found.end() :]}
        return {"type": "image", "source": source}
    if asked:
        raise ApiError(400, f"{path}: {NO_FETCHING}")
    return {"type": "image"}


def question_index(roles: Sequence[str]) -> int | None:
    """The user's newest message, unless it only follows up a tool's result."""
    turn = list(takewhile(lambda role: role != "assistant", reversed(roles)))
    return len(roles) - 1 - turn.index("user") if "user" in turn and "tool" not in turn else None


def thought_block(text: str) -> Fields:
    return {"type": "thinking", "thinking": text, "signature": ""}


def call_block(call_id: str, name: str, arguments: str | Fields | None) -> Fields:
    """Arguments that are no object are kept as text, since clients send them back on every turn."""
    value: Any = arguments or {}
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = msgspec.json.decode(value)
    value = value if isinstance(value, dict) else {"malformed_arguments": arguments}
    return {"type": "tool_use", "id": call_id, "name": name, "input": value}


def messages_body(
    model: str,
    tools: list[Fields],
    turns: Iterable[tuple[str, list[Fields]]],
    verbosity: Verbosity | None,
) -> Fields:
    """Each turn is OpenAI's name for a role, and blocks."""
    system: list[Fields] = []
    messages: list[Fields] = []
    for name, blocks in turns:
        role = {"developer": "system", "tool": "user"}.get(name, name)
        if role == "system" and not messages:
            system += blocks
        else:
            messages.append({"role": role, "content": blocks})
    if not messages:  # These APIs allow a prompt of system text alone, and templates do not.
        system, messages = [], [{"role": "user", "content": system}]
    if not any(message["content"] for message in messages):
        raise ApiError(400, "messages: at least one message with content is required")
    if verbosity in _VERBOSITIES:
        system.append({"type": "text", "text": _VERBOSITIES[verbosity]})
    return {"model": model, "tools": tools, "system": system, "messages": messages}
