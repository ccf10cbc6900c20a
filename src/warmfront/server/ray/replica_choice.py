"""Which replica runs a request. It does no I/O and reads no clock.

A request goes to the replica that holds its longest prefix, under the very keys that the cache
uses, which are rooted in the workspace. It goes elsewhere, at the price of a prefill, when:

- many requests are running on that one prefix, and another replica has room;
- the holder is far busier than another replica, whatever it runs;
- so many conversations have grown from the prefix that they would fill one replica's memory.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from cachetools import FIFOCache

from warmfront.cache.lookup import Prefix
from warmfront.cache.prompt_cache import Entry

HOT_REQUESTS = 4
"""This many running on one prefix, and this many more than elsewhere, spread it."""
LOAD_FACTOR = 1.5
LOAD_SLACK = 8
"""No replica is given more than `LOAD_FACTOR` times the lowest load, plus this."""
BRANCHES_PER_COPY = 32
MAX_KEYS = 250_000


class CachedPrefix(NamedTuple):
    """A prefix that a replica holds, or will hold once a request has run."""

    key: bytes
    ttl_s: int


@dataclass(eq=False)
class JobRoute:
    """What a request reads and writes."""

    reads: Sequence[Prefix]
    """Longest first."""
    writes: Sequence[CachedPrefix] = ()
    known_tokens: int = 0
    """Set by `choose`: the longest prefix sent to any replica, even one that is gone."""
    finished: bool = False
    """Set by the sender, from any thread, once the request no longer loads its replica."""


@dataclass(slots=True)
class _PrefixCopies:
    ttl_s: int
    entries: dict[str, Entry] = field(default_factory=dict)
    """By replica, the one used last at the end."""
    branches: int = 0

    def holders(self, now_s: float) -> list[str]:
        return [replica for replica, entry in self.entries.items() if entry.is_live(now_s)]


class _RunningRequest(NamedTuple):
    replica: str
    ttls_s: dict[bytes, int]
    """By the key of each prefix that it reads or writes."""


class ReplicaChooser:
    def __init__(self, max_keys: int = MAX_KEYS) -> None:
        self._copies: FIFOCache[bytes, _PrefixCopies] = FIFOCache(max_keys)
        self._requests: dict[JobRoute, _RunningRequest] = {}
        self._last_turn: dict[str, int] = {}
        self._turns = count(1)

    def learn(self, replica: str, prefixes: Iterable[tuple[bytes, int]], now_s: float) -> None:
        """Note that a replica holds these keys, each for its lifetime from now."""
        for key, ttl_s in prefixes:
            # Setting a key again makes it the last to be dropped.
            copies = self._copies[key] = self._copies.get(key) or _PrefixCopies(ttl_s)
            copies.ttl_s = max(copies.ttl_s, ttl_s)
            copies.entries = {each: copies.entries[each] for each in copies.holders(now_s)}
            copies.entries.pop(replica, None)
            copies.entries[replica] = Entry(copies.ttl_s, now_s, now_s)

    def holders(self, key: bytes, now_s: float) -> list[str]:
        """The replicas that were sent a prefix within its lifetime, the latest last."""
        copies = self._copies.get(key)
        return copies.holders(now_s) if copies else []

    def choose(self, route: JobRoute, replicas: Sequence[str], now_s: float) -> str:
        """Choose one of the live replicas. Choosing again takes back the earlier choice."""
        self._requests.pop(route, None)
        running = self._running(replicas)
        longest: dict[str, Prefix] = {}
        for prefix in route.reads:
            for holder in self.holders(prefix.key, now_s):
                longest.setdefault(holder, prefix)
        route.known_tokens = max((prefix.tokens for prefix in longest.values()), default=0)
        lowest = min(map(len, running.values()))

        def rank(replica: str) -> tuple[int, int, int]:
            prefix = longest.get(replica)
            tokens = prefix.tokens if prefix and not self._is_crowded(prefix, route, now_s) else 0
            return -tokens, len(running[replica]), self._last_turn.get(replica, 0)

        fit = (each for each in replicas if _has_room(running[each], longest.get(each), lowest))
        chosen = min(fit, key=rank)
        self._send(route, chosen, longest.get(chosen), now_s)
        return chosen

    def _running(self, replicas: Sequence[str]) -> dict[str, list[_RunningRequest]]:
        running: dict[str, list[_RunningRequest]] = {replica: [] for replica in replicas}
        for route, request in list(self._requests.items()):
            if route.finished:
                del self._requests[route]
            elif request.replica in running:
                running[request.replica].append(request)
        return running

    def _is_crowded(self, prefix: Prefix, route: JobRoute, now_s: float) -> bool:
        copies = self._copies[prefix.key]
        enough = BRANCHES_PER_COPY * len(copies.holders(now_s))
        return _extends(route, prefix) and copies.branches >= enough

    def _send(self, route: JobRoute, replica: str, read: Prefix | None, now_s: float) -> None:
        ttls_s = dict(route.writes)
        if read:
            copies = self._copies[read.key]
            copies.branches += _extends(route, read)
            ttls_s.setdefault(read.key, copies.ttl_s)
        if read is None or self._copies[read.key].branches > 1:
            # New conversations take turns, so that idle replicas fill evenly.
            self._last_turn[replica] = next(self._turns)
        self._requests[route] = _RunningRequest(replica, ttls_s)
        self.learn(replica, ttls_s.items(), now_s)


def _extends(route: JobRoute, prefix: Prefix) -> bool:
    return bool(route.writes) and route.writes[-1].key != prefix.key


def _has_room(requests: list[_RunningRequest], prefix: Prefix | None, lowest: int) -> bool:
    if len(requests) >= LOAD_FACTOR * lowest + LOAD_SLACK:
        return False
    sharing = sum(prefix.key in request.ttls_s for request in requests) if prefix else 0
    return min(sharing, len(requests) - lowest) < HOT_REQUESTS
