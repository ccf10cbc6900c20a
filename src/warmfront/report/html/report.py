"""The HTML report: one file that needs nothing else."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.results import Diagnosis
from warmfront.report.html.conversations import finding_id, pack_conversations
from warmfront.report.html.figures import Object, step_s_for, totals_object
from warmfront.report.html.page import build_page
from warmfront.report.result import Report
from warmfront.report.summary import Finding, summarize

_MOST_PROBLEMS = 100
_MOST_FILES = 2


def render_report(report: Report) -> str:
    summary, catalog = report.summary, Catalog()
    tokens_by_cause: Counter[str] = Counter()
    for finding in summary.findings:
        tokens_by_cause[finding.cause] += finding.lost_tokens
    data = {
        "totals": totals_object(summary),
        **_period(report.diagnoses, catalog),
        "findings": [_finding(finding) for finding in summary.findings],
        "causes": [{"cause": c, "lost_tokens": tokens} for c, tokens in tokens_by_cause.items()],
        "models": _models(report.diagnoses, catalog),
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


def _period(diagnoses: Sequence[Diagnosis], catalog: Catalog) -> Object:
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
            {"start_s": bucket * step_s, **totals_object(summarize(buckets[bucket], catalog))}
            for bucket in range(int(first_s // step_s), int(last_s // step_s) + 1)
        ],
    }


def _models(diagnoses: Sequence[Diagnosis], catalog: Catalog) -> list[Object]:
    groups: defaultdict[str, list[Diagnosis]] = defaultdict(list)
    for diagnosis in diagnoses:
        groups[diagnosis.model].append(diagnosis)
    models = [{"model": m, **totals_object(summarize(some, catalog))} for m, some in groups.items()]
    return sorted(models, key=lambda model: (-(model["cost_usd"] or 0), -model["requests"]))
