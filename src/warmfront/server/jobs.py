"""What the HTTP side hands to the scheduler, and what it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmfront.apis.answer import Failed, Finished, Update
from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.rules import Rules
from warmfront.chat.base import Reply
from warmfront.engine.choice import Choice, Chosen
from warmfront.engine.images import PlacedImage

Scope = tuple[str, str]
"""Who may reuse a job's work: its workspace and its cache key."""


class Scored(NamedTuple):
    """A token of the reply with its log-probabilities. It comes before the token's events."""

    chosen: Chosen


class PromptScored(NamedTuple):
    """Each token of the prompt but the first."""

    tokens: list[Chosen]


class Refused(NamedTuple):
    """The request turned out to be at fault."""

    message: str


class OfSibling(NamedTuple):
    """An event of one of a job's further replies, counted from 1."""

    number: int
    event: "JobEvent"


JobEvent = Update | Scored | PromptScored | Refused | OfSibling


def is_last(event: JobEvent) -> bool:
    """Whether it ends one reply."""
    return (
        is_last(event.event)
        if isinstance(event, OfSibling)
        else isinstance(event, Finished | Failed | Refused)
    )


class Tokens(NamedTuple):
    """Token ids, and the offsets where an entry may end, whether or not one does."""

    ids: NDArray[np.int32]
    cuts: NDArray[np.int32]

    def up_to(self, prefix: Prefix) -> "Tokens":
        return Tokens(self.ids[: prefix.tokens].copy(), self.cuts[: prefix.block + 1].copy())

    def first(self, length: int) -> "Tokens":
        return Tokens(self.ids[:length], self.cuts[self.cuts <= length])


@dataclass(eq=False, kw_only=True)
class Job:
    workspace: str
    tokens: Tokens
    candidates: Sequence[Prefix]
    """The prefixes that it may read, longest first."""
    writes: Sequence[Write]
    rules: Rules
    aliases: Sequence[bytes] = ()
    """Keys of shorter prefixes that its entry also answers for, under automatic caching.

    On a recurrent model they cannot be read, and only show where a later prompt parts from this.
    """
    likely_ends: Sequence[int] = ()
    """The lengths from which later prompts are most likely to continue."""
    cache_key: str = ""
    """Keeps its work apart from that of other keys in its workspace."""
    day: date | None = None
    """The date that the template printed, if it prints one."""
    images: Sequence[PlacedImage] = ()
    reply: Reply
    siblings: Sequence[Reply] = ()
    """Further replies to the same prompt. Each becomes a job of its own once that is computed."""
    scoring: Choice | None = None
    """Unless None, each of the prompt's tokens is computed, and scored as this asks."""
    max_tokens: int
    """Zero only warms the cache."""
    notify: Callable[[Sequence[JobEvent]], None]
    """Called on the scheduler's thread."""
    said_tokens: int = 0
    """In a job that goes on with a reply, how many of its last tokens are that reply so far."""

    def continued(self, reply_ids: Sequence[int]) -> "Job":
        """A job for the rest of the reply. It may read what this one may, and writes nothing."""
        ids = np.concatenate([self.tokens.ids, np.array(reply_ids, np.int32)])
        return replace(
            self,
            tokens=self.tokens._replace(ids=ids),
            writes=(),
            aliases=(),
            likely_ends=(),
            siblings=(),
            scoring=None,
            max_tokens=self.max_tokens - len(reply_ids),
            said_tokens=self.said_tokens + len(reply_ids),
        )

    def sibling(self, number: int) -> "Job":
        def notify(events: Sequence[JobEvent]) -> None:
            self.notify([OfSibling(number, each) for each in events])

        return replace(self.continued([]), reply=self.siblings[number - 1], notify=notify)

    @property
    def scope(self) -> Scope:
        return self.workspace, self.cache_key

    @property
    def computed_tokens(self) -> int:
        """How much of the prompt it needs: all for a reply, or else up to its last entry."""
        if self.max_tokens:
            return len(self.tokens.ids)
        return max((write.prefix.tokens for write in self.writes), default=0)


class JobRunner(Protocol):
    """Each call returns at once."""

    def submit(self, job: Job) -> None: ...

    def cancel(self, job: Job) -> None: ...

    def next_turn(self, job: Job, tokens: Tokens) -> None:
        """Prefill, when idle, how the turn after a finished job will begin."""
