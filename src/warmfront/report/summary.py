"""Many diagnoses as one account: totals, findings, notes, and how well the rules predicted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from warmfront.cache.catalog import Catalog
from warmfront.cache.servers import SERVERS
from warmfront.diagnosis.clients import BEYOND_CONTROL, LONGER_LIFETIME, TAILORED
from warmfront.diagnosis.explain import entry_tokens
from warmfront.diagnosis.fixes import DROPPED_SYSTEM, OR_PINGS, UNREAD_WRITES
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.results import (
    Cause,
    Diagnosis,
    FindingKey,
    Miss,
    Pattern,
    Unjudged,
    Verdict,
    finding_key,
)
from warmfront.diagnosis.totals import Totals
from warmfront.report.unread_writes import UnreadWrites, unread_writes

_CLOSE_SHARE = 0.1
_NOTED_SHARE = 0.01
_FEWEST_REQUESTS = 2
"""One request cannot read what it wrote."""
_UNJUDGED = {
    Unjudged.NOT_DIAGNOSED: "diagnosis was overloaded or stalled, so only their bills were kept",
    Unjudged.NO_RESPONSE: "the line has no response, so nothing is counted. Log the response",
    Unjudged.NO_USAGE: "the response has no usage that can be read. Log the whole response, and "
    "stream with stream_options.include_usage",
    Unjudged.NO_CACHE_COUNTS: "the usage has no cache counts. Log the provider's usage unchanged",
    Unjudged.NO_CONVERSATION: "nothing says what they continue. Log a session's id, or the bodies",
    Unjudged.NO_REQUEST: "they used no cache, and may repeat a prefix. Log the request bodies",
    Unjudged.NO_EARLIER_REQUEST: "they may continue a request that is not fully on record. Log "
    "the same fields for every request",
    Unjudged.NO_MARKERS: "a prefix repeats, and spans do not show whether it was marked. Use "
    "`warmfront check` on a request",
    Unjudged.MAY_BE_NEW: "usage alone does not show whether they began anew. Log the bodies",
    Unjudged.NO_ENDING: "an older release stored them, and not whether their answers ended",
    Unjudged.SEVERAL_CALLS: "the usage sums several calls. Log the request bodies",
    Unjudged.BATCH: "a batch's lines run at once, and hit the cache by chance",
    Unjudged.SUM: "the log holds only their sums. Log single requests, as `warmfront proxy` does",
}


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
    lost_s: float | None = None
    """Of prefill, for the misses that have no price."""
    saving_usd: float | None = None
    """What the fix would have saved, less its own cost. None where that is not known."""

    @property
    def avoidable(self) -> bool:
        """Whether the user can do anything about it."""
        return self.fix not in BEYOND_CONTROL

    @property
    def cause(self) -> Cause:
        return self.key.cause

    @property
    def pattern(self) -> Pattern | None:
        return self.key.pattern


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
    SYSTEM_PROMPT_DROPPED = "system_prompt_dropped"
    UNREAD_WRITES = "unread_writes"
    WRITES_NOT_LOGGED = "writes_not_logged"
    SUMS_OF_ONE_PERIOD = "sums_of_one_period"


class TrafficNote(NamedTuple):
    """Something wrong that is no single request's miss."""

    kind: NoteKind
    text: str


@dataclass(frozen=True, kw_only=True)
class Summary:
    totals: Totals
    findings: list[Finding]
    """Dearest first."""
    notes: list[TrafficNote]
    agreement: Agreement
    unpriced: dict[str, int]
    """Requests by model, for models with no known price."""
    unjudged: dict[Unjudged, int]
    """Requests by reason. A sum that does not count its requests is one."""
    unread_writes: UnreadWrites
    layouts: list[Layout]
    """Each kind of prompt: those in the wrong order first, and then the commonest."""
    silent_servers: list[str]
    """The self-hosted servers that gave no count of cached tokens."""

    @property
    def lost_percent(self) -> float:
        """Misses and unread writes, as a share of the input cost. `--max-lost` limits this."""
        lost_usd = self.totals.lost_usd + self.unread_writes.usd
        return replace(self.totals, lost_usd=lost_usd).lost_percent

    def unjudged_texts(self) -> list[str]:
        return [
            f"No miss can be told in {self._amount(reason, count)}: {self._why(reason)}."
            for reason, count in self.unjudged.items()
        ]

    def _why(self, reason: Unjudged) -> str:
        if reason is Unjudged.NO_CACHE_COUNTS and self.silent_servers:
            advice = "; ".join(SERVERS[name].counts_advice for name in self.silent_servers)
            return f"the server gives no count of cached tokens ({advice})"
        return _UNJUDGED[reason]

    def _amount(self, reason: Unjudged, count: int) -> str:
        if reason is Unjudged.SUM and self.totals.uncounted_rows:
            return "these rows"
        return f"{count:,} request{'s' * (count != 1)}"


def summarize(
    diagnoses: Sequence[Diagnosis], catalog: Catalog | None = None, layouts: Iterable[Layout] = ()
) -> Summary:
    """`catalog` gives the models' minimum lengths, and the price of a longer lifetime."""
    agreement, catalog = Agreement(), catalog or Catalog()
    findings: dict[tuple[FindingKey, str], Finding] = {}
    unjudged: Counter[Unjudged] = Counter()
    models: dict[tuple[str, str], _ModelTraffic] = {}
    rejected: Counter[str] = Counter()
    silent: dict[str, None] = {}
    uncounted = Unjudged.NO_CACHE_COUNTS
    for diagnosis in diagnoses:
        key = (diagnosis.rules_name, diagnosis.model)
        if (model := models.get(key)) is None:
            model = models[key] = _ModelTraffic(diagnosis.model, entry_tokens(catalog.rules(*key)))
        model.totals.add(diagnosis)
        if diagnosis.ping:
            continue
        if diagnosis.unjudged and diagnosis.verdict is Verdict.UNJUDGED:
            unjudged[diagnosis.unjudged] += diagnosis.requests or 1
            if diagnosis.server and diagnosis.unjudged is Unjudged.NO_CACHE_COUNTS:
                silent[diagnosis.server] = None
        if diagnosis.unpriced_tier:
            model.unpriced_tiers.add(diagnosis.unpriced_tier)
        model.omits_writes |= diagnosis.omits_writes
        if not diagnosis.dropped_system and diagnosis.unjudged is not uncounted:
            model.count_markers(diagnosis)
            agreement.add(diagnosis)
        if diagnosis.miss is not None:
            _add_miss(findings, diagnosis, diagnosis.miss)
        if diagnosis.rejection:
            rejected[diagnosis.rejection] += 1
    totals = sum((model.totals for model in models.values()), Totals())
    unpriced: Counter[str] = Counter()
    for model in models.values():
        terms = f" ({', '.join(sorted(model.unpriced_tiers))})" if model.unpriced_tiers else ""
        unpriced[model.name + terms] += model.totals.unpriced_requests
    for finding in findings.values():
        finding.saving_usd = _saving_usd(finding, diagnoses, catalog)
    notes = _notes(totals, models.values(), rejected)
    unread = (
        unread_writes(diagnoses, catalog)
        if agreement.compared or totals.unbilled_requests
        else UnreadWrites()
    )
    if unread.usd > _NOTED_SHARE * totals.input_usd:
        text = (
            f"{unread.requests:,} requests wrote {unread.tokens:,} tokens that "
            f"were never read, for ${unread.usd:,.4f} more than plain input. {UNREAD_WRITES}"
        )
        others = (each for each in notes if each.kind is not NoteKind.WRITES_NEVER_READ)
        notes = [TrafficNote(NoteKind.UNREAD_WRITES, text), *others]
    if Unjudged.SUM in unjudged and _repeats_periods(diagnoses):
        text = (
            "Several exports have different sums for one period and model, so they count as "
            "different organisations'. If one is an earlier download of another, leave it out."
        )
        notes.append(TrafficNote(NoteKind.SUMS_OF_ONE_PERIOD, text))
    if totals.dropped_systems:
        text = f"In {totals.dropped_systems:,} of the requests {DROPPED_SYSTEM}"
        notes.insert(0, TrafficNote(NoteKind.SYSTEM_PROMPT_DROPPED, text))
    return Summary(
        unjudged=dict(unjudged.most_common()),
        unread_writes=unread,
        layouts=sorted(
            layouts, key=lambda each: (not each.misses, -each.saving_usd, -each.requests)
        ),
        silent_servers=list(silent),
        totals=totals,
        findings=sorted(findings.values(), key=lambda f: (-(f.lost_usd or 0), -f.lost_tokens)),
        notes=notes,
        agreement=agreement,
        unpriced=dict(+unpriced),
    )


@dataclass(slots=True)
class _ModelTraffic:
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


def why_unjudged(reason: Unjudged) -> str:
    return _UNJUDGED[reason]


def miss_group(miss: Miss) -> tuple[FindingKey, str]:
    """Misses of one kind are still apart where different programs' settings cure them, or none."""
    return finding_key(miss), miss.fix if miss.fix in TAILORED else ""


def _saving_usd(finding: Finding, diagnoses: Sequence[Diagnosis], catalog: Catalog) -> float | None:
    lengthens = finding.fix in LONGER_LIFETIME.values() or finding.fix.endswith(OR_PINGS)
    if finding.lost_usd is None or not lengthens:
        known = finding.avoidable and finding.cause not in (Cause.EXPIRED, Cause.UNEXPLAINED)
        return finding.lost_usd if known else None
    # The setting makes every write that remains a long one.
    saving_usd, example = finding.lost_usd, finding.example
    for each in diagnoses:
        # An agent's setting holds for all its requests, and a marker for those of one prompt.
        same = each.client == example.client and (each.client or each.model == example.model)
        if not (same and (usage := each.usage).short_write_tokens):
            continue
        if rates := catalog.rates(each.provider, each.model, each.start_s, usage.prompt_tokens):
            cured = each.miss.lost_tokens if each.miss and each.miss.fix == finding.fix else 0
            remaining = max(usage.short_write_tokens - cured, 0)
            saving_usd -= remaining * (rates.long_write - rates.short_write)
    return saving_usd


def _add_miss(
    findings: dict[tuple[FindingKey, str], Finding], diagnosis: Diagnosis, miss: Miss
) -> None:
    group = miss_group(miss)
    if (finding := findings.get(group)) is None:
        finding = Finding(key=group[0], path=miss.path, example=diagnosis, fix=miss.fix)
        findings[group] = finding
    finding.requests += 1
    finding.lost_tokens += miss.lost_tokens
    if miss.lost_usd is not None:
        finding.lost_usd = (finding.lost_usd or 0.0) + miss.lost_usd
    if miss.lost_s is not None:
        finding.lost_s = (finding.lost_s or 0.0) + miss.lost_s
    if finding.path != miss.path:
        finding.path = _common_path(finding.path, miss.path)
    if _weight(miss) > _weight(finding.example.miss or miss):
        finding.example, finding.fix = diagnosis, miss.fix


def _repeats_periods(diagnoses: Iterable[Diagnosis]) -> bool:
    files: dict[object, str] = {}
    sums = (each for each in diagnoses if each.unjudged is Unjudged.SUM and not each.client)
    return any(
        files.setdefault((d.start_s, d.model, d.workspace, d.project), d.file) != d.file
        for d in sums
    )


def _weight(miss: Miss) -> tuple[float, int]:
    return miss.lost_usd or 0.0, miss.lost_tokens


def _common_path(first: str | None, second: str | None) -> str | None:
    steps = []
    for one, other in zip((first or "").split("."), (second or "").split("."), strict=False):
        if one != other and not other.isdigit():
            break
        steps.append(one if one == other else "*")
    return ".".join(steps) or None


def _notes(
    totals: Totals, models: Iterable[_ModelTraffic], rejected: Counter[str]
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
                "requests. The prefix is under the model's minimum, or the markers are dropped."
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
            f"Each written token was read {amortization:.2f} times, under the break-even of "
            f"{totals.break_even:.2f}: caching cost more than it saved."
        )
        notes.append(TrafficNote(NoteKind.BELOW_BREAK_EVEN, text))
    if rejected:
        text = (
            f"The API refuses the markers of {rejected.total():,} of the requests. "
            f"The commonest reason: {rejected.most_common(1)[0][0]}"
        )
        notes.append(TrafficNote(NoteKind.REJECTED_MARKERS, text))
    return notes
