"""Decides when traffic is an incident, and when that is over. No I/O, and no clock but the rows'.

Each workspace and model is watched alone. One fault soon trips every detector, so the first
alert stands for all: the detectors that see only symptoms keep quiet while an incident is open.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.diagnosis.paths import public_path
from warmfront.diagnosis.results import Cause, Pattern, Verdict
from warmfront.diagnosis.totals import Totals
from warmfront.ledger.rows import AlertRow, Row, to_diagnosis
from warmfront.monitor.streaks import STREAK_GAP_S, STREAK_MISSES, Streak

RECOVERY_HITS = 5
SPAN_REQUESTS = 20
PAYBACK_S = 600
_MEMORY_BYTES = 12_000_000
_SCOPE_BYTES = 3000
_CONVERSATION_BYTES = 300
_MAX_TRACKED = 32
_TRIVIAL_TOKENS = 100
_FIXED_READ_SHARE = 0.8

# Healthy traffic pauses, and starts several requests at once on a cold cache.
_BENIGN = (Cause.EXPIRED, Cause.CONCURRENT_WRITE)
# These strike at random, so a streak of them means nothing if there were hits in between.
_SPORADIC = (Cause.UNEXPLAINED, Cause.EVICTED)
_ALWAYS_SERIOUS = (Cause.TOOLS_CHANGED, Cause.SYSTEM_CHANGED)
# A program makes these, so they come back after hits. A person's edit does not.
_RECURRING = frozenset(Pattern) - {Pattern.TRIMMED_HISTORY}


_RECURRING_TEXT = "A repeated prefix keeps being lost between hits"


class AlertKind(StrEnum):
    READS_AT_ZERO = "reads_at_zero"
    MARKERS_DO_NOTHING = "markers_do_nothing"
    RECURRING_MISS = "recurring_miss"
    READ_RATIO_DROPPED = "read_ratio_dropped"
    WRITES_NOT_PAYING_OFF = "writes_not_paying_off"


class Alerts:
    def __init__(
        self, left_open: Iterable[AlertRow] = (), memory_bytes: int = _MEMORY_BYTES
    ) -> None:
        """`left_open` are an earlier process's. A fix often comes with a restart."""
        self._left_open = dict.fromkeys(left_open, 0)
        """With their hits so far."""
        half = max(memory_bytes // 2, _SCOPE_BYTES)
        self._scopes: LRUCache[tuple[str, str], _Detectors] = LRUCache(half // _SCOPE_BYTES)
        self._last_lost: LRUCache[str, int] = LRUCache(half // _CONVERSATION_BYTES)

    def observe(self, row: Row) -> list[AlertRow]:
        """The alerts that this exchange raises, prolongs or resolves."""
        unanswered = not row.billed and (row.verdict == Verdict.FAILED or not row.cause)
        if row.ping or unanswered or (row.billed and not row.usage.prompt_tokens):
            return []
        key = (row.workspace, row.model)
        scope = self._scopes[key] = self._scopes.get(key) or _Detectors()
        growing = self._is_growing(row)
        serious = _is_serious(row) and not growing
        return [*self._settle_left_open(row, scope), *scope.observe(row, serious)]

    def _settle_left_open(self, row: Row, scope: "_Detectors") -> Iterator[AlertRow]:
        for alert, hits in list(self._left_open.items()):
            if row.start_s - alert.last_s > STREAK_GAP_S:
                del self._left_open[alert]
            elif (alert.workspace, alert.model) != (row.workspace, row.model):
                continue
            elif row.cause and row.cause == alert.cause and alert.finding in (None, row.finding):
                del self._left_open[alert]
                scope.take_over(alert, row)
            # A recurring miss has hits between, so a few of them show nothing.
            elif _is_hit(row) and alert.kind != AlertKind.RECURRING_MISS:
                self._left_open[alert] = hits + 1
                if hits + 1 == RECOVERY_HITS:
                    del self._left_open[alert]
                    yield alert._replace(resolved_s=row.start_s)

    def _is_growing(self, row: Row) -> bool:
        """A young conversation will outgrow the minimum. A fixed prefix never does."""
        lost_tokens = row.lost_tokens or 0
        earlier_tokens = self._last_lost.get(row.conversation, lost_tokens)
        self._last_lost[row.conversation] = lost_tokens
        return row.cause == Cause.BELOW_MINIMUM and lost_tokens > earlier_tokens


def is_raised_by(alert: AlertRow, row: Row) -> bool:
    return alert.id == _alert_id(row)


class _Suspect(NamedTuple):
    cause: str | None = None
    place: str | None = None
    pattern: str | None = None
    fix: str = ""
    finding: str | None = None


@dataclass
class _RequestSpan:
    """Sums over consecutive requests."""

    start_s: float = 0.0
    totals: Totals = field(default_factory=Totals)
    writes: int = 0
    lost: Counter[_Suspect] = field(default_factory=Counter)

    def add(self, row: Row) -> None:
        self.start_s = self.start_s if self.totals.requests else row.start_s
        self.totals.add(to_diagnosis(row, with_outline=False))
        self.writes += row.usage.written_tokens > 0
        if row.cause and (len(self.lost) < _MAX_TRACKED or _suspect(row) in self.lost):
            self.lost[_suspect(row)] += row.lost_tokens or 0


class _Detectors:
    def __init__(self) -> None:
        self._streaks: dict[tuple[str | None, str | None], Streak] = {}
        self._symptom: AlertRow | None = None
        self._recent = _RequestSpan()
        self._usual_ratio = 0.0
        self._payback = _RequestSpan()

    def take_over(self, alert: AlertRow, row: Row) -> None:
        """Go on with an earlier process's alert, whose fault this row shows again."""
        alert = alert._replace(finding=row.finding)
        if alert.kind in (AlertKind.READ_RATIO_DROPPED, AlertKind.WRITES_NOT_PAYING_OFF):
            self._symptom = alert
        else:
            streak = Streak(last_s=alert.last_s, alert=alert)
            # Hits came between its misses, and will again.
            streak.relapsed = alert.kind == AlertKind.RECURRING_MISS
            streak.rhythm_s = (row.start_s - alert.last_s) * streak.relapsed
            self._streaks[row.cause, _suspect(row).place] = streak

    def observe(self, row: Row, serious: bool) -> Iterator[AlertRow]:
        if self._symptom and (row.cause or (row.usage.written_tokens and not row.read_tokens)):
            self._symptom = _prolonged(self._symptom, row)
            yield self._symptom
        for streak in self._streaks.values():
            if streak.traffic and not streak.alert:
                streak.traffic.add(to_diagnosis(row, with_outline=False))
        if _is_hit(row):
            yield from self._note_hit(row)
        elif serious:
            yield from self._note_miss(row)
        if row.billed and row.usage.prompt_tokens:
            yield from self._watch_ratio(row)
            yield from self._watch_payback(row)

    def _note_hit(self, row: Row) -> Iterator[AlertRow]:
        for key, streak in list(self._streaks.items()):
            affected = row.conversation in streak.conversations or key[0] in _SPORADIC
            streak.hits += affected
            streak.other_hits += 1
            streak.like_hits += row.read_tokens >= _FIXED_READ_SHARE * streak.readable_tokens
            enough_hits = SPAN_REQUESTS if key[0] in _SPORADIC else RECOVERY_HITS
            if streak.alert is None:
                streak.misses = 0 if affected else streak.misses
                if row.start_s - streak.last_s > STREAK_GAP_S or (affected and not streak.traffic):
                    del self._streaks[key]
            elif streak.is_over(row.start_s, enough_hits):
                del self._streaks[key]
                # What the incident wasted has been reported, and must not raise another.
                self._recent, self._payback = _RequestSpan(), _RequestSpan()
                yield streak.alert._replace(resolved_s=row.start_s)

    def _note_miss(self, row: Row) -> Iterator[AlertRow]:
        streak = self._streak_of(row)
        if streak is None:
            return
        streak.add_miss(row)
        known = self._symptom is not None and self._symptom.cause == row.cause
        if streak.alert:
            streak.alert = _prolonged(streak.alert, row)
            yield streak.alert
        elif streak.misses >= STREAK_MISSES and not known:
            streak.alert = _with_losses(_streak_alert(row, streak), streak.own)
            yield streak.alert
        elif streak.is_material and not known:
            alert = _alert(row, AlertKind.RECURRING_MISS, _RECURRING_TEXT, _suspect(row))
            streak.alert = _with_losses(alert, streak.own)
            yield streak.alert

    def _streak_of(self, row: Row) -> Streak | None:
        key = (row.cause, _suspect(row).place)
        for other_key, other in list(self._streaks.items()):
            if other.alert and row.conversation in other.conversations and other_key != key:
                return other
            if other.alert is None and row.start_s - other.last_s > STREAK_GAP_S:
                del self._streaks[other_key]
        if key not in self._streaks and len(self._streaks) >= _MAX_TRACKED:
            return None
        if key not in self._streaks:
            traffic = Totals.of([to_diagnosis(row)]) if row.pattern in _RECURRING else None
            self._streaks[key] = Streak(traffic=traffic)
        return self._streaks[key]

    def _watch_ratio(self, row: Row) -> Iterator[AlertRow]:
        self._recent.add(row)
        if self._recent.totals.requests < SPAN_REQUESTS:
            return
        span, self._recent, usual = self._recent, _RequestSpan(), self._usual_ratio
        # Writes count against it, since a miss on a marked prefix is billed as one.
        ratio = span.totals.read_tokens / span.totals.prompt_tokens
        lost = Counter({who: n for who, n in span.lost.items() if who.cause not in _BENIGN})
        # New conversations lower the ratio too, but lose nothing.
        lost_share = lost.total() / span.totals.prompt_tokens
        if lost_share >= 0.25 and ratio <= usual - 0.25:
            text = (
                f"The share of prompt tokens read fell from {usual:.0%} to {ratio:.0%} "
                f"over the last {span.totals.requests} requests"
            )
            yield from self._raise_symptom(row, AlertKind.READ_RATIO_DROPPED, text, lost, span)
        elif lost_share < 0.1:
            self._usual_ratio = (usual + ratio) / 2 if usual else ratio
            yield from self._resolve_symptom(row, AlertKind.READ_RATIO_DROPPED)

    def _watch_payback(self, row: Row) -> Iterator[AlertRow]:
        span, sums = self._payback, self._payback.totals
        span.add(row)
        # A write has not failed to pay until there has been time to read it.
        if sums.requests < SPAN_REQUESTS or row.start_s - span.start_s < PAYBACK_S:
            return
        if sums.read_tokens >= 2 * sums.break_even_tokens and sums.read_tokens:
            self._payback = _RequestSpan()
            yield from self._resolve_symptom(row, AlertKind.WRITES_NOT_PAYING_OFF)
        elif span.writes >= SPAN_REQUESTS and sums.read_tokens < sums.break_even_tokens:
            self._payback = _RequestSpan()
            text = (
                f"Writes are not paying off: {sums.written_tokens:,} tokens were written and "
                f"{sums.read_tokens:,} read, where {sums.break_even_tokens:,.0f} would break even"
            )
            yield from self._raise_symptom(
                row, AlertKind.WRITES_NOT_PAYING_OFF, text, span.lost, span
            )

    def _raise_symptom(
        self, row: Row, kind: AlertKind, text: str, lost: Counter[_Suspect], span: _RequestSpan
    ) -> Iterator[AlertRow]:
        if self._symptom or any(streak.alert for streak in self._streaks.values()):
            return
        never_repeats = _Suspect(fix="These prompts do not repeat: mark only what they share.")
        suspect = lost.most_common(1)[0][0] if lost else never_repeats
        self._symptom = _with_losses(_alert(row, kind, text, suspect), span.totals)
        yield self._symptom

    def _resolve_symptom(self, row: Row, kind: AlertKind) -> Iterator[AlertRow]:
        if self._symptom and self._symptom.kind == kind:
            yield self._symptom._replace(resolved_s=row.start_s)
            self._symptom = None


def _is_hit(row: Row) -> bool:
    return row.verdict == Verdict.HIT


def _is_serious(row: Row) -> bool:
    if row.cause is None or row.cause in _BENIGN:
        return False
    if row.cause == Cause.BELOW_MINIMUM and (row.lost_tokens or 0) < _TRIVIAL_TOKENS:
        return False
    large = (row.lost_tokens or 0) >= row.usage.prompt_tokens / 10
    return large or not row.read_tokens or row.cause in _ALWAYS_SERIOUS


def _streak_alert(row: Row, streak: Streak) -> AlertRow:
    suspect = _suspect(row)._replace(place=row.path and public_path(row.path))
    untouched = row.billed and not row.read_tokens and not row.usage.written_tokens
    lost = f"{row.lost_tokens or 0:,} tokens"
    if row.markers and (untouched or row.cause in (Cause.NO_MARKER, Cause.BELOW_MINIMUM)):
        text = f"Markers do nothing for a repeated prefix of {lost}"
        return _alert(row, AlertKind.MARKERS_DO_NOTHING, text, suspect)
    text = (
        f"Reads stop short of a repeated prefix, by {lost} a request"
        if row.read_tokens
        else f"Reads stay at zero on a repeated prefix of {lost}"
    )
    text = _RECURRING_TEXT if streak.rhythm_s else text
    return _alert(row, AlertKind.READS_AT_ZERO, text, suspect)


def _with_losses(alert: AlertRow, totals: Totals) -> AlertRow:
    lost_usd = totals.lost_usd or None
    return alert._replace(misses=totals.misses, lost_tokens=totals.lost_tokens, lost_usd=lost_usd)


def _prolonged(alert: AlertRow, row: Row) -> AlertRow:
    return alert._replace(
        last_s=row.start_s,
        misses=alert.misses + (row.cause is not None),
        lost_tokens=alert.lost_tokens + (row.lost_tokens or 0),
        lost_usd=(alert.lost_usd or 0) + (row.lost_usd or 0) or None,
    )


def _alert(row: Row, kind: AlertKind, text: str, suspect: _Suspect) -> AlertRow:
    return AlertRow(
        id=_alert_id(row),
        time_s=row.start_s,
        last_s=row.start_s,
        resolved_s=None,
        kind=kind.value,
        workspace=row.workspace,
        model=row.model,
        cause=suspect.cause,
        path=suspect.place,
        pattern=suspect.pattern,
        symptom=text,
        fix=suspect.fix,
        finding=suspect.finding,
    )


def _alert_id(row: Row) -> str:
    return f"{row.uid:016x}"


def _suspect(row: Row) -> _Suspect:
    place = row.place and public_path(row.place)
    return _Suspect(row.cause, place, row.pattern, row.fix or "", row.finding)
