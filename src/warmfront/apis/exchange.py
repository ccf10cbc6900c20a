"""One request and its response, however they were logged or observed."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from warmfront.cache.usage import Usage
from warmfront.prompt.model import Prompt


class Provider(StrEnum):
    ANTHROPIC = "anthropic"
    BEDROCK = "bedrock"
    OPENAI = "openai"
    GEMINI = "gemini"


@dataclass(slots=True, kw_only=True)
class Exchange:
    """It has a request, usage, or both."""

    provider: Provider
    model: str
    file: str = ""
    line: int = 0
    start_s: float | None = None
    """Seconds since the epoch."""
    first_token_s: float | None = None
    url: str | None = None
    betas: tuple[str, ...] = ()
    """The `anthropic-beta` header, sorted. No other header is kept."""
    status: int | None = None
    workspace: str = ""
    conversation: str | None = None
    request: dict[str, Any] | None = None
    response: dict[str, Any] | None = None
    """The response's top-level fields, a stream's merged into one. Content may be left out."""
    usage: Usage | None = None
    """What was billed."""
    stop_reason: str | None = None
    prompt: Prompt | None = None
    """The request, where whoever saw it has parsed it already."""
    evicted: bool = False
    """warmfront's own server had dropped or declined an entry that this request would have read."""
    marked_on_trial: bool = False
    """Any marker under the model's minimum is warmfront's own, and so no miss."""
