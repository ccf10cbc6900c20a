"""The days that cached prefixes were rendered with, for a template that prints the date."""

import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import NamedTuple

from cachetools import TLRUCache

from warmfront.cache.lookup import Prefix

_MAX_KEYS = 250_000


class _Life(NamedTuple):
    ttl_s: int
    expires_s: float


class CachedDays:
    """It follows lifetimes by itself, since replicas keep their stores elsewhere. Thread-safe."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._keys: TLRUCache[bytes, _Life] = TLRUCache(
            _MAX_KEYS, lambda _key, life, _now: life.expires_s, clock
        )
        self._expiry_s: dict[date, float] = {}

    def candidates(self) -> list[date]:
        """Today, then the other days that live entries may have, the latest first."""
        now_s = self._clock()
        today = date.fromtimestamp(now_s)
        with self._lock:
            self._expiry_s = {day: end for day, end in self._expiry_s.items() if now_s < end}
            return [today, *sorted(self._expiry_s.keys() - {today}, reverse=True)]

    def longest_live(self, prefixes: Sequence[Prefix]) -> Prefix | None:
        """`prefixes` come longest first."""
        with self._lock:
            return next((prefix for prefix in prefixes if prefix.key in self._keys), None)

    def note(
        self, keys: Iterable[bytes], day: date, ttl_s: int = 0, used_s: float | None = None
    ) -> None:
        """Begin or renew lifetimes, by default now. None becomes shorter than it was."""
        used_s = self._clock() if used_s is None else used_s
        with self._lock:
            for key in keys:
                life_s = max(ttl_s, self._keys.get(key, _Life(0, 0)).ttl_s)
                self._keys[key] = _Life(life_s, used_s + life_s)
                self._expiry_s[day] = max(self._expiry_s.get(day, 0), used_s + life_s)
