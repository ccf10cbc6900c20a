"""An engine whose pages hold token ids, and a driver for the scheduler on top of it."""

import time
import zlib
from hashlib import sha256
from types import SimpleNamespace
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from warmfront.apis.answer import BlockStart, BlockStop, Delta, Failed, Finished, Started, Stop
from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.rules import Rules
from warmfront.engine.base import CPU_COSTS, CPU_LIBRARY_COSTS, GPU_COSTS, EngineInfo, Repeatability
from warmfront.engine.choice import Choice, Chosen
from warmfront.engine.pages import PagePool
from warmfront.engine.sampling import ArrayRows
from warmfront.server.jobs import Job, Tokens
from warmfront.server.scheduling.scheduler import Scheduler
from warmfront.server.side_stores import SideStores
from warmfront.server.store.disk import Disk
from warmfront.server.store.entries import Store

PAGE_TOKENS = 32
PAGE_BYTES = 100_000
EXACT, EXACT_PREFILL, CLOSE, SAME_CUTS = Repeatability
ON_GPU = GPU_COSTS._replace(overlaps=True)


def next_token(ids):
    """It depends on every token so far, so any wrong or stale page changes the answer."""
    return zlib.crc32(np.array(ids, np.int32).tobytes()) % 50_000


def cold_answer(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(next_token(ids))
    return ids[len(ids) - count :]


def prefilled(passes):
    return sum(len(feed.tokens) for feeds in passes for feed in feeds if not feed.decoding)


class TokenRows(ArrayRows):
    """Each row holds nothing but the token to choose."""

    def choose(self, rows, choices):
        return lambda: [Chosen(int(self.array()[row, 0])) for row in rows]


class FakeHost:
    """A copy back lands only after it has been asked about twice."""

    def __init__(self, engine, pages):
        self.capacity_bytes = pages * PAGE_BYTES
        self.engine, self.loading = engine, WeakKeyDictionary()

    def offload(self, state, start, stop):
        engine = self.engine
        data = engine.export(state, start, stop) if start < stop else engine.export_recurrent(state)
        return self.stage(data, stop - start)

    def stage(self, data, tokens):
        return SimpleNamespace(read=lambda: data, tokens=tokens)

    def reload(self, state, copy):
        if copy.tokens:
            self.engine.restore(state, copy.read(), copy.tokens)
        else:
            self.engine.restore_recurrent(state, copy.read())
        self.loading[state] = 2

    def is_loading(self, state):
        self.loading[state] = max(self.loading.get(state, 0) - 1, 0)
        return self.loading[state] > 0


class FakeEngine:
    rows = TokenRows

    def __init__(
        self,
        total_pages,
        fingerprint="fake",
        repeatability=None,
        recurrent_pages=0,
        costs=None,
        host_pages=None,
    ):
        repeatability = repeatability or (SAME_CUTS if recurrent_pages else CLOSE)
        self.host = None if host_pages is None else FakeHost(self, host_pages)
        self.info = EngineInfo(
            fingerprint=fingerprint,
            page_tokens=PAGE_TOKENS,
            page_bytes=PAGE_BYTES,
            chunk_tokens=512,
            max_running=8,
            repeatability=repeatability,
            costs=costs or (CPU_COSTS if repeatability is EXACT else CPU_LIBRARY_COSTS),
            recurrent_pages=recurrent_pages,
        )
        self.memory = np.full((total_pages, PAGE_TOKENS), -1, np.int32)
        self.pool = PagePool(total_pages, PAGE_TOKENS, self._copy_page)
        self.total_pages = total_pages
        self.open, self.close = self.pool.open, self.pool.close
        self.running = WeakSet()
        self.passes = []
        self.fail_next = False

    @property
    def free_pages(self):
        return self.pool.free_pages

    @property
    def prefilled(self):
        return prefilled(self.passes)

    def run(self, feeds):
        assert sum(len(feed.tokens) for feed in feeds) <= self.info.chunk_tokens
        assert not (self.host and any(self.host.loading.get(feed.state) for feed in feeds))
        if error := self.fail_next:
            self.fail_next = False
            raise RuntimeError("injected") if error is True else error
        self.passes.append(feeds)
        for feed in feeds:
            if self.info.recurrent_pages and feed.state.length and feed.state not in self.running:
                assert self.export_recurrent(feed.state) == self._summary(feed.state)
            self._append(feed.state, feed.tokens)
            self.running.add(feed.state)
        rows = [
            self.logits(self._ids(feed.state)[: feed.state.length - back])
            for feed in feeds
            for back in reversed(range(feed.logit_rows))
        ]
        return self.rows(np.array(rows, np.float32))

    @staticmethod
    def cold_answer(ids, answer):
        return cold_answer(ids, len(answer))

    def logits(self, ids):
        return [next_token(ids)]

    def export(self, state, start, stop):
        return self._ids(state)[start:stop].tobytes()

    def restore(self, state, data, tokens):
        self._append(state, np.frombuffer(data, np.int32, tokens))

    def snapshot(self, state, length):
        unkept = self.info.recurrent_pages and length == state.length and not state.recurrent
        if unkept and state in self.running:
            self.restore_recurrent(state, self._summary(state))
        return self.pool.snapshot(state, length)

    def export_recurrent(self, state):
        return self.memory[state.recurrent[0], :1].tobytes()

    def restore_recurrent(self, state, data):
        self.pool.add_recurrent(state, self.info.recurrent_pages)
        self.memory[state.recurrent] = np.frombuffer(data, np.int32)

    def _summary(self, state):
        """The recurrent state. A state may run only from the one that belongs to its tokens."""
        return np.int32(next_token(self._ids(state))).tobytes()

    def tidy(self):
        return False

    def _ids(self, state):
        return self.memory[state.pages].ravel()[: state.length]

    def _append(self, state, tokens):
        positions = np.arange(state.length, state.length + len(tokens))
        self.pool.extend([(state, len(tokens))])
        pages = np.array(state.pages)[positions // PAGE_TOKENS]
        self.memory[pages, positions % PAGE_TOKENS] = tokens

    def _copy_page(self, source, target):
        self.memory[target] = self.memory[source]


class EchoReply:
    def forced(self):
        return []

    def choice(self):
        return Choice()

    def take(self, token, *, last):
        events = [BlockStart("text"), Delta(str(token)), BlockStop()]
        return token, [*events, Stop("max_tokens")] if last else events


class Call:
    """A prompt of blocks, each a (name, tokens) pair. A name that ends in * or ** is marked."""

    def __init__(self, *blocks, workspace="acme", max_tokens=2, tail=3):
        ids, prefixes, writes = [], [], []
        for index, (name, count) in enumerate(blocks):
            ids += [zlib.crc32(f"{name.rstrip('*')}{i}".encode()) % 50_000 for i in range(count)]
            key = sha256(repr((workspace, index, ids)).encode()).digest()
            prefixes.append(Prefix(index, key, len(ids)))
            if name.endswith("*"):
                writes.append(Write(prefixes[-1], 3600 if name.endswith("**") else 300))
        self.ids = ids + [7] * tail
        self.updates = []
        self.cold_answer = FakeEngine.cold_answer
        self.job = Job(
            workspace=workspace,
            tokens=Tokens(np.int32(self.ids), np.int32([one.tokens for one in prefixes])),
            candidates=prefixes[: writes[-1].prefix.block + 1][::-1] if writes else [],
            writes=writes,
            rules=Rules(),
            likely_ends=[one.tokens for one in prefixes],
            reply=EchoReply(),
            max_tokens=max_tokens,
            notify=self.updates.extend,
        )

    @property
    def started(self):
        return next((one for one in self.updates if isinstance(one, Started)), None)

    @property
    def split(self):
        return self.started.usage.read_tokens, self.started.usage.written_tokens

    @property
    def finished(self):
        return bool(self.updates) and isinstance(self.updates[-1], Finished)

    @property
    def failed(self):
        return bool(self.updates) and isinstance(self.updates[-1], Failed)

    @property
    def is_right(self):
        answer = [int(one.text) for one in self.updates if isinstance(one, Delta)]
        is_whole = self.finished and len(answer) == self.job.max_tokens
        return is_whole and answer == self.cold_answer(self.ids, answer)


class Rig:
    """A scheduler, stepped by hand, with sizes in pages."""

    def __init__(
        self,
        memory=1000,
        working=400,
        disk=0,
        folder=None,
        now_s=0.0,
        strict=False,
        model=FakeEngine,
        **engine,
    ):
        self.now_s = now_s
        self.engine = model(memory + working, **engine)
        page_bytes = self.engine.info.page_bytes
        self.disk = folder and Disk(folder, disk * page_bytes, self.engine.info)
        self.store = Store(self.engine, memory * page_bytes, self.disk, SideStores(strict=strict))
        self.store.recover(now_s)
        self.scheduler = Scheduler(self.engine, self.store, lambda: self.now_s)

    @property
    def used_pages(self):
        """Those that remain when the spares have gone."""
        self.store.spares.clear()
        return self.engine.total_pages - self.engine.free_pages

    def submit(self, *blocks, **options):
        call = Call(*blocks, **options)
        call.cold_answer = self.engine.cold_answer
        self.scheduler.submit(call.job)
        return call

    def finish(self):
        for _ in range(100_000):
            if not self.scheduler.busy:
                return
            pause_s = self.scheduler.step()
            if self.engine.host and self.disk:  # Its threads need time.
                time.sleep(pause_s)
        raise AssertionError("the scheduler is stuck")

    def ask(self, *blocks, **options):
        call = self.submit(*blocks, **options)
        self.finish()
        assert call.is_right
        return call

    def rest(self):
        while self.scheduler.idle():
            pass

    def kill(self):
        self.disk.close()
