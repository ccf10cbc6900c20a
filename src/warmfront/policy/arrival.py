"""A request as the policy sees it, and what is decided about it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

from warmfront.cache.lookup import Plan, Query
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.policy.memory import Familiarity
from warmfront.policy.pings import Ping
from warmfront.prompt.model import Block, JsonPath, Marker, Prompt, Tier, make_block

USUAL_RATES = Rates(input=3e-6, read=3e-7, short_write=3.75e-6, long_write=6e-6, output=15e-6)
"""They place markers for a model with no known price, and are never reported."""
NO_PLAN = Plan(None, (), Usage())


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
    keys: list[bytes] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Estimated, through each block."""
    familiarity: Familiarity | None = None
    """None for a request that the policy leaves alone."""
    conversation: bytes | None = None
    """The same for requests of one conversation, even if its prefix has changed."""
    writes_end: bool = False
    """Whether its unseen end is likely enough to be read again."""
    writes_shared: bool = False
    """The same of the prefix that it shares with a recent request."""
    markable: range = range(0)
    """The blocks that may gain a marker."""
    direct: Plan = NO_PLAN
    """What it would read and write with no gateway."""
    pinged: Ping | None = None
    """The prefix of it that is warm only because of pings."""

    def query(self, marked: Prompt) -> Query:
        return Query(marked, self.keys, self.tokens.__getitem__, self.tokens[-1], self.rules)

    def drop_text(self) -> None:
        """Keep only the shape of each block, which is all that `decide` looks at."""
        same, self.sent = self.prompt is self.sent, _without_text(self.sent)
        self.prompt = self.sent if same else _without_text(self.prompt)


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
    leader: "Decision | None" = None
    """An unanswered request that is writing what this one could read."""
    sent_s: float = 0.0
    answered_s: float | None = None
    lengthened: tuple[Marker, ...] = ()
    """The client's markers that get the long lifetime."""
    stake_usd: float = 0.0
    """The write premium that the allowance covers, until the request is settled."""
    overdraft_usd: float = 0.0
    """The rest of that premium, which the keep-warm cap must cover."""
    long_premium_usd: float = 0.0
    """The most that the long lifetime can add, which the cap must cover too."""

    @property
    def keep_warm_usd(self) -> float:
        return self.overdraft_usd + self.long_premium_usd

    @property
    def marks_on_trial(self) -> bool:
        """Whether only added markers can be under the minimum. Sizes are estimates, and a marker
        there is free, so short prefixes get one too."""
        arrival = self.arrival
        own = (arrival.tokens[marker.block] for marker in arrival.prompt.markers)
        return bool(self.added) and all(tokens >= 2 * arrival.rules.min_tokens for tokens in own)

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
