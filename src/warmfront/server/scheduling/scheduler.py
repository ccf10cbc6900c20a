"""Runs jobs on the engine, a forward pass at a time. It has no thread and no clock of its own.

Invariants:

- A job is admitted only with pages in reserve for its whole prompt and reply. So a running job
  never runs out, and none is ever preempted.
- A job waits while a running job is about to make a longer prefix readable. Running jobs wait for
  nobody, so this cannot deadlock; and if the writer goes, the first waiter is the next writer.
- Usage counts a write only once the store has taken it.
- A recurrent model resumes only at the very end of an entry or a draft. Its passes stop at every
  cut, so that it is at each entry's end when that is written.
"""

import logging
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from warmfront.apis.answer import Failed, Finished, Started, Stop, Update
from warmfront.cache.lookup import Prefix, Write, split_usage
from warmfront.engine.base import Engine, EngineInfo, Feed, Logits, OutOfPagesError, State
from warmfront.server.scheduling.batching import SHORT_TOKENS, Batcher, feed_size
from warmfront.server.scheduling.drafts import Drafts
from warmfront.server.scheduling.jobs import Job
from warmfront.server.store.disk import SEGMENT_TOKENS, Segment
from warmfront.server.store.entries import Store

logger = logging.getLogger(__name__)

_RESTORED_SEGMENTS_PER_PASS = 8


@dataclass(eq=False)
class _Task:
    """A running job."""

    job: Job
    info: EngineInfo
    state: State
    hit: Prefix | None
    evicted: bool
    to_restore: deque[Segment]
    to_write: deque[Write]
    written: list[Write] = field(default_factory=list)
    promised: list[bytes] = field(default_factory=list)
    """Keys that other jobs wait for."""
    next_token: int | None = None
    output_tokens: int = 0
    crowded_passes: int = 0

    @property
    def read_tokens(self) -> int:
        return self.hit.tokens if self.hit else 0

    @property
    def tokens_left(self) -> int:
        if self.job.max_tokens:
            return len(self.job.tokens.ids) - self.state.length
        return self.to_write[-1].prefix.tokens - self.state.length if self.to_write else 0

    def feed_size(self, budget: int) -> int:
        return feed_size(self.job.tokens, self.state.length, budget, self.info)


class Scheduler:
    def __init__(self, engine: Engine, store: Store, clock: Callable[[], float]) -> None:
        self.drafts = Drafts(engine, store)
        self._engine = engine
        self._store = store
        self._clock = clock
        self._batcher = Batcher(engine.info.chunk_tokens)
        self._max_running = engine.info.max_running
        self._waiting: list[Job] = []
        self._running: dict[Job, _Task] = {}
        self._promised: Counter[bytes] = Counter()
        self._worth_admitting = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        self._worth_admitting = True

    def cancel(self, job: Job) -> None:
        """Free a job's pages. The entries that it has written stay."""
        if job in self._running:
            self._release(self._running[job])
        elif job in self._waiting:
            self._waiting.remove(job)
            self._worth_admitting = True

    def fail_all(self) -> None:
        for job in [*self._waiting, *self._running]:
            self.cancel(job)
            job.notify([Failed()])

    def step(self) -> bool:
        """Admit whom it can, then run one pass. True if it ended a prompt with a first token."""
        for task in [task for task in self._running.values() if task.to_restore]:
            self._guarded(task, self._restore)
        if self._worth_admitting:
            self._worth_admitting = False
            self._admit()
        ready = [task for task in self._running.values() if not task.to_restore]
        batch = [
            (task, Feed(task.state, [task.next_token], decoding=True, want_logits=True))
            for task in ready
            if task.next_token is not None
        ]
        prefilling = [task for task in ready if task.next_token is None]
        for task, size in self._batcher.choose(prefilling, decoding=len(batch)):
            ids = task.job.tokens.ids[task.state.length :][:size].tolist()
            want_logits = size == task.tokens_left and task.job.max_tokens > 0
            batch.append((task, Feed(task.state, ids, decoding=False, want_logits=want_logits)))
        if batch:
            self._run(batch)
        return any(feed.want_logits and not feed.decoding for _, feed in batch)

    def idle(self) -> bool:
        """Do one short chore, while no job is running. True if there may be more."""
        self._store.expire(self._clock())
        try:
            return self.drafts.work() or self._store.save_some() or self._engine.tidy()
        except OutOfPagesError:
            return True

    def _admit(self) -> None:
        now_s = self._clock()
        self._store.expire(now_s)
        for job in list(self._waiting):
            if len(self._running) >= self._max_running:
                return
            hit = next((prefix for prefix in job.candidates if self._exists(prefix.key)), None)
            if (hit and hit.key in self._promised) or self._would_crowd_out_hits(job, hit):
                continue
            try:
                task = self._start(job, hit, now_s)
            except Exception:
                logger.exception("a request could not start")
                self._waiting.remove(job)
                job.notify([Failed()])
                continue
            if task is None:
                return  # Later jobs must not take the pages that this one is waiting for.
            self._waiting.remove(job)
            self._running[job] = task
            self._promise(task)
            self._guarded(task, self._restore if task.to_restore else self._settle)

    def _exists(self, key: bytes) -> bool:
        return key in self._promised or self._store.find(key) is not None

    def _would_crowd_out_hits(self, job: Job, hit: Prefix | None) -> bool:
        """Long prompts run one at a time anyway, so they may take only half the places."""
        if len(job.tokens.ids) - (hit.tokens if hit else 0) <= SHORT_TOKENS:
            return False
        long = sum(task.tokens_left > SHORT_TOKENS for task in self._running.values())
        return 2 * long >= self._max_running

    def _start(self, job: Job, hit: Prefix | None, now_s: float) -> _Task | None:
        while True:
            source, length, segments = self._starting_point(job, hit)
            if self._has_pages_for(job, length):
                break
            if not self.drafts.drop_oldest():
                return None
        state = self._open(source, length)
        if hit and (stored := self._store.find(hit.key)):
            self._store.read(stored, hit, now_s)
            self.drafts.drop(hit.key)
        longer = (one for one in job.candidates if hit is None or one.tokens > hit.tokens)
        evicted = any(self._store.was_lost(prefix.key, now_s) for prefix in longer)
        writes = sorted([*job.writes, *self._parting(job, length, hit)])
        return _Task(job, self._engine.info, state, hit, evicted, deque(segments), deque(writes))

    def _parting(self, job: Job, resumed_tokens: int, hit: Prefix | None) -> list[Write]:
        """An entry where this prompt parts from an earlier one, if it cannot resume there yet."""
        if not self._engine.info.recurrent_pages or not job.aliases:
            return []
        shared = next((one for one in job.candidates if self._store.has_seen(one.key)), None)
        if not shared or any(write.prefix == shared for write in job.writes):
            return []
        saving = shared.tokens - max(resumed_tokens, hit.tokens if hit else 0)
        return [Write(shared, job.rules.short_ttl_s)] if saving >= SHORT_TOKENS else []

    def _starting_point(
        self, job: Job, hit: Prefix | None
    ) -> tuple[State | None, int, Iterable[Segment]]:
        """The state to continue, how much of it to use, and what to add to that from disk."""
        stored = hit and self._store.find(hit.key)
        if not hit or not stored:
            return None, 0, ()
        recurrent = self._engine.info.recurrent_pages
        # A recurrent state cannot step back for the last token's logits.
        overshoots = recurrent and _resume_at(job, hit.tokens) < hit.tokens
        if stored.state is None or overshoots:
            shorter = (prefix for prefix in job.candidates if prefix.tokens < hit.tokens)
            source, length = self._store.nearest_in_memory(shorter) or (None, 0)
            if overshoots:
                return source, length, ()
            length -= length % SEGMENT_TOKENS
            return source, length, [s for s in stored.segments if s.lies_in(length, hit.tokens)]
        source, length = stored.state, hit.tokens
        if (draft := self.drafts.reusable(hit.key, job.tokens)) and draft[1] > length:
            passed = any(length < write.prefix.tokens < draft[1] for write in job.writes)
            if not recurrent or not (passed or _resume_at(job, draft[1]) < draft[1]):
                source, length = draft
        return source, _resume_at(job, length), ()

    def _has_pages_for(self, job: Job, shared_tokens: int) -> bool:
        reserved = sum(
            self._pages_at_most(task.job) - len(task.state.pages) for task in self._running.values()
        )
        needed = self._pages_at_most(job) - shared_tokens // self._engine.info.page_tokens
        return reserved + needed <= self._engine.free_pages

    def _pages_at_most(self, job: Job) -> int:
        return pages_at_most(len(job.tokens.ids), job.max_tokens, self._engine.info)

    def _open(self, source: State | None, length: int) -> State:
        if source is None or length == 0:
            return self._engine.open()
        start = self._engine.snapshot(source, length)
        try:
            return self._engine.open(start)
        finally:
            self._engine.close(start)

    def _promise(self, task: _Task) -> None:
        """Tell the other jobs which prefixes this one is about to make readable."""
        keys = [write.prefix.key for write in task.to_write]
        keys = [key for key in keys if self._store.find(key) is None]
        if task.to_write:
            keys += [key for key in task.job.aliases if not self._store.has_seen(key)]
        if task.hit and task.to_restore:
            keys.append(task.hit.key)
        self._promised -= Counter(task.promised)
        self._promised += Counter(keys)
        self._worth_admitting |= bool(task.promised) and keys != task.promised
        task.promised = keys

    def _restore(self, task: _Task) -> None:
        for _ in range(min(len(task.to_restore), _RESTORED_SEGMENTS_PER_PASS)):
            if not self._store.restore(task.to_restore.popleft(), task.state):
                self._release(task)
                self._waiting.insert(0, task.job)
                return
        if task.hit and not task.to_restore:
            self._store.bring_back(task.hit, task.job.tokens, task.state)
            if (length := _resume_at(task.job, task.hit.tokens)) < task.state.length:
                restored, task.state = task.state, self._open(task.state, length)
                self._engine.close(restored)
            self._promise(task)
            self._settle(task)

    def _run(self, batch: list[tuple[_Task, Feed]]) -> None:
        try:
            results = self._engine.run([feed for _, feed in batch])
        except Exception:
            logger.exception("a forward pass failed")
            for task, _ in batch:
                self._fail(task)
            return
        for (task, _), logits in zip(batch, results, strict=True):
            self._guarded(task, partial(self._settle, logits=logits))

    def _settle(self, task: _Task, logits: Logits | None = None) -> None:
        """Store what is ready to store, and answer if the prompt is done."""
        self._write_entries(task)
        job = task.job
        if logits is None and (job.max_tokens or task.to_write):
            return
        updates: list[Update] = []
        if task.next_token is None:
            usage = split_usage(task.read_tokens, task.written, len(job.tokens.ids), job.rules)
            updates.append(Started(usage, task.evicted))
        if logits is None:
            updates.append(Finished(Stop("max_tokens"), 0))
        else:
            task.output_tokens += 1
            task.next_token, events = job.reply.step(
                logits, last=task.output_tokens >= job.max_tokens
            )
            updates += [
                Finished(event, task.output_tokens) if isinstance(event, Stop) else event
                for event in events
            ]
        if updates and isinstance(updates[-1], Finished):
            self._release(task)
        if updates:
            job.notify(updates)

    def _write_entries(self, task: _Task) -> None:
        while task.to_write and task.to_write[0].prefix.tokens <= task.state.length:
            write = task.to_write.popleft()
            paid = write.prefix.tokens > task.read_tokens
            if self._store.write(task.job, write, task.state, self._clock(), paid=paid):
                task.written.append(write)
                if paid and task.hit:
                    self._store.share_last_page(task.hit, write.prefix)
            self._promise(task)

    def _guarded(self, task: _Task, action: Callable[[_Task], None]) -> None:
        try:
            action(task)
        except Exception:
            logger.exception("a request failed")
            self._fail(task)

    def _fail(self, task: _Task) -> None:
        self.cancel(task.job)
        task.job.notify([Failed()])

    def _release(self, task: _Task) -> None:
        del self._running[task.job]
        self._promised -= Counter(task.promised)
        self._worth_admitting = True
        self._engine.close(task.state)


def pages_at_most(prompt_tokens: int, max_tokens: int, info: EngineInfo) -> int:
    """A restore may run on to the end of its segment, and cutting it back copies a page."""
    tokens = prompt_tokens + max(max_tokens, SEGMENT_TOKENS)
    return tokens // info.page_tokens + 3 + info.recurrent_pages


def _resume_at(job: Job, reusable_tokens: int) -> int:
    """A reply needs the logits of the prompt's last token, so that one always runs."""
    return min(reusable_tokens, len(job.tokens.ids) - (job.max_tokens > 0))
