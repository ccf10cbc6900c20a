"""The console's figures, from rollups, in a time that does not grow with the number of rows."""

import sqlite3
from itertools import takewhile
from typing import NamedTuple

from warmfront.apis.exchange import UNKNOWN_MODEL
from warmfront.diagnosis.results import Verdict
from warmfront.diagnosis.totals import Totals
from warmfront.errors import InputError
from warmfront.ledger.rollups import Window, totals_by_bucket
from warmfront.ledger.rows import COLUMNS, AlertRow, Row
from warmfront.monitor.streaks import STREAK_GAP_S
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import ONE_HOUR_S, TWELVE_HOURS_S
from warmfront.report.html.figures import page_series, page_totals

MAX_FINDINGS = 100
MAX_MISSES = 20
MAX_ALERTS = 1000
MAX_RECENT = 30
MAX_CHOICES = 1000
MAX_GROUPS = 50
MAX_SCANNED = 100_000

_ORDERS = {
    "lost_usd": "lost_usd DESC",
    "lost_tokens": "lost_tokens DESC",
    "cost_usd": "cost_usd DESC",
    "input_cost_usd": "input_cost_usd DESC",
    "unjudged_requests": "unjudged_requests DESC",
    "read_share": "read_share NULLS LAST",
    "misses": "misses DESC",
    "failed_requests": "failed_requests DESC",
    "requests": "requests DESC",
}
# An exchange as a row of `totals`, counted as `Totals.add` counts it.
_AS_TOTALS = """workspace, conversation, start_s, NOT ping AS requests,
    NOT ping AND verdict = 'failed' AS failed_requests,
    NOT ping AND verdict = 'unjudged' AS unjudged_requests, 0 AS uncounted_rows,
    NOT ping AND input_usd IS NULL AND uncached_tokens + read_tokens > 0 AS unpriced_requests,
    NOT ping AND verdict = 'miss' AS misses, input_usd + output_usd AS cost_usd, input_usd,
    iif(ping, 0, lost_usd) AS lost_usd, iif(ping, 0, lost_tokens) AS lost_tokens,
    iif(ping, 0, uncached_tokens) AS uncached_tokens, iif(ping, 0, read_tokens) AS read_tokens,
    iif(ping, 0, short_write_tokens + long_write_tokens) AS written_tokens"""


class Selection(NamedTuple):
    window: Window
    now_s: float
    model: str | None = None
    workspace: str | None = None

    @property
    def buckets(self) -> range:
        first = self.window.first_bucket(self.now_s)
        return range(first, first + self.window.buckets + 1)

    @property
    def start_s(self) -> int:
        return self.buckets.start * self.window.step_s

    @property
    def filters(self) -> str:
        """SQL to follow a WHERE clause. The values travel in `parameters`."""
        names = (name for name in ("model", "workspace") if getattr(self, name) is not None)
        return "".join(f" AND {name} = :{name}" for name in names)

    @property
    def row_index(self) -> str:
        """The one that finds its exchanges newest first."""
        return "workspace" if self.workspace is not None else "model" if self.model else "time"

    @property
    def in_rollup(self) -> str:
        return f"step_s = :step_s AND bucket BETWEEN :first AND :last{self.filters}"

    @property
    def parameters(self) -> Fields:
        return {
            "step_s": self.window.step_s,
            "first": self.buckets[0],
            "last": self.buckets[-1],
            "start_s": self.start_s,
            "model": self.model,
            "workspace": self.workspace,
        }


def figures(db: sqlite3.Connection, selection: Selection) -> Fields:
    """The totals, the same by bucket, and keep-warm's profit and loss."""
    by_bucket = totals_by_bucket(db, selection.in_rollup, selection.parameters)
    whole = sum(by_bucket.values(), Totals())
    keep_warm = {
        "pings": whole.pings,
        "missed_pings": whole.missed_pings,
        "spent_usd": whole.ping_cost_usd,
        "saved_usd": whole.ping_saved_usd,
        "net_usd": whole.ping_saved_usd - whole.ping_cost_usd,
    }
    return {
        "totals": page_totals(whole),
        "series": page_series(by_bucket, selection.buckets, selection.window.step_s, whole),
        "keep_warm": keep_warm if whole.pings or whole.ping_saved_usd else None,
    }


def findings(db: sqlite3.Connection, selection: Selection) -> Fields:
    """Misses by finding, costliest first, and by cause."""
    groups = db.execute(
        f"""SELECT sums.finding, cause, place, pattern, fix, requests, tokens, usd, last_s FROM (
            SELECT finding, sum(requests) AS requests, total(lost_tokens) AS tokens,
                iif(sum(priced_requests), total(lost_usd), NULL) AS usd,
                max(last_s) AS last_s, max(last_id) AS last_id
            FROM findings WHERE {selection.in_rollup} GROUP BY finding
        ) AS sums JOIN exchanges ON id = last_id ORDER BY usd DESC, tokens DESC""",
        selection.parameters,
    )
    listed: list[Fields] = []
    causes: dict[str, Fields] = {}
    for finding, cause, place, pattern, fix, requests, tokens, usd, last_s in groups:
        sums = causes.setdefault(
            cause, {"cause": cause, "requests": 0, "lost_tokens": 0, "lost_usd": None}
        )
        sums["requests"] += requests
        sums["lost_tokens"] += int(tokens)
        if usd is not None:
            sums["lost_usd"] = (sums["lost_usd"] or 0) + usd
        if len(listed) < MAX_FINDINGS:
            listed.append(
                {"id": finding, "cause": cause, "path": place, "pattern": pattern, "fix": fix}
                | {"requests": requests, "lost_tokens": int(tokens), "lost_usd": usd}
                | {"last_s": last_s}
            )
    return {"findings": listed, "causes": sorted(causes.values(), key=lambda c: -c["lost_tokens"])}


def breakdown(db: sqlite3.Connection, selection: Selection, by: str, sort: str) -> Fields:
    """The worst groups first. Conversations have no rollup, so only the latest rows count."""
    if by not in ("workspace", "model", "conversation") or sort not in _ORDERS:
        raise InputError(
            f"group by workspace, model or conversation, and sort by {', '.join(_ORDERS)}."
        )
    rows, names = f"totals WHERE {selection.in_rollup}", "NULL AS workspace, NULL AS first_s"
    if by == "conversation":
        rows = f"""(SELECT {_AS_TOTALS} FROM exchanges INDEXED BY exchanges_by_{selection.row_index}
        WHERE start_s >= :start_s{selection.filters} ORDER BY start_s DESC LIMIT {MAX_SCANNED})"""
        names = "workspace, min(start_s) AS first_s"
    priced = "total(cost_usd) OR NOT total(unpriced_requests)"
    found = db.execute(
        f"""SELECT {by} AS key, {names}, total(requests) AS requests,
            total(failed_requests) AS failed_requests, total(misses) AS misses,
            total(unjudged_requests + uncounted_rows) AS unjudged_requests,
            iif({priced}, total(input_usd), NULL) AS input_cost_usd,
            total(read_tokens) / total(uncached_tokens + read_tokens + written_tokens)
                AS read_share,
            iif({priced}, total(cost_usd), NULL) AS cost_usd,
            iif({priced}, total(lost_usd), NULL) AS lost_usd, total(lost_tokens) AS lost_tokens,
            count(*) OVER (), sum(count(*)) OVER ()
        FROM {rows} GROUP BY key{", workspace" * (by == "conversation")}
        ORDER BY {_ORDERS[sort]}, lost_tokens DESC, requests DESC, key LIMIT {MAX_GROUPS}""",
        selection.parameters,
    )
    columns, groups = [column[0] for column in found.description[:-2]], found.fetchall()
    count, scanned = groups[0][-2:] if groups else (0, 0)
    return {
        "groups": [dict(zip(columns, group, strict=False)) for group in groups],
        "count": count,
        "latest": scanned if by == "conversation" and scanned == MAX_SCANNED else None,
    }


def cached_before(db: sqlite3.Connection, selection: Selection, time_s: float) -> bool:
    """Whether an entry that was used before `time_s` may still be alive."""
    found = db.execute(
        f"""SELECT start_s, provider FROM exchanges INDEXED BY exchanges_by_{selection.row_index}
        WHERE start_s < :time_s AND billed{selection.filters} ORDER BY start_s DESC LIMIT 1""",
        selection.parameters | {"time_s": time_s},
    )
    return any(
        selection.now_s - start_s < (TWELVE_HOURS_S if provider == "openai" else ONE_HOUR_S)
        for start_s, provider in found.fetchall()
    )


def choices(db: sqlite3.Connection, selection: Selection) -> Fields:
    """The busiest models and workspaces, to filter by."""
    pairs = db.execute(
        f"""SELECT workspace, model FROM totals WHERE {selection.in_rollup}
        AND uncached_tokens + read_tokens + written_tokens + unbilled_requests > 0
        GROUP BY workspace, model ORDER BY total(requests) DESC LIMIT {MAX_CHOICES}""",
        selection.parameters,
    ).fetchall()
    return {
        "workspaces": sorted({workspace for workspace, _ in pairs if workspace}),
        "models": sorted({model for _, model in pairs if model}),
    }


def alerts(db: sqlite3.Connection, selection: Selection) -> list[Fields]:
    """The latest first. One is active until it is resolved or its fault has not shown for a while.

    So an alert also ends when its traffic stops, or the process that raised it does.
    """
    found = db.execute(
        f"""SELECT * FROM alerts WHERE last_s >= :start_s{selection.filters}
        ORDER BY last_s DESC LIMIT {MAX_ALERTS}""",
        selection.parameters,
    )
    listed, faults = [], set()
    for alert in map(AlertRow._make, found):
        # Each process that shares the ledger raises a fault for itself.
        fault = (alert.workspace, alert.model, alert.kind, alert.cause, alert.path)
        fresh = selection.now_s - alert.last_s < STREAK_GAP_S and fault not in faults
        listed.append(alert._asdict() | {"active": fresh and alert.resolved_s is None})
        faults.add(fault)
    return sorted(listed, key=lambda alert: -alert["time_s"])


def recent(db: sqlite3.Connection, selection: Selection) -> list[tuple[int, Row]]:
    return _newest(db, selection, selection.row_index, "", {}, MAX_RECENT)


def outage(db: sqlite3.Connection, selection: Selection) -> list[Row]:
    """The latest requests, if they all failed. A filter by model does not hide them.

    A name is stored only once a provider has accepted it, so after a restart that is no model's.
    """
    rows = recent(db, selection)
    if selection.model is not None:
        rows += recent(db, selection._replace(model=UNKNOWN_MODEL))
    latest = sorted({row for _, row in rows if not row.ping}, key=lambda row: -row.start_s)
    return list(takewhile(lambda row: row.verdict == Verdict.FAILED, latest))


def misses(db: sqlite3.Connection, selection: Selection, finding: str) -> list[tuple[int, Row]]:
    condition = "AND finding = :finding AND NOT ping"
    return _newest(db, selection, "finding", condition, {"finding": finding}, MAX_MISSES)


def newest_s(db: sqlite3.Connection, workspace: str | None) -> float | None:
    where = "" if workspace is None else " WHERE workspace = :workspace"
    found = db.execute(f"SELECT max(start_s) FROM exchanges{where}", {"workspace": workspace})
    start_s: float | None = found.fetchone()[0]
    return start_s


def was_billed(db: sqlite3.Connection, workspace: str) -> bool:
    query = "SELECT 1 FROM exchanges WHERE workspace = ? AND billed LIMIT 1"
    return bool(db.execute(query, (workspace,)).fetchall())


def _newest(
    db: sqlite3.Connection, selection: Selection, index: str, condition: str, more: Fields, n: int
) -> list[tuple[int, Row]]:
    """Rows with their ids."""
    found = db.execute(
        f"""SELECT {COLUMNS}, id FROM exchanges INDEXED BY exchanges_by_{index}
        WHERE start_s >= :start_s {condition}{selection.filters} ORDER BY start_s DESC LIMIT {n}""",
        selection.parameters | more,
    )
    return [(row_id, Row._make(values)) for *values, row_id in found]
