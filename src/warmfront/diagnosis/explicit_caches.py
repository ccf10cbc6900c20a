"""What Gemini's explicit caches cost: their tokens once, and storage until they end."""

from msgspec.structs import replace

from warmfront.cache.usage import Usage
from warmfront.diagnosis.facts import CacheCall, Facts
from warmfront.diagnosis.lineage.references import References, Storage
from warmfront.diagnosis.results import Cost, Diagnosis, Estimate
from warmfront.prompt.model import ONE_HOUR_S


def price_cache_call(
    facts: Facts, call: CacheCall, diagnosis: Diagnosis, known: References
) -> None:
    """Such a call reads nothing and could not have, so its bill is all there is to judge."""
    if not call.creates:
        diagnosis.model, diagnosis.cost = _change(facts, call, known)
        diagnosis.billed, diagnosis.markers, diagnosis.by_prediction = Usage(), 0, False
    else:
        sent = Usage(
            0, 0, sum(block.tokens for block in facts.prompt.blocks) if facts.prompt else 0
        )
        cost = _creation(facts, call, (diagnosis.billed or sent).prompt_tokens, known)
        diagnosis.cost = cost if diagnosis.billed else None
        if facts.prompt:
            diagnosis.predicted = Estimate(sent, None if diagnosis.billed else cost)
    if diagnosis.billed or diagnosis.by_prediction:
        diagnosis.unjudged = None


def _creation(facts: Facts, call: CacheCall, tokens: int, known: References) -> Cost | None:
    """Storage is counted ahead, for the whole lifetime. No cache would cost nothing."""
    known.created(facts, call.name, tokens, facts.moment.start_s + call.hours * ONE_HOUR_S)
    rates = facts.tariff.rates(Usage(tokens))
    return rates and Cost(
        tokens * (rates.input + call.hours * (rates.storage_hour or 0.0)), 0.0, 0.0
    )


def _change(facts: Facts, call: CacheCall, known: References) -> tuple[str, Cost | None]:
    """The cache's model, which such a call does not name, and the storage that it adds.

    That is negative for an earlier expiry, or a deletion.
    """
    now_s, key = facts.moment.start_s, (facts.scope[1], call.name)
    # Of a cache from before the log, only an extension's answer gives the size.
    unseen = Storage(facts.model, facts.usage.prompt_tokens if facts.usage else 0, now_s)
    stored = known.storage.get(key, unseen)
    if call.deletes and facts.tariff.at_s is None:
        return stored.model, Cost(0.0, 0.0, 0.0)
    until_s = now_s + call.hours * ONE_HOUR_S
    known.storage[key] = stored._replace(paid_until_s=until_s)
    added_hours = (until_s - max(stored.paid_until_s, now_s)) / ONE_HOUR_S
    rates = replace(facts.tariff, model=stored.model).rates(Usage(stored.tokens))
    usd = rates and stored.tokens * added_hours * (rates.storage_hour or 0.0)
    return stored.model, None if usd is None else Cost(usd, 0.0, 0.0)
