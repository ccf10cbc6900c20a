"""Every wire format, and which of them a URL or a body is in."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from warmfront.apis.anthropic import MESSAGES
from warmfront.apis.api import Api, Dialect, Route
from warmfront.apis.converse import CONVERSE
from warmfront.apis.gemini import GEMINI
from warmfront.apis.openai_chat import CHAT
from warmfront.apis.openai_responses import RESPONSES
from warmfront.apis.parts import Memo
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import Marker, Prompt, PromptError

APIS: dict[str, Api] = {api.dialect: api for api in (CHAT, RESPONSES, MESSAGES, CONVERSE, GEMINI)}
"""Where a body or a bill could be of two formats, the first counts."""

_COUNTS_TOKENS = re.compile(r"count[_-]?tokens|/input_tokens", re.IGNORECASE)
_URL_MODEL = re.compile(r"/model/(.+)/(?:converse|invoke)|/models/([^/:?]+):")
_PROMPT_FIELDS = ("messages", "input", "contents", "systemInstruction", "system_instruction")


def find_route(url: str | None) -> Route | None:
    """None for a path that takes no prompt."""
    return _match(url.partition("?")[0])[1] if url else None


def counts_tokens(url: str) -> bool:
    """Such a call is free, and uses no cache."""
    return _COUNTS_TOKENS.search(url) is not None


def model_in(url: str | None) -> str:
    """Bedrock and Google name the model in the URL."""
    match = url and _URL_MODEL.search(url)
    return unquote(match[1] or match[2]) if match else ""


def holds_prompt(body: Fields) -> bool:
    return any(name in body for name in _PROMPT_FIELDS)


def detect_dialect(body: Mapping[str, Any], url: str | None = None) -> Dialect:
    """Go by the URL's path where it tells, else by the body. Plain chat reads as Messages."""
    api, route = _match(url.partition("?")[0]) if url else (MESSAGES, None)
    if route is None or route.any_dialect:
        api = next((each for each in APIS.values() if each.recognises(body)), MESSAGES)
    return api.dialect


def parse_prompt(body: Mapping[str, Any], dialect: str, memo: Memo | None = None) -> Prompt:
    """Read a request. With a memo, messages that were read before cost next to nothing."""
    try:
        return APIS[dialect].parse(body, memo)
    except RecursionError:
        raise PromptError("the request is nested too deeply") from None


def add_markers(body: Fields, prompt: Prompt, added: Sequence[Marker]) -> Fields:
    """A body that shares every untouched part with `body`, which `prompt` was parsed from."""
    if markers := APIS[prompt.dialect].markers:
        # From the last to the first, since a Converse marker moves the blocks after it.
        for marker in sorted(added, reverse=True):
            body = markers.add(body, marker.path[:-1], marker.ttl_s)
    return body


@lru_cache(maxsize=256)
def _match(url: str) -> tuple[Api, Route | None]:
    path = unquote(url).lower().rstrip("/")
    for api in APIS.values():
        for route in api.routes:
            if re.search(f"(?:{route.ending})$", path):
                return api, route
    return MESSAGES, None
