"""What tokens cost. List prices come from the data bundled with genai-prices, never the network."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from math import inf
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from warmfront.cache.bill import STANDARD, Terms
from warmfront.cache.usage import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice

MILLION = 1_000_000
_DAY_S = 86_400
_CHECKED_S = datetime(2026, 12, 31, tzinfo=UTC).timestamp()
"""When the figures below, which genai-prices lacks, were last compared with the providers'."""
_CLAUDE_BATCH_MULTIPLE = 0.5
_CLAUDE_US_ONLY_MULTIPLE = 1.1
_LONG_WRITE_MULTIPLES = {"claude": 2.0, "gpt-6.2": 2.0, "gpt-6.3": 2.0, "gpt": 2.5}
"""Of the input price, for 1 hour on Claude and 12 on OpenAI. The first name that fits counts."""
_GEMINI_STORAGE_USD_PER_MILLION_HOURS = {"pro": 4.5, "flash": 1.0}
_SAME_PRICE_AS = {"claude-mythos-5": "claude-fable-5"}

_VERSION = re.compile(r"(?<!\d)(\d{1,2})(?:[.-](\d{1,2}))?(?!\d)")
_BEDROCK_ID = re.compile(r"(?:^|\.)(?:anthropic|amazon)\.")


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
        return (
            usage.uncached_tokens * self.input
            + usage.read_tokens * self.read
            + usage.short_write_tokens * self.short_write
            + usage.long_write_tokens * self.long_write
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
    ) -> Rates | None:
        """The rates for one request. The whole prompt's size, reads included, picks the tier."""
        day = (self._undated_s if at_s is None else at_s) // _DAY_S
        starts, rates = self._tiers(provider, model, day, terms)
        return rates[bisect_left(starts, prompt_tokens)]

    def _look_up(
        self, provider: str, model: str, day: float, terms: Terms
    ) -> tuple[list[int], list[Rates | None]]:
        """The sizes above which a new tier starts, and the rates of each tier."""
        if custom := self._custom_rates(model.lower()):
            return [], [custom]
        listed = _find_model(provider, model)
        if listed is None:
            return [], [None]
        when = datetime.fromtimestamp(day * _DAY_S, UTC)
        context, multiple = _apply_terms(listed.id, terms)
        prices = listed.get_prices(when, context)
        starts = sorted(
            {tier.start for price in vars(prices).values() for tier in getattr(price, "tiers", ())}
        )
        sizes = [0, *(start + 1 for start in starts)]
        return starts, [_rates(listed.id, prices, size, multiple) for size in sizes]

    def _custom_rates(self, model: str) -> Rates | None:
        matches = (rates for name, rates in self._custom.items() if fnmatchcase(model, name))
        return self._custom.get(model) or next(matches, None)


def _apply_terms(model_id: str, terms: Terms) -> tuple[dict[str, str], float]:
    """The terms as genai-prices selects them, and a multiple for those that it does not hold."""
    context = {"speed": "fast"} if terms.fast else {}
    multiple = _CLAUDE_US_ONLY_MULTIPLE if terms.us_only else 1.0
    if terms.service_tier == "batch" and "claude" in model_id:
        # The discount is older than the first batch prices in genai-prices.
        multiple *= _CLAUDE_BATCH_MULTIPLE
    elif terms.service_tier == "batch":
        context["processing"] = "batch"
    elif terms.service_tier:
        context["service_tier"] = terms.service_tier
    return context, multiple


def _rates(
    model_id: str, prices: "ModelPrice", prompt_tokens: int, multiple: float
) -> Rates | None:
    def per_token(name: str) -> float | None:
        price = vars(prices).get(f"{name}_mtok")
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


@lru_cache(maxsize=1024)
def _find_model(provider: str, model: str) -> "ModelInfo | None":
    # An ARN, a router's `vendor/` and Gemini's `models/` all end in the name itself.
    name = unquote(model).lower().rpartition("/")[2].removesuffix("[1m]").replace("@", "-")
    name = _SAME_PRICE_AS.get(name, name)
    seller = _seller(provider, name)
    if seller is None:
        return None
    # Importing the price data takes longer than most reports.
    from genai_prices.data import providers

    listed = next(each for each in providers if each.id == seller).find_model(name)
    if listed is None:
        return None
    # A rule such as "starts with claude-opus-4-1" would also price a later claude-opus-4-10.
    open_ended = listed.is_match(f"{name}0")
    if open_ended and _version(name) not in (None, _version(listed.id)):
        return None
    return listed


def _seller(provider: str, name: str) -> str | None:
    """Whose price list applies. A model keeps its maker's prices behind another's wire format."""
    if provider == "bedrock" or _BEDROCK_ID.search(name):
        return "aws"
    if name.startswith("claude"):
        return "anthropic"
    if name.startswith("gemini"):
        return "google"
    return "openai" if provider == "openai" or name.startswith("gpt-") else None


def _version(name: str) -> tuple[int, int] | None:
    match = _VERSION.search(name)
    return (int(match[1]), int(match[2] or 0)) if match else None
