"""Runs jobs on the engine, a forward pass at a time. It has no thread, and keeps no time itself.

Invariants:

- A job is admitted only with pages in reserve for its whole prompt and reply. So a running job
  never runs out, and none is ever preempted. Spares may use those pages until they are needed.
- A job waits while a running job is about to compute a longer part of its prompt. Running jobs wait
  for nobody, so this cannot deadlock; and if the writer goes, the first waiter is the next writer.
- Usage counts a write only once the store has taken it.
- A recurrent model resumes only at the very end of an entry or a spare. Its passes stop wherever
  one is to be kept.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial

from warmfront.apis.answer import Admitted, Failed, Finished, Stop, Update
from warmfront.cache.lookup import Prefix
from warmfront.engine.base import Engine, Feed, Logits, State
from warmfront.monitor import Prefill
from warmfront.server.scheduling.admission import Admission
from warmfront.server.scheduling.batching import SHORT_TOKENS, Batcher
from warmfront.server.scheduling.drafts import Drafts
from warmfront.server.scheduling.fairness import DECODED_ROW_TOKENS, Shares
from warmfront.server.scheduling.jobs import Job
from warmfront.server.scheduling.lookup import MAX_DRAFT_TOKENS
from warmfront.server.scheduling.next_turns import NextTurns
from warmfront.server.scheduling.resuming import (
    Resumption,
    open_at,
    plan_resumption,
    resume_at,
    spare_points,
)
from warmfront.server.scheduling.tasks import Task
from warmfront.server.store.disk import SEGMENT_TOKENS
from warmfront.server.store.entries import Store
from warmfront.server.store.tiers import payers_after

logger = logging.getLogger(__name__)

_RESTORED_SEGMENTS_PER_PASS = 8


class Scheduler:
    def __init__(
        self, engine: Engine, store: Store, clock: Callable[[], float], *, drafts: bool = True
    ) -> None:
        self._engine, self._info = engine, engine.info
        self._store, self._spares = store, store.spares
        self._clock = clock
        self.next_turns = NextTurns(engine, store.spares)
        self._drafts = Drafts(engine.info, enabled=drafts, remember=not store.spares.strict)
        self._batcher = Batcher(engine.info.chunk_tokens)
        self._shares = Shares(clock)
        self._waiting: list[Job] = []
        self._running: dict[Job, Task] = {}
        self._admission = Admission(engine, store, self._running.values())
        self._promised: Counter[bytes] = Counter()
        self._worth_admitting = False

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def prefills(self) -> dict[Job, Prefill]:
        """Any thread may look."""
        return {
            job: Prefill(job.workspace, task.state.length, job.computed_tokens)
            for job, task in self._running.copy().items()
            if task.tokens_left > 0
        }

    def submit(self, job: Job) -> None:
        self._shares.note(job.workspace)
        self._waiting.append(job)
        self._worth_admitting = True

    def cancel(self, job: Job) -> None:
        """End a job. The entries that it has written stay, and its work becomes a spare."""
        task = self._running.get(job)
        if task and not task.output_tokens and not task.to_restore:
            self._spares.keep(job.scope, job.tokens, task.state)
        elif task:
            self._keep_reply(task)
        self._end(job)

    def fail_all(self) -> None:
        for job in [*self._waiting, *self._running]:
            self._fail(job)

    def step(self) -> bool:
        """Admit whom it can, then run one pass. True if it ended a prompt with a first token."""
        for task in [task for task in self._running.values() if task.to_restore]:
            self._guarded(task, self._restore)
        if self._worth_admitting:
            self._worth_admitting = False
            self._admit()
        ready = [task for task in self._running.values() if not task.to_restore]
        due = self._shares.due({task.job.workspace for task in ready})
        streaming = any(task.unfed for task in ready)
        ready = [task for task in ready if task.job.workspace in due]
        streams = [task for task in ready if task.unfed]
        batch = [(task, task.reply_feed(self._draft(task, len(streams)))) for task in streams]
        prefilling = [task for task in ready if not task.unfed]
        taken = sum(len(feed.tokens) for _, feed in batch)
        chosen = self._batcher.choose(prefilling, taken, streaming=streaming)
        batch += [(task, task.prompt_feed(size)) for task, size in chosen]
        if batch:
            self._run(batch)
        return any(feed.want_logits and not feed.decoding for _, feed in batch)

    def idle(self) -> bool:
        """Do one short chore, while no job is running. True if there may be more."""
        self._store.expire(self._clock())
        return self.next_turns.work() or self._store.save_some() or self._engine.tidy()

    def _admit(self) -> None:
        now_s = self._clock()
        self._store.expire(now_s)
        full: set[str] = set()
        for job in self._shares.in_turn(self._waiting, self._running):
            if len(self._running) >= self._info.max_running:
                return
            hit = next((prefix for prefix in job.candidates if self._exists(prefix.key)), None)
            if job.workspace in full or (hit and hit.key in self._promised):
                continue
            try:
                if self._admission.follows_another(job, hit.tokens if hit else 0):
                    continue
                # For the copy of a partial page, and now, as the spare to resume from must stay.
                self._spares.make_room(1)
                start = plan_resumption(job, hit, self._store, self._info)
                if self._admission.would_crowd_out_hits(job, start):
                    continue
                if (pages_left := self._admission.pages_left_after(job, start)) < 0:
                    return  # Later jobs must not take the pages that this one is waiting for.
                if self._shares.contested and self._admission.shuts_others_out(job, pages_left):
                    full.add(job.workspace)
                    continue
                self._start(job, hit, start, now_s)
            except Exception:
                logger.exception("a request could not start")
                self._fail(job)

    def _exists(self, key: bytes) -> bool:
        return key in self._promised or self._store.find(key) is not None

    def _start(self, job: Job, hit: Prefix | None, start: Resumption, now_s: float) -> None:
        if hit and (stored := self._store.find(hit.key)):
            self._store.read(stored, hit, now_s)
        longer = (one for one in job.candidates if hit is None or one.tokens > hit.tokens)
        self._running[job] = task = Task(
            job=job,
            engine=self._engine,
            hit=hit,
            evicted=any(self._store.was_lost(prefix.key, now_s) for prefix in longer),
            reused_tokens=start.reused_tokens,
            payers=payers_after(start.base, self._info),
            to_restore=deque(start.segments),
            to_write=deque(start.writes),
            to_keep=spare_points(job, start.reused_tokens, self._store, self._info),
            state=open_at(self._engine, start.source, start.length),
        )
        self._waiting.remove(job)
        self._promise(task)
        if task.tokens_left > SHORT_TOKENS:
            job.notify([Admitted(task.started(start.writes))])
        if task.to_restore:
            self._restore(task)
            return
        if hit and hit.tokens <= task.state.length:
            source = start.passed.get(hit.tokens, task.state)
            self._store.bring_back(hit, job, source, task.payers)
        self._write_entries(task, start.passed)
        self._settle(task)

    def _promise(self, task: Task) -> None:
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

    def _restore(self, task: Task) -> None:
        for _ in range(min(len(task.to_restore), _RESTORED_SEGMENTS_PER_PASS)):
            segment = task.to_restore.popleft()
            pages = self._info.recurrent_pages * segment.is_recurrent
            self._spares.make_room(pages or SEGMENT_TOKENS // self._info.page_tokens + 1)
            if not self._store.restore(segment, task.state):
                self._end(task.job)
                self._waiting.insert(0, task.job)
                return
        if task.hit and not task.to_restore:
            self._store.bring_back(task.hit, task.job, task.state, task.payers)
            if (length := resume_at(task.job, task.hit.tokens)) < task.state.length:
                restored, task.state = task.state, open_at(self._engine, task.state, length)
                self._engine.close(restored)
            self._promise(task)
            self._settle(task)

    def _draft(self, task: Task, streams: int) -> list[int]:
        task.lookup = task.lookup or self._drafts.begin(task.job, task.unfed[0])
        share = min(SHORT_TOKENS, self._info.chunk_tokens // 4) // streams - len(task.unfed)
        most = min(MAX_DRAFT_TOKENS, share, task.job.max_tokens - task.output_tokens - 1)
        draft = self._drafts.draft(task.job, task.lookup, most, streams)
        pages = 0 if task.state.recurrent else self._info.recurrent_pages
        return draft if draft and self._spares.make_room(pages) else []

    def _run(self, batch: list[tuple[Task, Feed]]) -> None:
        feeds, work = [feed for _, feed in batch], Counter[str]()
        for task, feed in batch:
            work[task.job.workspace] += len(feed.tokens) * (feed.decoding * DECODED_ROW_TOKENS or 1)
        self._shares.charge(work)
        self._spares.make_room(sum(len(f.tokens) // self._info.page_tokens + 1 for f in feeds))
        began_s = time.perf_counter()
        try:
            results = self._engine.run(feeds)
        except Exception:
            logger.exception("a forward pass failed")
            for task, _ in batch:
                self._fail(task.job)
            return
        if len(feeds) == 1 and feeds[0].decoding:
            self._drafts.time(batch[0][0].job, len(feeds[0].tokens), time.perf_counter() - began_s)
        for (task, _), logits in zip(batch, results, strict=True):
            self._guarded(task, partial(self._settle, logits=logits))

    def _settle(self, task: Task, logits: Logits | None = None) -> None:
        """Store what is ready to store, and answer if the prompt is done."""
        job = task.job
        self._write_entries(task, {})
        if reached := {point for point in task.to_keep if point <= task.state.length}:
            task.to_keep -= reached
            self._spares.keep(job.scope, job.tokens, task.state)
            self._worth_admitting = True
        if logits is None and (job.max_tokens or task.to_write):
            return
        updates: list[Update] = []
        if not task.output_tokens:
            updates.append(task.started(task.written))
        self._spares.make_room(bool(task.draft))  # A wrong draft copies the last page.
        updates += [Finished(Stop("max_tokens"), 0)] if logits is None else task.answer(logits)
        if updates and isinstance(updates[-1], Finished):
            self._keep_reply(task)
            self._end(job)
        if updates:
            job.notify(updates)

    def _keep_reply(self, task: Task) -> None:
        """Only where its keys and values are the very ones that the next turn would compute."""
        if self._info.invariant and task.output_tokens > 1:
            self._spares.keep(task.job.scope, task.fed_tokens(), task.state)

    def _write_entries(self, task: Task, passed: Mapping[int, State]) -> None:
        job = task.job
        while task.to_write and task.to_write[0].prefix.tokens <= task.state.length:
            write = task.to_write.popleft()
            state = passed.get(write.prefix.tokens, task.state)
            if self._info.recurrent_pages and write.prefix.tokens == state.length:
                self._spares.make_room(0 if state.recurrent else self._info.recurrent_pages)
                task.to_keep.add(state.length)  # In case that there is no room for the entry.
            paid = write.prefix.tokens > task.read_tokens
            if self._store.write(job, write, state, self._clock(), task.payers, paid=paid):
                task.written.append(write)
                if paid and task.hit:
                    self._store.share_last_page(task.hit, write.prefix)
            self._promise(task)

    def _guarded(self, task: Task, action: Callable[[Task], None]) -> None:
        try:
            action(task)
        except Exception:
            logger.exception("a request failed")
            self._fail(task.job)

    def _fail(self, job: Job) -> None:
        self._end(job)
        job.notify([Failed()])

    def _end(self, job: Job) -> None:
        if task := self._running.pop(job, None):
            self._promised -= Counter(task.promised)
            if task.lookup:
                self._drafts.end(job, task.lookup)
            task.close()
        elif job in self._waiting:
            self._waiting.remove(job)
        else:
            return
        self._worth_admitting = True
