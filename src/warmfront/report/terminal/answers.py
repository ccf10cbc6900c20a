"""The three answers that open a report: what it cost, what was wasted, and what to change."""

from typing import NamedTuple

from warmfront.diagnosis.totals import Totals
from warmfront.report.recommendation import Recommendation, recommend
from warmfront.report.summary import Summary
from warmfront.report.terminal.text import counted, dollars, plain, seconds, tokens


class Answer(NamedTuple):
    label: str
    text: str
    style: str = ""


def answers(summary: Summary, *, read_whole: bool = True) -> list[Answer]:
    """`read_whole` is false if some input could not be read, which rules out an all-clear."""
    found = recommend(summary)
    if found:
        change = _change(found, summary.totals.whole_input_usd)
    elif summary.findings:
        change = "No fix is known that would save 1% of the input."
    else:
        change = "These requests show nothing to change."
    return [
        Answer("Cost", _cost(summary.totals)),
        Answer("Wasted", *_waste(summary, read_whole)),
        Answer("Change", change),
    ]


def _change(found: Recommendation, input_usd: float) -> str:
    text = plain(found.change)
    if found.input_usd is not None:
        text += f" Input would cost about {dollars(found.input_usd)}, not {dollars(input_usd)}."
    return f"{text} Or run: {found.command}" if found.command else text


def _cost(totals: Totals) -> str:
    if not (totals.prompt_tokens or (totals.priced and totals.cost_usd)):
        return "Unknown, since no request has a bill."
    if not totals.priced:
        computed = tokens(totals.prompt_tokens - totals.read_tokens)
        return f"No price is known. {computed} prompt tokens were computed."
    text = f"{dollars(totals.input_usd)} for input"
    text += f", and {dollars(totals.output_usd)} for output." if totals.output_usd else "."
    if totals.predicted_requests:
        unanswered = counted(totals.predicted_requests, "request")
        text += f" This is an estimate and no bill, since {unanswered} had no response."
    return text


def _waste(summary: Summary, read_whole: bool) -> tuple[str, str]:
    totals, parts = summary.totals, []
    if not summary.findings:
        return _without_misses(summary, read_whole)
    if totals.unpriced_lost_tokens:
        took = f" (about {seconds(totals.lost_s)} of prefill)" if totals.lost_s else ""
        parts.append(f"{tokens(totals.unpriced_lost_tokens)} tokens computed again{took}")
    if totals.lost_usd or not parts:
        parts.insert(0, f"{dollars(totals.lost_usd)} of input")
    text = f"{' and '.join(parts)}, on {counted(totals.misses, 'cache miss', 'cache misses')}."
    if usd := summary.unread_writes.usd:
        text += f" Another {dollars(usd)} was paid to cache text that was never reused."
    return text, "red"


def _without_misses(summary: Summary, read_whole: bool) -> tuple[str, str]:
    totals = summary.totals
    failed, judged = totals.failed_requests, totals.hits + totals.new_requests
    if failed and failed == totals.requests:
        return "Every request failed.", "red"
    if not judged:
        return "No request could be judged, so misses cannot be ruled out.", "yellow"
    if not totals.is_clear:
        text = f"Only {judged:,} of the requests could be judged, and none of those missed."
        return text, "red" if failed > judged else "yellow"
    if not read_whole:
        return "No misses in what could be read, which is not all of the input.", "yellow"
    if summary.lost_percent >= 1:
        return "No misses, but you paid to cache text that was never reused.", "yellow"
    if not totals.read_tokens and totals.requests > 1:
        return "No misses, but nothing was read from the cache.", "yellow"
    if totals.predicted_requests:
        return "No misses are predicted. Only responses can confirm that.", ""
    return "No misses: nothing reusable was lost.", "green"
