"""What the HTTP dialects have in common: a checked request, and a reply as it grows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import orjson

from warmfront.apis.exchange import Provider
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.chat.base import BlockStart, Delta, ReplyOptions, Stop
from warmfront.prompt.model import Prompt
from warmfront.server.http.errors import ApiError
from warmfront.server.scheduling.jobs import Failed, Finished, Started, Update

MAX_MESSAGES = 100_000
MAX_MODEL_CHARS = 256
MAX_STOP_SEQUENCES = 256
SIGNATURE = "d2FybWZyb250"
"""Never checked. Without one, agent frameworks drop a thought from the history they send back."""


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
    reports_usage: bool = True
    wants_diagnostics: bool = False
    previous_id: str | None = None


@dataclass
class Answer:
    """A reply so far."""

    id: str
    model: str
    created_s: float
    usage: Usage = field(default_factory=Usage)
    blocks: list[tuple[BlockStart, list[str]]] = field(default_factory=list)
    started_s: float | None = None
    stop: Stop | None = None
    failed: bool = False
    diagnostics: dict[str, Any] | None = None

    def add(self, update: Update) -> None:
        match update:
            case Started(usage=usage):
                self.usage = usage
            case BlockStart():
                self.blocks.append((update, []))
            case Delta(text):
                self.blocks[-1][1].append(text)
                # Until `Finished` gives the count, so that an abandoned reply is on record too.
                self.usage = self.usage._replace(output_tokens=self.usage.output_tokens + 1)
            case Finished(stop, output_tokens):
                self.stop, self.usage = stop, self.usage._replace(output_tokens=output_tokens)
            case Failed():
                self.failed = True

    def content(self) -> list[dict[str, Any]]:
        """Its content blocks, as a client of the Messages API would send them back."""
        return [content_block(start, "".join(pieces)) for start, pieces in self.blocks]


def content_block(start: BlockStart, text: str) -> dict[str, Any]:
    if start.kind == "text":
        return {"type": "text", "text": text}
    if start.kind == "thinking":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE}
    try:
        arguments = orjson.loads(text)
    except orjson.JSONDecodeError:
        arguments = {}  # The call has not begun, or `max_tokens` cut it short.
    return {"type": "tool_use", "id": start.call_id, "name": start.tool_name, "input": arguments}


class Streamer(Protocol):
    def __call__(self, ask: Ask, answer: Answer, update: Update) -> bytes:
        """The server-sent events for an update that `answer` has just taken in."""


class Dialect(NamedTuple):
    provider: Provider
    id_prefix: str
    read: Callable[[dict[str, Any], Rules], Ask]
    whole: Callable[[Answer], dict[str, Any]]
    stream: Streamer
    error: Callable[[ApiError, str], dict[str, Any]]
    """The body for an error and a request id."""
    ping: bytes
    """What keeps a silent stream open."""
