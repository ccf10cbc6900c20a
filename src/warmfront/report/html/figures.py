"""Totals and time buckets, spelled as the pages' scripts read them."""

import math
from typing import Any

from warmfront.report.result import usage_json
from warmfront.report.summary import Summary

Object = dict[str, Any]

_BUCKETS = 60
_STEPS_S = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 10800, 21600, 43200, 86400)


def totals_object(summary: Summary) -> Object:
    """Dollars are None where nothing has a price, since that is not the same as free."""
    totals = summary.totals
    priced = totals.cost_usd > 0 or not summary.unpriced
    return {
        "requests": totals.requests,
        "unpriced_requests": sum(summary.unpriced.values()),
        "misses": totals.missed_requests,
        "lost_tokens": totals.lost_tokens,
        **usage_json(totals.usage),
        "cost_usd": totals.cost_usd if priced else None,
        "uncached_cost_usd": totals.uncached_cost_usd if priced else None,
        "lost_usd": totals.lost_usd if priced else None,
        "read_ratio": totals.read_ratio,
        "write_amortization": totals.write_amortization,
        "break_even": totals.break_even,
    }


def step_s_for(span_s: float) -> int:
    """The shortest round step that cuts a span into no more buckets than a chart shows well."""
    least_s = span_s / _BUCKETS
    whole_days_s = math.ceil(least_s / _STEPS_S[-1]) * _STEPS_S[-1]
    return next((step_s for step_s in _STEPS_S if step_s >= least_s), whole_days_s)
