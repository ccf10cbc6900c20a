"""A reply as it grows, before a wire format spells it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, NamedTuple

from warmfront.cache.usage import Usage

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class BlockStart(NamedTuple):
    kind: Literal["text", "thinking", "tool_use"]
    call_id: str = ""
    tool_name: str = ""


class Delta(NamedTuple):
    """More of the open block: text, or for a tool call a piece of its input's JSON."""

    text: str


class BlockStop(NamedTuple):
    pass


class Stop(NamedTuple):
    reason: StopReason
    sequence: str | None = None


Event = BlockStart | Delta | BlockStop | Stop


class Started(NamedTuple):
    """The prompt is done, so its usage is final. No event comes before it."""

    usage: Usage
    evicted: bool
    """A longer entry would have been read, had the server been able to keep it."""
    reused_tokens: int | None = None
    """What really needed no computing, whatever usage says, where that is known."""


class Admitted(NamedTuple):
    """A long prefill has begun. It will end as expected, unless a write finds no room."""

    expected: Started


class Finished(NamedTuple):
    stop: Stop
    output_tokens: int


class Failed(NamedTuple):
    pass


Update = Admitted | Started | BlockStart | Delta | BlockStop | Finished | Failed


@dataclass
class Answer:
    """A reply so far."""

    id: str
    model: str
    created_s: float
    reports_usage: bool = True
    """Whether a stream ends with its usage, where that is the client's choice."""
    echo: dict[str, Any] = field(default_factory=dict)
    """Fields of the request, where the format repeats them."""
    call_fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By the name that the model knows, what a call says of its tool, where that is more."""
    usage: Usage = field(default_factory=Usage)
    reused_tokens: int | None = None
    blocks: list[tuple[BlockStart, list[str]]] = field(default_factory=list)
    started_s: float | None = None
    stop: Stop | None = None
    failed: bool = False
    diagnostics: dict[str, Any] | None = None
    event_numbers: Iterator[int] = field(default_factory=count)

    def add(self, update: Update) -> None:
        match update:
            case Started(usage, _, reused_tokens):
                self.usage, self.reused_tokens = usage, reused_tokens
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

    @property
    def text(self) -> str:
        return "".join("".join(pieces) for start, pieces in self.blocks if start.kind == "text")
