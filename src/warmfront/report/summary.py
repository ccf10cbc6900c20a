"""Many diagnoses as one account: totals, findings, notes, and how well the rules predicted."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from warmfront.cache.catalog import Catalog
from warmfront.cache.servers import SERVERS
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.results import Diagnosis, FindingKey, Unjudged, Verdict
from warmfront.diagnosis.thresholds import entry_tokens
from warmfront.diagnosis.totals import Totals
from warmfront.report.findings import Finding, add_miss, fix_saving_usd
from warmfront.report.notes import ModelTraffic, TrafficNote, traffic_notes
from warmfront.report.unread_writes import UnreadWrites, unread_writes

_CLOSE_SHARE = 0.1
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
            f"Misses cannot be ruled out in {self._amount(reason, count)}: {self._why(reason)}."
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
    models: dict[tuple[str, str], ModelTraffic] = {}
    rejected: Counter[str] = Counter()
    silent: dict[str, None] = {}
    uncounted = Unjudged.NO_CACHE_COUNTS
    for diagnosis in diagnoses:
        key = (diagnosis.rules_name, diagnosis.model)
        if (model := models.get(key)) is None:
            model = models[key] = ModelTraffic(diagnosis.model, entry_tokens(catalog.rules(*key)))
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
            add_miss(findings, diagnosis, diagnosis.miss)
        if diagnosis.rejection:
            rejected[diagnosis.rejection] += 1
    totals = sum((model.totals for model in models.values()), Totals())
    unpriced: Counter[str] = Counter()
    for model in models.values():
        terms = f" ({', '.join(sorted(model.unpriced_tiers))})" if model.unpriced_tiers else ""
        unpriced[model.name + terms] += model.totals.unpriced_requests
    for finding in findings.values():
        finding.saving_usd = fix_saving_usd(finding, diagnoses, catalog)
    unread = (
        unread_writes(diagnoses, catalog)
        if agreement.compared or totals.unbilled_requests
        else UnreadWrites()
    )
    notes = traffic_notes(
        totals, models.values(), rejected, unread, diagnoses if Unjudged.SUM in unjudged else ()
    )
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


def why_unjudged(reason: Unjudged) -> str:
    return _UNJUDGED[reason]
