"""The one thing to do next, and the bill that it would give."""

import re
from typing import NamedTuple

from warmfront.diagnosis import fixes
from warmfront.diagnosis.results import Cause, Pattern
from warmfront.report.findings import Finding
from warmfront.report.summary import Summary

_PROXY = "warmfront proxy UPSTREAM"
_FIRST_SYSTEM_TEXT = re.compile(
    r"system(\.0\.text)?|instructions|(messages|input)\.0\.content(\.0\.text)?"
    r"|system_?[iI]nstruction(\.parts\.0\.text)?"
)
_LEAST_SHARE = 0.01
_WRITE_PREMIUM = 0.25 / 0.9
"""What a token's first write adds, as a share of what reading it saves."""


class Recommendation(NamedTuple):
    change: str
    command: str | None
    """What makes that change with no change to the program, if anything does."""
    input_usd: float | None
    """An estimate of the input's cost afterwards. None for models with no price."""


def recommend(summary: Summary) -> Recommendation | None:
    """Of all the fixes, the one that saves most."""
    input_usd = summary.totals.whole_input_usd
    avoidable = [each for each in summary.findings if each.avoidable]
    by_order = [each for each in summary.layouts if each.misses]
    options = [
        (_saving_usd(each), each.fix, _command(each))
        for each in avoidable
        if not (each.cause is Cause.FIXED_TEXT_LAST and by_order)
    ]
    options += [(each.saving_usd, each.fix, None) for each in by_order if not each.example.client]
    options.append((summary.unread_writes.usd, summary.unread_writes.fix, None))
    saving_usd, change, command = max(options, key=lambda option: option[0])
    if saving_usd > _LEAST_SHARE * input_usd:
        return Recommendation(change, command, max(0.0, input_usd - saving_usd))
    unpriced = (
        each for each in avoidable if each.lost_usd is None and each.cause is not Cause.UNEXPLAINED
    )
    return next((Recommendation(each.fix, _command(each), None) for each in unpriced), None)


def _saving_usd(finding: Finding) -> float:
    saving_usd = finding.saving_usd or 0.0
    if not finding.example.usage.written_tokens and finding.cause is Cause.NO_MARKER:
        # The first request, which is no miss, would pay for the write.
        return saving_usd - saving_usd / finding.requests * _WRITE_PREMIUM
    return saving_usd


def _command(finding: Finding) -> str | None:
    cause, miss = finding.cause, finding.example.miss
    if cause is Cause.SYSTEM_CHANGED and finding.pattern is Pattern.TIMESTAMP:
        movable = miss and _FIRST_SYSTEM_TEXT.fullmatch(miss.path or "")
        return f"{_PROXY} --move-volatile" if movable else None
    if cause is Cause.TOOLS_CHANGED and finding.pattern in (
        Pattern.REORDERED_TOOLS,
        Pattern.KEY_ORDER,
    ):
        return f"{_PROXY} --stabilize"
    if finding.fix == fixes.UNSPLIT:
        return f"{_PROXY} --split"
    cured = finding.fix in (fixes.UNMARKED, fixes.CONCURRENT) or cause is Cause.OUT_OF_LOOKBACK
    return _PROXY if cured and not finding.example.server else None
