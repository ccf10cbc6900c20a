"""What Gemini's explicit caches cost: their tokens once, and storage until they end."""

from warmfront.apis.exchange import Exchange
from warmfront.apis.gemini.caches import stored_hours
from warmfront.cache.catalog import Catalog
from warmfront.cache.usage import Usage
from warmfront.diagnosis.lineage.references import References, Storage
from warmfront.diagnosis.pricing import rates_of
from warmfront.diagnosis.results import Cost
from warmfront.prompt.model import ONE_HOUR_S


def creation_cost(
    exchange: Exchange, tokens: int, now_s: float, known: References, catalog: Catalog
) -> Cost | None:
    """Storage is counted ahead, for the whole lifetime. No cache would cost nothing."""
    hours = stored_hours(exchange.request or {}, exchange.start_s)
    known.created(exchange, tokens, now_s + hours * ONE_HOUR_S)
    rates = rates_of(exchange, Usage(tokens), catalog)
    return rates and Cost(tokens * (rates.input + hours * (rates.storage_hour or 0.0)), 0.0, 0.0)


def change_cost(
    exchange: Exchange, name: str, now_s: float, known: References, catalog: Catalog
) -> Cost | None:
    """The storage that a new expiry adds. It is negative for an earlier one, or a deletion.

    The exchange gets its cache's model, which such a call does not name.
    """
    # Of a cache from before the log, only an extension's answer gives the size.
    unseen = Storage(exchange.model, exchange.usage.prompt_tokens if exchange.usage else 0, now_s)
    stored = known.storage.get((exchange.workspace, name), unseen)
    exchange.model = stored.model
    if exchange.start_s is None and exchange.method == "DELETE":
        return Cost(0.0, 0.0, 0.0)
    hours = 0 if exchange.method == "DELETE" else stored_hours(exchange.request or {}, now_s)
    until_s = now_s + hours * ONE_HOUR_S
    known.storage[exchange.workspace, name] = stored._replace(paid_until_s=until_s)
    added_hours = (until_s - max(stored.paid_until_s, now_s)) / ONE_HOUR_S
    rates = rates_of(exchange, Usage(stored.tokens), catalog)
    return rates and Cost(stored.tokens * added_hours * (rates.storage_hour or 0.0), 0.0, 0.0)
