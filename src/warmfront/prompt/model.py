"""A prompt as a cache sees it: blocks in order, the markers on them, and settings."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from hashlib import sha256
from itertools import accumulate
from operator import attrgetter
from typing import Any, NamedTuple

from warmfront.errors import InputError
from warmfront.prompt.jsontext import Json, encode
from warmfront.prompt.tokens import estimate_block

JsonPath = tuple[str | int, ...]

FIVE_MINUTES_S = 300
THIRTY_MINUTES_S = 1800
ONE_HOUR_S = 3600
TWELVE_HOURS_S = 43_200
ONE_DAY_S = 86_400

BLOCK_OVERHEAD_BYTES = 700
"""Roughly what Python spends on a block besides its text."""
_PROMPT_OVERHEAD_BYTES = 1500
_PARSED_JSON_FACTOR = 6
"""A tool's schema, or a call's arguments, takes this many times its text once it is parsed."""


class PromptError(InputError):
    """A request body does not have the shape of its dialect. The message starts with the path."""


class Tier(IntEnum):
    """The parts of a prompt, in the order that the model reads them."""

    TOOLS = 0
    SYSTEM = 1
    MESSAGES = 2


class Feature(StrEnum):
    """Something in a request that a rule asks about."""

    IMAGE = "image"
    CITATIONS = "citations"
    THINKING = "thinking"
    COMPACTION = "compaction"
    CODE_CALL = "code_call"
    """A tool was called from code execution, not by the model itself."""
    TRANSIENT = "transient"
    """A system message is shown only until the next user turn."""
    DEFERRED_TOOL = "deferred_tool"
    ADDED_TOOL = "added_tool"
    """A message defines a tool."""
    SERVER_TOOL = "server_tool"
    """The provider may call the model several times, and bill the sum."""
    HELD_HISTORY = "held_history"
    """The body names content that the provider holds, so it is not the whole prompt."""
    EXPLICIT_ONLY = "explicit_only"
    LONG_RETENTION = "long_retention"
    IN_MEMORY = "in_memory"
    DAY_RETENTION = "day_retention"


class Block(NamedTuple):
    """A tool definition or a content block."""

    tier: Tier
    role: str
    """`tools`, `system`, `user` or `assistant`."""
    kind: str
    """`tool` for a definition, else the block's type: `text`, `tool_use`, `tool_result`, ..."""
    path: JsonPath
    """Where it stands in the request. For string content, the path of the string."""
    content: dict[str, Any]
    """The block without its marker, in one spelling for all that the provider treats alike."""
    digest: bytes
    size_bytes: int
    markable: bool
    """Whether a marker may be put on it."""
    tokens: int
    """Estimated from its size."""


class Marker(NamedTuple):
    """A request to cache everything up to and including one block."""

    block: int
    ttl_s: int
    path: JsonPath


class Setting(NamedTuple):
    """A request field that is no block, yet whose change loses a tier and all after it."""

    tier: Tier
    name: str
    value: Json


@dataclass(frozen=True)
class Prompt:
    dialect: str
    """The name of its wire format."""
    model: str
    blocks: tuple[Block, ...]
    markers: tuple[Marker, ...]
    """In block order, one for each marked block."""
    settings: tuple[Setting, ...] = ()
    """In tier order."""
    marker_slots: int = 0
    """How many markers the provider counts against its limit. Never less than `len(markers)`."""
    faults: tuple[str, ...] = ()
    """Markers that are wrong in themselves, in the provider's words."""
    features: frozenset[Feature] = frozenset()
    deferred_tools: tuple[dict[str, Any], ...] = ()
    """Definitions that stay out of the prefix until the history refers to them."""

    def __deepcopy__(self, memo: object) -> "Prompt":
        return self


def make_block(
    tier: Tier, role: str, kind: str, path: JsonPath, content: dict[str, Any], *, markable: bool
) -> Block:
    """A block whose digest covers all but its path, since the model never sees that."""
    encoded = encode([int(tier), role, content])
    digest, size = sha256(encoded).digest(), len(encoded)
    tokens = estimate_block(kind, content, size)
    return Block(tier, role, kind, path, content, digest, size, markable, tokens)


def estimate_tokens(prompt: Prompt) -> list[int]:
    """For each block, the estimated tokens of the prompt up to and including it."""
    return list(accumulate(map(attrgetter("tokens"), prompt.blocks)))


def memory_bytes(blocks: Sequence[Block]) -> int:
    """Roughly what it takes to keep some blocks, and whatever holds them."""
    return sum(map(attrgetter("size_bytes"), blocks)) + BLOCK_OVERHEAD_BYTES * (len(blocks) + 1)


def unshared_bytes(prompt: Prompt) -> int:
    """Roughly what it takes to keep a prompt whose blocks no other prompt holds."""
    nested = sum(each.size_bytes for each in prompt.blocks if each.kind in ("tool", "tool_use"))
    return memory_bytes(prompt.blocks) + (_PARSED_JSON_FACTOR - 1) * nested + _PROMPT_OVERHEAD_BYTES


def dotted(path: JsonPath) -> str:
    """A path as the API's errors spell it: `messages.0.content.2`."""
    return ".".join(map(str, path))
