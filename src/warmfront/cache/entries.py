"""The entries of a cache and their lifetimes."""

import heapq
import math
from collections.abc import Iterator
from typing import NamedTuple

from warmfront.cache.lookup import Plan, Write


class Entry(NamedTuple):
    tokens: int
    ttl_s: int
    used_s: float
    """When the last request that wrote or read it started."""
    visible_s: float
    """When its writer began to answer. No request that starts earlier can read it."""

    @property
    def expires_s(self) -> float:
        return self.used_s + self.ttl_s


class Entries:
    """Entries by prefix key. An expired one stays, unreadable, until `expire` drops it."""

    def __init__(self) -> None:
        self._entries: dict[bytes, Entry] = {}
        # The item that `_queued` names for a key is never later than that key's expiry.
        self._expiries: list[tuple[float, bytes]] = []
        self._queued: dict[bytes, float] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._entries)

    def get(self, key: bytes) -> Entry | None:
        return self._entries.get(key)

    def is_live(self, key: bytes, now_s: float) -> bool:
        entry = self._entries.get(key)
        return entry is not None and entry.visible_s <= now_s < entry.expires_s

    def put(self, key: bytes, entry: Entry) -> None:
        self._entries[key] = entry
        if entry.expires_s < self._queued.get(key, math.inf):
            self._queue(key, entry.expires_s)

    def renew(self, key: bytes, start_s: float) -> None:
        """Restart a lifetime, as a read does."""
        if (entry := self._entries.get(key)) and entry.used_s < start_s:
            self._entries[key] = entry._replace(used_s=start_s)

    def write(self, write: Write, start_s: float, visible_s: float, *, paid: bool = True) -> None:
        """Store an entry. A live one keeps its lifetime unless a longer one was `paid` for."""
        prefix, old = write.prefix, self._entries.get(write.prefix.key)
        new = Entry(prefix.tokens, write.ttl_s, start_s, visible_s)
        if old is not None and start_s < old.expires_s:
            ttl_s = max(old.ttl_s, new.ttl_s) if paid else old.ttl_s
            new = Entry(new.tokens, ttl_s, max(old.used_s, start_s), min(old.visible_s, visible_s))
        self.put(prefix.key, new)

    def commit(self, plan: Plan, start_s: float, visible_s: float) -> None:
        """Carry out a plan. Lifetimes run from the request's start."""
        if plan.hit:
            self.renew(plan.hit.key, start_s)
        for write in plan.writes:
            paid = plan.hit is None or write.prefix.block > plan.hit.block
            self.write(write, start_s, visible_s, paid=paid)

    def remove(self, key: bytes) -> None:
        self._entries.pop(key, None)

    def expire(self, now_s: float, *, keep: float = math.inf) -> list[bytes]:
        """Drop the entries whose lifetime is over, and return their keys.

        While more than `keep` are left, the next to expire goes too.
        """
        dropped = []
        while self._expiries and (self._expiries[0][0] <= now_s or len(self._entries) > keep):
            queued_s, key = heapq.heappop(self._expiries)
            if self._queued.get(key) != queued_s:
                continue
            entry = self._entries.get(key)
            if entry is not None and queued_s < entry.expires_s:
                self._queue(key, entry.expires_s)
                continue
            del self._queued[key]
            if entry is not None:
                del self._entries[key]
                dropped.append(key)
        return dropped

    def _queue(self, key: bytes, expires_s: float) -> None:
        self._queued[key] = expires_s
        heapq.heappush(self._expiries, (expires_s, key))
