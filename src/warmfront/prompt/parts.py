"""What every dialect's parser shares: a prompt is read in parts, and a part is read only once.

A conversation resends all its messages with each request. A `Memo` knows a message by the hash of
its JSON, so reading a request costs one encoding, and its blocks are the earlier request's own.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain, compress, count
from operator import attrgetter
from typing import Any

import orjson

from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import (
    Block,
    Dialect,
    Feature,
    JsonPath,
    Marker,
    Prompt,
    PromptError,
    Setting,
    Tier,
    dotted,
    make_block,
)

BLOCK_OVERHEAD_BYTES = 700
"""Roughly what Python spends on a block besides its text."""

_blocks_of = attrgetter("blocks")
_is_special = attrgetter("special")


class Part:
    """The blocks of one message, or of all tools, or of the system prompt."""

    __slots__ = ("blocks", "faults", "features", "markers", "slots", "special")

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        # Most parts have none of these, so they start as shared, empty values.
        self.markers: tuple[Marker, ...] = ()
        self.faults: tuple[str, ...] = ()
        self.features: frozenset[Feature] = _NO_FEATURES
        self.slots = 0
        self.special = False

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
        self.markers += (Marker(len(self.blocks) - 1, ttl_s, path),)
        self.slots += 1
        self.special = True

    def fault(self, message: str) -> None:
        self.faults += (message,)
        self.special = True

    def note(self, feature: Feature) -> None:
        self.features |= {feature}
        self.special = True

    def prompt(self, dialect: Dialect, model: Json, settings: Iterable[Setting]) -> Prompt:
        return Prompt(
            dialect,
            str(model or ""),
            tuple(self.blocks),
            self.markers,
            tuple(settings),
            self.slots,
            self.faults,
            self.features,
        )


_NO_FEATURES: frozenset[Feature] = frozenset()

Read = Callable[[Json, int], Part]
"""Reads the item at an index of some list in a request."""


class Memo:
    """The parts read lately, in about `limit_bytes` of memory. It holds prompt text."""

    def __init__(self, limit_bytes: int = 48 << 20) -> None:
        self._limit_bytes = limit_bytes
        self._recent_bytes = 0
        self._recent: dict[Read, dict[tuple[int, int], Part]] = {}
        self._older: dict[Read, dict[tuple[int, int], Part]] = {}

    def parts(self, read: Read, items: Sequence[Json], start: int) -> list[Part]:
        try:
            # Python's hash of bytes is 64-bit SipHash with a random key: no input can aim at it.
            keys = list(enumerate(map(hash, map(orjson.dumps, items)), start))
        except orjson.JSONEncodeError:
            return list(map(read, items, count(start)))
        recent = self._recent.setdefault(read, {})
        parts: list[Any] = list(map(recent.get, keys))
        older = self._older.get(read, {})
        for at in [at for at, part in enumerate(parts) if part is None]:
            key = keys[at]
            part = parts[at] = recent[key] = older.get(key) or read(items[at], start + at)
            self._recent_bytes += BLOCK_OVERHEAD_BYTES
            for block in part.blocks:
                self._recent_bytes += block.size_bytes + BLOCK_OVERHEAD_BYTES
        if 2 * self._recent_bytes > self._limit_bytes:
            self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        return parts


def read_parts(memo: Memo | None, read: Read, items: Sequence[Json], start: int = 0) -> list[Part]:
    """One part for each item. `start` is the first item's index in the request."""
    if memo is None:
        return list(map(read, items, count(start)))
    return memo.parts(read, items, start)


def join(parts: Sequence[Part]) -> Part:
    """All parts as one, with at most one marker on each block."""
    whole = Part()
    lists = list(map(_blocks_of, parts))
    whole.blocks = list(chain.from_iterable(lists))
    starts = accumulate(map(len, lists), initial=0)
    markers: dict[int, Marker] = {}
    faults: list[str] = []
    for start, part in compress(zip(starts, parts, strict=False), map(_is_special, parts)):
        for block, ttl_s, path in part.markers:
            if start + block < 0:
                faults.append(f"{dotted(path)}: there is nothing before this marker to cache")
            else:
                markers.setdefault(start + block, Marker(start + block, ttl_s, path))
        faults += part.faults
        whole.features |= part.features
        whole.slots += part.slots
    whole.markers, whole.faults = tuple(markers.values()), tuple(faults)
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
