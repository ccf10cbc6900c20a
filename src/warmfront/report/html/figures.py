"""Totals and time buckets, spelled as the pages' scripts read them."""

import math
from collections.abc import Mapping

from warmfront.diagnosis.totals import Totals
from warmfront.ledger import Savings
from warmfront.prompt.jsontext import Fields
from warmfront.report.result import input_costs_json, is_negligible, savings_json, totals_json

_BUCKETS = 60
_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200, 86400)


def page_totals(totals: Totals, whole: Totals | None = None) -> Fields:
    """A part of a `whole` has dollars if that does, so a chart has them in all bars or none."""
    priced = (whole or totals).priced
    return totals_json(totals, priced=priced) | {
        **input_costs_json(totals, priced=priced),
        "clear": totals.is_clear,
        "misses": totals.misses,
        "failed_requests": totals.failed_requests,
        "unjudged": totals.unjudged_requests + totals.uncounted_rows,
        "dropped_systems": totals.dropped_systems,
        "unpriced_requests": totals.unpriced_requests,
        "hit_first_token_s": totals.hit_first_token_s,
        "miss_first_token_s": totals.miss_first_token_s,
    }


def page_savings(savings: Savings | None) -> Fields | None:
    return savings and (savings_json(savings) or {}) | {"negligible": is_negligible(savings)}


def page_series(
    by_bucket: Mapping[int, Totals], buckets: range, step_s: int, whole: Totals
) -> list[Fields]:
    return [
        {"start_s": bucket * step_s} | page_totals(by_bucket.get(bucket, Totals()), whole)
        for bucket in buckets
    ]


def step_s_for(span_s: float) -> int:
    """The shortest round step that cuts a span into no more buckets than a chart shows well."""
    least_s = span_s / _BUCKETS
    whole_days_s = math.ceil(least_s / _STEPS_S[-1]) * _STEPS_S[-1]
    return next((step_s for step_s in _STEPS_S if step_s >= least_s), whole_days_s)
