"""What each wire format must say about itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple

from warmfront.apis.answer import Answer, Update
from warmfront.apis.errors import ApiError
from warmfront.apis.parts import Memo
from warmfront.cache.bill import Bill
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import JsonPath, Prompt


class Provider(StrEnum):
    ANTHROPIC = "anthropic"
    BEDROCK = "bedrock"
    OPENAI = "openai"
    GEMINI = "gemini"


class Dialect(StrEnum):
    MESSAGES = "messages"
    CONVERSE = "converse"
    OPENAI_CHAT = "openai-chat"
    OPENAI_RESPONSES = "openai-responses"
    GEMINI = "gemini"


class Route(NamedTuple):
    """A path that takes a prompt, on any host."""

    ending: str
    """A regular expression, in lower case."""
    provider: Provider
    any_dialect: bool = False
    """Whether only the body tells its dialect."""
    answers: bool = True
    """False where the prompt is stored or rewritten, so that a gateway must leave it alone."""


class Markers(NamedTuple):
    field: str
    ttls_s: tuple[int, int]
    """The default and the longer lifetime, as a request can spell them."""
    add: Callable[[Fields, JsonPath, int], Fields]
    """A copy of a body, with a marker of some lifetime on the block at a path."""


@dataclass(frozen=True, kw_only=True)
class Api:
    dialect: Dialect
    provider: Provider
    """Whose own format it is."""
    routes: tuple[Route, ...]
    recognises: Callable[[Mapping[str, Any]], bool]
    """Whether a body shows itself to be in this dialect."""
    parse: Callable[[Mapping[str, Any], Memo | None], Prompt]
    markers: Markers | None = None
    routed_markers: Markers | None = None
    """What routers turn into Claude's markers, where Claude is not the format's own model."""
    openrouter_markers: Markers | None = None
    """The same for OpenRouter, with the same lifetimes."""
    ping_body: Callable[[Fields], Fields] | None = None
    """The same prompt and settings, asking for no output."""
    read_bill: Callable[[Fields], Bill | None]
    """Reads a `usage` object. None if its field names are another format's."""
    whole: Callable[[Answer], Fields]
    stream: Callable[[Answer, Update], bytes]
    """The events for an update that the answer has just taken in."""
    stream_type: str = "text/event-stream; charset=utf-8"
    keep_alive: bytes = b": ping\n\n"
    error_body: Callable[[ApiError], Fields]
