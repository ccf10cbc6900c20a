"""What analysing logs gives, and its form as JSON."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Diagnosis, Miss
from warmfront.logs.reader import Problem
from warmfront.report.summary import Finding, Summary


@dataclass(frozen=True, kw_only=True)
class Report:
    diagnoses: list[Diagnosis]
    """One for each request, cache by cache, in the order of time."""
    summary: Summary
    problems: list[Problem]
    """Lines and files that could not be used."""
    files: list[str]
    """Those that gave a request."""

    @property
    def priced(self) -> bool:
        """Whether the dollar totals mean anything: they do not if every model is unpriced."""
        return not self.summary.unpriced or self.summary.totals.no_cache_input_usd > 0

    @property
    def lost_percent(self) -> float:
        """Misses as a share of the input cost.

        Unpriced models must not slip through a gate, so their share of tokens counts if larger.
        """
        totals = self.summary.totals
        share = totals.lost_usd / totals.input_usd if totals.input_usd else 0.0
        unpriced = [each for each in self.diagnoses if each.cost is None]
        lost_tokens = sum(each.miss.lost_tokens for each in unpriced if each.miss)
        prompt_tokens = sum(each.usage.prompt_tokens for each in unpriced)
        return 100 * max(share, lost_tokens / prompt_tokens if prompt_tokens else 0.0)

    def to_json(self) -> dict[str, Any]:
        """What `report --json` prints."""
        return {**self.overview_json(), "requests": list(self.requests_json())}

    def overview_json(self) -> dict[str, Any]:
        summary = self.summary
        agreement = summary.agreement
        return {
            "totals": self._totals_json(),
            "findings": [_finding_json(finding) for finding in summary.findings],
            "notes": [note._asdict() for note in summary.notes],
            "agreement": {"compared": agreement.compared, **asdict(agreement)},
            "unpriced": summary.unpriced,
            "problems": [problem._asdict() for problem in self.problems],
        }

    def requests_json(self) -> Iterator[dict[str, Any]]:
        return map(_request_json, self.diagnoses)

    def _totals_json(self) -> dict[str, Any]:
        totals = self.summary.totals
        dollars = {
            "cost_usd": totals.cost_usd,
            "uncached_cost_usd": totals.uncached_cost_usd,
            "input_cost_usd": totals.input_usd,
            "uncached_input_cost_usd": totals.no_cache_input_usd,
            "lost_usd": totals.lost_usd,
        }
        return {
            "requests": totals.requests,
            "missed_requests": totals.missed_requests,
            "failed_requests": totals.failed_requests,
            "unbilled_requests": totals.unbilled_requests,
            **usage_json(totals.usage),
            "lost_tokens": totals.lost_tokens,
            **{name: _usd(usd) if self.priced else None for name, usd in dollars.items()},
            "lost_percent": self.lost_percent,
            "input_saving": totals.input_saving,
            "read_ratio": totals.read_ratio,
            "write_amortization": totals.write_amortization,
            "break_even": totals.break_even,
        }


def usage_json(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.uncached_tokens,
        "cache_read_input_tokens": usage.read_tokens,
        "cache_creation_input_tokens": usage.written_tokens,
        "output_tokens": usage.output_tokens,
    }


def miss_json(miss: Miss) -> dict[str, Any]:
    return {
        "cause": miss.cause,
        "path": miss.path,
        "offset": miss.offset,
        "pattern": miss.pattern,
        "before": miss.before,
        "after": miss.after,
        "lost_tokens": miss.lost_tokens,
        "lost_usd": _usd(miss.lost_usd),
        "fix": miss.fix,
    }


def _finding_json(finding: Finding) -> dict[str, Any]:
    return {
        "cause": finding.cause,
        "path": finding.path,
        "pattern": finding.pattern,
        "requests": finding.requests,
        "lost_tokens": finding.lost_tokens,
        "lost_usd": _usd(finding.lost_usd),
        "fix": finding.fix,
        "example": {"file": finding.example.file, "line": finding.example.line},
    }


def _request_json(diagnosis: Diagnosis) -> dict[str, Any]:
    start_s, cost, predicted = diagnosis.start_s, diagnosis.cost, diagnosis.predicted
    return {
        "file": diagnosis.file,
        "line": diagnosis.line,
        "time": None if start_s is None else datetime.fromtimestamp(start_s, UTC).isoformat(),
        "provider": diagnosis.provider,
        "model": diagnosis.model,
        "conversation": diagnosis.conversation,
        "billed": diagnosis.billed and usage_json(diagnosis.billed),
        "predicted": {
            "cache_read_input_tokens": predicted and predicted.read_tokens,
            "estimated": diagnosis.estimated,
        },
        "cost_usd": cost and _usd(cost.input_usd + cost.output_usd),
        "miss": diagnosis.miss and miss_json(diagnosis.miss),
        "rejection": diagnosis.rejection,
    }


def _usd(amount: float | None) -> float | None:
    """Far finer than a token's price, yet free of the noise of binary fractions."""
    return amount and round(amount, 12)
