"""Sums by time bucket, workspace and model, kept beside the rows so that views scan no rows."""

import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain, product
from operator import attrgetter
from typing import NamedTuple

from warmfront.diagnosis.totals import Totals, totals_by
from warmfront.ledger.rows import COLUMNS, Row, to_diagnosis
from warmfront.prompt.jsontext import Fields, decode


class Window(NamedTuple):
    step_s: int
    buckets: int

    def first_bucket(self, now_s: float) -> int:
        """The bucket in which the window that ends at `now_s` begins."""
        return int(now_s // self.step_s) - self.buckets


WINDOWS = {"hour": Window(60, 60), "day": Window(1800, 48), "week": Window(10800, 56)}

_TABLES = ("totals", "findings")
# One statement for many rows: each statement must win back the interpreter lock when it ends.
_ROWS_PER_STATEMENT = 128

# The fields of `Totals` that the table `totals` has columns for.
_SUMS = (
    "requests", "unpriced_requests", "misses",
    "uncached_tokens", "read_tokens", "written_tokens", "output_tokens", "lost_tokens",
    "cost_usd", "uncached_cost_usd", "lost_usd", "priced_written_tokens", "break_even_tokens",
    "timed_hits", "hit_wait_s", "timed_misses", "miss_wait_s",
    "pings", "missed_pings", "ping_cost_usd", "ping_saved_usd",
    "failed_requests", "unjudged_requests", "dropped_systems",
    "hits", "new_requests", "input_usd", "no_cache_input_usd", "lost_s", "uncounted_rows",
    "unbilled_requests", "predicted_requests",
)  # fmt: skip
_sums_of = attrgetter(*_SUMS)

_ADD_ROWS = f"INSERT OR IGNORE INTO exchanges ({COLUMNS}) VALUES {{}}"
_ADD_TOTALS = f"""
    INSERT INTO totals (step_s, bucket, workspace, model, {", ".join(_SUMS)}) VALUES {{}}
    ON CONFLICT (step_s, bucket, workspace, model)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _SUMS)}
"""

_ADD_FINDINGS = """
    INSERT INTO findings
    SELECT :step_s, CAST(start_s / :step_s AS INTEGER), finding, workspace, model,
        count(*), total(lost_tokens), count(lost_usd), total(lost_usd), max(start_s), max(id)
    FROM exchanges NOT INDEXED WHERE id > :after_id AND finding IS NOT NULL AND NOT ping
    GROUP BY 2, 3, 4, 5
    ON CONFLICT (step_s, bucket, finding, workspace, model) DO UPDATE SET
        requests = requests + excluded.requests, lost_tokens = lost_tokens + excluded.lost_tokens,
        priced_requests = priced_requests + excluded.priced_requests,
        lost_usd = lost_usd + excluded.lost_usd,
        last_s = max(last_s, excluded.last_s), last_id = excluded.last_id
"""


def insert(db: sqlite3.Connection, rows: Sequence[Row], windows: Iterable[Window]) -> None:
    """Add the rows that are new and count them in the rollups, within the caller's transaction."""
    (after_id,) = db.execute("SELECT coalesce(max(id), 0) FROM exchanges").fetchone()
    _insert_values(db, _ADD_ROWS, rows)
    query = "SELECT json_group_array(uid) FROM exchanges NOT INDEXED WHERE id > ?"
    by_uid = {row.uid: row for row in rows}
    new_rows = [by_uid[uid] for uid in decode(db.execute(query, (after_id,)).fetchone()[0])]
    # No sum needs the outline, which is slow to decode.
    new = [(row, to_diagnosis(row, with_outline=False)) for row in new_rows]
    for step_s in {window.step_s for window in windows}:
        groups = totals_by(
            ((step_s, int(row.start_s // step_s), row.workspace, row.model), diagnosis)
            for row, diagnosis in new
        )
        _insert_values(db, _ADD_TOTALS, [key + _sums_of(sums) for key, sums in groups.items()])
        db.execute(_ADD_FINDINGS, {"step_s": step_s, "after_id": after_id})


def totals_by_bucket(db: sqlite3.Connection, where: str, parameters: Fields) -> dict[int, Totals]:
    """The stored sums. The fields that have no column stay at zero."""
    sums = ", ".join(f"total({name})" for name in _SUMS)
    found = db.execute(f"SELECT bucket, {sums} FROM totals WHERE {where} GROUP BY 1", parameters)
    # SQLite gives every total as a float, and counts must be whole again.
    kinds = [type(zero) for zero in _sums_of(Totals())]
    return {
        bucket: Totals(**{n: kind(v) for n, kind, v in zip(_SUMS, kinds, values, strict=True)})
        for bucket, *values in found
    }


def drop_past(db: sqlite3.Connection, now_s: float) -> None:
    """Drop the buckets that have left their window."""
    for window, table in product(WINDOWS.values(), _TABLES):
        db.execute(
            f"DELETE FROM {table} WHERE step_s = ? AND bucket < ?",
            (window.step_s, window.first_bucket(now_s)),
        )


def drop_orphans(db: sqlite3.Connection) -> None:
    """Drop the buckets that end before their workspace's oldest remaining row."""
    for table in _TABLES:
        db.execute(
            f"""DELETE FROM {table} WHERE NOT EXISTS (SELECT 1 FROM exchanges
            WHERE workspace = {table}.workspace AND start_s < (bucket + 1) * step_s)"""
        )


def _insert_values(
    db: sqlite3.Connection, statement: str, rows: Sequence[tuple[object, ...]]
) -> None:
    while rows:
        # The connection keeps a compiled statement, of up to a megabyte, for each count of rows.
        count = min(_ROWS_PER_STATEMENT, 2 ** (len(rows).bit_length() - 1))
        some, rows = rows[:count], rows[count:]
        slots = ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        db.execute(statement.format(slots), list(chain.from_iterable(some)))
