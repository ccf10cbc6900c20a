"""A running job, and how its reply grows."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from warmfront.apis.answer import Finished, Started, Stop, Update
from warmfront.cache.lookup import Prefix, Write, split_usage
from warmfront.engine.base import Engine, Feed, Logits, State
from warmfront.server.scheduling.batching import feed_size
from warmfront.server.scheduling.jobs import Job, Tokens
from warmfront.server.scheduling.lookup import Lookup
from warmfront.server.store.disk import Segment
from warmfront.server.store.tiers import Payers


@dataclass(eq=False, kw_only=True)
class Task:
    job: Job
    engine: Engine
    state: State
    hit: Prefix | None
    evicted: bool
    reused_tokens: int
    payers: Payers
    to_restore: deque[Segment]
    to_write: deque[Write]
    to_keep: set[int]
    """The lengths at which its state is to become a spare."""
    written: list[Write] = field(default_factory=list)
    promised: list[bytes] = field(default_factory=list)
    """Keys that other jobs wait for."""
    crowded_passes: int = 0
    reply_ids: list[int] = field(default_factory=list)
    unfed: list[int] = field(default_factory=list)
    """Tokens of the reply that its state lacks: the last, or more after a wrong draft."""
    lookup: Lookup | None = None
    draft: list[int] = field(default_factory=list)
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

    def fed_tokens(self) -> Tokens:
        """The prompt and the reply, but for its last token, which has only been chosen."""
        ids, cuts = self.job.tokens
        return Tokens(np.concatenate([ids, np.array(self.reply_ids[:-1], np.int32)]), cuts)

    def started(self, written: Sequence[Write]) -> Started:
        usage = split_usage(self.read_tokens, written, len(self.job.tokens.ids), self.job.rules)
        return Started(usage, self.evicted, self.reused_tokens)

    def feed_size(self, budget: int) -> int:
        at, info = self.state.length, self.engine.info
        if info.recurrent_pages:
            stops = [*self.to_keep, *(write.prefix.tokens for write in self.to_write)]
            budget = min([budget, *(stop - at for stop in stops if stop > at)])
        return feed_size(self.job.tokens, at, budget, info)

    def prompt_feed(self, size: int) -> Feed:
        ids = self.job.tokens.ids[self.state.length :][:size].tolist()
        want_logits = size == self.tokens_left and self.job.max_tokens > 0
        return Feed(self.state, ids, decoding=False, want_logits=want_logits)

    def reply_feed(self, draft: list[int]) -> Feed:
        if draft and self.engine.info.recurrent_pages:
            self.before_draft = self.engine.snapshot(self.state, self.state.length)
        self.draft = draft
        return Feed(self.state, self.unfed + draft, decoding=True, want_logits=True)

    def answer(self, logits: Logits) -> list[Update]:
        """Choose a token from each row of logits, for as long as the draft was right."""
        updates: list[Update] = []
        chosen: list[int] = []
        rows = np.atleast_2d(logits)[-1 - len(self.draft) :]
        for row, guess in zip(rows, [*self.draft, None], strict=True):
            last = self.output_tokens + 1 >= self.job.max_tokens
            token, events = self.job.reply.step(row, last=last)
            self.reply_ids.append(token)
            chosen.append(token)
            if self.lookup:
                self.lookup.add(token)
            updates += [
                Finished(event, self.output_tokens) if isinstance(event, Stop) else event
                for event in events
            ]
            if updates and isinstance(updates[-1], Finished):
                return updates
            if token != guess:
                break
        self._take_back(len(rows) - len(chosen), chosen)
        return updates

    def close(self) -> None:
        self._forget_snapshot()
        self.engine.close(self.state)

    def _take_back(self, wrong_tokens: int, chosen: list[int]) -> None:
        self.unfed = self.unfed + chosen if wrong_tokens and self.before_draft else chosen[-1:]
        if wrong_tokens:
            self.before_draft = self.before_draft or self.engine.snapshot(
                self.state, self.state.length - wrong_tokens
            )
            wrong, self.state = self.state, self.engine.open(self.before_draft)
            self.engine.close(wrong)
        self._forget_snapshot()

    def _forget_snapshot(self) -> None:
        if self.before_draft:
            self.engine.close(self.before_draft)
            self.before_draft = None
