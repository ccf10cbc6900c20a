"""Claude's markers in OpenAI's dialects, as routers pass them on.

LiteLLM reads `cache_control` in both dialects. For a tool's output it must be on the message or the
item itself: on a part it stays inside the result, which some hosts refuse. OpenRouter reads it on
parts in Chat Completions, and in Responses reads only breakpoints.
"""

from urllib.parse import urlsplit

from warmfront.apis.anthropic.markers import spelled
from warmfront.apis.openai_chat.markers import add_marker as add_breakpoint
from warmfront.apis.parts import with_field
from warmfront.prompt.jsontext import Fields, Json
from warmfront.prompt.model import JsonPath


def is_openrouter(url: str) -> bool:
    """By its host, or behind another proxy by its path."""
    parts = urlsplit(url)
    return parts.hostname == "openrouter.ai" or parts.path.startswith("/api/v1/")


def add_to_chat(body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    is_result = body["messages"][block_path[1]].get("role") == "tool"
    return _with_control(body, block_path[:2] if is_result else block_path, ttl_s, "text")


def add_to_responses(body: Fields, block_path: JsonPath, ttl_s: int) -> Json:
    is_result = block_path[2] == "output"
    if "/" in str(body.get("model")):
        # OpenRouter names models so, and may be behind this host. Each router ignores the other's.
        was_text = isinstance(body["input"][block_path[1]][block_path[2]], str)
        body = add_breakpoint("input_text", body, block_path, ttl_s)
        block_path = (*block_path, 0) if was_text else block_path
    return _with_control(body, block_path[:2] if is_result else block_path, ttl_s, "input_text")


def _with_control(body: Fields, path: JsonPath, ttl_s: int, text_kind: str) -> Json:
    return with_field(body, path, {"cache_control": spelled("ephemeral", ttl_s)}, text_kind)
