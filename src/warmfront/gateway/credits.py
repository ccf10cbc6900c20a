"""The markers that refused requests went with.

After a refusal, Claude lets a client retry on another model with a `fallback_credit_token`. The
retry is a 400 unless its prompt matches the refused one, markers included, so it must get the
markers that we gave that one and no others.
"""

from hashlib import sha256
from typing import Any

from cachetools import LRUCache

from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Marker

_MAX_REFUSALS = 1000


def redeems_credit(body: dict[str, Any]) -> bool:
    return bool(body.get("fallback_credit_token"))


class Refusals:
    def __init__(self) -> None:
        self._markers: LRUCache[bytes, tuple[Marker, ...]] = LRUCache(_MAX_REFUSALS)

    def note(self, scope: str, body: dict[str, Any], added: tuple[Marker, ...]) -> None:
        self._markers[_digest(scope, body)] = added

    def markers_for(self, scope: str, retry: dict[str, Any]) -> tuple[Marker, ...]:
        # A retry may end in one more message: what the first model had said before it refused.
        shorter = {**retry, "messages": retry["messages"][:-1]}
        return (
            self._markers.get(_digest(scope, retry))
            or self._markers.get(_digest(scope, shorter))
            or ()
        )


def _digest(scope: str, body: dict[str, Any]) -> bytes:
    return sha256(encode([scope, *map(body.get, ("tools", "system", "messages"))])).digest()
