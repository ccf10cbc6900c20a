"""What diagnosis finds out about one exchange."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from warmfront.apis.api import Provider
from warmfront.apis.errors import Failure
from warmfront.cache.usage import Usage


class Verdict(StrEnum):
    HIT = "hit"
    """It read all that it could have."""
    MISS = "miss"
    NEW = "new"
    """There was nothing for it to reuse."""
    FAILED = "failed"
    UNJUDGED = "unjudged"


class Cause(StrEnum):
    MODEL_CHANGED = "model_changed"
    TOOLS_CHANGED = "tools_changed"
    SYSTEM_CHANGED = "system_changed"
    MESSAGES_CHANGED = "messages_changed"
    SETTINGS_CHANGED = "settings_changed"
    EXPIRED = "expired"
    OUT_OF_LOOKBACK = "out_of_lookback"
    CONCURRENT_WRITE = "concurrent_write"
    BELOW_MINIMUM = "below_minimum"
    NO_MARKER = "no_marker"
    FIXED_TEXT_LAST = "fixed_text_last"
    EVICTED = "evicted"
    UNEXPLAINED = "unexplained"


class Pattern(StrEnum):
    TIMESTAMP = "timestamp"
    ID = "id"
    REORDERED_TOOLS = "reordered_tools"
    KEY_ORDER = "key_order"
    WHITESPACE = "whitespace"
    TRIMMED_HISTORY = "trimmed_history"
    MOVED_SYSTEM_MESSAGE = "moved_system_message"


class Unjudged(StrEnum):
    """Why a log cannot tell whether a request missed."""

    NOT_DIAGNOSED = "not_diagnosed"
    NO_RESPONSE = "no_response"
    NO_USAGE = "no_usage"
    NO_CACHE_COUNTS = "no_cache_counts"
    NO_CONVERSATION = "no_conversation"
    NO_REQUEST = "no_request"
    NO_EARLIER_REQUEST = "no_earlier_request"
    NO_MARKERS = "no_markers"
    MAY_BE_NEW = "may_be_new"
    NO_ENDING = "no_ending"
    SEVERAL_CALLS = "several_calls"
    BATCH = "batch"
    SUM = "sum"


class Stretch(NamedTuple):
    """One block of a prompt, or a run of blocks where nothing of note happens. It holds no text."""

    path: str
    """Of its first block."""
    role: str
    kind: str
    blocks: int
    tokens: int
    """Estimated."""
    marker_ttl_s: int | None
    in_lookback: bool
    read: bool
    lost: bool
    """It would have been read but for the cause."""
    changed: bool
    """It holds the point of change."""


@dataclass(slots=True, kw_only=True)
class Miss:
    cause: Cause
    lost_tokens: int
    lost_usd: float | None
    """None for a model with no known price."""
    fix: str
    """One sentence, which quotes no prompt text."""
    path: str | None = None
    offset: int | None = None
    """In characters, within the string at `path`."""
    pattern: Pattern | None = None
    before: str | None = None
    after: str | None = None
    """Short excerpts around the point of change: the only prompt text in a diagnosis."""
    outline: tuple[Stretch, ...] = ()
    """The whole prompt, in a bounded number of stretches."""
    lost_s: float | None = None
    """For a model with no price: about how long the lost tokens took to compute."""


class Cost(NamedTuple):
    input_usd: float
    """Uncached input, reads, writes and any storage."""
    output_usd: float
    no_cache_input_usd: float
    """What the same prompt would cost with no caching."""
    break_even_tokens: float | None = None
    """How many tokens must be read to repay the premium on its writes. None if none could."""


class Estimate(NamedTuple):
    """What the rules say of a request. It is no bill, and its type keeps it from passing as one."""

    usage: Usage
    cost: Cost | None = None
    """Worked out only where there is no bill, and the model has a price."""

    @property
    def read_tokens(self) -> int:
        return self.usage.read_tokens


_NOTHING = Usage()
# Looking a member up in its enum takes as long as the rest of a verdict does.
_HIT, _MISS, _NEW, _FAILED, _UNJUDGED = Verdict


@dataclass(slots=True)
class Diagnosis:
    """One exchange, explained. It keeps neither body."""

    file: str
    line: int
    provider: Provider
    model: str
    workspace: str
    start_s: float | None
    first_token_s: float | None
    status: int | None
    stop_reason: str | None
    conversation: str
    """The log's own id, or else one given to each chain of requests that continue each other."""
    markers: int | None
    """How many the request carried. None without a request."""
    billed: Usage | None
    predicted: Estimate | None = None
    """From the rules and earlier exchanges only."""
    estimated: bool = False
    """Whether the predicted read rests on an estimate rather than on an earlier bill."""
    cost: Cost | None = None
    """Of the bill. None without one, and for a model with no known price."""
    miss: Miss | None = None
    rejection: str | None = None
    """Why the provider refuses the request's markers, if it does."""
    ping: bool = False
    """warmfront sent it, to keep an entry warm."""
    ping_saved_usd: float = 0.0
    """What this request would have lost had no ping kept its entry."""
    project: str = ""
    client: str = ""
    requests: int | None = 1
    """A row of a usage export sums many, and may not say how many."""
    unjudged: Unjudged | None = Unjudged.NOT_DIAGNOSED
    """What is missing. Only a comparison of the read with what was readable makes it None."""
    failure: Failure | None = None
    by_prediction: bool = False
    """Its log holds requests alone, so the prediction is judged and counted in place of a bill."""
    server: str = ""
    """The self-hosted server that answered, if one did."""
    response_key: int | None = None
    """A digest of the response's id, the same in each log that holds this exchange."""
    unpriced_tier: str = ""
    """The terms that it was served on, if it has no price and they are not the standard ones."""
    omits_writes: bool = False
    """Its read shows that an earlier request wrote tokens which the log does not count."""
    dropped_system: bool = False
    """Its system prompt shared a block with a billing header, and the provider dropped both."""
    reused_tokens: int | None = None
    """What `serve` did not have to compute. It is logged and counted, but not stored."""

    @property
    def verdict(self) -> Verdict:
        """The one judgement of a request. Every view shows this, and derives none of its own."""
        if self.failed:
            return _FAILED
        if self.miss:
            return _MISS
        if self.unjudged or not (self.billed or self.by_prediction):
            return _UNJUDGED
        return _HIT if (self.billed or self.usage).read_tokens else _NEW

    @property
    def failed(self) -> bool:
        if self.failure or (self.status or 0) >= 400:
            return True
        return self.billed is None and self.rejection is not None

    @property
    def usage(self) -> Usage:
        """What counts: the bill, or in a log of requests alone the prediction."""
        if self.billed:
            return self.billed
        return self.predicted.usage if self.by_prediction and self.predicted else _NOTHING

    @property
    def counted_cost(self) -> Cost | None:
        """Of `usage`."""
        return self.predicted.cost if self.by_prediction and self.predicted else self.cost

    @property
    def rules_name(self) -> str:
        """Whose rules apply, as the catalog knows them."""
        return self.server or self.provider


_TURN = re.compile(r"(messages|input|contents)\.\d")
_PLACELESS = frozenset(
    {Cause.EXPIRED, Cause.OUT_OF_LOOKBACK, Cause.CONCURRENT_WRITE, Cause.EVICTED, Cause.UNEXPLAINED}
)


class FindingKey(NamedTuple):
    cause: Cause
    place: str | None
    pattern: Pattern | None


def finding_key(miss: Miss) -> FindingKey:
    """What groups misses. A fault in the history moves as it grows, so its turn does not count."""
    if miss.pattern is Pattern.REORDERED_TOOLS or miss.cause in _PLACELESS or not miss.path:
        return FindingKey(miss.cause, None, miss.pattern)
    turn = _TURN.match(miss.path)
    # To mark a system prompt that is a string, a gateway sends it as the block that it equals.
    place = "system.0.text" if miss.path == "system" else miss.path
    return FindingKey(miss.cause, turn[1] if turn else place, miss.pattern)
