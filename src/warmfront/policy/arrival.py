"""A request as the policy sees it, and what is decided about it."""

from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from warmfront.cache.lookup import Plan, Query
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.policy.history import SeenBefore
from warmfront.policy.pings import Ping
from warmfront.policy.sizes import Sizes
from warmfront.prompt.model import Block, JsonPath, Marker, Prompt, Tier, make_block

USUAL_RATES = Rates(input=3e-6, read=3e-7, short_write=3.75e-6, long_write=6e-6, output=15e-6)
"""They place markers for a model with no known price, and are never reported."""
NO_PLAN = Plan(None, (), Usage())


class Stage(IntEnum):
    """How far a request has come. `Policy` moves it on, and never back."""

    DECIDED = auto()
    SENT = auto()
    ANSWERING = auto()
    """The provider has read the prompt, so what the request wrote is in the cache."""
    BILLED = auto()
    OVER = auto()
    """It has finished, or it was withdrawn."""


class Stake(NamedTuple):
    """What the added markers can lose, in USD."""

    worst_usd: float = 0.0
    """Taken from the allowance until the bill comes."""
    unbilled_usd: float = 0.0
    """Kept if no bill comes: the premium for writing text of the usual density."""
    overdraft_usd: float = 0.0
    """What the allowance cannot cover, and the keep-warm cap must."""
    long_premium_usd: float = 0.0
    """The most that the long lifetime can add, which the cap must cover too."""
    spare_usd: float = 0.0
    """How much lower the balance could be, and still allow these markers."""

    @property
    def keep_warm_usd(self) -> float:
        return self.overdraft_usd + self.long_premium_usd


@dataclass(slots=True, eq=False)
class Arrival:
    sent: Prompt
    """As the client wrote it."""
    prompt: Prompt
    """As the provider caches it. Keys, tokens and plans go by its blocks."""
    workspace: str
    rules: Rules
    rates: Rates | None
    start_s: float
    pingable: bool
    gets_bill: bool = True
    """Whether the response is expected to state its usage. If not, nothing is risked on it."""
    one_account: bool = False
    """Whether the provider promises that an entry which was just written can be read. A router
    may send the next request to another account."""
    keys: list[bytes] = field(default_factory=list)
    sizes: Sizes = field(default_factory=lambda: Sizes([]))
    seen: SeenBefore | None = None
    """None for a request that the policy leaves alone."""
    conversation: bytes | None = None
    """The same for requests of one conversation, even if its prefix has changed."""
    writes_end: bool = False
    """Whether its unseen end is likely enough to be read again."""
    writes_shared: bool = False
    """The same of the prefix that it shares with a recent request."""
    markable: range = range(0)
    """The blocks that may gain a marker."""
    original: "Arrival | None" = None
    """The client's own request, if this one is a rewritten form of it. `Policy` lets go of it."""
    direct: Plan = NO_PLAN
    """What it would read and write with no gateway."""
    pinged: Ping | None = None
    """The prefix of it that is warm only because of pings."""
    waited_for: Stage | None = None
    """What the last request that it waited for had to reach."""

    @property
    def tokens(self) -> list[int]:
        """Estimated, through each block."""
        return self.sizes.tokens

    def query(self, marked: Prompt) -> Query:
        return Query(marked, self.keys, self.tokens.__getitem__, self.tokens[-1], self.rules)


@dataclass(slots=True, eq=False)
class Decision:
    arrival: Arrival
    added: tuple[Marker, ...]
    prompt: Prompt
    """The client's, with the added markers."""
    cached: Prompt
    """The same, as the provider caches it."""
    plan: Plan
    """What the provider is expected to read and write."""
    cold: tuple[bytes, ...] = ()
    """The keys that it would write and that are worth another request's wait, longest first."""
    in_doubt: tuple[bytes, ...] = ()
    """The keys that other requests may be able to afford once this one has its bill."""
    leader: "Decision | None" = None
    """A request under way that this one should wait for."""
    awaits: Stage = Stage.ANSWERING
    """What the leader must reach."""
    stage: Stage = Stage.DECIDED
    sent_s: float = 0.0
    answered_s: float | None = None
    lengthened: tuple[Marker, ...] = ()
    """The client's markers that get the long lifetime."""
    stake: Stake = field(default_factory=Stake)
    needs_from_others_usd: float | None = None
    """Set if its stake came from the state folder: the least `Allowance.from_others_usd` at which
    the stake is still covered."""
    booked_usd: float = 0.0
    """What it has added to the allowance so far: first its stake, negative, then what it earned."""
    billed: Usage | None = None

    @property
    def marks_on_trial(self) -> bool:
        """Whether only added markers can be under the minimum. Sizes are estimates, and a marker
        there is free, so short prefixes get one too."""
        arrival = self.arrival
        own = (arrival.tokens[marker.block] for marker in arrival.prompt.markers)
        return bool(self.added) and all(tokens >= 2 * arrival.rules.min_tokens for tokens in own)

    def drop_text(self) -> None:
        """While it waits, keep only the shape of each block, which is all that `decide` needs."""
        arrival = self.arrival
        same, arrival.sent = arrival.prompt is arrival.sent, _without_text(arrival.sent)
        arrival.prompt = arrival.sent if same else _without_text(arrival.prompt)
        self.prompt, self.cached = (replace(each, blocks=()) for each in (self.prompt, self.cached))

    def drop_blocks(self) -> None:
        """Let go of the prompt's blocks. Only `decide` needs them, and a response can take long."""
        arrival = self.arrival
        arrival.sent, arrival.prompt, self.prompt, self.cached = (
            replace(prompt, blocks=())
            for prompt in (arrival.sent, arrival.prompt, self.prompt, self.cached)
        )


def _without_text(prompt: Prompt) -> Prompt:
    blocks = (_shape(b.tier, b.role, b.kind[:40], b.path, b.markable) for b in prompt.blocks)
    return replace(prompt, blocks=tuple(blocks), deferred_tools=())


@lru_cache(maxsize=4096)
def _shape(tier: Tier, role: str, kind: str, path: JsonPath, markable: bool) -> Block:
    """Shared, since the requests of a burst mostly have the same shapes in the same places."""
    return make_block(tier, role, kind, path, {}, markable=markable)
