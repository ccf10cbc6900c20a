"""The reasons for which a job waits, and the pages that running jobs have in reserve."""

from collections import Counter
from collections.abc import Collection

from warmfront.engine.base import Engine, EngineInfo
from warmfront.server.cuts import replies_equal_prefill, shared_tokens, snapshot_point
from warmfront.server.jobs import Job
from warmfront.server.scheduling.ngram_drafter import MAX_DRAFT_TOKENS
from warmfront.server.scheduling.resuming import LEAST_SAVING_TOKENS, Resumption, resume_at
from warmfront.server.scheduling.tasks import Task
from warmfront.server.store.entries import Store
from warmfront.server.store.segments import SEGMENT_TOKENS

# One part in so many of the places and the pages is kept for workspaces that run nothing yet.
_KEPT_BACK = 16


class Admission:
    def __init__(self, engine: Engine, store: Store, running: Collection[Task]) -> None:
        """`running` is a view that stays up to date."""
        self._info = engine.info
        self._total_pages = engine.total_pages
        self._store = store
        self._running = running

    def follows_another(self, job: Job, read_tokens: int) -> bool:
        """Whether a running job is about to compute much of this one. It will keep that part."""
        spares = self._store.spares
        if spares.strict or job.scoring is not None:
            return False
        short = job.computed_tokens - read_tokens < LEAST_SAVING_TOKENS
        for task in self._own(job):
            if task.output_tokens or task.job.scope != job.scope:
                continue
            known = max(read_tokens, task.reused_tokens)
            if short and task.state.length <= known:
                continue
            most = min(resume_at(job, job.computed_tokens), task.job.computed_tokens)
            shared = shared_tokens(task.job.tokens, job.tokens, most, self._info)
            shared = snapshot_point(shared, self._info)
            if shared > task.state.length and shared - known >= LEAST_SAVING_TOKENS:
                task.to_keep.add(shared)
                return True
            if shared > known and not self._info.recurrent_pages and not task.restoring:
                spares.keep(job.scope, task.job.tokens, task.state)
        return False

    def would_crowd_out_hits(self, job: Job, start: Resumption) -> bool:
        """Long prompts run one at a time anyway, so they may take only half the places."""
        short_tokens = self._info.costs.short_tokens
        if job.computed_tokens - start.reused_tokens <= short_tokens:
            return False
        long = [task.job.workspace for task in self._running if task.tokens_left > short_tokens]
        return job.workspace in long and 2 * len(long) >= self._info.max_running

    def first_room(self, job: Job) -> int:
        """For how many tokens of its reply a job reserves pages as it starts.

        For all, unless a reply can be paused and computed again without any change.
        """
        can_pause = replies_equal_prefill(self._info)
        return min(job.max_tokens, SEGMENT_TOKENS) if can_pause else job.max_tokens

    def extend_room(self, task: Task, *, contested: bool) -> bool:
        """Make sure that a reply has pages for its next pass, if there are any."""
        if task.reply_room >= min(task.output_tokens + MAX_DRAFT_TOKENS + 1, task.job.max_tokens):
            return True
        room = min(task.reply_room + SEGMENT_TOKENS, task.job.max_tokens)
        pages = self._pages_at_most(task.job, room) - self._pages_at_most(task.job, task.reply_room)
        kept_back = contested and len(self._own(task.job)) > 1
        if self._pages_left([]) - pages < kept_back * self._total_pages / _KEPT_BACK:
            return False
        task.reply_room = room
        return True

    def next_to_pause(self) -> Task:
        """The newest reply of the workspace that has most."""
        replying = [task for task in self._running if task.reply_ids]
        held = Counter(task.job.workspace for task in replying)
        return max(reversed(replying), key=lambda task: held[task.job.workspace])

    def pages_left_after(self, job: Job, start: Resumption) -> int:
        """What would be left if all used up their reserve, and every spare had gone."""
        shared = (
            start.source.pages[: start.length // self._info.page_tokens] if start.source else []
        )
        needed = self._pages_at_most(job, self.first_room(job)) - len(shared)
        return self._pages_left(shared) - needed

    def has_room(self, job: Job, start: Resumption, *, contested: bool) -> bool:
        pages_left = self.pages_left_after(job, start)
        fits = pages_left >= 0 and len(self._running) < self._info.max_running
        return fits and not (contested and self.shuts_others_out(job, pages_left))

    def shuts_others_out(self, job: Job, pages_left: int) -> bool:
        places_left = self._info.max_running - len(self._running) - 1
        too_few = places_left * _KEPT_BACK < self._info.max_running
        return bool(self._own(job)) and (too_few or pages_left * _KEPT_BACK < self._total_pages)

    def _pages_left(self, also_held: Collection[int]) -> int:
        held = set(also_held).union(*(task.state.pages for task in self._running))
        reserved = sum(
            self._pages_at_most(task.job, task.reply_room) - len(task.state.pages)
            for task in self._running
        )
        entries = self._store.pages_in_memory
        return self._total_pages - len(entries) - len(held.difference(entries)) - reserved

    def _own(self, job: Job) -> list[Task]:
        return [task for task in self._running if task.job.workspace == job.workspace]

    def _pages_at_most(self, job: Job, reply_tokens: int) -> int:
        return pages_at_most(len(job.tokens.ids), reply_tokens, self._info)


def pages_at_most(prompt_tokens: int, max_tokens: int, info: EngineInfo) -> int:
    """A restore may run on to the end of its segment, and cutting it back copies a page."""
    tokens = prompt_tokens + max(max_tokens, SEGMENT_TOKENS)
    return tokens // info.page_tokens + 3 + info.recurrent_pages
