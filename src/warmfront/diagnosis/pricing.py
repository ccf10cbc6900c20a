"""What an exchange cost, and what its miss did."""

from warmfront.apis.exchange import Exchange
from warmfront.cache.bill import STANDARD
from warmfront.cache.catalog import Catalog
from warmfront.cache.lookup import in_steps
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.explain import Loss
from warmfront.diagnosis.results import Cost, Miss


def rates_of(exchange: Exchange, usage: Usage, catalog: Catalog) -> Rates | None:
    terms = exchange.bill.terms if exchange.bill else STANDARD
    provider, model = exchange.provider, exchange.model
    return catalog.rates(provider, model, exchange.start_s, usage.prompt_tokens, terms)


def cost_of(usage: Usage, rates: Rates) -> Cost:
    usd = rates.input_usd(usage), rates.output_usd(usage), rates.no_cache_input_usd(usage)
    return Cost(*usd, rates.break_even_tokens(usage))


def storage_cost(usage: Usage, hours: float, rates: Rates) -> Cost:
    """An explicit cache is paid once as input and then by the hour. No cache would cost nothing."""
    storage_usd = usage.prompt_tokens * hours * (rates.storage_hour or 0.0)
    return Cost(usage.prompt_tokens * rates.input + storage_usd, 0.0, 0.0)


def priced_miss(loss: Loss, usage: Usage, rules: Rules, rates: Rates | None) -> Miss:
    readable_tokens = in_steps(min(loss.readable_tokens, usage.prompt_tokens), rules)
    lost_tokens = readable_tokens - usage.read_tokens
    miss = Miss(
        cause=loss.cause,
        lost_tokens=lost_tokens,
        lost_usd=_lost_usd(lost_tokens, usage, rates) if rates else None,
        fix=loss.fix,
        path=loss.path,
    )
    if change := loss.change:
        miss.path, miss.offset, miss.pattern = change.path, change.offset, change.pattern
        miss.before, miss.after = change.before, change.after
    return miss


def _lost_usd(lost_tokens: int, usage: Usage, rates: Rates) -> float:
    """What the lost tokens cost, less the read price. They are the first ones after the read."""
    long = min(lost_tokens, usage.long_write_tokens)
    short = min(lost_tokens - long, usage.short_write_tokens)
    paid = Usage(lost_tokens - long - short, 0, short, long)
    return rates.input_usd(paid) - lost_tokens * rates.read
