"""The HTML report: one file that needs nothing else."""

from collections import Counter
from collections.abc import Sequence

from warmfront.diagnosis.results import Diagnosis
from warmfront.diagnosis.totals import Totals, totals_by
from warmfront.prompt.jsontext import Fields
from warmfront.report.html.conversations import finding_id, pack_conversations
from warmfront.report.html.figures import page_savings, page_series, page_totals, step_s_for
from warmfront.report.html.page import build_page
from warmfront.report.recommendation import recommend
from warmfront.report.result import (
    Report,
    baseline_json,
    finding_json,
    layout_json,
    recommendation_json,
)
from warmfront.report.terminal.text import advice

_MOST_PROBLEMS = 100
_MOST_FILES = 2
_MOST_LAYOUTS = 50


def render_report(report: Report) -> str:
    summary = report.summary
    tokens_by_cause: Counter[str] = Counter()
    for finding in summary.findings:
        tokens_by_cause[finding.cause] += finding.lost_tokens
    data = {
        "totals": page_totals(summary.totals) | {"clear": report.is_clear},
        "gateway": page_savings(report.savings),
        **_period(report.diagnoses, summary.totals),
        "findings": [
            finding_json(each) | {"id": finding_id(each.example.miss), "fix": advice(each)}
            for each in summary.findings
            if each.example.miss
        ],
        "causes": [{"cause": c, "lost_tokens": tokens} for c, tokens in tokens_by_cause.items()],
        "layouts": list(map(layout_json, summary.layouts[:_MOST_LAYOUTS])),
        "layout_count": len(summary.layouts),
        "recommendation": recommendation_json(recommend(summary)),
        "baseline": report.baseline and baseline_json(report.baseline),
        "models": _models(report.diagnoses),
        "notes": [note.text for note in summary.notes],
        "unjudged": summary.unjudged_texts(),
        "compared": summary.agreement.compared,
        "agreed": summary.agreement.agreed,
        "files": list(report.files[:_MOST_FILES]),
        "file_count": len(report.files),
        "problems": [problem._asdict() for problem in report.problems[:_MOST_PROBLEMS]],
        "problem_count": len(report.problems),
        "packed": pack_conversations(report.diagnoses, summary.findings),
    }
    return build_page("report/html/scripts/report.js", data=data).html


def _period(diagnoses: Sequence[Diagnosis], whole: Totals) -> Fields:
    """Totals by bucket of time or, where most requests have no time, by position in the log."""
    placed = [(each.start_s, each) for each in diagnoses if each.start_s is not None]
    timed = 2 * len(placed) > len(diagnoses)
    if not timed:
        placed = list(enumerate(diagnoses))
    times_s = [time_s for time_s, _ in placed] or [0]
    first_s, last_s = min(times_s), max(times_s)
    step_s = step_s_for(last_s - first_s)
    buckets = range(int(first_s // step_s), int(last_s // step_s) + 1)
    by_bucket = totals_by((int(time_s // step_s), each) for time_s, each in placed)
    return {
        "timed": timed,
        "first_s": first_s,
        "last_s": last_s,
        "step_s": step_s,
        "untimed_requests": len(diagnoses) - len(placed),
        "series": page_series(by_bucket, buckets, step_s, whole),
    }


def _models(diagnoses: Sequence[Diagnosis]) -> list[Fields]:
    by_model = totals_by((each.model, each) for each in diagnoses)
    models = [{"model": model} | page_totals(totals) for model, totals in by_model.items()]
    return sorted(models, key=lambda model: (-(model["cost_usd"] or 0), -model["requests"]))
