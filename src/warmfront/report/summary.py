"""Many diagnoses as one account: totals, findings, notes, and how well the rules predicted."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from operator import add
from typing import NamedTuple

from warmfront.cache.catalog import Catalog
from warmfront.cache.prices import PriceBook
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Cause, Diagnosis, FindingKey, Miss, Pattern, finding_key

_CLOSE_SHARE = 0.1
_FEWEST_REQUESTS = 2
"""One request cannot read what it wrote."""
_LISTED = Catalog()


@dataclass(slots=True, kw_only=True)
class Finding:
    """Misses with one cause, place and pattern."""

    key: FindingKey
    path: str | None
    """The misses' common path, with `*` for a position that varies."""
    example: Diagnosis
    """The request with the dearest miss."""
    fix: str
    requests: int = 0
    lost_tokens: int = 0
    lost_usd: float | None = None
    """Of the priced misses. None if none is priced."""

    @property
    def cause(self) -> Cause:
        return self.key.cause

    @property
    def pattern(self) -> Pattern | None:
        return self.key.pattern


@dataclass(slots=True)
class Totals:
    """Dollars leave out unpriced models. Tokens do not."""

    requests: int = 0
    failed_requests: int = 0
    unbilled_requests: int = 0
    """They have no usage, so their predictions stand in."""
    missed_requests: int = 0
    usage: Usage = field(default_factory=Usage)
    input_usd: float = 0.0
    output_usd: float = 0.0
    no_cache_input_usd: float = 0.0
    lost_tokens: int = 0
    lost_usd: float = 0.0
    break_even: float | None = None
    """The reads per written token that repay the write premium. None with no priced writes."""
    pings: int = 0
    ping_usd: float = 0.0
    ping_saved_usd: float = 0.0

    @property
    def cost_usd(self) -> float:
        return self.input_usd + self.output_usd

    @property
    def uncached_cost_usd(self) -> float:
        """What the same requests would cost with no caching, output included."""
        return self.no_cache_input_usd + self.output_usd

    @property
    def input_saving(self) -> float | None:
        """The share of the input cost that caching saved. Negative if it added to it."""
        return 1 - self.input_usd / self.no_cache_input_usd if self.no_cache_input_usd else None

    @property
    def read_ratio(self) -> float | None:
        """Read / (read + uncached)."""
        base = self.usage.read_tokens + self.usage.uncached_tokens
        return self.usage.read_tokens / base if base else None

    @property
    def write_amortization(self) -> float | None:
        """Read / written."""
        written = self.usage.written_tokens
        return self.usage.read_tokens / written if written else None


@dataclass(slots=True)
class Agreement:
    """Predicted against billed reads, for exchanges that have both a request and a bill."""

    exact: int = 0
    close: int = 0
    """The prediction was an estimate, and within a tenth."""
    warm: int = 0
    """More was read than predicted: the cache was warm before the log began."""
    short: int = 0
    """Less was read than predicted."""

    @property
    def compared(self) -> int:
        return self.exact + self.close + self.warm + self.short

    @property
    def agreed(self) -> int:
        return self.exact + self.close

    def add(self, diagnosis: Diagnosis) -> None:
        if diagnosis.billed is None or diagnosis.predicted is None or diagnosis.markers is None:
            return
        billed, predicted = diagnosis.billed.read_tokens, diagnosis.predicted.read_tokens
        if billed == predicted:
            self.exact += 1
        elif diagnosis.estimated and abs(billed - predicted) <= _CLOSE_SHARE * billed:
            self.close += 1
        elif billed > predicted:
            self.warm += 1
        else:
            self.short += 1


class NoteKind(StrEnum):
    WRITES_NEVER_READ = "writes_never_read"
    BELOW_BREAK_EVEN = "below_break_even"
    MARKERS_DO_NOTHING = "markers_do_nothing"
    CACHE_UNUSED = "cache_unused"
    REJECTED_MARKERS = "rejected_markers"


class Note(NamedTuple):
    """Something wrong that is no single request's miss."""

    kind: NoteKind
    text: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    totals: Totals
    findings: list[Finding]
    """Dearest first."""
    notes: list[Note]
    agreement: Agreement
    unpriced: dict[str, int]
    """Requests by model, for models with no known price."""


def summarize(diagnoses: Iterable[Diagnosis], catalog: Catalog | None = None) -> Summary:
    """Add up diagnoses in one pass. `catalog` gives the break-even only: costs are theirs."""
    totals, agreement, catalog = Totals(), Agreement(), catalog or _LISTED
    findings: dict[FindingKey, Finding] = {}
    models: dict[tuple[str, str], _Model] = {}
    rejected: Counter[str] = Counter()
    for diagnosis in diagnoses:
        model = models.get((diagnosis.provider, diagnosis.model))
        if model is None:
            model = models[diagnosis.provider, diagnosis.model] = _Model(diagnosis, catalog)
        model.add(diagnosis)
        _add_cost(totals, diagnosis)
        agreement.add(diagnosis)
        if diagnosis.miss is not None:
            _add_miss(totals, findings, diagnosis, diagnosis.miss)
        if diagnosis.rejection:
            rejected[diagnosis.rejection] += 1
    totals.usage = Usage(*map(sum, zip(*(each.tokens for each in models.values()), strict=True)))
    totals.break_even = _break_even(models.values(), catalog.prices)
    unpriced: Counter[str] = Counter()
    for model in models.values():
        unpriced[model.first.model] += model.unpriced
    return Summary(
        totals=totals,
        findings=sorted(findings.values(), key=lambda f: (-(f.lost_usd or 0), -f.lost_tokens)),
        notes=_notes(totals, list(models.values()), rejected),
        agreement=agreement,
        unpriced=dict(+unpriced),
    )


class _Model:
    """The counts of one provider's model."""

    def __init__(self, first: Diagnosis, catalog: Catalog) -> None:
        self.first = first
        self.min_tokens = catalog.rules(first.provider, first.model).min_tokens
        self.tokens = [0] * len(Usage._fields)
        self.requests = self.unpriced = self.marked = self.idle_markers = self.passed_by = 0

    def add(self, diagnosis: Diagnosis) -> None:
        usage = diagnosis.usage
        if not any(usage):
            return
        self.tokens = list(map(add, self.tokens, usage))
        self.requests += 1
        self.unpriced += diagnosis.cost is None
        if diagnosis.markers:
            self.marked += 1
            self.idle_markers += usage.prompt_tokens == usage.uncached_tokens
        elif diagnosis.miss is None:
            self.passed_by += usage.uncached_tokens >= self.min_tokens


def _add_cost(totals: Totals, diagnosis: Diagnosis) -> None:
    totals.requests += 1
    if diagnosis.billed is None:
        failed = diagnosis.rejection is not None or (diagnosis.status or 0) >= 400
        totals.failed_requests += failed
        totals.unbilled_requests += not failed
    totals.pings += diagnosis.ping
    totals.ping_saved_usd += diagnosis.ping_saved_usd
    if (cost := diagnosis.cost) is None:
        return
    totals.input_usd += cost.input_usd
    totals.output_usd += cost.output_usd
    if diagnosis.ping:
        # With no cache there would have been no ping.
        totals.ping_usd += cost.input_usd + cost.output_usd
    else:
        totals.no_cache_input_usd += cost.no_cache_input_usd


def _add_miss(
    totals: Totals, findings: dict[FindingKey, Finding], diagnosis: Diagnosis, miss: Miss
) -> None:
    totals.missed_requests += 1
    totals.lost_tokens += miss.lost_tokens
    totals.lost_usd += miss.lost_usd or 0.0
    key = finding_key(miss)
    finding = findings.get(key)
    if finding is None:
        finding = findings[key] = Finding(key=key, path=miss.path, example=diagnosis, fix=miss.fix)
    finding.requests += 1
    finding.lost_tokens += miss.lost_tokens
    if miss.lost_usd is not None:
        finding.lost_usd = (finding.lost_usd or 0.0) + miss.lost_usd
    if finding.path != miss.path:
        finding.path = _common_path(finding.path, miss.path)
    if _weight(miss) > _weight(finding.example.miss or miss):
        finding.example, finding.fix = diagnosis, miss.fix


def _weight(miss: Miss) -> tuple[float, int]:
    return miss.lost_usd or 0.0, miss.lost_tokens


def _common_path(first: str | None, second: str | None) -> str | None:
    steps = []
    for one, other in zip((first or "").split("."), (second or "").split("."), strict=False):
        if one != other and not other.isdigit():
            break
        steps.append(one if one == other else "*")
    return ".".join(steps) or None


def _break_even(models: Iterable[_Model], prices: PriceBook) -> float | None:
    """The mean over written tokens."""
    written = reads_needed = 0.0
    for model in models:
        usage, first = Usage(*model.tokens), model.first
        if usage.written_tokens and (
            rates := prices.rates(first.provider, first.model, first.start_s)
        ):
            for tokens, long in (
                (usage.short_write_tokens, False),
                (usage.long_write_tokens, True),
            ):
                if tokens and math.isfinite(needed := rates.break_even(long=long)):
                    written += tokens
                    reads_needed += tokens * needed
    return reads_needed / written if written else None


def _notes(totals: Totals, models: list[_Model], rejected: Counter[str]) -> list[Note]:
    notes = []
    for model in models:
        usage, name = Usage(*model.tokens), model.first.model
        if usage.written_tokens and not usage.read_tokens and model.requests >= _FEWEST_REQUESTS:
            text = f"{name}: {usage.written_tokens:,} tokens were written and never read."
            notes.append(Note(NoteKind.WRITES_NEVER_READ, text))
        # A conversation's first turns are often under the minimum, and that does no harm.
        if 2 * model.idle_markers > model.marked:
            text = (
                f"{name}: markers did nothing in {model.idle_markers:,} of {model.marked:,} "
                "requests. The prefix is under the model's minimum, or the markers are dropped."
            )
            notes.append(Note(NoteKind.MARKERS_DO_NOTHING, text))
        # With nothing ever cached, a prompt that starts anew each time has no miss to show.
        if usage.prompt_tokens == usage.uncached_tokens and model.passed_by >= _FEWEST_REQUESTS:
            text = (
                f"{name}: nothing was read or written in {model.requests:,} requests. "
                "If they share a start, check that it comes first, never varies, and is marked."
            )
            notes.append(Note(NoteKind.CACHE_UNUSED, text))
    amortization = totals.write_amortization
    if amortization and totals.break_even and amortization < totals.break_even:
        text = (
            f"Each written token was read {amortization:.2f} times, under the break-even of "
            f"{totals.break_even:.2f}: caching cost more than it saved."
        )
        notes.append(Note(NoteKind.BELOW_BREAK_EVEN, text))
    if rejected:
        text = (
            f"The API refuses the markers of {rejected.total():,} of the requests. "
            f"The commonest reason: {rejected.most_common(1)[0][0]}"
        )
        notes.append(Note(NoteKind.REJECTED_MARKERS, text))
    return notes
