"""A prompt cache: look up, commit, expire. It keeps lifetimes, and its owner keeps the rest."""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import compress, count, groupby
from typing import NamedTuple

from warmfront.cache.lookup import Plan, Query, Write, find_hit
from warmfront.cache.rules import Rules
from warmfront.prompt.model import Prompt


class Entry(NamedTuple):
    ttl_s: int
    used_s: float
    """When the last request that wrote or read it started."""
    visible_s: float
    """When its writer began to answer. No request that starts earlier can read it."""

    @property
    def expires_s(self) -> float:
        return self.used_s + self.ttl_s

    def is_live(self, now_s: float) -> bool:
        return self.visible_s <= now_s < self.used_s + self.ttl_s

    def over(self, old: "Entry | None", *, paid: bool = True) -> "Entry":
        """The result of writing this over `old`. A live lifetime grows only if `paid` for."""
        if old is None or self.used_s >= old.expires_s:
            return self
        ttl_s = max(old.ttl_s, self.ttl_s) if paid else old.ttl_s
        return Entry(ttl_s, max(old.used_s, self.used_s), min(old.visible_s, self.visible_s))


class PromptCache:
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
        return entry is not None and entry.is_live(now_s)

    def find(self, prompt: Prompt, keys: Sequence[bytes], rules: Rules, now_s: float) -> int | None:
        """The last block of the longest prefix that a request can read."""
        return find_hit(prompt, keys, lambda key: self.is_live(key, now_s), rules)

    def look_up(self, query: Query, now_s: float, known_tokens: int = 0) -> Plan:
        """What a request would read and write. It changes nothing."""
        return query.plan(self.find(query.prompt, query.keys, query.rules, now_s), known_tokens)

    def last_in(self, keys: Sequence[bytes]) -> int:
        """The place of the last key that has an entry, live or not. -1 if none has."""
        found = map(self._entries.__contains__, reversed(keys))
        return next(compress(count(len(keys) - 1, -1), found), -1)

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
        key, new = write.prefix.key, Entry(write.ttl_s, start_s, visible_s)
        self.put(key, new.over(self._entries.get(key), paid=paid))

    def commit(self, plan: Plan, start_s: float, visible_s: float) -> None:
        """Carry out a plan. Lifetimes run from the request's start."""
        if plan.hit:
            self.renew(plan.hit.key, start_s)
        for write in plan.writes:
            paid = plan.hit is None or write.prefix.block > plan.hit.block
            self.write(write, start_s, visible_s, paid=paid)
        if plan.covered:
            self._cover(plan.covered, Entry(plan.writes[-1].ttl_s, start_s, visible_s))

    def remove(self, key: bytes) -> None:
        self._entries.pop(key, None)
        self._queued.pop(key, None)
        # Left until they were due, the items of removed entries would pile up for a lifetime.
        if len(self._expiries) > 2 * len(self._queued):
            self._expiries = sorted((due_s, each) for each, due_s in self._queued.items())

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

    def _cover(self, keys: Sequence[bytes], new: Entry) -> None:
        """Write many keys. Neighbours mostly have equal entries, so each run is worked out once."""
        for old, run in groupby(keys, self._entries.get):
            entry = new.over(old)
            if entry.visible_s <= new.used_s and entry is not new:
                # Kept, the time when each turn became readable would make a run of each.
                entry = entry._replace(visible_s=-math.inf)
            if old is None or entry.expires_s < old.expires_s:
                for key in run:
                    self.put(key, entry)
            else:
                self._entries.update(dict.fromkeys(run, entry))

    def _queue(self, key: bytes, expires_s: float) -> None:
        self._queued[key] = expires_s
        heapq.heappush(self._expiries, (expires_s, key))
