"""The prompt that a span's attributes hold, as a Chat Completions request."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from warmfront.apis.fields import RecordError, object_at, objects_at, text_at
from warmfront.logs.values import parse_json
from warmfront.prompt.jsontext import Fields, encode

_MESSAGES, _SYSTEM = "gen_ai.input.messages", "gen_ai.system_instructions"
_TOOLS = "gen_ai.tool.definitions"
_NUMBERED, _NUMBERED_TOOLS = "gen_ai.prompt.", "llm.request.functions."
CONTENT = (_MESSAGES, _SYSTEM, _TOOLS, _NUMBERED, _NUMBERED_TOOLS)
"""How the names of those attributes start."""
_ROLES = {"model": "assistant", "ai": "assistant", "human": "user"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")


def chat_body(values: Fields) -> Fields | None:
    """None where the content was left out or redacted. Raises RecordError if it was cut."""
    if _MESSAGES in values:
        messages = [m for each in _objects(values[_MESSAGES]) for m in _from_parts(each)]
    else:
        messages = list(map(_from_numbered, _numbered(values, _NUMBERED)))
    if not any(each["content"] for each in messages):
        return None
    if system := _system(values.get(_SYSTEM)):
        messages.insert(0, {"role": "system", "content": system})
    tools = _objects(values[_TOOLS]) if _TOOLS in values else _numbered(values, _NUMBERED_TOOLS)
    declared = [{"type": "function", "function": object_at(t, "function") or t} for t in tools]
    return {"messages": messages, "tools": declared}


def _system(value: Any) -> list[Fields]:
    if isinstance(value, str) and not value.startswith("["):
        return [_text(value)]
    return list(map(_part, _objects(value))) if value else []


def _from_parts(message: Fields) -> Iterator[Fields]:
    content, calls = [], []
    for part in objects_at(message, "parts"):
        if part.get("type") == "tool_call":
            calls.append(_call(part))
        elif part.get("type") == "tool_call_response":
            result = _text(part.get("response", part.get("result")))
            yield {"role": "tool", "tool_call_id": text_at(part, "id"), "content": [result]}
        else:
            content.append(_part(part))
    if "parts" not in message and message.get("content"):
        content.append(_text(message["content"]))
    if content or calls:
        yield {"role": _role(message), "content": content, "tool_calls": calls}


def _from_numbered(message: Fields) -> Fields:
    content = [_text(message["content"])] if message.get("content") else []
    if content and content[0]["text"].startswith('[{"'):
        # A list of blocks, as JSON text. Its markers move from turn to turn.
        content = list(map(_part, _objects(message["content"])))
    calls = list(map(_call, _numbered(message, "tool_calls.")))
    found = {"role": _role(message), "content": content, "tool_calls": calls}
    return found | {"tool_call_id": message.get("tool_call_id")}


def _part(part: Fields) -> Fields:
    if part.get("type") == "text":
        return _text(part.get("content", part.get("text")))
    rest = {name: value for name, value in part.items() if name != "cache_control"}
    is_media = part.get("type") in ("blob", "uri", "image", "image_url")
    return {"type": "image_url", "image_url": rest} if is_media else _text(rest)


def _text(value: Any) -> Fields:
    return {"type": "text", "text": value if isinstance(value, str) else encode(value).decode()}


def _call(call: Fields) -> Fields:
    function = {"name": call.get("name"), "arguments": call.get("arguments")}
    return {"id": call.get("id"), "type": "function", "function": function}


def _role(message: Fields) -> str:
    role = text_at(message, "role").lower()
    return role if role in _KNOWN_ROLES else _ROLES.get(role, "user")


def _numbered(values: Fields, prefix: str) -> list[Fields]:
    """The objects that names such as `PREFIX3.role` spell."""
    found: defaultdict[int, Fields] = defaultdict(dict)
    for name, value in values.items():
        number, _, field = name.removeprefix(prefix).partition(".")
        if name.startswith(prefix) and number.isascii() and number.isdigit() and len(number) < 7:
            found[int(number)][field] = value
    return [found[number] for number in sorted(found)]


def _objects(value: Any) -> list[Fields]:
    """A list, as JSON text or in OTLP's own typed values."""
    value = parse_json(value) if isinstance(value, str) else _untyped(value)
    if not isinstance(value, list):
        raise RecordError("a span's content is no list")
    return [each for each in value if isinstance(each, dict)]


def _untyped(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    items = objects_at(value, "values")
    if items and all("key" in each for each in items):
        return {text_at(each, "key"): _typed(object_at(each, "value")) for each in items}
    return list(map(_typed, items))


def _typed(holder: Fields) -> Any:
    return _untyped(next(iter(holder.values()), None))
