"""What changed between an earlier log and a later one."""

from typing import NamedTuple

from warmfront.diagnosis.totals import Totals
from warmfront.report.findings import Finding
from warmfront.report.summary import Summary


class Figures(NamedTuple):
    requests: int
    read_share: float | None
    request_input_usd: float | None
    """The mean input cost of a request that was billed."""
    lost_percent: float


class Comparison(NamedTuple):
    before: Figures
    after: Figures
    new_findings: list[Finding]
    gone_findings: list[Finding]


def compare_reports(before: Summary, after: Summary) -> Comparison:
    """Findings are the same if their cause, place and pattern are."""
    old, new = ({finding.key for finding in each.findings} for each in (before, after))
    return Comparison(
        _figures(before),
        _figures(after),
        [each for each in after.findings if each.key not in old],
        [each for each in before.findings if each.key not in new],
    )


def _figures(summary: Summary) -> Figures:
    totals = summary.totals
    return Figures(totals.requests, totals.read_share, _mean_usd(totals), summary.lost_percent)


def _mean_usd(totals: Totals) -> float | None:
    uncounted = totals.unbilled_requests - totals.predicted_requests + totals.unpriced_requests
    counted = totals.requests - totals.failed_requests - uncounted
    return totals.input_usd / counted if counted > 0 and not totals.uncounted_rows else None
