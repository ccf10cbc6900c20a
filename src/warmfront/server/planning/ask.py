"""A checked request, whatever its wire format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmfront.apis.api import Api
from warmfront.cache.rules import Rules
from warmfront.chat.base import ReplyOptions
from warmfront.prompt.model import Prompt

MAX_MESSAGES = 100_000
MAX_MODEL_CHARS = 256
MAX_STOP_SEQUENCES = 256


@dataclass(kw_only=True)
class Ask:
    """A valid request, in the terms of the Messages API whatever its dialect."""

    body: dict[str, Any]
    prompt: Prompt
    options: ReplyOptions
    max_tokens: int | None
    """None allows all the context that is left."""
    stream: bool
    automatic_key: str | None = None
    """Set for automatic caching, which needs no markers. Different keys share no entries."""
    long_retention: bool = False
    reports_usage: bool = True
    wants_diagnostics: bool = False
    previous_id: str | None = None
    echo: dict[str, Any] = field(default_factory=dict)
    call_fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """These two are for the `Answer`."""


class Endpoint(NamedTuple):
    api: Api
    id_prefix: str
    count_path: str
    """Under its own path, the route that only counts tokens."""
    read: Callable[[dict[str, Any], Rules], Ask]
