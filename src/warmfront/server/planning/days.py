"""The days that cached prefixes were rendered with, for a template that prints the date."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from datetime import date

from warmfront.cache.lookup import Prefix
from warmfront.cache.prompt_cache import Entry, PromptCache

_KEY_BYTES = 400


class CachedDays:
    """It keeps a cache of its own, since replicas keep their stores elsewhere. Thread-safe."""

    def __init__(self, clock: Callable[[], float], size_bytes: int) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._cache = PromptCache()
        self._most_keys = size_bytes // _KEY_BYTES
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
        now_s = self._clock()
        with self._lock:
            return next((each for each in prefixes if self._cache.is_live(each.key, now_s)), None)

    def note(
        self, keys: Iterable[bytes], day: date, ttl_s: int = 0, used_s: float | None = None
    ) -> None:
        """Begin or renew lifetimes, by default now. None becomes shorter than it was."""
        used_s = self._clock() if used_s is None else used_s
        with self._lock:
            for key in keys:
                entry = Entry(ttl_s, used_s, -math.inf).over(self._cache.get(key))
                self._cache.put(key, entry)
                self._expiry_s[day] = max(self._expiry_s.get(day, 0), entry.expires_s)
            self._cache.expire(self._clock(), keep=self._most_keys)
