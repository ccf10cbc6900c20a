"""The reasons for which a job waits."""

from collections.abc import Collection

from warmfront.engine.base import Engine, EngineInfo
from warmfront.server.scheduling.batching import SHORT_TOKENS
from warmfront.server.scheduling.jobs import Job
from warmfront.server.scheduling.resuming import Resumption, resume_at, snapshot_point
from warmfront.server.scheduling.tasks import Task
from warmfront.server.store.disk import SEGMENT_TOKENS
from warmfront.server.store.entries import Store
from warmfront.server.store.spare import shared_tokens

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
        if spares.strict:
            return False
        short = job.computed_tokens - read_tokens < SHORT_TOKENS
        for task in self._own(job):
            if task.output_tokens or task.job.scope != job.scope:
                continue
            known = max(read_tokens, task.reused_tokens)
            if short and task.state.length <= known:
                continue
            most = min(resume_at(job, job.computed_tokens), task.job.computed_tokens)
            shared = shared_tokens(task.job.tokens, job.tokens, most, self._info)
            shared = snapshot_point(shared, self._info)
            if shared > task.state.length and shared - known >= SHORT_TOKENS:
                task.to_keep.add(shared)
                return True
            if shared > known and not self._info.recurrent_pages and not task.to_restore:
                spares.keep(job.scope, task.job.tokens, task.state)
        return False

    def would_crowd_out_hits(self, job: Job, start: Resumption) -> bool:
        """Long prompts run one at a time anyway, so they may take only half the places."""
        if job.computed_tokens - start.reused_tokens <= SHORT_TOKENS:
            return False
        long = [task.job.workspace for task in self._running if task.tokens_left > SHORT_TOKENS]
        return job.workspace in long and 2 * len(long) >= self._info.max_running

    def pages_left_after(self, job: Job, start: Resumption) -> int:
        """What would be left if all grew to their full length, and every spare had gone."""
        shared = (
            start.source.pages[: start.length // self._info.page_tokens] if start.source else []
        )
        held = set(shared).union(*(task.state.pages for task in self._running))
        reserved = self._pages_at_most(job) - len(shared)
        reserved += sum(self._pages_at_most(t.job) - len(t.state.pages) for t in self._running)
        entries = self._store.pages_in_memory
        return self._total_pages - len(entries) - len(held.difference(entries)) - reserved

    def shuts_others_out(self, job: Job, pages_left: int) -> bool:
        places_left = self._info.max_running - len(self._running) - 1
        too_few = places_left * _KEPT_BACK < self._info.max_running
        return bool(self._own(job)) and (too_few or pages_left * _KEPT_BACK < self._total_pages)

    def _own(self, job: Job) -> list[Task]:
        return [task for task in self._running if task.job.workspace == job.workspace]

    def _pages_at_most(self, job: Job) -> int:
        return pages_at_most(len(job.tokens.ids), job.max_tokens, self._info)


def pages_at_most(prompt_tokens: int, max_tokens: int, info: EngineInfo) -> int:
    """A restore may run on to the end of its segment, and cutting it back copies a page."""
    tokens = prompt_tokens + max(max_tokens, SEGMENT_TOKENS)
    return tokens // info.page_tokens + 3 + info.recurrent_pages
