"""A summary in a few plain lines, and the `--max-lost` gate. `run` prints these."""

from collections.abc import Iterator

from warmfront.report.findings import Finding
from warmfront.report.summary import Summary
from warmfront.report.terminal.answers import answers
from warmfront.report.terminal.text import advice, counted, dollars, seconds, tokens, verdict_counts

_FINDINGS = 3


def brief_lines(summary: Summary) -> Iterator[str]:
    given = answers(summary)
    yield from (f"{each.label}: {each.text}" for each in given)
    totals = summary.totals
    yield (
        f"{counted(totals.requests, 'request')} ({verdict_counts(totals)}), "
        f"{totals.read_share or 0:.0%} of the input read from the cache."
    )
    for finding in summary.findings[:_FINDINGS]:
        is_said = given[-1].text.startswith(finding.fix)
        yield f"{_headline(finding)}." + ("" if is_said else f" {advice(finding)}")
    if (hidden := len(summary.findings) - _FINDINGS) > 0:
        yield f"and {counted(hidden, 'more finding')}."
    yield from (note.text for note in summary.notes)
    yield from summary.unjudged_texts()


def gate(summary: Summary, max_lost: float) -> str | None:
    """Why traffic fails `--max-lost`, or None. With nothing judged there is no ground to pass."""
    totals = summary.totals
    if summary.lost_percent > max_lost:
        what = "misses and unread writes" if summary.unread_writes.usd else "misses"
        return (
            f"{what} are {summary.lost_percent:.3g}% of the input, over the limit of {max_lost:g}%"
        )
    if not (totals.hits or totals.new_requests or totals.misses):
        return "no request was both answered and judged, so --max-lost has nothing to pass"
    return None


def _headline(finding: Finding) -> str:
    pattern = f" ({finding.pattern.replace('_', ' ')})" if finding.pattern else ""
    place = f" at {finding.path}" if finding.key.place else ""
    price = dollars(finding.lost_usd) if finding.lost_usd is not None else ""
    price = price or (f"about {seconds(finding.lost_s)} of prefill" if finding.lost_s else "")
    lost = f"{tokens(finding.lost_tokens)} tokens" + (f" ({price})" if price else "")
    return f"{finding.cause}{pattern}{place} lost {lost} in {counted(finding.requests, 'request')}"
