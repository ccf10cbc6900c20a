"""Where an entry's keys and values lie: in the engine's pages, in host memory or on disk."""

import logging
from collections import Counter, defaultdict
from collections.abc import Generator, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from itertools import repeat
from weakref import WeakKeyDictionary

from warmfront.cache.prompt_cache import PromptCache
from warmfront.engine.base import Engine, EngineInfo, HostCopy, HostMemory, State
from warmfront.server.jobs import Tokens
from warmfront.server.store.disk import Disk, Record
from warmfront.server.store.quota import Quota, Units
from warmfront.server.store.segments import Segment, segments_of, units_of
from warmfront.server.store.spare import Spare, Spares

logger = logging.getLogger(__name__)

_POLL_S = 0.0005

PageOwners = Mapping[int, Hashable]
"""For each page, the job that would have computed it had there been no spares.

A page is charged once for each owner. Were it charged once in all, a spare that two entries grew
from would let more entries fit, and so change usage.
"""


@dataclass(eq=False)
class Stored:
    key: bytes
    aliases: tuple[bytes, ...]
    workspace: str
    length: int
    tokens: Tokens | None
    """None for an entry that a restart found on disk and that has not been read since."""
    day: date | None
    cache_key: str = ""
    """Like `tokens`, unknown after a restart until it is read."""
    page_owners: PageOwners = field(default_factory=dict)
    listed: Spare | None = None
    segments: tuple[Segment, ...] = ()
    """The room reserved for it on disk, written or not."""
    host_segments: tuple[Segment, ...] = ()
    reads: int = 0

    @property
    def copied_segments(self) -> tuple[Segment, ...]:
        """What brings it back into the engine's pages."""
        return self.host_segments or self.segments

    @property
    def state(self) -> State | None:
        """Its snapshot, while it is in memory."""
        return listed.state if (listed := self.listed) else None


def page_owners_after(base: tuple[Stored, int] | None, info: EngineInfo) -> PageOwners:
    """The page owners for a job that shares the whole pages among an entry's first tokens."""
    page_owners: dict[int, Hashable] = defaultdict(repeat(object()).__next__)
    if base and (state := base[0].state):
        shared = state.pages[: base[1] // info.page_tokens]
        page_owners.update((page, base[0].page_owners[page]) for page in shared)
    return page_owners


def _segments_of(stored: Stored, info: EngineInfo) -> tuple[Segment, ...]:
    if stored.copied_segments:
        return stored.copied_segments
    assert stored.tokens is not None, "only an entry that is on disk lacks its tokens"
    return segments_of(stored.workspace, stored.tokens, info)


class MemoryTier:
    """Snapshots, within a budget of bytes."""

    def __init__(self, engine: Engine, capacity_bytes: int, spares: Spares) -> None:
        self.quota = Quota(capacity_bytes)
        self.pages: Counter[int] = Counter()
        self._engine = engine
        self._spares = spares

    def units_of(self, state: State, length: int, page_owners: PageOwners) -> Units:
        info = self._engine.info
        pages = state.pages[: -(-length // info.page_tokens)] + state.recurrent
        return {(page_owners[page], page): info.page_bytes for page in pages}

    def hold(self, stored: Stored, source: State, page_owners: PageOwners) -> None:
        """Keep the entry in the first pages of `source`, in place of any that it has."""
        assert stored.tokens is not None
        snapshot = self._engine.snapshot(source, stored.length)
        self.quota.hold(stored.workspace, self.units_of(snapshot, stored.length, page_owners))
        self.pages.update(snapshot.pages + snapshot.recurrent)
        if replaced := self._let_go(stored):
            self._spares.drop(replaced)
        stored.page_owners = page_owners
        scope = stored.workspace, stored.cache_key
        stored.listed = self._spares.list_entry(scope, stored.tokens, snapshot)

    def release(self, stored: Stored) -> None:
        """Its snapshot becomes a spare."""
        if listed := self._let_go(stored):
            self._spares.inherit(listed)

    def _let_go(self, stored: Stored) -> Spare | None:
        listed, stored.listed = stored.listed, None
        if listed:
            state = listed.state
            self.quota.release(
                stored.workspace, self.units_of(state, state.length, stored.page_owners)
            )
            for page in state.pages + state.recurrent:
                self.pages[page] -= 1
                if not self.pages[page]:
                    self.pages.pop(page)
        return listed


class HostTier:
    """Copies in main memory, of entries that found no room on the GPU."""

    def __init__(self, host: HostMemory, info: EngineInfo) -> None:
        self.quota = Quota(host.capacity_bytes)
        self.copies: dict[Hashable, HostCopy] = {}
        """By the name of their segment."""
        self._host, self._info = host, info

    def units_of(self, stored: Stored) -> Units:
        return units_of(_segments_of(stored, self._info), self._info)

    def hold(self, stored: Stored, source: State) -> None:
        segments = _segments_of(stored, self._info)
        self.copies |= {
            name: self._host.offload(source, start, stop)
            for name, start, stop in segments
            if name not in self.copies
        }
        stored.host_segments = segments
        self.quota.hold(stored.workspace, self.units_of(stored))

    def release(self, stored: Stored) -> None:
        if stored.host_segments:
            for name in self.quota.release(stored.workspace, self.units_of(stored)):
                del self.copies[name]
            stored.host_segments = ()


class DiskTier:
    """Copies of entries in files.

    They are written a piece at a time, so that requests can run in between. Beside a GPU, whose
    passes leave the CPU free, threads read and write them by way of host memory.
    """

    def __init__(
        self, engine: Engine, disk: Disk, lifetimes: PromptCache, host: HostTier | None
    ) -> None:
        self.disk = disk
        self._engine = engine
        self._lifetimes = lifetimes
        self._in_host = host.copies if host else {}
        self._unsaved: dict[Stored, None] = {}
        self._writing: tuple[Stored, Generator[bool, None, None]] | None = None
        self._failing = False
        self._threads = ThreadPoolExecutor(4, "warmfront-disk")
        self._reading: WeakKeyDictionary[State, Future[HostCopy | None]] = WeakKeyDictionary()

    def segments_of(self, stored: Stored) -> tuple[Segment, ...]:
        return _segments_of(stored, self._engine.info)

    def restore(self, segment: Segment, state: State) -> bool | None:
        """Append a segment to a state. False if its file is unsound, and None to be asked again."""
        engine, tokens = self._engine, segment.stop - segment.start
        if host := engine.host:
            if state not in self._reading:
                self._reading[state] = self._threads.submit(self._stage, segment, host)
            if not self._reading[state].done():
                return None
            if copy := self._reading.pop(state).result():
                host.reload(state, copy)
            return copy is not None
        if (data := self.disk.read_segment(segment)) is None:
            return False
        engine.restore(state, data, tokens) if tokens else engine.restore_recurrent(state, data)
        return True

    def is_reading_for(self, state: State) -> bool:
        return state in self._reading

    def close(self) -> None:
        while self.save_some():
            pass
        self._threads.shutdown()

    def hold(self, stored: Stored, segments: tuple[Segment, ...]) -> bool:
        """Count an entry's segments against the budget, if they fit."""
        units = self.disk.units_of(segments)
        if not self.disk.quota.fits(units):
            return False
        self.disk.quota.hold(stored.workspace, units)
        stored.segments = segments
        return True

    def save_later(self, stored: Stored) -> bool:
        """Queue a new entry, or a new lifetime, for writing. False if the tier has no room."""
        if not stored.segments and not self.hold(stored, self.segments_of(stored)):
            return False
        self._unsaved[stored] = None
        return True

    def save_now(self, stored: Stored, source: State | None) -> bool:
        """Make sure that the entry is whole on disk."""
        if not stored.segments:
            self.save_later(stored)
        while stored in self._unsaved:
            self._write_some(stored, source)
        return bool(stored.segments)

    def save_some(self) -> bool:
        """Write one piece of the queue. True if there was one."""
        stored = next(iter(self._unsaved), None)
        if stored is not None:
            self._write_some(stored, stored.state)
        return stored is not None

    def release(self, stored: Stored) -> None:
        self._unsaved.pop(stored, None)
        if self._writing and self._writing[0] is stored:
            with suppress(OSError):  # Closing the file flushes it.
                self._writing[1].close()
            self._writing = None
        if stored.segments:
            self.disk.release(stored.key, stored.workspace, stored.segments)
            stored.segments = ()

    def _write_some(self, stored: Stored, source: State | None) -> None:
        """Write a piece of the segment that is under way, or begin the entry's next file."""
        if self._writing is None:
            missing = next((one for one in stored.segments if not self.disk.has(one)), None)
            if missing is None:
                self._write_record(stored)
                return
            self._writing = stored, self._pieces(missing, source)
        owner, pieces = self._writing
        try:
            if not next(pieces, False):
                self._writing, self._failing = None, False
        except OSError as error:
            self._warn(error)
            self.release(owner)

    def _pieces(self, segment: Segment, source: State | None) -> Generator[bool, None, None]:
        engine, (name, start, stop) = self._engine, segment
        if copy := self._in_host.get(name):
            return self._in_background(segment, copy)
        assert source is not None, "an entry leaves memory only once it is whole on disk"
        if engine.host:
            return self._in_background(segment, engine.host.offload(source, start, stop))
        if segment.is_recurrent:
            return self.disk.write_segment(segment, engine.export_recurrent(source))
        return self.disk.write_segment(segment, engine.export(source, start, stop))

    def _in_background(self, segment: Segment, copy: HostCopy) -> Generator[bool, None, None]:
        write = self._threads.submit(lambda: list(self.disk.write_segment(segment, copy.read())))
        try:
            while not wait([write], _POLL_S).done:
                yield True
        finally:
            write.result()

    def _stage(self, segment: Segment, host: HostMemory) -> HostCopy | None:
        data = self.disk.read_segment(segment)
        return None if data is None else host.stage(data, segment.stop - segment.start)

    def _write_record(self, stored: Stored) -> None:
        del self._unsaved[stored]
        try:
            self.disk.write_record(self._record_of(stored))
        except OSError as error:
            self._warn(error)  # Without its record an entry only misses a restart.

    def _warn(self, error: OSError) -> None:
        if not self._failing:
            logger.warning("the disk tier cannot be written: %s", error.strerror)
        self._failing = True

    def _record_of(self, stored: Stored) -> Record:
        entry = self._lifetimes.get(stored.key)
        assert entry is not None
        return Record(
            stored.key,
            stored.aliases,
            stored.workspace,
            stored.segments,
            entry.ttl_s,
            entry.used_s,
            stored.day,
        )
