"""What the server needs from a model and from an inference back end.

An engine knows nothing of markers, lifetimes or workspaces. It holds *states*: the keys and values
of a run of tokens that starts at position zero. States share memory in pages. Every method is
called from one thread.

A model with recurrent layers also has a *recurrent state*, which sums up all its tokens and cannot
be cut back. Such a model can continue only from a snapshot that was taken at a state's very end.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
Precision = Literal["bf16", "f32"]
WeightBits = Literal[16, 8, 4]


@dataclass(frozen=True)
class EngineInfo:
    """The fixed facts of a loaded engine."""

    fingerprint: str
    """Changes whenever exported state would mean something else: model, version, precision."""
    page_tokens: int
    page_bytes: int
    chunk_tokens: int
    """The most tokens that one `run` may hold, summed over its feeds."""
    max_running: int
    """The most states that may be writable at once."""
    split_sensitive: bool
    """Whether logits depend on where prefill was cut, by more than a last rounding."""
    recurrent_pages: int = 0
    """What a snapshot of the recurrent state takes."""
    decoding_rounds_apart: bool = False
    """Whether it is not split-sensitive, but a lone decoded token rounds unlike a prefilled one."""
    invariant: bool = False
    """Whether a token's results are the same bits in any pass, be it prefilled or decoded."""


class Hardware(NamedTuple):
    """What an engine may use. None leaves the choice to it."""

    threads: int | None = None
    gpu_layers: int | None = None
    precision: Precision | None = None
    weight_bits: WeightBits | None = None


@dataclass(eq=False)
class State:
    """The keys and values of `length` tokens. Only its engine changes it."""

    writable: bool
    length: int = 0
    pages: list[int] = field(default_factory=list)
    """Ids of the pages that hold it, in order. States that share memory share ids."""
    recurrent: list[int] = field(default_factory=list)
    """The pages that hold the recurrent state after exactly `length` tokens, if it was kept."""


class Feed(NamedTuple):
    """Tokens to append to a writable state."""

    state: State
    tokens: Sequence[int]
    decoding: bool
    """True for a reply's tokens. Prompt tokens, even a lone one, must get prefill's arithmetic.

    Several get a row of logits each, and prefill's arithmetic too.
    """
    want_logits: bool

    @property
    def logit_rows(self) -> int:
        return self.want_logits * (len(self.tokens) if self.decoding else 1)


def split_logits(feeds: Sequence[Feed], rows: Logits) -> list[Logits | None]:
    """Each feed's rows, out of those of a whole pass."""
    results: list[Logits | None] = []
    for feed in feeds:
        own, rows = rows[: feed.logit_rows], rows[feed.logit_rows :]
        results.append((own if len(own) > 1 else own[0]) if len(own) else None)
    return results


class OutOfPagesError(Exception):
    """The pool has no page left. The call that raised this changed nothing."""


class Engine(Protocol):
    """A loaded model and its pool of pages."""

    info: EngineInfo
    total_pages: int

    @property
    def free_pages(self) -> int: ...

    def open(self, prefix: State | None = None) -> State:
        """A writable state: empty, or continuing a snapshot, whose whole pages it shares."""

    def snapshot(self, state: State, length: int) -> State:
        """A read-only state for the first `length` tokens of any state.

        At the state's full length it has the recurrent state too. Only that takes new pages.
        """

    def close(self, state: State) -> None:
        """Give up a state. Pages that no other state holds become free."""

    def run(self, feeds: Sequence[Feed]) -> list[Logits | None]:
        """One forward pass, with the logits after each feed's last token where wanted.

        The logits are the caller's to keep and change. After an error other than
        `OutOfPagesError`, the fed states can only be closed.
        """

    def export(self, state: State, start: int, stop: int) -> bytes:
        """The keys and values of a range of tokens. `start` lies on a page boundary."""

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        """Append an exported range to a writable state whose length is that range's start."""

    def export_recurrent(self, state: State) -> bytes:
        """A snapshot's recurrent state."""

    def restore_recurrent(self, state: State, data: bytes) -> None:
        """Complete a writable state whose keys and values are all restored."""

    def tidy(self) -> bool:
        """Do a few milliseconds of idle work, such as touching pages. True if more is left."""
