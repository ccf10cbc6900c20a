"""Put markers into a request body, and change nothing else."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warmfront.apis.openai_chat import request as openai
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import ONE_HOUR_S, Dialect, Feature, JsonPath, Marker, Prompt

MARKER_FIELDS = {
    Dialect.MESSAGES: "cache_control",
    Dialect.CONVERSE: "cachePoint",
    Dialect.OPENAI_CHAT: openai.BREAKPOINT,
    Dialect.OPENAI_RESPONSES: openai.BREAKPOINT,
}
_OPENAI_TTL_NAMES = {seconds: name for name, seconds in openai.TTLS_S.items()}


def is_managed(prompt: Prompt, rules: Rules) -> bool:
    """Whether the body is the whole prompt, for a cache that markers steer."""
    return (
        bool(prompt.blocks)
        and rules.takes_markers
        and prompt.dialect in MARKER_FIELDS
        and Feature.HELD_HISTORY not in prompt.features
    )


def may_add_markers(prompt: Prompt, rules: Rules) -> bool:
    # Behind another maker's wire format, only the router knows which marker a model takes.
    native = rules.automatic == (MARKER_FIELDS[prompt.dialect] == openai.BREAKPOINT)
    opted_out = Feature.EXPLICIT_ONLY in prompt.features and not prompt.markers
    return native and not opted_out and not rejections(prompt, rules)


def add_markers(body: dict[str, Any], prompt: Prompt, added: Sequence[Marker]) -> dict[str, Any]:
    """A body that shares every untouched part with `body`, which `prompt` was parsed from."""
    # From the last to the first, since a Converse marker moves the blocks after it.
    for marker in sorted(added, key=lambda marker: marker.block, reverse=True):
        body = _add(body, prompt.dialect, marker.path[:-1], marker.ttl_s)
    return body


def _add(body: dict[str, Any], dialect: Dialect, path: JsonPath, ttl_s: int) -> Any:
    field = {MARKER_FIELDS[dialect]: _marker(body, dialect, ttl_s)}
    if dialect is Dialect.CONVERSE:
        after = int(path[-1]) + 1
        return _edit(body, path[:-1], lambda blocks: [*blocks[:after], field, *blocks[after:]])
    text_kind = "input_text" if dialect is Dialect.OPENAI_RESPONSES else "text"
    return _edit(body, path, lambda block: _marked(block, text_kind, field))


def _marker(body: dict[str, Any], dialect: Dialect, ttl_s: int) -> dict[str, str]:
    """A default lifetime goes unstated, since not every model takes the field."""
    if dialect in (Dialect.MESSAGES, Dialect.CONVERSE):
        marker = {"type": "ephemeral" if dialect is Dialect.MESSAGES else "default"}
        return {**marker, "ttl": "1h"} if ttl_s == ONE_HOUR_S else marker
    options = body.get("prompt_cache_options")
    inherited = (options.get("ttl") if isinstance(options, dict) else None) or "30m"
    name = _OPENAI_TTL_NAMES.get(ttl_s, inherited)
    return {"mode": "explicit"} if name == inherited else {"mode": "explicit", "ttl": name}


def _marked(block: Json, text_kind: str, field: Mapping[str, Json]) -> Json:
    if isinstance(block, str):
        return [{"type": text_kind, "text": block, **field}]
    return {**block, **field}


def _edit(value: Json, path: JsonPath, change: Callable[[Json], Json]) -> Json:
    if not path:
        return change(value)
    copy = value.copy()
    copy[path[0]] = _edit(value[path[0]], path[1:], change)
    return copy
