"""What a provider charged for one request, in one spelling for all."""

from typing import NamedTuple

from warmfront.cache.usage import Usage


class Terms(NamedTuple):
    """How a request was served, where that changes its price."""

    service_tier: str = ""
    """`batch`, `flex`, `priority`, ... Empty for the standard tier."""
    fast: bool = False
    us_only: bool = False
    modality: str = ""
    """`audio`, `image` or `video`. Empty for text."""


STANDARD = Terms()


class Share(NamedTuple):
    """A part of a bill's usage that has prices of its own."""

    usage: Usage
    model: str = ""
    """Empty for the model that answered."""
    modality: str = ""


class StatedMiss(NamedTuple):
    reason: str
    """In the provider's word."""
    tokens: int = 0


class Bill(NamedTuple):
    usage: Usage
    terms: Terms = STANDARD
    splits_lifetimes: bool = True
    """Whether it says how long its writes live. If not, `usage` has them all as short."""
    sums_calls: bool = False
    """Whether it says that the provider called the model again, as for a tool of its own."""
    first_call: Usage | None = None
    """The usage of the prompt as it was sent, where that is given apart."""
    counts_cache: bool = True
    """Whether it has a count of reads or writes. If not, `usage` has the prompt as uncached."""
    shares: tuple[Share, ...] = ()
    free: bool = False
    """Its usage is reported and not charged, as for some refusals."""
    stated_miss: StatedMiss | None = None
    counts_writes: bool = True
    """Whether it has a count of writes, be that zero."""
    prefill_s: float | None = None
    """How long the unread part of the prompt took to compute, where a server says."""
