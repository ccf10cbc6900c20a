"""What a steady workload costs under each policy, from its sizes and rate alone.

Evenly spaced requests are of two kinds: those that find no entry, and those that follow a writer.
The cache prices one of each, and the rest is counting. The gateway learns as it goes, so it is
replayed on the first requests, and its last ones stand for all that follow.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange, provider_of
from warmfront.apis.table import APIS, parse_prompt
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.lookup import Query
from warmfront.cache.prices import PriceBook, Rates
from warmfront.cache.prompt_cache import PromptCache
from warmfront.cache.rules import Rules
from warmfront.diagnosis.sizes import CLOSING_TOKENS
from warmfront.errors import InputError
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.keys import prefix_keys
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S, Marker, Prompt, estimate_tokens
from warmfront.simulation.compare import simulate

MAX_REQUESTS = 10**9
MAX_PROMPT_TOKENS = 10**7
MAX_GAP_S = 30 * 86_400
REPLAYED_REQUESTS = 120


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Each request is the same prefix and a tail of its own."""

    model: str
    prefix_tokens: int
    tail_tokens: int
    requests: int
    every_s: float
    first_token_s: float = 1.0
    """Requests that start within this time of the first cannot read what it writes."""
    provider: Provider | None = None
    """None to go by the model's name."""


class BreakEven(NamedTuple):
    ttl_s: int
    reads_per_write: float | None
    requests: int | None
    """The fewest, each within the lifetime of the last, that cost less than with no cache."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    costs_usd: dict[str, float]
    """Of input, by policy. `as_sent` has no markers, and `ttl_*` have one on the prefix."""
    break_even: dict[str, BreakEven]
    """For each `ttl_*` policy. Its figures are None if no number of reads repays a write."""
    rules: Rules
    notes: list[str]

    def to_json(self) -> Fields:
        return {
            "policies": {name: {"input_cost_usd": usd} for name, usd in self.costs_usd.items()},
            "break_even": {name: each._asdict() for name, each in self.break_even.items()},
            "notes": self.notes,
        }


def estimate(
    workload: Workload,
    catalog: Catalog | None = None,
    *,
    at_s: float = 0.0,
    replay: bool = True,
) -> Estimate:
    """Price a workload as of `at_s`, or the catalog's own date. Its length does not add time.

    Without `replay`, the slow policies `warmfront` and `hindsight` are left out.
    """
    _check(workload)
    catalog, provider = catalog or Catalog(), workload.provider or provider_of(workload.model)
    tokens = workload.prefix_tokens + workload.tail_tokens
    rules = catalog.rules(provider, workload.model)
    rates = catalog.rates(provider, workload.model, at_s or None, tokens)
    if rates is None:
        raise InputError(f"no price is known for {workload.model}. Give one with --models FILE.")
    long = rules.takes_markers and rules.takes_long_ttl
    costs = {
        "as_sent": _marked_usd(workload, None, rules, rates),
        "no_cache": workload.requests * tokens * rates.input,
        "ttl_5m": _marked_usd(workload, FIVE_MINUTES_S, rules, rates),
        "ttl_1h": _marked_usd(workload, ONE_HOUR_S if long else FIVE_MINUTES_S, rules, rates),
    }
    if replay and rules.takes_markers:
        costs |= _replayed_usd(workload, provider, rules, rates)
        costs["hindsight"] = min(costs.values())
    elif replay:
        costs["warmfront"] = costs["hindsight"] = costs["as_sent"]
    return Estimate(
        costs_usd={name: round(usd, 12) for name, usd in costs.items()},
        break_even={
            "ttl_5m": _break_even(rules.short_ttl_s, rates.break_even()),
            "ttl_1h": _break_even(
                rules.long_ttl_s if long else rules.short_ttl_s, rates.break_even(long=long)
            ),
        },
        rules=rules,
        notes=list(_notes(workload, rules)),
    )


def _check(workload: Workload) -> None:
    for name, value, least, most in (
        ("the prefix", workload.prefix_tokens, 1, MAX_PROMPT_TOKENS),
        ("the tail", workload.tail_tokens, 0, MAX_PROMPT_TOKENS),
        ("the number of requests", workload.requests, 1, MAX_REQUESTS),
        ("the seconds between requests", workload.every_s, 0, MAX_GAP_S),
        ("the seconds to the first token", workload.first_token_s, 0, ONE_HOUR_S),
    ):
        if not least <= value <= most:
            raise InputError(f"{name} must be from {least} to {most:,}")


def _request(workload: Workload, number: int, dialect: Dialect) -> tuple[Fields, Prompt]:
    """A short body that stands for the request, and its prompt at the workload's sizes."""
    head = [{"type": "input_text", "text": "The prefix."}]
    tail = {"role": "user", "content": str(number)}
    body: Fields = {"model": workload.model, "max_tokens": 1}
    if dialect is Dialect.MESSAGES:
        body |= {"system": [head[0] | {"type": "text"}], "messages": [tail]}
    elif dialect is Dialect.CONVERSE:
        turn = tail | {"content": [{"text": str(number)}]}
        body |= {"system": [{"text": head[0]["text"]}], "messages": [turn]}
    else:
        body["input"] = [{"role": "developer", "content": head}, tail]
    prompt = parse_prompt(body, dialect)
    sizes = workload.prefix_tokens, workload.tail_tokens
    blocks = (b._replace(tokens=n) for b, n in zip(prompt.blocks, sizes, strict=True) if n)
    return body, replace(prompt, blocks=tuple(blocks))


def _marked_usd(workload: Workload, ttl_s: int | None, rules: Rules, rates: Rates) -> float:
    cache, usd = PromptCache(), []
    markers = (Marker(0, ttl_s, ()),) if ttl_s and rules.takes_markers else ()
    for number in range(2):
        sent = replace(_request(workload, number, Dialect.MESSAGES)[1], markers=markers)
        prompt, start_s = as_cached(sent, rules), number * workload.every_s
        ends = estimate_tokens(prompt)
        query = Query(prompt, prefix_keys(prompt, ()), ends.__getitem__, ends[-1], rules)
        plan = cache.look_up(query, start_s)
        cache.commit(plan, start_s, start_s)
        usd.append(rates.input_usd(plan.usage))
    cold = cold_requests(workload)
    return cold * usd[0] + (workload.requests - cold) * usd[1]


def cold_requests(workload: Workload) -> int:
    """Those that start before the first one's answer does."""
    if workload.first_token_s <= workload.every_s:
        return 1
    if workload.first_token_s >= workload.every_s * workload.requests:
        return workload.requests
    return math.ceil(round(workload.first_token_s / workload.every_s, 9))


def _replayed_usd(
    workload: Workload, provider: Provider, rules: Rules, rates: Rates
) -> dict[str, float]:
    # One price for the whole workload, however many days it lasts.
    catalog = Catalog(rules, PriceBook({"*": rates}))
    counts = min(workload.requests, REPLAYED_REQUESTS), REPLAYED_REQUESTS // 2
    runs = (
        simulate([islice(_exchanges(workload, provider, rules), count)], catalog).costs_usd
        for count in counts
    )
    whole, rest = next(runs), workload.requests - counts[0]
    half = next(runs) if rest else whole
    return {
        name: whole[name] + rest * (whole[name] - half[name]) / counts[1]
        for name in ("warmfront", "hindsight")
    }


def _exchanges(workload: Workload, provider: Provider, rules: Rules) -> Iterator[Exchange]:
    dialect = Dialect.CONVERSE if provider is Provider.BEDROCK else Dialect.MESSAGES
    dialect = Dialect.OPENAI_RESPONSES if rules.automatic else dialect
    # Diagnosis adds the tokens that close a prompt, which a workload's sizes include.
    sized = replace(workload, tail_tokens=max(1, workload.tail_tokens - CLOSING_TOKENS))
    for number in range(workload.requests):
        body, prompt = _request(sized, number if workload.tail_tokens else 0, dialect)
        start_s = 1 + number * workload.every_s
        yield Exchange(
            provider=APIS[dialect].provider,
            model=workload.model,
            start_s=start_s,
            first_token_s=start_s + workload.first_token_s,
            request=body,
            prompt=prompt,
        )


def _break_even(ttl_s: int, reads: float) -> BreakEven:
    if reads == math.inf:
        return BreakEven(ttl_s, None, None)
    return BreakEven(ttl_s, reads, math.floor(round(reads, 9)) + 2)


def _notes(workload: Workload, rules: Rules) -> Iterator[str]:
    if workload.prefix_tokens < rules.min_tokens:
        yield f"This model caches no prefix under {rules.min_tokens:,} tokens."
    if not rules.takes_markers:
        yield "This model takes no markers, so there is no lifetime to choose."
    elif not rules.takes_long_ttl:
        yield "This model has one lifetime, so asking for the longer changes nothing."
    if rules.automatic:
        yield "This provider's cache is best effort, so a real bill can be higher."
    if not rules.ttl_known:
        yield f"It publishes no lifetime, and {rules.short_ttl_s / 60:g} minutes is assumed."
    if (cold := cold_requests(workload)) > 1:
        yield f"The first {cold:,} requests start before any answer, so none of them reads."
