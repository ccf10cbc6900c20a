"""Runs jobs on the engine, a forward pass at a time. It has no thread, and keeps no time itself.

Invariants:

- A running job has pages in reserve for its whole prompt and its next pass. Spares may use them
  until they are needed. On an exact engine a reply reserves as it goes, and when pages run out the
  newest is paused: its work becomes a spare, and a new job goes on with it later. On other engines
  that would change the reply, so it reserves all at the start.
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

from warmfront.apis.answer import Admitted, Failed, Finished, Stop
from warmfront.cache.lookup import Prefix
from warmfront.chat.base import Reply
from warmfront.engine.base import BadFeedError, Engine, Feed, OutOfMemoryError, State
from warmfront.monitor import Prefill
from warmfront.server.cuts import replies_equal_prefill
from warmfront.server.jobs import Job, OfSibling, PromptScored, Refused
from warmfront.server.scheduling.admission import Admission
from warmfront.server.scheduling.batching import Batcher
from warmfront.server.scheduling.choosing import choose_tokens
from warmfront.server.scheduling.drafts import Drafts
from warmfront.server.scheduling.fairness import Shares
from warmfront.server.scheduling.next_turns import NextTurns
from warmfront.server.scheduling.resuming import (
    Resumption,
    open_at,
    plan_resumption,
    resume_at,
    spare_points,
)
from warmfront.server.scheduling.tasks import Task
from warmfront.server.store.entries import Store
from warmfront.server.store.segments import pages_of
from warmfront.server.store.tiers import page_owners_after

logger = logging.getLogger(__name__)

_RESTORED_SEGMENTS_PER_PASS = 8
# Where a pass takes every core, a first token would otherwise queue for one on its way out.
_FLUSH_S = 0.0015
_COPY_POLL_S = 0.0002


class Scheduler:
    def __init__(
        self, engine: Engine, store: Store, clock: Callable[[], float], *, drafts: bool = True
    ) -> None:
        self._engine, self._info = engine, engine.info
        self._store, self._spares = store, store.spares
        self._clock = clock
        self.next_turns = NextTurns(engine, store.spares)
        self._drafts = Drafts(
            engine.info,
            enabled=drafts,
            size_bytes=0 if store.spares.strict else store.side_stores.notes_bytes,
        )
        self._batcher = Batcher(engine.info)
        self._shares = Shares(engine.info.costs, clock)
        self._waiting: list[Job] = []
        self._running: dict[Job, Task] = {}
        self._continued: dict[Reply, Job] = {}
        """By its reply, the job that goes on with each one that was paused, or is a sibling."""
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
        for reply in (job.reply, *job.siblings):
            self._cancel(self._continued.get(reply, job))

    def _cancel(self, job: Job) -> None:
        task = self._running.get(job)
        if task and not task.output_tokens and not task.restoring:
            self._spares.keep(job.scope, job.tokens, task.state)
        elif task:
            self._keep_reply(task)
        self._end(job)

    def fail_all(self) -> None:
        for job in [*self._waiting, *self._running]:
            self._fail(job)

    def step(self) -> float:
        """Admit whom it can, then run one pass. Returns the seconds to wait before the next."""
        for task in [task for task in self._running.values() if task.restoring]:
            self._guarded(task, self._restore)
        self._extend_reserves()
        if self._worth_admitting:
            self._worth_admitting = False
            self._admit()
        ready = [task for task in self._running.values() if not task.restoring]
        due = self._shares.due({task.job.workspace for task in ready})
        streaming = any(task.unfed for task in ready)
        ready = [task for task in ready if task.job.workspace in due]
        streams = [task for task in ready if task.unfed]
        batch = [(task, task.reply_feed(self._draft(task, len(streams)))) for task in streams]
        prefilling = [task for task in ready if not task.unfed]
        taken = sum(len(feed.tokens) for _, feed in batch)
        chosen = self._batcher.choose(prefilling, taken, streaming=streaming)
        batch += [(task, task.prompt_feed(size)) for task, size in chosen]
        if not batch:
            return _COPY_POLL_S if self._engine.host else 0.0
        self._run(batch)
        first_token = any(feed.want_logits and not feed.decoding for _, feed in batch)
        return _FLUSH_S if first_token and self._info.costs.takes_the_cpu else 0.0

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
        if hit and not job.said_tokens and (stored := self._store.find(hit.key)):
            self._store.read(stored, hit, now_s)
        longer = (one for one in job.candidates if hit is None or one.tokens > hit.tokens)
        self._running[job] = task = Task(
            job=job,
            engine=self._engine,
            hit=hit,
            evicted=any(self._store.was_lost(prefix.key, now_s) for prefix in longer),
            reused_tokens=start.reused_tokens,
            page_owners=page_owners_after(start.base, self._info),
            to_restore=deque(start.segments),
            restoring=bool(start.segments),
            announced=bool(job.said_tokens),
            reply_room=self._admission.first_room(job),
            to_write=deque(start.writes),
            to_keep=spare_points(job, start.reused_tokens, self._store, self._info),
            state=open_at(self._engine, start.source, start.length),
        )
        self._waiting.remove(job)
        self._promise(task)
        if task.tokens_left > self._info.costs.short_tokens and not task.announced:
            job.notify([Admitted(task.started(start.writes))])
        if task.restoring:
            self._restore(task)
            return
        if hit and hit.tokens <= task.state.length:
            source = start.passed.get(hit.tokens, task.state)
            self._store.bring_back(hit, job, source, task.page_owners)
        self._write_entries(task, start.passed)
        self._settle(task)

    def _promise(self, task: Task) -> None:
        """Tell the other jobs which prefixes this one is about to make readable."""
        keys = [write.prefix.key for write in task.to_write]
        keys = [key for key in keys if self._store.find(key) is None]
        if task.to_write:
            keys += [key for key in task.job.aliases if not self._store.has_seen(key)]
        if task.hit and task.restoring:
            keys.append(task.hit.key)
        self._promised -= Counter(task.promised)
        self._promised += Counter(keys)
        self._worth_admitting |= bool(task.promised) and keys != task.promised
        task.promised = keys

    def _restore(self, task: Task) -> None:
        host = self._engine.host
        # Copies from host memory take no time here. Reading files does.
        for _ in range(len(task.to_restore) if host else _RESTORED_SEGMENTS_PER_PASS):
            if not task.to_restore:
                break
            self._spares.make_room(pages_of(task.to_restore[0], self._info) + 1)
            restored = self._store.restore(task.to_restore[0], task.state)
            if restored is None:
                return
            if not restored:
                self._requeue(task)
                return
            task.to_restore.popleft()
        if task.hit and not task.to_restore and not (host and host.is_loading(task.state)):
            task.restoring = False
            self._store.bring_back(task.hit, task.job, task.state, task.page_owners)
            if (length := resume_at(task.job, task.hit.tokens)) < task.state.length:
                self._spares.make_room(1)
                whole, task.state = task.state, open_at(self._engine, task.state, length)
                self._engine.close(whole)
            self._promise(task)
            self._settle(task)

    def _extend_reserves(self) -> None:
        admission, contested = self._admission, self._shares.contested
        for task in [task for task in self._running.values() if task.unfed]:
            while task.job in self._running and not admission.extend_room(
                task, contested=contested
            ):
                newest = admission.next_to_pause()
                self._guarded(newest, self._pause)

    def _pause(self, task: Task) -> None:
        self._keep_reply(task)
        self._requeue(task)

    def _requeue(self, task: Task) -> None:
        """Give up a job's place and pages. It is the next to get them again."""
        job = task.job
        task.deliver()
        self._end(job)
        if task.reply_ids:
            job = job.continued(task.reply_ids)
        if job.said_tokens:
            self._continued[job.reply] = job
        self._waiting.insert(0, job)

    def _draft(self, task: Task, streams: int) -> list[int]:
        job = task.job
        task.drafter = task.drafter or self._drafts.begin(job, task.reply_ids[0])
        # A search for something to copy can wait until the next pass is under way.
        if task.drafter.copying or streams == 1 or not self._info.costs.overlaps:
            task.update_lookup()
        most = self._drafts.longest(streams, len(task.unfed))
        most = min(most, job.max_tokens - task.output_tokens - 1)
        draft = self._drafts.draft(job, task.drafter, most, streams)
        pages = 0 if task.state.recurrent else self._info.recurrent_pages
        return draft if draft and self._spares.make_room(pages) else []

    def _run(self, batch: list[tuple[Task, Feed]]) -> None:
        feeds = [feed for _, feed in batch]
        self._shares.charge((task.job.workspace, feed) for task, feed in batch)
        self._spares.make_room(sum(len(f.tokens) // self._info.page_tokens + 1 for f in feeds))
        began_s = time.perf_counter()
        try:
            rows = self._engine.run(feeds)
            passed_s = time.perf_counter()
            failed = choose_tokens(rows, batch, self._use_the_wait)
        except BadFeedError as error:
            job = next(task.job for task, feed in batch if feed.state is error.state)
            self._end(job)
            job.notify([Refused(str(error))])
            if others := [pair for pair in batch if pair[0].job is not job]:
                self._run(others)
            return
        except Exception as error:
            logger.exception("a forward pass failed")
            self._recover(batch, error)
            return
        if len(feeds) == 1 and feeds[0].decoding:
            ended_s = time.perf_counter() if self._info.costs.overlaps else passed_s
            self._drafts.time(batch[0][0].job, len(feeds[0].tokens), ended_s - began_s)
        for task, _ in batch:
            if failed and not {task, *task.siblings}.isdisjoint(failed):
                self._fail(task.job)
            else:
                self._guarded(task, self._settle)

    def _use_the_wait(self) -> None:
        """Work that a pass on a GPU hides. Streaming is last, as it takes the GIL from the rest."""
        if self._info.costs.overlaps:
            for task in self._running.values():
                task.update_lookup()
            for task in self._running.values():
                task.deliver()

    def _recover(self, batch: list[tuple[Task, Feed]], error: Exception) -> None:
        """If memory ran out, the largest feed is to blame, and the others can be computed again."""
        blamed = [task for task, _ in batch]
        if isinstance(error, OutOfMemoryError):
            blamed = [max(reversed(batch), key=lambda pair: len(pair[1].tokens))[0]]
        for task, _ in reversed(batch):
            changes = task.reply_ids and not replies_equal_prefill(self._info)
            if task in blamed or changes or task.taken:
                self._fail(task.job)
            else:
                self._requeue(task)

    def _settle(self, task: Task) -> None:
        """Store what is ready to store, and answer if the prompt is done."""
        job = task.job
        if task.to_write:
            self._write_entries(task, {})
        if reached := {point for point in task.to_keep if point <= task.state.length}:
            task.to_keep -= reached
            self._spares.keep(job.scope, job.tokens, task.state)
            self._worth_admitting = True
        if not task.taken:
            if job.max_tokens or task.to_write:
                return
            task.updates.append(Finished(Stop("max_tokens"), 0))
        urgent = task.finished or not task.announced or not self._info.costs.overlaps
        if not task.announced:
            task.announced = True
            scores = [] if job.scoring is None else [PromptScored(task.prompt_scores)]
            task.updates[:0] = task.started(task.written), *scores
        if task.siblings:
            self._branch(task)
        if task.finished:
            self._keep_reply(task)
            self._end(job)
        else:
            if task.draft:
                self._spares.make_room(1)  # A wrong draft copies the last page.
            task.end_pass()
        if urgent:
            task.deliver()

    def _branch(self, task: Task) -> None:
        """Start a prompt's further replies on its pages, or queue those that find no room."""
        siblings, task.siblings = task.siblings, []
        length, self._worth_admitting = task.state.length, True
        heading = 1 + (task.job.scoring is not None)
        start = Resumption(task.state, length, (), length, (), None, {})
        for number, sibling in enumerate(siblings, 1):
            # After the event that ends the prompt, and before any that ends the first reply.
            task.updates[heading:heading] = [OfSibling(number, each) for each in sibling.updates]
            if sibling.finished:
                continue
            job = sibling.job.continued(sibling.reply_ids)
            self._continued[job.reply] = job
            self._waiting.insert(0, job)
            if self._admission.has_room(job, start, contested=self._shares.contested):
                self._spares.make_room(1 + self._info.recurrent_pages)
                self._start(job, None, start, self._clock())

    def _keep_reply(self, task: Task) -> None:
        """Only where its keys and values are the very ones that the next turn would compute."""
        if replies_equal_prefill(self._info) and task.output_tokens > 1:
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
            if self._store.write(job, write, state, self._clock(), task.page_owners, paid=paid):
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
        self._continued.pop(job.reply, None)
        if task := self._running.pop(job, None):
            self._promised -= Counter(task.promised)
            if task.drafter:
                task.update_lookup()
                self._drafts.end(job, task.drafter)
            task.close()
        elif job in self._waiting:
            self._waiting.remove(job)
        else:
            return
        self._worth_admitting = True
