"""A request as diagnosis remembers it, and how much two of them share."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from operator import attrgetter, ne

from warmfront.cache.lookup import Query
from warmfront.cache.rules import Rules
from warmfront.diagnosis.sizes import Sizes
from warmfront.prompt.jsontext import Json, encode
from warmfront.prompt.keys import key_root
from warmfront.prompt.model import Prompt, Setting, Tier

_tier_of = attrgetter("tier")


@dataclass(slots=True, eq=False)
class TrackedRequest:
    sent: Prompt
    prompt: Prompt
    """As the provider caches it."""
    scope: tuple[str, str]
    """Provider and workspace. Requests of different scopes have nothing to do with each other."""
    model: str
    """Its identity."""
    start_s: float
    visible_s: float
    given_conversation: str | None
    suspects: dict[str, Json]
    """Fields that may affect the cache, though no rule says how. They explain only a real miss."""
    digests: list[bytes] = field(init=False)
    first_message: int = field(init=False)
    """The blocks before it are the head: tools and system prompt."""
    keys: list[bytes] = field(init=False)
    sizes: Sizes = field(init=False)
    conversation: str = ""
    cached: bool = False
    """Whether it read or wrote anything."""
    tool_repeats: int = 0
    """How many unrelated requests in a row sent these tools with no marker at their end."""

    def __post_init__(self) -> None:
        self.digests = [block.digest for block in self.prompt.blocks]
        self.first_message = self.tier_start(Tier.MESSAGES)

    @property
    def root(self) -> tuple[str, ...]:
        return key_root(*self.scope, self.model)

    def query(self, rules: Rules) -> Query:
        return Query(self.prompt, self.keys, self.sizes.through, self.sizes.total, rules)

    def tier_start(self, tier: Tier) -> int:
        return bisect_left(self.prompt.blocks, tier, key=_tier_of)

    def turns_after(self, block: int) -> int:
        """How many assistant turns start after a block."""
        turns, in_turn = 0, False
        for each in self.prompt.blocks[block + 1 :]:
            replying = each.role == "assistant"
            turns += replying and not in_turn
            in_turn = replying
        return turns


def common_length(before: Sequence[object], after: Sequence[object]) -> int:
    """How many leading items are equal."""
    length = min(len(before), len(after))
    if before[:length] == after[:length]:
        return length
    return next(compress(count(), map(ne, before, after)))


def changed_setting(before: Prompt, after: Prompt) -> Setting | None:
    """Of the settings that differ, one in the earliest tier."""
    if not before.settings and not after.settings:
        return None
    old, new = ({s.name: encode(s.value) for s in each.settings} for each in (before, after))
    settings = (*after.settings, *before.settings)
    differing = (s for s in settings if old.get(s.name) != new.get(s.name))
    return min(differing, key=_tier_of, default=None)


def shared_blocks(before: TrackedRequest, after: TrackedRequest) -> int:
    """How many leading blocks have the same prefix key in both."""
    if before.model != after.model:
        return 0
    shared = common_length(before.digests, after.digests)
    setting = changed_setting(before.prompt, after.prompt)
    return shared if setting is None else min(shared, after.tier_start(setting.tier))
