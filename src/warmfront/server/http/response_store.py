"""The items of earlier responses, for clients that name them and do not send them again."""

from collections.abc import Callable
from threading import Lock
from typing import NamedTuple

from cachetools import TTLCache

from warmfront.apis.errors import ApiError
from warmfront.prompt.jsontext import Fields, Json, encode
from warmfront.server.http.door import MAX_BODY_BYTES
from warmfront.server.http.wire import parse_body

KEPT_BYTES = 128 * 2**20
KEPT_S = 24 * 3600
_OVERHEAD_BYTES = 400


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
    """In memory only. The least recently used go first, and a workspace finds only its own."""

    def __init__(self, clock: Callable[[], float], context_tokens: int) -> None:
        self._context_tokens = context_tokens
        self._kept: TTLCache[tuple[str, str], _Kept] = TTLCache(
            KEPT_BYTES, KEPT_S, clock, lambda each: len(each.items) + _OVERHEAD_BYTES
        )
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
        with self._lock:
            for item_id, item in items.items():
                self._kept[workspace, item_id] = _Kept(item)
            added = b",".join(filter(None, [own.items, *items.values()]))
            self._kept[workspace, response_id] = own._replace(items=added)

    def _find(self, workspace: str, name: Json, field: str) -> _Kept:
        key, is_response = (workspace, str(name)), field == "previous_response_id"
        with self._lock:
            if (kept := self._kept.get(key)) and kept.is_response == is_response:
                self._kept[key] = kept  # Use renews it.
                return kept
        raise ApiError(
            400 if is_response else 404,
            f"{field}: {key[1][:100]!r} was not found. The server keeps responses in memory, and "
            "none with `store: false`. Send the whole conversation.",
            code="previous_response_not_found" if is_response else None,
        )


def _is_reference(item: Json) -> bool:
    """Its `type` is optional."""
    return isinstance(item, dict) and (item.get("type") == "item_reference" or [*item] == ["id"])


def _joined(parts: list[bytes]) -> bytes:
    if sum(map(len, parts)) > MAX_BODY_BYTES:
        message = f"prompt is too long: its history is over {MAX_BODY_BYTES >> 20} MB"
        raise ApiError(400, message, code="context_length_exceeded")
    return b",".join(filter(None, parts))
