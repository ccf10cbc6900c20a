"""What the gateway may risk on writes: a small grant, plus what bills show that it has saved.

A marker can lose its write premium. A request gets the markers whose *likely* premium the balance
covers, and the *worst* premium is then taken from the balance until the bill arrives. That is its
stake: what it loses if the provider has dropped a warm prefix, or the text is very dense. A stake
can overdraw the balance, and nothing more is risked while it is overdrawn. So losses stay within
the grants and the premium of one request, whatever the traffic and the provider do.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warmfront.cache.lookup import Plan
from warmfront.cache.usage import Usage
from warmfront.policy.sizes import MAX_DENSITY
from warmfront.prompt.model import ONE_DAY_S

DAILY_USD = 0.05
SHARE_OF_DIRECT = 0.018
"""Under the 2% that is promised, since the direct cost of a marked request is an estimate."""

_FIRST_DENSITY = 1.3
_TELLING_TOKENS = 1000
_DENSITY_DECAY = 0.95


class InputCost(NamedTuple):
    """One request's input, in USD."""

    direct_usd: float = 0.0
    paid_usd: float = 0.0
    keep_warm_usd: float = 0.0
    """The part of what was paid that counts against the keep-warm cap."""

    @property
    def earned_usd(self) -> float:
        """What it adds to the allowance."""
        return (1 + SHARE_OF_DIRECT) * self.direct_usd - (self.paid_usd - self.keep_warm_usd)


@dataclass(slots=True)
class Allowance:
    balance_usd: float = DAILY_USD
    """Less the stakes of the requests that are under way."""
    granted_until_s: float | None = None
    unsaved_usd: float = 0.0
    """The part of the balance that is not in the state folder. Negative for a debt to it."""
    from_others_usd: float = 0.0
    """What other processes on that folder have added so far. Their stakes lower it."""
    seen_density: float | None = None
    """Billed tokens for each estimated one: the most that was seen lately."""

    @property
    def density(self) -> float:
        return self.seen_density or _FIRST_DENSITY

    def free_usd(self, direct_usd: float) -> float:
        """What a request may risk if it would cost this much sent direct. It can be negative."""
        return self.balance_usd + SHARE_OF_DIRECT * direct_usd

    def add(self, usd: float) -> None:
        self.balance_usd += usd
        self.unsaved_usd += usd

    def grant(self, now_s: float) -> None:
        """The first day's is there from the start. Grants that were not needed do not pile up."""
        if self.granted_until_s is None:
            self.granted_until_s = now_s + ONE_DAY_S
        elif now_s > self.granted_until_s:
            due_usd = DAILY_USD * (now_s - self.granted_until_s) / ONE_DAY_S
            self.balance_usd += min(due_usd, max(0.0, DAILY_USD - self.balance_usd))
            self.granted_until_s = now_s

    def learn_density(self, estimated_tokens: int, billed_tokens: int) -> None:
        if estimated_tokens >= _TELLING_TOKENS:
            faded = 1 + ((self.seen_density or 1) - 1) * _DENSITY_DECAY
            self.seen_density = min(MAX_DENSITY, max(billed_tokens / estimated_tokens, faded))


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
