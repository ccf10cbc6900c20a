"""What the gateway may risk on writes: a small grant, plus what it has saved so far.

Every request is settled against what it would have cost sent direct. A write premium is set aside
before it is risked, so the gateway's losses stay within the grants, whatever the traffic.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warmfront.cache.lookup import Plan
from warmfront.cache.usage import Usage

DAILY_USD = 0.05
SHARE_OF_DIRECT = 0.018
"""Under the 2% that is promised, since a stake rests on an estimate of tokens."""

_DAY_S = 86_400
_FIRST_DENSITY = 1.3
_TELLING_TOKENS = 1000
_MAX_DENSITY = 4.0
_DENSITY_DECAY = 0.95


class Settlement(NamedTuple):
    """One request's input, in USD."""

    direct_usd: float = 0.0
    paid_usd: float = 0.0
    keep_warm_usd: float = 0.0
    """The part of what was paid that counts against the keep-warm cap."""


@dataclass(slots=True)
class Allowance:
    balance_usd: float = DAILY_USD
    granted_until_s: float | None = None
    staked_usd: float = 0.0
    """On requests that are under way."""
    unsaved_usd: float = 0.0
    """What has been added to the balance since its owner last stored it."""
    seen_density: float | None = None
    """Billed tokens for each estimated one: the most that was seen lately."""
    last_read_failed: bool = False

    @property
    def density(self) -> float:
        return self.seen_density or _FIRST_DENSITY

    def free_usd(self, direct_usd: float) -> float:
        """What may be staked on a request that would cost this much sent direct."""
        return max(0.0, self.balance_usd + SHARE_OF_DIRECT * direct_usd - self.staked_usd)

    @property
    def trusts_reads(self) -> bool:
        """Whether a warm prefix may be marked with no stake, though a miss would write it."""
        return not self.last_read_failed and self.balance_usd > -DAILY_USD

    def grant(self, now_s: float) -> None:
        """The first day's is there from the start. Grants that were not needed do not pile up."""
        if self.granted_until_s is None:
            self.granted_until_s = now_s + _DAY_S
        elif now_s > self.granted_until_s:
            due_usd = DAILY_USD * (now_s - self.granted_until_s) / _DAY_S
            self.balance_usd += min(due_usd, max(0.0, DAILY_USD - self.balance_usd))
            self.granted_until_s = now_s

    def settle(self, outcome: Settlement) -> None:
        risked_usd = outcome.paid_usd - outcome.keep_warm_usd
        earned_usd = (1 + SHARE_OF_DIRECT) * outcome.direct_usd - risked_usd
        self.balance_usd += earned_usd
        self.unsaved_usd += earned_usd

    def compare(self, expected: Usage, billed: Usage) -> None:
        """Learn how far the next estimate can be trusted."""
        density = billed.prompt_tokens / max(1, expected.prompt_tokens)
        if expected.prompt_tokens >= _TELLING_TOKENS:
            faded = 1 + ((self.seen_density or 1) - 1) * _DENSITY_DECAY
            self.seen_density = min(_MAX_DENSITY, max(density, faded))
        if expected.read_tokens and billed.cached_tokens:
            self.last_read_failed = 2 * billed.read_tokens < density * expected.read_tokens


def with_planned_lifetimes(billed: Usage, expected: Usage) -> Usage:
    """For a bill that does not say how long its writes live."""
    if billed.long_write_tokens or not expected.long_write_tokens:
        return billed
    long = billed.written_tokens * expected.long_write_tokens // expected.written_tokens
    return billed._replace(short_write_tokens=billed.written_tokens - long, long_write_tokens=long)


def direct_usage(direct: Plan, expected: Plan, billed: Usage) -> Usage:
    """The bill that a request would have had, sent direct.

    Where the two plans agree, the bill's own figure stands: what the provider did there, or failed
    to do, is not our doing.
    """
    own, ours = direct.usage, expected.usage
    density = billed.prompt_tokens / max(1, ours.prompt_tokens)

    def size(own_tokens: int, our_tokens: int, billed_tokens: int) -> int:
        if own_tokens == our_tokens:
            return billed_tokens
        return min(billed_tokens, round(own_tokens * density))

    cached = size(own.cached_tokens, ours.cached_tokens, billed.cached_tokens)
    read = min(cached, size(own.read_tokens, ours.read_tokens, billed.read_tokens))
    written = cached - read
    long = min(billed.long_write_tokens, written)
    if own.long_write_tokens != ours.long_write_tokens:
        long = min(long, round(own.long_write_tokens * density))
    return Usage(billed.prompt_tokens - cached, read, written - long, long)
