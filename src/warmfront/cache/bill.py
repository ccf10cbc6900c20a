"""What a provider charged for one request, in one spelling for all."""

from typing import NamedTuple

from warmfront.cache.usage import Usage


class Terms(NamedTuple):
    """How a request was served, where that changes its price."""

    service_tier: str = ""
    """`batch`, `flex`, `priority`, ... Empty for the standard tier."""
    fast: bool = False
    us_only: bool = False


STANDARD = Terms()


class Bill(NamedTuple):
    usage: Usage
    terms: Terms = STANDARD
    splits_lifetimes: bool = True
    """Whether it says how long its writes live. If not, `usage` has them all as short."""
    sums_calls: bool = False
    """Whether it says that the provider called the model again, as for a tool of its own."""
    first_call: Usage | None = None
    """The usage of the prompt as it was sent, where that is given apart."""
