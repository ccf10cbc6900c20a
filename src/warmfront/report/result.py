"""What analysing logs gives, and its form as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime

from warmfront.cache.usage import Usage
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.diagnosis.results import Diagnosis, Miss, Verdict
from warmfront.diagnosis.totals import Totals
from warmfront.ledger import Savings
from warmfront.logs.reader import Problem
from warmfront.prompt.jsontext import Fields
from warmfront.report.baseline import Comparison
from warmfront.report.findings import Finding
from warmfront.report.groups import Group
from warmfront.report.recommendation import Recommendation, recommend
from warmfront.report.summary import Summary

_NOISE_USD, _NOISE_SHARE = 0.0001, 0.005


@dataclass(frozen=True, kw_only=True)
class Report:
    diagnoses: list[Diagnosis]
    """One for each request, cache by cache, in the order of time."""
    summary: Summary
    problems: list[Problem]
    """Lines and files that could not be used."""
    files: list[str]
    """Those that gave a request."""
    by: str | None = None
    groups: list[Group] = field(default_factory=list)
    savings: Savings | None = None
    """Against sending direct, where a gateway's state folder was read."""
    baseline: Comparison | None = None

    @property
    def lost_percent(self) -> float:
        return self.summary.lost_percent

    @property
    def is_complete(self) -> bool:
        """Whether every line of the logs could be read."""
        return all(each.skipped_file for each in self.problems)

    @property
    def is_clear(self) -> bool:
        """Whether all of the input was read, and each request was a hit or new."""
        return self.summary.totals.is_clear and self.is_complete

    def to_json(self) -> Fields:
        """What `report --json` prints."""
        return {**self.overview_json(), "requests": list(self.requests_json())}

    def overview_json(self) -> Fields:
        summary = self.summary
        agreement = summary.agreement
        return {
            "totals": _report_totals_json(summary.totals)
            | {
                "lost_percent": summary.lost_percent,
                "unread_write_usd": _usd(summary.unread_writes.usd),
            },
            "gateway": savings_json(self.savings),
            "findings": [
                finding_json(finding)
                | {"example": {"file": finding.example.file, "line": finding.example.line}}
                for finding in summary.findings
            ],
            "notes": [note._asdict() for note in summary.notes],
            "layouts": list(map(layout_json, summary.layouts)),
            "recommendation": recommendation_json(recommend(summary)),
            **({"baseline": baseline_json(self.baseline)} if self.baseline else {}),
            "agreement": {"compared": agreement.compared, **asdict(agreement)},
            "unpriced": summary.unpriced,
            "unjudged": {reason.value: count for reason, count in summary.unjudged.items()},
            "problems": [problem._asdict() for problem in self.problems],
            **({"by": self.by, "groups": list(map(group_json, self.groups))} if self.by else {}),
        }

    def requests_json(self) -> Iterator[Fields]:
        return map(_request_json, self.diagnoses)


def totals_json(totals: Totals, *, priced: bool) -> Fields:
    """The figures that every view has. Unless `priced`, the dollars are null."""
    return {
        "requests": totals.requests,
        **usage_json(totals),
        "verdicts": {verdict.value: count for verdict, count in totals.verdicts.items()},
        "predicted_requests": totals.predicted_requests,
        "lost_tokens": totals.lost_tokens,
        "lost_seconds": totals.lost_s or None,
        "cost_usd": _usd(totals.cost_usd) if priced else None,
        "uncached_cost_usd": _usd(totals.uncached_cost_usd) if priced else None,
        "lost_usd": _usd(totals.lost_usd) if priced else None,
        "read_ratio": totals.read_ratio,
        "write_amortization": totals.write_amortization,
        "break_even": totals.break_even,
    }


def input_costs_json(totals: Totals, *, priced: bool) -> Fields:
    return {
        "input_cost_usd": _usd(totals.input_usd) if priced else None,
        "uncached_input_cost_usd": _usd(totals.no_cache_input_usd) if priced else None,
    }


def savings_json(savings: Savings | None) -> Fields | None:
    names = ("direct_usd", "paid_usd", "saved_usd")
    return savings and {name: _usd(getattr(savings, name)) for name in names}


def is_negligible(savings: Savings) -> bool:
    """The direct cost is an estimate, so a small loss may be no more than its error."""
    return -max(_NOISE_USD, _NOISE_SHARE * savings.direct_usd) < savings.saved_usd < _NOISE_USD


def group_json(group: Group) -> Fields:
    return {"key": group.key, "label": group.label, **_report_totals_json(group.totals)}


def _report_totals_json(totals: Totals) -> Fields:
    priced = totals.priced
    return totals_json(totals, priced=priced) | {
        "requests": totals.requests or (None if totals.uncounted_rows else 0),
        "read_share": totals.read_share,
        "unjudged_requests": totals.unjudged_requests,
        "missed_requests": totals.misses,
        "failed_requests": totals.failed_requests,
        "unbilled_requests": totals.unbilled_requests,
        **input_costs_json(totals, priced=priced),
        "unbilled_input_estimate_usd": _usd(totals.unbilled_input_usd),
        "lost_percent": totals.lost_percent,
        "input_saving": totals.input_saving,
    }


def usage_json(usage: Usage | Totals) -> dict[str, int]:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_read_input_tokens": usage.read_tokens,
        "cache_creation_input_tokens": usage.written_tokens,
        "output_tokens": usage.output_tokens,
    }


def miss_json(miss: Miss) -> Fields:
    return {
        "cause": miss.cause,
        "path": miss.path,
        "offset": miss.offset,
        "pattern": miss.pattern,
        "before": miss.before,
        "after": miss.after,
        "lost_tokens": miss.lost_tokens,
        "lost_usd": _usd(miss.lost_usd),
        "lost_seconds": miss.lost_s,
        "fix": miss.fix,
    }


def finding_json(finding: Finding) -> Fields:
    return {
        "cause": finding.cause,
        "path": finding.path,
        "pattern": finding.pattern,
        "requests": finding.requests,
        "lost_tokens": finding.lost_tokens,
        "lost_usd": _usd(finding.lost_usd),
        "lost_seconds": finding.lost_s,
        "fix": finding.fix,
        "avoidable": finding.avoidable,
        "saving_usd": _usd(finding.saving_usd),
    }


def layout_json(layout: Layout) -> Fields:
    return {
        "model": layout.example.model,
        "requests": layout.requests,
        "continued": layout.continued,
        "example": {"file": layout.example.file, "line": layout.example.line},
        "parts": [part._asdict() for part in layout.parts],
        "best": [part._asdict() for part in layout.best],
        "input_cost_usd": _usd(layout.input_usd),
        "best_input_cost_usd": _usd(layout.best_input_usd),
        "fix": layout.fix or None,
    }


def recommendation_json(found: Recommendation | None) -> Fields | None:
    if found is None:
        return None
    return {
        "change": found.change,
        "command": found.command,
        "input_cost_usd": _usd(found.input_usd),
    }


def baseline_json(comparison: Comparison) -> Fields:
    return {
        "before": comparison.before._asdict(),
        "after": comparison.after._asdict(),
        "new_findings": list(map(finding_json, comparison.new_findings)),
        "gone_findings": list(map(finding_json, comparison.gone_findings)),
    }


def failure_of(diagnosis: Diagnosis) -> str | None:
    """What went wrong, as a name: the status where that tells, and else what the body showed."""
    if not diagnosis.failed:
        return None
    if (diagnosis.status or 0) >= 400:
        return f"status_{diagnosis.status}"
    return diagnosis.failure or "rejected"


def _request_json(diagnosis: Diagnosis) -> Fields:
    start_s, cost, predicted = diagnosis.start_s, diagnosis.counted_cost, diagnosis.predicted
    verdict = diagnosis.verdict
    return {
        "file": diagnosis.file,
        "line": diagnosis.line,
        "time": None if start_s is None else datetime.fromtimestamp(start_s, UTC).isoformat(),
        "provider": diagnosis.provider,
        "model": diagnosis.model,
        "workspace": diagnosis.workspace,
        "project": diagnosis.project,
        "conversation": diagnosis.conversation,
        "verdict": verdict,
        "by_prediction": diagnosis.by_prediction,
        "billed": diagnosis.billed and usage_json(diagnosis.billed),
        "predicted": {
            "cache_read_input_tokens": predicted and predicted.read_tokens,
            "estimated": diagnosis.estimated,
        },
        "cost_usd": cost and _usd(cost.input_usd + cost.output_usd),
        "miss": diagnosis.miss and miss_json(diagnosis.miss),
        "rejection": diagnosis.rejection,
        "unjudged": diagnosis.unjudged if verdict is Verdict.UNJUDGED else None,
        "failure": failure_of(diagnosis),
        "server": diagnosis.server or None,
    }


def _usd(amount: float | None) -> float | None:
    """Far finer than a token's price, yet free of the noise of binary fractions."""
    return amount and round(amount, 12)
