"""What the HTTP side hands to the scheduler, and what it hears back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warmfront.apis.answer import Update
from warmfront.cache.lookup import Prefix, Write
from warmfront.cache.rules import Rules
from warmfront.chat.base import Reply


class Tokens(NamedTuple):
    """Token ids, and the offsets where an entry may end, whether or not one does."""

    ids: NDArray[np.int32]
    cuts: NDArray[np.int32]

    def up_to(self, prefix: Prefix) -> "Tokens":
        return Tokens(self.ids[: prefix.tokens].copy(), self.cuts[: prefix.block + 1].copy())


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
    day: date | None = None
    """The date that the template printed, if it prints one."""
    reply: Reply
    max_tokens: int
    """Zero only warms the cache."""
    notify: Callable[[Sequence[Update]], None]
    """Called on the scheduler's thread."""


class JobRunner(Protocol):
    """Each call returns at once."""

    def submit(self, job: Job) -> None: ...

    def cancel(self, job: Job) -> None: ...

    def draft(self, key: bytes, tokens: Tokens) -> None:
        """Prefill, when idle, how the turn after an entry will begin."""
