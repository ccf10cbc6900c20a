"""What many requests like B cost, where each parts from those before it as B does from A."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from warmfront.cache.catalog import Catalog
from warmfront.console.playground.editing import TypedRequest
from warmfront.console.playground.scenario import FIRST_TOKEN_S, START_S, Scenario
from warmfront.diagnosis.results import Diagnosis
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import Feature
from warmfront.simulation.estimate import Workload, cold_requests, estimate

GAPS_S = (0, 1, 3, 10, 60, 240, 300, 600, 1500, 1800, 3300, 3600, 7200, 39_600, 43_200, 86_400)


def _retention_notes(request: TypedRequest) -> list[str]:
    asked = request.prompt.features & {Feature.DAY_RETENTION, Feature.IN_MEMORY}
    if asked and not request.rules.step_tokens:
        return ["This model takes its lifetime from prompt_cache_options, not from the retention."]
    if Feature.DAY_RETENTION in asked:
        return ["A retention of 24 hours is an upper limit. An entry may go after 30 minutes."]
    return []


def compare_costs(
    scenario: Scenario,
    requests: list[TypedRequest],
    shared_tokens: int,
    send_after: Callable[[float], Diagnosis],
    catalog: Catalog,
) -> Fields | None:
    """Input costs at the scenario's gap and at others. None if the model has no price.

    `send_after` sends B that many seconds after A. The policies `ttl_*` have one marker, where
    the shared prefix ends, as in `warmfront estimate`.
    """
    (first, second), sent = requests, cache(send_after)
    cold, warm = sent(0), sent(FIRST_TOKEN_S)
    if cold.counted_cost is None:
        return None
    cold_usd, tokens = cold.counted_cost.input_usd, cold.usage.prompt_tokens
    # A provider that matches tokens also reads the start of a block that differs.
    prefix_tokens = max(1, shared_tokens, warm.usage.read_tokens)
    workload = Workload(
        model=second.model,
        provider=second.provider,
        prefix_tokens=prefix_tokens,
        tail_tokens=max(0, tokens - prefix_tokens),
        requests=scenario.sends,
        every_s=scenario.gap_s,
        first_token_s=FIRST_TOKEN_S,
    )
    found = estimate(workload, catalog, at_s=START_S, replay=False)
    policies: dict[str, int | None] = {"as_sent": None, "no_cache": None}
    if second.rules.takes_markers:
        names = ("ttl_5m", "ttl_1h") if second.rules.takes_long_ttl else ("ttl_5m",)
        policies |= {name: found.break_even[name].ttl_s for name in names}

    def costs_at(gap_s: float) -> dict[str, float]:
        spaced = replace(workload, every_s=gap_s)
        costs = estimate(spaced, catalog, at_s=START_S, replay=False).costs_usd
        # B's bill changes with the gap only where one of A's entries expires.
        expiries_s = [marker.ttl_s for marker in first.cached.markers if marker.ttl_s <= gap_s]
        later, early = sent(max([FIRST_TOKEN_S, *expiries_s])).counted_cost, cold_requests(spaced)
        assert later
        costs["as_sent"] = early * cold_usd + (scenario.sends - early) * later.input_usd
        return {name: round(costs[name], 12) for name in policies}

    return {
        "ttls_s": policies,
        "usd": costs_at(scenario.gap_s),
        "by_gap": [
            {"gap_s": gap_s, "usd": costs_at(gap_s)} for gap_s in sorted({*GAPS_S, scenario.gap_s})
        ],
        "notes": [*found.notes, *_retention_notes(first)],
    }
