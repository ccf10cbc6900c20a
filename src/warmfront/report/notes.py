"""What is wrong with traffic as a whole, and is no single request's miss."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from warmfront.diagnosis.fixes import DROPPED_SYSTEM
from warmfront.diagnosis.results import Diagnosis, Unjudged
from warmfront.diagnosis.totals import Totals
from warmfront.report.unread_writes import UnreadWrites

_NOTED_SHARE = 0.01
_FEWEST_REQUESTS = 2
"""One request cannot read what it wrote."""


class NoteKind(StrEnum):
    WRITES_NEVER_READ = "writes_never_read"
    BELOW_BREAK_EVEN = "below_break_even"
    MARKERS_DO_NOTHING = "markers_do_nothing"
    CACHE_UNUSED = "cache_unused"
    REJECTED_MARKERS = "rejected_markers"
    SYSTEM_PROMPT_DROPPED = "system_prompt_dropped"
    UNREAD_WRITES = "unread_writes"
    WRITES_NOT_LOGGED = "writes_not_logged"
    SUMS_OF_ONE_PERIOD = "sums_of_one_period"


class TrafficNote(NamedTuple):
    """Something wrong that is no single request's miss."""

    kind: NoteKind
    text: str


@dataclass(slots=True)
class ModelTraffic:
    """One provider's model, and the counts that the notes on it rest on."""

    name: str
    min_tokens: int
    totals: Totals = field(default_factory=Totals)
    answered: int = 0
    marked: int = 0
    idle_markers: int = 0
    long_unmarked: int = 0
    omits_writes: bool = False
    unpriced_tiers: set[str] = field(default_factory=set)

    def count_markers(self, diagnosis: Diagnosis) -> None:
        usage = diagnosis.usage
        if not any(usage):
            return
        self.answered += 1
        if diagnosis.markers and not diagnosis.server:
            self.marked += 1
            self.idle_markers += usage.prompt_tokens == usage.uncached_tokens
        elif diagnosis.miss is None:
            self.long_unmarked += usage.uncached_tokens >= self.min_tokens


def traffic_notes(
    totals: Totals,
    models: Iterable[ModelTraffic],
    rejected: Counter[str],
    unread: UnreadWrites,
    diagnoses: Iterable[Diagnosis],
) -> list[TrafficNote]:
    """`diagnoses` are searched for exports that repeat a period."""
    notes = _on_caching(totals, models, rejected)
    if unread.usd > _NOTED_SHARE * totals.input_usd:
        text = (
            f"{unread.requests:,} requests wrote {unread.tokens:,} tokens that "
            f"were never read, for ${unread.usd:,.4f} more than plain input. {unread.fix}"
        )
        others = (each for each in notes if each.kind is not NoteKind.WRITES_NEVER_READ)
        notes = [TrafficNote(NoteKind.UNREAD_WRITES, text), *others]
    if _repeats_periods(diagnoses):
        text = (
            "Several exports have different sums for one period and model, so they count as "
            "different organisations'. If one is an earlier download of another, leave it out."
        )
        notes.append(TrafficNote(NoteKind.SUMS_OF_ONE_PERIOD, text))
    if totals.dropped_systems:
        text = f"In {totals.dropped_systems:,} of the requests {DROPPED_SYSTEM}"
        notes.insert(0, TrafficNote(NoteKind.SYSTEM_PROMPT_DROPPED, text))
    return notes


def _repeats_periods(diagnoses: Iterable[Diagnosis]) -> bool:
    files: dict[object, str] = {}
    sums = (each for each in diagnoses if each.unjudged is Unjudged.SUM and not each.client)
    return any(
        files.setdefault((d.start_s, d.model, d.workspace, d.project), d.file) != d.file
        for d in sums
    )


def _on_caching(
    totals: Totals, models: Iterable[ModelTraffic], rejected: Counter[str]
) -> list[TrafficNote]:
    notes = []
    for model in models:
        usage, name = model.totals, model.name
        if usage.written_tokens and not usage.read_tokens and model.answered >= _FEWEST_REQUESTS:
            text = f"{name}: {usage.written_tokens:,} tokens were written and never read."
            notes.append(TrafficNote(NoteKind.WRITES_NEVER_READ, text))
        if model.omits_writes:
            text = (
                f"{name}: the log omits writes, since later requests read tokens that it shows as "
                "plain input. A write costs more than that, so the cost shown is too low."
            )
            notes.append(TrafficNote(NoteKind.WRITES_NOT_LOGGED, text))
        # A conversation's first turns are often under the minimum, and that does no harm.
        if 2 * model.idle_markers > model.marked:
            text = (
                f"{name}: markers did nothing in {model.idle_markers:,} of {model.marked:,} "
                "requests. The prefix is under the model's minimum, or a router removes them."
            )
            notes.append(TrafficNote(NoteKind.MARKERS_DO_NOTHING, text))
        # With nothing ever cached, a prompt that starts anew each time has no miss to show.
        if usage.prompt_tokens == usage.uncached_tokens and model.long_unmarked >= _FEWEST_REQUESTS:
            text = (
                f"{name}: nothing was read or written in {model.answered:,} requests. "
                "If they share a start, check that it comes first, never varies, and is marked."
            )
            notes.append(TrafficNote(NoteKind.CACHE_UNUSED, text))
    amortization = totals.write_amortization
    if amortization and totals.break_even and amortization < totals.break_even:
        text = (
            f"A written token was read {amortization:.2f} times on average, and writing pays only "
            f"from {totals.break_even:.2f} reads: caching cost more than it saved."
        )
        notes.append(TrafficNote(NoteKind.BELOW_BREAK_EVEN, text))
    if rejected:
        text = (
            f"The API refuses the markers of {rejected.total():,} of the requests. "
            f"The commonest reason: {rejected.most_common(1)[0][0]}"
        )
        notes.append(TrafficNote(NoteKind.REJECTED_MARKERS, text))
    return notes
