"""What an exchange cost, and what its miss did."""

from msgspec import Struct
from msgspec.structs import replace

from warmfront.apis.exchange import Exchange
from warmfront.cache.bill import STANDARD, Bill, Terms
from warmfront.cache.catalog import Catalog
from warmfront.cache.lookup import in_steps
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis import fixes
from warmfront.diagnosis.explain import Loss
from warmfront.diagnosis.results import Cost, Miss, Unjudged


class Tariff(Struct, gc=False):
    """All that decides a request's prices, but for its size."""

    catalog: Catalog
    provider: str
    model: str
    at_s: float | None
    terms: Terms
    platform: str
    url: str
    is_sum: bool
    """A sum's size says nothing of its requests' sizes."""

    def rates(self, usage: Usage) -> Rates | None:
        tokens = 0 if self.is_sum else usage.prompt_tokens
        return self.catalog.rates(
            self.provider, self.model, self.at_s, tokens, self.terms, self.platform, self.url
        )


def tariff_of(exchange: Exchange, catalog: Catalog) -> Tariff:
    return Tariff(
        catalog,
        exchange.provider,
        exchange.model,
        exchange.start_s,
        exchange.bill.terms if exchange.bill else STANDARD,
        exchange.platform,
        exchange.url or "",
        exchange.unjudged is not None and exchange.unjudged == Unjudged.SUM,
    )


def rates_of(exchange: Exchange, usage: Usage, catalog: Catalog) -> Rates | None:
    return tariff_of(exchange, catalog).rates(usage)


def billed_cost(bill: Bill, usage: Usage, tariff: Tariff) -> Cost | None:
    """Each share of a bill is at its own model's or modality's prices, where those are known."""
    if bill.free:
        return Cost(0.0, 0.0, 0.0)
    rates = tariff.rates(usage)
    if rates is None:
        return None
    cost = cost_of(usage, rates)
    for share in bill.shares:
        terms = bill.terms._replace(modality=share.modality)
        apart = replace(tariff, model=share.model or tariff.model, terms=terms)
        if own := apart.rates(share.usage if share.model else usage):
            counted, due = cost_of(share.usage, rates), cost_of(share.usage, own)
            input_usd, output_usd, no_cache_usd = (
                usd - old + new
                for usd, old, new in zip(cost[:3], counted[:3], due[:3], strict=True)
            )
            cost = Cost(input_usd, output_usd, no_cache_usd, cost.break_even_tokens)
    return cost


def cost_of(usage: Usage, rates: Rates) -> Cost:
    return Cost(
        rates.input_usd(usage),
        rates.output_usd(usage),
        rates.no_cache_input_usd(usage),
        rates.break_even_tokens(usage),
    )


def priced_miss(
    loss: Loss, usage: Usage, rules: Rules, rates: Rates | None, prefill_s: float | None = None
) -> Miss:
    readable_tokens = in_steps(min(loss.readable_tokens, usage.prompt_tokens), rules)
    lost_tokens = readable_tokens - usage.read_tokens
    miss = Miss(
        cause=loss.cause,
        lost_tokens=lost_tokens,
        lost_usd=_lost_usd(lost_tokens, usage, rates) if rates else None,
        fix=loss.fix,
        path=loss.path,
    )
    if rates is None and prefill_s is not None and lost_tokens > 0:
        miss.lost_s = prefill_s * lost_tokens / (usage.prompt_tokens - usage.read_tokens)
    if change := loss.change:
        miss.path, miss.offset, miss.pattern = change.path, change.offset, change.pattern
        miss.before, miss.after = change.before, change.after
    miss.fix = fixes.within_reach(miss.fix, miss.path or "", rules)
    return miss


def _lost_usd(lost_tokens: int, usage: Usage, rates: Rates) -> float:
    """What the lost tokens cost, less the read price. They are the first ones after the read."""
    long = min(lost_tokens, usage.long_write_tokens)
    short = min(lost_tokens - long, usage.short_write_tokens)
    paid = Usage(lost_tokens - long - short, 0, short, long)
    return rates.input_usd(paid) - lost_tokens * rates.read
