"""The items of earlier responses, for clients that name them and do not send them again."""

import heapq
import math
from collections.abc import Callable
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

from cachetools import TTLCache

from warmfront.apis.errors import ApiError
from warmfront.prompt.jsontext import Fields, Json, encode
from warmfront.server.http.request_queue import MAX_BODY_BYTES
from warmfront.server.http.wire import parse_body

_OVERHEAD_BYTES = 600
_WORKSPACE_BYTES = 2000


class _Kept(NamedTuple):
    items: bytes
    """As JSON, with commas between them. A response has only those that it added."""
    previous_id: str | None = None
    is_response: bool = False


class Expanded(NamedTuple):
    body: Fields
    """With all its history in `input`."""
    own: _Kept | None
    """What the request added to its conversation, if that may be kept."""


class ResponseStore:
    """In memory only. A workspace finds only its own, and the one that holds most loses first."""

    def __init__(
        self, clock: Callable[[], float], context_tokens: int, size_bytes: int, kept_s: float
    ) -> None:
        self._clock, self._context_tokens = clock, context_tokens
        self._size_bytes, self._kept_s = size_bytes, kept_s
        self._workspaces: dict[str, TTLCache[str, _Kept]] = {}
        self._used_bytes = 0
        """At most. What has expired since the last count is still in it."""
        self._lock = Lock()

    def expand(self, body: Fields, workspace: str) -> Expanded:
        given, previous_id = body.get("input"), body.get("previous_response_id")
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        given = [] if given is None and previous_id else given
        if not isinstance(given, list):
            return Expanded(body, None)
        keeps, refers = body.get("store") is not False, any(map(_is_reference, given))
        if not (keeps or refers or previous_id):
            return Expanded(body | {"input": given}, None)
        parts = [
            self._find(workspace, item.get("id"), f"input.{at}.id").items
            if _is_reference(item)
            else encode(item)
            for at, item in enumerate(given)
        ]
        own = _Kept(_joined(parts), previous_id, is_response=True)
        if refers or previous_id:
            history = [own]
            while (earlier := history[-1].previous_id) is not None:
                history.append(self._find(workspace, earlier, "previous_response_id"))
            items = _joined([each.items for each in reversed(history)])
            given = parse_body(b'{"input":[%b]}' % items, self._context_tokens)["input"]
        return Expanded(body | {"input": given}, own if keeps else None)

    def keep(self, workspace: str, response_id: str, own: _Kept, output: list[Fields]) -> None:
        items = {item["id"]: encode(item) for item in output}
        fresh = {item_id: _Kept(item) for item_id, item in items.items()}
        fresh[response_id] = own._replace(
            items=b",".join(filter(None, [own.items, *items.values()]))
        )
        with self._lock:
            if workspace not in self._workspaces:
                self._workspaces[workspace] = TTLCache(math.inf, self._kept_s, self._clock, _size)
                self._used_bytes += _WORKSPACE_BYTES
            self._workspaces[workspace].update(fresh)
            self._used_bytes += sum(map(_size, fresh.values()))
            if self._used_bytes > self._size_bytes:
                self._make_room()

    def _make_room(self) -> None:
        """A little more than is needed, since it has to count every workspace."""
        workspaces = self._workspaces = {
            name: kept for name, kept in self._workspaces.items() if kept
        }
        largest = [(-int(kept.currsize), name) for name, kept in workspaces.items()]
        self._used_bytes = sum(_WORKSPACE_BYTES - size for size, _ in largest)
        heapq.heapify(largest)
        while largest and self._used_bytes > self._size_bytes * 15 // 16:
            size, name = heapq.heappop(largest)
            with suppress(KeyError):  # Its last one has just expired.
                workspaces[name].popitem()
            left = int(workspaces[name].currsize)
            self._used_bytes += size + left
            if left:
                heapq.heappush(largest, (-left, name))
            else:
                del workspaces[name]
                self._used_bytes -= _WORKSPACE_BYTES

    def _find(self, workspace: str, name: Json, field: str) -> _Kept:
        key, is_response = str(name), field == "previous_response_id"
        with self._lock:
            own = self._workspaces.get(workspace)
            if own and (kept := own.get(key)) and kept.is_response == is_response:
                own[key] = kept  # Use renews it.
                return kept
        raise ApiError(
            400 if is_response else 404,
            f"{field}: {key[:100]!r} was not found. The server keeps responses in memory, and "
            "none with `store: false`. Send the whole conversation.",
            code="previous_response_not_found" if is_response else None,
        )


def _size(kept: _Kept) -> int:
    return len(kept.items) + _OVERHEAD_BYTES


def _is_reference(item: Json) -> bool:
    """Its `type` is optional."""
    return isinstance(item, dict) and (item.get("type") == "item_reference" or [*item] == ["id"])


def _joined(parts: list[bytes]) -> bytes:
    if sum(map(len, parts)) > MAX_BODY_BYTES:
        message = f"prompt is too long: its history is over {MAX_BODY_BYTES >> 20} MB"
        raise ApiError(400, message, code="context_length_exceeded")
    return b",".join(filter(None, parts))
