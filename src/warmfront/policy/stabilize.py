"""Restore an earlier order of tools and of their keys, when nothing but the order has changed."""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import Any

from cachetools import LRUCache

from warmfront.apis.api import Dialect
from warmfront.prompt.jsontext import Json, encode

_MAX_ORDERS = 256
_MAX_TOOLS = 2_000
_MAX_TOOLS_BYTES = 4_000_000

_Layout = Sequence[int]
"""Every key of a tool in the order written, as its rank among the sorted keys of its object."""


class Stabilizer:
    """It keeps the first order seen for each set of tools, as positions, and none of their text."""

    def __init__(self) -> None:
        self._orders: LRUCache[bytes, tuple[bytes, list[tuple[bytes, _Layout]]]] = LRUCache(
            _MAX_ORDERS
        )
        self._settled: LRUCache[bytes, bytes] = LRUCache(_MAX_ORDERS)

    def restore(self, body: dict[str, Any], dialect: str, workspace: str) -> dict[str, Any]:
        """`body` itself if its order stands. Markers keep their places in the list."""
        holder = body.get("toolConfig") if dialect == Dialect.CONVERSE else body
        listed = holder.get("tools") if isinstance(holder, dict) else None
        if not isinstance(listed, list) or not all(isinstance(tool, dict) for tool in listed):
            return body
        tools = [_unmarked(tool) for tool in listed if "cachePoint" not in tool]
        ordered = self._first_order(tools, workspace)
        if ordered is None:
            return body
        restored = [
            old if "cachePoint" in old else _with_marker_of(old, ordered.pop(0)) for old in listed
        ]
        if any(tool.get("defer_loading") and tool.get("cache_control") for tool in restored):
            return body
        if dialect == Dialect.CONVERSE:
            return {**body, "toolConfig": {**body["toolConfig"], "tools": restored}}
        return {**body, "tools": restored}

    def _first_order(self, tools: list[Json], workspace: str) -> list[Json] | None:
        encoded = encode([workspace, tools])
        if len(tools) > _MAX_TOOLS or len(encoded) > _MAX_TOOLS_BYTES:
            return None
        spelling = sha256(encoded).digest()
        known = self._settled.get(spelling)
        digests = [] if known else [_digest(tool) for tool in tools]
        identity = known or sha256(encode(workspace) + b"".join(sorted(digests))).digest()
        first = self._orders.get(identity)
        if first is None:
            digests = digests or [_digest(tool) for tool in tools]
            first = spelling, [(d, _layout(tool)) for d, tool in zip(digests, tools, strict=True)]
        self._orders[identity] = first
        if first[0] == spelling:
            self._settled[spelling] = identity
            return None
        by_digest = dict(zip(digests or map(_digest, tools), tools, strict=True))
        return [_arranged(by_digest[digest], iter(layout)) for digest, layout in first[1]]


def _unmarked(tool: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key != "cache_control"}


def _with_marker_of(old: dict[str, Any], tool: dict[str, Any]) -> dict[str, Any]:
    return {**tool, "cache_control": old["cache_control"]} if "cache_control" in old else tool


def _digest(tool: Json) -> bytes:
    return sha256(encode(tool, sort_keys=True)).digest()


def _layout(tool: Json) -> _Layout:
    return array("I", _ranks(tool))


def _ranks(value: Json) -> Iterator[int]:
    if isinstance(value, dict):
        ranks = {key: rank for rank, key in enumerate(sorted(value))}
        for key, item in value.items():
            yield ranks[key]
            yield from _ranks(item)
    elif isinstance(value, list):
        for item in value:
            yield from _ranks(item)


def _arranged(value: Json, ranks: Iterator[int]) -> Json:
    if isinstance(value, dict):
        keys = sorted(value)
        return {(key := keys[next(ranks)]): _arranged(value[key], ranks) for _ in keys}
    return [_arranged(item, ranks) for item in value] if isinstance(value, list) else value
