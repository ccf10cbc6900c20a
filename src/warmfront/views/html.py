"""The HTML report: one file that needs nothing else."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from warmfront.cache.prices import PriceBook
from warmfront.diagnosis.results import Diagnosis
from warmfront.diagnosis.summary import Finding, summarize
from warmfront.logs.report import Report
from warmfront.views.conversations import finding_id, pack_conversations
from warmfront.views.figures import Object, step_s_for, totals_object
from warmfront.views.page import build_page

_MOST_PROBLEMS = 100
_MOST_FILES = 2


def render_report(report: Report) -> str:
    summary, prices = report.summary, PriceBook()
    tokens_by_cause: Counter[str] = Counter()
    for finding in summary.findings:
        tokens_by_cause[finding.cause] += finding.lost_tokens
    data = {
        "totals": totals_object(summary),
        **_period(report.diagnoses, prices),
        "findings": [_finding(finding) for finding in summary.findings],
        "causes": [{"cause": c, "lost_tokens": tokens} for c, tokens in tokens_by_cause.items()],
        "models": _models(report.diagnoses, prices),
        "notes": [note.text for note in summary.notes],
        "unbilled_requests": summary.totals.unbilled_requests,
        "compared": summary.agreement.compared,
        "agreed": summary.agreement.agreed,
        "files": list(report.files[:_MOST_FILES]),
        "file_count": len(report.files),
        "problems": [problem._asdict() for problem in report.problems[:_MOST_PROBLEMS]],
        "problem_count": len(report.problems),
        "packed": pack_conversations(report.diagnoses),
    }
    return build_page("report", data=data).html


def _finding(finding: Finding) -> Object:
    fields = ("cause", "path", "pattern", "requests", "lost_tokens", "lost_usd", "fix")
    return {"id": finding_id(finding.key), **{name: getattr(finding, name) for name in fields}}


def _period(diagnoses: Sequence[Diagnosis], prices: PriceBook) -> Object:
    """Totals by bucket of time or, where most requests have no time, by position in the log."""
    placed = [(each.start_s, each) for each in diagnoses if each.start_s is not None]
    timed = 2 * len(placed) > len(diagnoses)
    if not timed:
        placed = list(enumerate(diagnoses))
    times_s = [time_s for time_s, _ in placed] or [0]
    first_s, last_s = min(times_s), max(times_s)
    step_s = step_s_for(last_s - first_s)
    buckets: defaultdict[int, list[Diagnosis]] = defaultdict(list)
    for time_s, diagnosis in placed:
        buckets[int(time_s // step_s)].append(diagnosis)
    return {
        "timed": timed,
        "first_s": first_s,
        "last_s": last_s,
        "step_s": step_s,
        "untimed_requests": len(diagnoses) - len(placed),
        "series": [
            {"start_s": bucket * step_s, **totals_object(summarize(buckets[bucket], prices))}
            for bucket in range(int(first_s // step_s), int(last_s // step_s) + 1)
        ],
    }


def _models(diagnoses: Sequence[Diagnosis], prices: PriceBook) -> list[Object]:
    groups: defaultdict[str, list[Diagnosis]] = defaultdict(list)
    for diagnosis in diagnoses:
        groups[diagnosis.model].append(diagnosis)
    models = [{"model": m, **totals_object(summarize(some, prices))} for m, some in groups.items()]
    return sorted(models, key=lambda model: (-(model["cost_usd"] or 0), -model["requests"]))
