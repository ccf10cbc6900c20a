"""Adds a marker to a request in either of OpenAI's dialects."""

from warmfront.apis.fields import object_at
from warmfront.apis.openai_chat.blocks import BREAKPOINT, TTLS_S
from warmfront.apis.parts import with_field
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import JsonPath


def add_marker(text_kind: str, body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    """A lifetime that the marker would inherit goes unstated, since not every model takes one."""
    inherited = object_at(body, "prompt_cache_options").get("ttl") or "30m"
    name = next(name for name, seconds in TTLS_S.items() if seconds == ttl_s)
    point = {"mode": "explicit"} if name == inherited else {"mode": "explicit", "ttl": name}
    return with_field(body, block_path, {BREAKPOINT: point}, text_kind)
