"""Earlier requests that a later one may continue, though no lineage can link the two.

A request with a body is compared with earlier bodies, and a bill with its conversation's earlier
bills. Where a log mixes them, or a line lacks its usage, finding no loss proves nothing.
"""

import math
from collections import deque
from enum import IntEnum, auto

_MOST_REQUESTS = 32
_HORIZON_S = 86_400


class Sight(IntEnum):
    """How a request was remembered. Only requests of one sight are compared with each other."""

    BODY = auto()
    BODY_WITHOUT_MODEL = auto()
    NAMED_BILL = auto()
    NAMELESS_BILL = auto()
    NOTHING = auto()


_Left = tuple[str | None, float, float]
"""A request's conversation, the tokens that it may have left in the cache, and its start."""


class BlindSpots:
    def __init__(self, most_scopes: int) -> None:
        self._most_scopes = most_scopes
        self._scopes: dict[tuple[str, str], dict[Sight, deque[_Left]]] = {}

    def note(
        self,
        scope: tuple[str, str],
        sight: Sight,
        conversation: str | None,
        tokens: int | None,
        start_s: float,
    ) -> None:
        """`tokens` is None where the size is unknown."""
        if (sights := self._scopes.get(scope)) is None:
            if len(self._scopes) >= self._most_scopes:
                del self._scopes[next(iter(self._scopes))]
            sights = self._scopes[scope] = {}
        if (recent := sights.get(sight)) is None:
            recent = sights[sight] = deque(maxlen=_MOST_REQUESTS)
        recent.append((conversation, math.inf if tokens is None else tokens, start_s))

    def has_other_sights(self, scope: tuple[str, str], sight: Sight) -> bool:
        sights = self._scopes.get(scope, ())
        return len(sights) > (sight in sights)

    def has_seen(self, scope: tuple[str, str]) -> bool:
        return scope in self._scopes

    def may_hide_miss(
        self,
        scope: tuple[str, str],
        sight: Sight,
        conversation: str | None,
        enough_tokens: int,
        start_s: float,
    ) -> bool:
        """Whether a request of another sight left more than `enough_tokens` for this one."""
        for other, recent in self._scopes.get(scope, {}).items():
            if other is sight:
                continue
            # A body with a conversation's id is remembered among that conversation's bills too.
            linked = sight is Sight.NAMED_BILL and other is Sight.BODY
            for name, tokens, earlier_s in recent:
                related = (
                    name is None or conversation is None or (name == conversation and not linked)
                )
                if related and tokens > enough_tokens and start_s - earlier_s < _HORIZON_S:
                    return True
        return False
