"""What every dialect's parser shares: a prompt is read in parts, and a part is read only once.

A conversation resends all its messages with each request. A `Memo` knows a message by the hash of
its content, so reading a request costs one encoding, and its blocks are the earlier request's own.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import msgspec
from cachetools import LRUCache
from xxhash import xxh3_128_intdigest

from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import (
    Block,
    Feature,
    JsonPath,
    Marker,
    Prompt,
    PromptError,
    Setting,
    Tier,
    dotted,
    make_block,
    memory_bytes,
)

_RUN_ITEMS = 8
"""Older messages are looked up this many at a time."""
_UNSETTLED_ITEMS = 3
"""The newest messages will change once more, when their markers move on."""


class Part:
    """The blocks of one message, or of all tools, or of the system prompt."""

    __slots__ = ("blocks", "faults", "features", "markers", "slots", "special")

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.markers: list[Marker] = []
        self.faults: list[str] = []
        self.features: frozenset[Feature] = _NO_FEATURES
        self.slots = 0
        self.special = False
        """Whether it has anything but blocks."""

    def add(
        self,
        tier: Tier,
        role: str,
        kind: str,
        path: JsonPath,
        content: dict[str, Any],
        *,
        markable: bool,
    ) -> None:
        self.blocks.append(make_block(tier, role, kind, path, content, markable=markable))

    def mark(self, ttl_s: int, path: JsonPath) -> None:
        """Mark the latest block, which in a part with none yet is the previous part's last."""
        self.markers.append(Marker(len(self.blocks) - 1, ttl_s, path))
        self.slots += 1
        self.special = True

    def fault(self, message: str) -> None:
        self.faults.append(message)
        self.special = True

    def note(self, feature: Feature) -> None:
        self.features |= {feature}
        self.special = True

    def prompt(self, dialect: str, model: Json, settings: Iterable[Setting]) -> Prompt:
        if self.markers and self.markers[0].block < 0:
            self.fault(f"{dotted(self.markers[0].path)}: there is nothing before it to cache")
            del self.markers[0]
        return Prompt(
            dialect,
            str(model or ""),
            tuple(self.blocks),
            tuple(self.markers),
            tuple(settings),
            self.slots,
            tuple(self.faults),
            self.features,
        )


_NO_FEATURES: frozenset[Feature] = frozenset()

Read = Callable[[Json, int], Part]
"""Reads the item at an index of some list in a request."""


class Memo:
    """The parts read lately, in about `limit_bytes` of memory. It holds prompt text."""

    def __init__(self, limit_bytes: int = 64 << 20) -> None:
        self._seed = int.from_bytes(os.urandom(8))
        self._parts: LRUCache[tuple[Read, int, int], Part] = LRUCache(
            limit_bytes, lambda part: min(limit_bytes, memory_bytes(part.blocks))
        )

    def parts(self, read: Read, items: Sequence[Json], start: int) -> list[Part]:
        """Parts that cover the items in order. One may stand for a whole run of them."""
        parts, at, settled = [], 0, len(items) - _UNSETTLED_ITEMS
        try:
            while at < len(items):
                end = at + _RUN_ITEMS if at + _RUN_ITEMS <= settled else at + 1
                parts.append(self._part(read, items[at:end], start + at))
                at = end
        except (OverflowError, UnicodeEncodeError):
            # MessagePack has no integer past 64 bits, and no half of a surrogate pair.
            parts += map(read, items[at:], count(start + at))
        return parts

    def _part(self, read: Read, run: Sequence[Json], start: int) -> Part:
        key = (read, start, xxh3_128_intdigest(msgspec.msgpack.encode(run), self._seed))
        try:
            return self._parts[key]
        except KeyError:
            pass
        if len(run) == 1:
            part = read(run[0], start)
        else:
            part = join([self._part(read, [item], at) for at, item in enumerate(run, start)])
        self._parts[key] = part
        return part


def read_parts(memo: Memo | None, read: Read, items: Sequence[Json], start: int = 0) -> list[Part]:
    """`start` is the first item's index in the request. Without a memo, each item is one part."""
    if memo is None:
        return list(map(read, items, count(start)))
    return memo.parts(read, items, start)


def join(parts: Iterable[Part]) -> Part:
    """All parts as one, with at most one marker on each block."""
    whole = Part()
    blocks, markers = whole.blocks, whole.markers
    for part in parts:
        if part.special:
            for block, ttl_s, path in part.markers:
                if not markers or markers[-1].block != len(blocks) + block:
                    markers.append(Marker(len(blocks) + block, ttl_s, path))
            whole.faults += part.faults
            whole.features |= part.features
            whole.slots += part.slots
            whole.special = True
        blocks += part.blocks
    return whole


def canonical(raw: Mapping[str, Any], marker: str = "cache_control") -> dict[str, Any]:
    """Sort a block's own keys only: the model reads the order inside schemas and tool inputs."""
    return {key: raw[key] for key in sorted(raw) if key != marker and raw[key] is not None}


def as_list(value: Json, path: JsonPath) -> list[Json]:
    if value is None:
        return []
    if not isinstance(value, list):
        raise PromptError(f"{dotted(path)}: Input should be a valid list")
    return value


def required_list(body: Mapping[str, Any], name: str) -> list[Json]:
    if body.get(name) is None:
        raise PromptError(f"{name}: Field required")
    return as_list(body[name], (name,))


def as_object(value: Json, path: JsonPath) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise PromptError(f"{dotted(path)}: Input should be a valid dictionary")
    return value


def objects(value: Json, path: JsonPath) -> Iterator[tuple[JsonPath, dict[str, Any]]]:
    for index, raw in enumerate(as_list(value, path)):
        item_path = (*path, index)
        yield item_path, as_object(raw, item_path)


def content_items(value: Json, path: JsonPath) -> Iterable[tuple[JsonPath, dict[str, Any]]]:
    """A list of blocks, or a string as the one text block that it equals."""
    if isinstance(value, str):
        return [(path, {"type": "text", "text": value})] if value else []
    return objects(value, path)


def first_object(value: object) -> Mapping[str, Any]:
    return value[0] if isinstance(value, list) and value and isinstance(value[0], dict) else {}


def edited(value: Json, path: JsonPath, change: Callable[[Json], Json]) -> Json:
    """A copy with one value changed, which shares every untouched part with the original."""
    if not path:
        return change(value)
    copy = value.copy()
    copy[path[0]] = edited(value[path[0]], path[1:], change)
    return copy


def with_field(body: Json, path: JsonPath, field: Mapping[str, Json], text_kind: str) -> Json:
    """Add a field to a block. A string first becomes the one text block that it equals."""

    def change(block: Json) -> Json:
        if isinstance(block, str):
            return [{"type": text_kind, "text": block, **field}]
        return {**block, **field}

    return edited(body, path, change)
