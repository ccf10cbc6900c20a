"""What tokens cost. List prices come from the data bundled with genai-prices, never the network."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING, NamedTuple

from warmfront.cache.bill import STANDARD, Terms
from warmfront.cache.sellers import find_listing
from warmfront.cache.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

MILLION = 1_000_000
_SLOT_S = 1800
"""No price changes within one: the shortest are for some hours of each day."""
_CHECKED_S = datetime(2026, 12, 31, tzinfo=UTC).timestamp()
"""When the figures below, which genai-prices lacks, were last compared with the providers'."""
_TIER_MULTIPLES = {"batch": 0.5, "flex": 0.5}
"""For a model with no listed price of that tier."""
_CLAUDE_TIER_MULTIPLES = {"batch": 0.5, "priority": 1.0}
"""Its priority tier draws on capacity that was bought ahead, at the standard rates."""
_BEDROCK_PRIORITY_MULTIPLE = 1.75
_CLAUDE_REGIONAL_MULTIPLE = 1.1
_LONG_WRITE_MULTIPLES = {"claude": 2.0, "gpt-6.2": 2.0, "gpt-6.3": 2.0, "gpt": 2.5}
"""Of the input price, for 1 hour on Claude and 12 on OpenAI. The first name that fits counts."""
_GEMINI_STORAGE_USD_PER_MILLION_HOURS = {"pro": 4.5, "flash": 1.0}
_VERTEX_REGION = re.compile(r"/locations/(?!global/)[\w-]+/publishers/anthropic/")
_BEFORE_REGIONAL_PRICES = re.compile(r"claude-(3|[a-z]+-4(-[01])?$)")


class Rates(NamedTuple):
    """US dollars per token."""

    input: float
    read: float
    short_write: float
    long_write: float
    output: float
    storage_hour: float | None = None
    """For each hour that an explicit Gemini cache holds the token. None where none is known."""

    def input_usd(self, usage: Usage) -> float:
        """Uncached input, reads and writes."""
        uncached, read, short, long, _ = usage
        return (
            uncached * self.input
            + read * self.read
            + short * self.short_write
            + long * self.long_write
        )

    def output_usd(self, usage: Usage) -> float:
        return usage.output_tokens * self.output

    def no_cache_input_usd(self, usage: Usage) -> float:
        return usage.prompt_tokens * self.input

    def break_even(self, *, long: bool = False) -> float:
        """How many reads of a written token repay the premium on writing it."""
        premium = (self.long_write if long else self.short_write) - self.input
        if premium <= 0:
            return 0.0
        return premium / (self.input - self.read) if self.input > self.read else inf

    def break_even_tokens(self, usage: Usage) -> float | None:
        """The reads that repay a request's writes. None without writes, or if no number would."""
        short, long = usage.short_write_tokens, usage.long_write_tokens
        if not short and not long:
            return None
        tokens = short and short * self.break_even()
        tokens += long and long * self.break_even(long=True)
        return tokens if tokens < inf else None


class PriceBook:
    """Rates by model, date and size. An unknown model has none: it is never free."""

    def __init__(
        self, custom: Mapping[str, Rates] | None = None, *, undated_s: float = _CHECKED_S
    ) -> None:
        """`custom` maps model names or `*` patterns to rates that replace the list prices.

        A request with no time is priced as of `undated_s`.
        """
        self._custom = {name.lower(): rates for name, rates in (custom or {}).items()}
        self._undated_s = undated_s
        # Bounded, since a gateway's clients choose the model names.
        self._tiers = lru_cache(maxsize=4096)(self._look_up)

    def rates(
        self,
        provider: str,
        model: str,
        at_s: float | None = None,
        prompt_tokens: int = 0,
        terms: Terms = STANDARD,
        platform: str = "",
        url: str = "",
    ) -> Rates | None:
        """The rates for one request. The whole prompt's size, reads included, picks the tier.

        `platform` or `url` tells who sells the model, and where.
        """
        slot = (self._undated_s if at_s is None else at_s) // _SLOT_S
        starts, rates = self._tiers(provider, model, slot, terms, platform, url)
        return rates[bisect_left(starts, prompt_tokens)]

    def _look_up(
        self, provider: str, model: str, slot: float, terms: Terms, platform: str, url: str
    ) -> tuple[list[int], list[Rates | None]]:
        """The sizes above which a new tier starts, and the rates of each tier."""
        if custom := self._custom_rates(model.lower()):
            return [], [custom]
        listed = find_listing(provider, model, platform, url)
        if "claude" in model and model.endswith("-fast") and not (listed and "fast" in listed.id):
            listed, terms = find_listing(provider, model[:-5], "", ""), terms._replace(fast=True)
        if listed is None:
            return [], [None]
        # The middle, since a period's end may or may not belong to it.
        when = datetime.fromtimestamp((slot + 0.5) * _SLOT_S, UTC)
        prices, multiple = _on_terms(listed, when, terms, provider)
        if multiple is None:
            return [], [None]
        regional = _VERTEX_REGION.search(url) and not _BEFORE_REGIONAL_PRICES.match(listed.id)
        multiple *= _CLAUDE_REGIONAL_MULTIPLE if terms.us_only or regional else 1
        starts = sorted(
            {tier.start for price in vars(prices).values() for tier in getattr(price, "tiers", ())}
        )
        sizes = [0, *(start + 1 for start in starts)]
        return starts, [_rates(listed.id, prices, size, multiple, terms.modality) for size in sizes]

    def _custom_rates(self, model: str) -> Rates | None:
        matches = (rates for name, rates in self._custom.items() if fnmatchcase(model, name))
        return self._custom.get(model) or next(matches, None)


def _on_terms(
    listed: "ModelInfo", when: datetime, terms: Terms, provider: str
) -> tuple["ModelPrice", float | None]:
    """The prices that genai-prices holds for the terms, and a multiple for a tier that it lacks.

    The multiple is None for a tier whose price is not known.
    """
    tier, context = terms.service_tier, {"speed": "fast"} if terms.fast else {}
    prices = listed.get_prices(when, context)
    if not tier:
        return prices, 1.0
    if "claude" in listed.id:
        # Its batch discount stacks with the others, and it has no other tier with a list price.
        return prices, _CLAUDE_TIER_MULTIPLES.get(tier)
    tiered = context | {"processing" if tier == "batch" else "service_tier": tier}
    if vars(of_tier := listed.get_prices(when, tiered)) != vars(prices):
        return of_tier, 1.0
    # The tiers are older than their first prices there, so a later price gives the multiple.
    later = datetime.fromtimestamp(_CHECKED_S, UTC)
    usual, special = (_rates("", listed.get_prices(later, c), 0, 1, "") for c in (context, tiered))
    if usual and special and usual != special:
        return prices, special.input / usual.input
    if tier == "priority" and provider == "bedrock":
        return prices, _BEDROCK_PRIORITY_MULTIPLE
    return prices, _TIER_MULTIPLES.get(tier)


def _rates(
    model_id: str, prices: "ModelPrice", prompt_tokens: int, multiple: float, modality: str
) -> Rates | None:
    def per_token(name: str) -> float | None:
        own = f"cache_{modality}_read" if name == "cache_read" else f"{name}_{modality}"
        price = vars(prices).get(f"{own}_mtok") or vars(prices).get(f"{name}_mtok")
        if price is None:
            return None
        reached = [tier.price for tier in getattr(price, "tiers", ()) if prompt_tokens > tier.start]
        return float(reached[-1] if reached else getattr(price, "base", price)) * multiple / MILLION

    plain, read, write = per_token("input"), per_token("cache_read"), per_token("cache_write")
    if not plain:
        return None
    long_multiple = next((n for name, n in _LONG_WRITE_MULTIPLES.items() if name in model_id), 0)
    return Rates(
        input=plain,
        read=plain if read is None else read,
        short_write=write or plain,
        long_write=per_token("cache_write_1h")
        or (write and max(plain * long_multiple, write))
        or plain,
        output=per_token("output") or 0.0,
        storage_hour=_storage_rate(model_id),
    )


def _storage_rate(model_id: str) -> float | None:
    for size, usd in _GEMINI_STORAGE_USD_PER_MILLION_HOURS.items():
        if model_id.startswith("gemini") and size in model_id:
            return usd / MILLION
    return None
