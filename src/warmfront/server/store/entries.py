"""The server's cache entries, and which of them get room.

A lifetime is a promise. A live entry may move down the tiers: from the engine's pages to host
memory, if those are on a GPU, and then to disk. It is dropped only if its files are damaged, or if
its workspace holds more than a fair share of a full tier that another workspace needs. When there
is no room by those means, the new write is declined.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

from cachetools import LRUCache

from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.prompt_cache import Entry, PromptCache
from warmfront.engine.base import Engine, State
from warmfront.server.jobs import Job
from warmfront.server.side_stores import SideStores
from warmfront.server.store.disk import Disk
from warmfront.server.store.quota import Quota, Units
from warmfront.server.store.segments import Segment
from warmfront.server.store.spare import Spares
from warmfront.server.store.tiers import DiskTier, HostTier, MemoryTier, PageOwners, Stored

# The scheduler makes readers wait for a writer, so an entry is visible as soon as it exists.
_ALWAYS = -math.inf


class Store:
    """Only the scheduler's thread may change it. `listing` is safe from any."""

    def __init__(
        self,
        engine: Engine,
        memory_bytes: int,
        disk: Disk | None = None,
        side_stores: SideStores = SideStores(),  # noqa: B008 (it is immutable)
    ) -> None:
        self.side_stores = side_stores
        self.spares = Spares(engine, side_stores)
        self._lifetimes = PromptCache()
        self._lost: LRUCache[bytes, float] = LRUCache(max(side_stores.notes_bytes // 300, 1))
        """When each entry that was dropped or declined would have expired."""
        # The least recently used comes first.
        self._stored: dict[bytes, Stored] = {}
        self._aliases: dict[bytes, Stored] = {}
        self._engine = engine
        self._recurrent = bool(engine.info.recurrent_pages)
        self._memory = MemoryTier(engine, memory_bytes, self.spares)
        self._host = HostTier(engine.host, engine.info) if engine.host else None
        self._disk = DiskTier(engine, disk, self._lifetimes, self._host) if disk else None

    @property
    def memory(self) -> Quota:
        return self._memory.quota

    @property
    def host(self) -> Quota | None:
        return self._host.quota if self._host else None

    @property
    def disk(self) -> Quota | None:
        return self._disk.disk.quota if self._disk else None

    @property
    def pages_in_memory(self) -> Collection[int]:
        return self._memory.pages

    def listing(self) -> list[tuple[Stored, Entry]]:
        pairs = ((stored, self._lifetimes.get(key)) for key, stored in self._stored.copy().items())
        return [(stored, entry) for stored, entry in pairs if entry]

    def find(self, key: bytes) -> Stored | None:
        """The entry that holds a prefix. Call `expire` first."""
        return self._stored.get(key) or (None if self._recurrent else self._aliases.get(key))

    def has_seen(self, key: bytes) -> bool:
        """Whether an entry starts with a prefix, even if it cannot be cut back to it."""
        return key in self._stored or key in self._aliases

    def was_lost(self, key: bytes, now_s: float) -> bool:
        """Whether the entry would be live, had it not been dropped or declined."""
        return now_s < self._lost.get(key, -math.inf)

    def recover(self, now_s: float) -> None:
        """Take over the live entries that an earlier run left on disk."""
        if self._disk is None:
            return
        kept = []
        for record in self._disk.disk.recover():
            length = record.segments[-1].stop
            stored = Stored(record.key, record.aliases, record.workspace, length, None, record.day)
            if now_s < record.entry.expires_s and self._disk.hold(stored, record.segments):
                self._lifetimes.put(record.key, record.entry)
                kept.append((record, stored))
        for _, stored in reversed(kept):
            self._touch(stored)
        self._disk.disk.sweep(record for record, _ in kept)

    def expire(self, now_s: float) -> None:
        for key in self._lifetimes.expire(now_s):
            if stored := self._stored.get(key):
                self._remove(stored)

    def read(self, stored: Stored, prefix: Prefix, now_s: float) -> None:
        """Count a read and renew the entry. Reading only its start, by an alias, renews nothing."""
        stored.reads += 1
        if stored.key == prefix.key:
            self._lifetimes.renew(stored.key, now_s)
            self._touch(stored)
            self._save_later(stored)

    def write(
        self,
        job: Job,
        write: Write,
        state: State,
        now_s: float,
        page_owners: PageOwners,
        *,
        paid: bool,
    ) -> bool:
        """Keep the start of a job's state as an entry. False if there is no room for it."""
        prefix = write.prefix
        self.expire(now_s)
        self._lifetimes.write(write, now_s, _ALWAYS, paid=paid)
        stored = self._stored.get(prefix.key)
        if stored is None:
            tokens, aliases = job.tokens.up_to(prefix), tuple(job.aliases[: prefix.block])
            stored = Stored(
                prefix.key, aliases, job.workspace, prefix.tokens, tokens, job.day, job.cache_key
            )
            snapshot = self._engine.snapshot(state, prefix.tokens)
            try:
                # A marker inside the prefix that was read comes too late for a recurrent state.
                whole = snapshot.recurrent or not self._recurrent
                if not whole or not self._place(stored, snapshot, page_owners):
                    self._mark_lost(stored)
                    return False
            finally:
                self._engine.close(snapshot)
        for key in (stored.key, *stored.aliases):
            self._lost.pop(key, None)
        self._touch(stored)
        self._save_later(stored)
        return True

    def restore(self, segment: Segment, state: State) -> bool | None:
        """Append a segment to a state. None if it is still being read, so ask again.

        False if it has gone or is unsound. Every entry that needs it then loses it.
        """
        reading = self._disk and self._disk.is_reading_for(state)
        if self._host and segment.name in self._host.copies and not reading:
            assert self._engine.host is not None
            self._engine.host.reload(state, self._host.copies[segment.name])
            return True
        restored = self._disk.restore(segment, state) if self._disk else False
        if restored is False:
            for stored in [each for each in self._stored.values() if segment in each.segments]:
                self._leave_disk(stored)
        return restored

    def bring_back(self, prefix: Prefix, job: Job, state: State, page_owners: PageOwners) -> None:
        """Keep an entry that was just restored in memory too, if others can make way."""
        stored = self._stored.get(prefix.key)
        if stored is not None and stored.state is None:
            stored.tokens, stored.cache_key = job.tokens.up_to(prefix), job.cache_key
            if self._make_room(self._memory.units_of(state, stored.length, page_owners)):
                self._memory.hold(stored, state, page_owners)

    def share_last_page(self, prefix: Prefix, longer: Prefix) -> None:
        """Move an entry onto the pages of one that continues it.

        Its reader copied its partial last page. Without this a conversation wastes a page a turn.
        A recurrent entry stays, as it would lose its recurrent state.
        """
        stored, source = self._stored.get(prefix.key), self._stored.get(longer.key)
        if stored and stored.state and source and source.state and not self._recurrent:
            self._memory.hold(stored, source.state, source.page_owners)

    def nearest_in_memory(self, prefixes: Iterable[Prefix]) -> tuple[Stored, int] | None:
        for prefix in prefixes:
            if (stored := self.find(prefix.key)) and stored.state:
                return stored, prefix.tokens
        return None

    def save_some(self) -> bool:
        """Write a piece of a file in the background. True if there was one to write."""
        return self._disk is not None and self._disk.save_some()

    def close(self) -> None:
        """Finish writing to disk, and free the memory."""
        if self._disk:
            self._disk.close()
        for stored in self._stored.values():
            self._memory.release(stored)
        self.spares.clear()

    def _place(self, stored: Stored, state: State, page_owners: PageOwners) -> bool:
        """Find a new entry a tier. Another workspace's entries go only as the last resort."""
        units = self._memory.units_of(state, stored.length, page_owners)
        if not self._make_room(units):
            if self._copy_down(stored, state):
                return True
            in_memory = [other for other in self._stored.values() if other.state]
            if not _claim(self.memory, units, stored, in_memory, self._leave_memory):
                return self._claim_host(stored, state) or self._claim_disk(stored, state)
        self._memory.hold(stored, state, page_owners)
        return True

    def _claim_host(self, stored: Stored, state: State) -> bool:
        if self._host is None:
            return False
        in_host = [other for other in self._stored.values() if other.host_segments]
        units = self._host.units_of(stored)
        if claimed := _claim(self._host.quota, units, stored, in_host, self._leave_host):
            self._host.hold(stored, state)
        return claimed

    def _claim_disk(self, stored: Stored, state: State) -> bool:
        if self._disk is None:
            return False
        disk = self._disk.disk
        units = disk.units_of(self._disk.segments_of(stored))
        on_disk = [other for other in self._stored.values() if other.segments]
        claimed = _claim(disk.quota, units, stored, on_disk, self._leave_disk)
        return claimed and self._disk.save_now(stored, state)

    def _make_room(self, units: Units) -> bool:
        """Move the least recently used entries down until some pages fit in memory."""
        if self.memory.fits(units):
            return True
        if not (self._host or self._disk) or sum(units.values()) > self.memory.capacity_bytes:
            return False
        for stored in self._stored.values():
            if stored.state and self._copy_down(stored, stored.state):
                self._memory.release(stored)
                if self.memory.fits(units):
                    return True
        return False

    def _copy_down(self, stored: Stored, state: State) -> bool:
        """Make sure that the entry is in the first lower tier that has room."""
        if stored.host_segments:
            return True
        if self._host and self._make_host_room(self._host, self._host.units_of(stored)):
            self._host.hold(stored, state)
            return True
        return self._disk is not None and self._disk.save_now(stored, state)

    def _make_host_room(self, host: HostTier, units: Units) -> bool:
        """Give up the copies of the least recently used entries that have another home."""
        if sum(units.values()) > host.quota.capacity_bytes:
            return False
        for stored in self._stored.values():
            if host.quota.fits(units):
                break
            if stored.host_segments and (
                stored.state or (self._disk and self._disk.save_now(stored, None))
            ):
                host.release(stored)
        return host.quota.fits(units)

    def _leave_memory(self, stored: Stored) -> None:
        # `_make_room` has moved down all that it could, so this entry has no other home.
        self._mark_lost(stored)
        self._remove(stored)

    def _leave_host(self, stored: Stored) -> None:
        assert self._host is not None
        if stored.state or (self._disk and self._disk.save_now(stored, None)):
            self._host.release(stored)
        else:
            self._leave_memory(stored)

    def _leave_disk(self, stored: Stored) -> None:
        assert self._disk is not None
        self._disk.release(stored)
        if stored.state is None and not stored.host_segments:
            self._leave_memory(stored)

    def _mark_lost(self, stored: Stored) -> None:
        entry = self._lifetimes.get(stored.key)
        assert entry is not None
        for key in (stored.key, *stored.aliases):
            self._lost[key] = entry.expires_s
        self._lifetimes.remove(stored.key)

    def _remove(self, stored: Stored) -> None:
        del self._stored[stored.key]
        for alias in stored.aliases:
            if self._aliases.get(alias) is stored:
                del self._aliases[alias]
        self._memory.release(stored)
        for tier in (self._host, self._disk):
            if tier:
                tier.release(stored)

    def _touch(self, stored: Stored) -> None:
        self._stored.pop(stored.key, None)
        self._stored[stored.key] = stored
        # The entry that expires last is the one to answer for a shared start.
        expires_s = self._expiry_of(stored)
        for alias in stored.aliases:
            if self._expiry_of(self._aliases.get(alias, stored)) <= expires_s:
                self._aliases[alias] = stored

    def _expiry_of(self, stored: Stored) -> float:
        entry = self._lifetimes.get(stored.key)
        return entry.expires_s if entry else -math.inf

    def _save_later(self, stored: Stored) -> None:
        if self._disk:
            self._disk.save_later(stored)


def _claim(
    tier: Quota,
    units: Units,
    claimant: Stored,
    holders: Sequence[Stored],
    evict: Callable[[Stored], None],
) -> bool:
    """Evict from workspaces that are over their fair share of a tier, until some units fit."""
    for holder in holders:
        if tier.fits(units):
            break
        if tier.must_yield(holder.workspace, claimant.workspace, units):
            evict(holder)
    return tier.fits(units)
