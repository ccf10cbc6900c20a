"""A running job, and how its reply grows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from warmfront.apis.answer import Finished, Started, Stop
from warmfront.cache.lookup import Prefix, Write, split_usage
from warmfront.engine.base import Engine, Feed, State
from warmfront.engine.choice import Chosen
from warmfront.server.cuts import cuts_matter, feed_size
from warmfront.server.jobs import Job, JobEvent, Scored, Tokens
from warmfront.server.scheduling.ngram_drafter import NgramDrafter
from warmfront.server.store.segments import Segment
from warmfront.server.store.tiers import PageOwners

# Each has a row of logits.
_SCORED_TOKENS_A_PASS = 128


@dataclass(eq=False, kw_only=True)
class Task:
    job: Job
    engine: Engine
    state: State
    hit: Prefix | None
    evicted: bool
    reused_tokens: int
    page_owners: PageOwners
    to_restore: deque[Segment]
    to_write: deque[Write]
    to_keep: set[int]
    """The lengths at which its state is to become a spare."""
    reply_room: int
    """For how many tokens of its reply it has pages in reserve."""
    restoring: bool = False
    announced: bool = False
    """Whether the client has been told that the prompt is done."""
    updates: list[JobEvent] = field(default_factory=list)
    """Those that the client has yet to be given."""
    written: list[Write] = field(default_factory=list)
    promised: list[bytes] = field(default_factory=list)
    """Keys that other jobs wait for."""
    crowded_passes: int = 0
    reply_ids: list[int] = field(default_factory=list)
    unfed: list[int] = field(default_factory=list)
    """Tokens of the reply that its state lacks: the last, or more after a wrong draft."""
    prompt_scores: list[Chosen] = field(default_factory=list)
    siblings: list["Task"] = field(default_factory=list)
    """Those that chose their first token from its row. They have no state of their own yet."""
    drafter: NgramDrafter | None = None
    draft: list[int] = field(default_factory=list)
    taken: int = 0
    """How many tokens the last pass has added to the reply."""
    before_draft: State | None = None
    """A recurrent state cannot be cut back, so a wrong draft returns to this snapshot."""

    @property
    def read_tokens(self) -> int:
        return self.hit.tokens if self.hit else 0

    @property
    def output_tokens(self) -> int:
        return len(self.reply_ids)

    @property
    def tokens_left(self) -> int:
        return self.job.computed_tokens - self.state.length

    @property
    def finished(self) -> bool:
        return bool(self.updates) and isinstance(self.updates[-1], Finished)

    def fed_tokens(self) -> Tokens:
        """The prompt and the reply, but for its last token, which has only been chosen."""
        tokens, reply = self.job.tokens, np.array(self.reply_ids[:-1], np.int32)
        return tokens._replace(ids=np.concatenate([tokens.ids, reply]))

    def started(self, written: Sequence[Write]) -> Started:
        usage = split_usage(self.read_tokens, written, len(self.job.tokens.ids), self.job.rules)
        return Started(usage, self.evicted, self.reused_tokens)

    def feed_size(self, budget: int) -> int:
        at, info = self.state.length, self.engine.info
        if info.recurrent_pages:
            stops = [*self.to_keep, *(write.prefix.tokens for write in self.to_write)]
            budget = min([budget, *(stop - at for stop in stops if stop > at)])
        if self.job.scoring is not None and not cuts_matter(info):
            budget = min(budget, _SCORED_TOKENS_A_PASS)
        stop = at + feed_size(self.job.tokens, at, budget, info)
        for placed in self.job.images:
            if placed.image.is_one_feed and placed.start < stop < placed.stop:
                stop = placed.stop
        return stop - at

    def prompt_feed(self, size: int) -> Feed:
        ids = self.job.tokens.ids[self.state.length :][:size].tolist()
        want_logits = size == self.tokens_left and self.job.max_tokens > 0
        every_row = self.job.scoring is not None
        return Feed(self.state, ids, False, want_logits, every_row, self.job.images)

    def reply_feed(self, draft: list[int]) -> Feed:
        if draft and self.engine.info.recurrent_pages:
            self.before_draft = self.engine.snapshot(self.state, self.state.length)
        self.draft = draft
        return Feed(
            self.state, self.unfed + draft, decoding=True, want_logits=True, images=self.job.images
        )

    def take(self, chosen: Chosen) -> bool:
        """Add a token to the reply. True if the draft had guessed it, so the next row counts."""
        job, reply_ids = self.job, self.reply_ids
        token, events = job.reply.take(chosen.token, last=len(reply_ids) + 1 >= job.max_tokens)
        reply_ids.append(token)
        self.taken += 1
        if chosen.logprob is not None and token == chosen.token:
            self.updates.append(Scored(chosen))
        if events and isinstance(stop := events[-1], Stop):
            self.updates += cast(list[JobEvent], events[:-1])
            self.updates.append(Finished(stop, job.said_tokens + len(reply_ids)))
            return False
        self.updates += cast(list[JobEvent], events)
        return self.taken <= len(self.draft) and token == self.draft[self.taken - 1]

    def sibling(self, number: int) -> "Task":
        job = self.job.sibling(number)
        return replace(self, job=job, reply_ids=[], updates=[], siblings=[], taken=0)

    def end_pass(self) -> None:
        """Take the draft's wrong tokens back out of the state."""
        wrong_tokens, chosen = len(self.draft) + 1 - self.taken, self.reply_ids[-self.taken :]
        self.unfed = self.unfed + chosen if wrong_tokens and self.before_draft else chosen[-1:]
        self.taken = 0
        if wrong_tokens:
            self.before_draft = self.before_draft or self.engine.snapshot(
                self.state, self.state.length - wrong_tokens
            )
            wrong, self.state = self.state, self.engine.open(self.before_draft)
            self.engine.close(wrong)
        self._forget_snapshot()

    def update_lookup(self) -> None:
        if self.drafter:
            for token in self.reply_ids[self.drafter.reply_tokens :]:
                self.drafter.add(token)

    def deliver(self) -> None:
        if self.updates:
            updates, self.updates = self.updates, []
            self.job.notify(updates)

    def close(self) -> None:
        self._forget_snapshot()
        self.engine.close(self.state)

    def _forget_snapshot(self) -> None:
        if self.before_draft:
            self.engine.close(self.before_draft)
            self.before_draft = None
