"""What the server needs from a model and from an inference back end.

An engine knows nothing of markers, lifetimes or workspaces. It holds *states*: the keys and values
of a run of tokens that starts at position zero. States share memory in pages. Every method is
called from one thread.

A model with recurrent layers also has a *recurrent state*, which sums up all its tokens and cannot
be cut back. Such a model can continue only from a snapshot that was taken at a state's very end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple, Protocol

from warmfront.engine.choice import Rows
from warmfront.engine.images import PlacedImage

Precision = Literal["bf16", "f32"]
WeightBits = Literal[16, 8, 4]


class Repeatability(Enum):
    """What a token's keys, values and logits depend on, beside its prefix."""

    EXACT = auto()
    """On nothing. They are the same bits in any pass, prefilled or decoded."""
    EXACT_PREFILL = auto()
    """Not on where prefill is cut. But a lone decoded token rounds unlike a prefilled one."""
    CLOSE = auto()
    """On the pass, by a last rounding that is not worth avoiding."""
    SAME_CUTS = auto()
    """On where prefill is cut, so that only prompts that are cut alike give equal answers."""


class Costs(NamedTuple):
    """What work takes on an engine. Unless it says otherwise, the unit is a prompt's token."""

    pass_tokens: int
    """A pass, before any token is in it."""
    decoded_row_tokens: int
    short_tokens: int
    """A prefill that others hardly notice in their pass."""
    draft_tokens: int
    """The most guesses that are worth checking in one pass."""
    guess_share: float
    """What one more guess adds to a pass, as a share of it, until that has been measured."""
    check_passes: float = 1.0
    """The shortest pass that checks a draft, in plain passes."""
    check_passes_per_token: float = 0.0
    """What each token of context adds to that."""
    least_spare_tokens: int = 0
    """Work on fewer tokens is cheaper to do again than to keep."""
    takes_the_cpu: bool = True
    """Whether a pass leaves no core for anything else."""
    overlaps: bool = False
    """Whether `run` returns while the pass is still under way."""


CPU_COSTS = Costs(
    pass_tokens=16, decoded_row_tokens=3, short_tokens=128, draft_tokens=128, guess_share=0.07
)
# A pass that checks a draft has prefill's kernels, and OpenVINO's repack every key.
CPU_LIBRARY_COSTS = CPU_COSTS._replace(check_passes=1.1, check_passes_per_token=1 / 4400)
# Reading the weights takes a GPU as long as its arithmetic for some 200 tokens.
GPU_COSTS = Costs(
    pass_tokens=192,
    decoded_row_tokens=5,
    short_tokens=512,
    draft_tokens=256,
    guess_share=0.004,
    takes_the_cpu=False,
)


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
    repeatability: Repeatability
    costs: Costs
    recurrent_pages: int = 0
    """What a snapshot of the recurrent state takes."""
    on_device: bool = False
    """Whether the pages are in a GPU's memory, which they fill unless they were given a size."""
    former_fingerprint: Callable[[], str] | None = None
    """What a released version called the same state. It is asked only if a file is not ours."""


class Hardware(NamedTuple):
    """What an engine may use. None leaves the choice to it."""

    threads: int | None = None
    gpu_layers: int | None = None
    precision: Precision | None = None
    weight_bits: WeightBits | None = None
    host_bytes: int | None = None
    """Main memory for entries that do not fit on the GPU."""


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
    every_row: bool = False
    """Whether a prompt's tokens each get a row of logits too."""
    images: Sequence[PlacedImage] = ()
    """All those of the state's prompt, whose tokens are negative."""

    @property
    def logit_rows(self) -> int:
        is_whole = self.every_row or (self.decoding and self.want_logits)
        return len(self.tokens) if is_whole else int(self.want_logits)


class HostCopy(Protocol):
    """A range of a state in host memory, which is freed when the last reference goes."""

    def read(self) -> bytes:
        """Wait for the copy, and give it as `Engine.export` would. Any thread may call it."""


class HostMemory(Protocol):
    """Main memory beside a device that holds the pages. Copies run while passes do."""

    capacity_bytes: int

    def offload(self, state: State, start: int, stop: int) -> HostCopy:
        """Begin to copy a range out, or the recurrent state if the range is empty.

        The state may be closed at once.
        """

    def stage(self, data: bytes, tokens: int) -> HostCopy:
        """Take exported bytes: of so many tokens, or of a recurrent state. Any thread may."""

    def reload(self, state: State, copy: HostCopy) -> None:
        """Begin to append a copy to a writable state, as `Engine.restore` would."""

    def is_loading(self, state: State) -> bool:
        """While it is, the state can only take further copies or be closed."""


class BadFeedError(Exception):
    """This state's input cannot be computed. The call that raised this changed nothing."""

    def __init__(self, state: State, message: str) -> None:
        super().__init__(message)
        self.state = state


class OutOfMemoryError(Exception):
    """The device had too little memory for a pass. The fed states can only be closed."""


class OutOfPagesError(Exception):
    """The pool has no page left. The call that raised this changed nothing."""


class Engine(Protocol):
    """A loaded model and its pool of pages."""

    info: EngineInfo
    total_pages: int

    @property
    def host(self) -> HostMemory | None: ...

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

    def run(self, feeds: Sequence[Feed]) -> Rows:
        """One forward pass, with the logits after each feed's last token where wanted.

        After an error other than `OutOfPagesError`, the fed states can only be closed.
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
