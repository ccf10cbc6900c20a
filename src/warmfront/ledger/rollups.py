"""Sums by time bucket, workspace and model, kept beside the rows so that views scan no rows."""

import sqlite3
from itertools import product
from typing import NamedTuple


class Window(NamedTuple):
    step_s: int
    buckets: int

    def first_bucket(self, now_s: float) -> int:
        """The bucket in which the window that ends at `now_s` begins."""
        return int(now_s // self.step_s) - self.buckets


WINDOWS = {"hour": Window(60, 60), "day": Window(1800, 48), "week": Window(10800, 56)}

_TABLES = ("totals", "findings")
_WRITTEN = "(short_write_tokens + long_write_tokens)"
_WAIT = "(first_token_s - start_s)"
_HIT = "NOT ping AND cause IS NULL AND read_tokens > 0"
# A first write waits as long as a miss does. A prompt that caching never touched is neither.
_COLD = f"NOT ping AND (cause IS NOT NULL OR read_tokens = 0 AND {_WRITTEN} > 0)"

# What one exchange adds to each column of `totals`. A ping adds only its cost: it is no request,
# and its reads would flatter the read ratio.
TOTALS = {
    "requests": "NOT ping",
    "unpriced_requests": f"input_usd IS NULL AND uncached_tokens + read_tokens + {_WRITTEN} > 0",
    "misses": "NOT ping AND cause IS NOT NULL",
    "uncached_tokens": "(NOT ping) * uncached_tokens",
    "read_tokens": "(NOT ping) * read_tokens",
    "written_tokens": f"(NOT ping) * {_WRITTEN}",
    "output_tokens": "(NOT ping) * output_tokens",
    "lost_tokens": "(NOT ping) * lost_tokens",
    "cost_usd": "input_usd + output_usd",
    "uncached_cost_usd": "(NOT ping) * (no_cache_input_usd + output_usd)",
    "lost_usd": "(NOT ping) * lost_usd",
    "priced_written_tokens": f"(NOT ping AND break_even_tokens IS NOT NULL) * {_WRITTEN}",
    "break_even_tokens": "(NOT ping) * break_even_tokens",
    "timed_hits": f"{_HIT} AND first_token_s IS NOT NULL",
    "hit_wait_s": f"({_HIT}) * {_WAIT}",
    "timed_misses": f"{_COLD} AND first_token_s IS NOT NULL",
    "miss_wait_s": f"({_COLD}) * {_WAIT}",
    "pings": "ping",
    "missed_pings": f"ping AND (read_tokens = 0 OR {_WRITTEN} > read_tokens)",
    "ping_cost_usd": "ping * (input_usd + output_usd)",
    "ping_saved_usd": "ping_saved_usd",
}

_ADD_TOTALS = f"""
    INSERT INTO totals (step_s, bucket, workspace, model, {", ".join(TOTALS)})
    SELECT :step_s, CAST(start_s / :step_s AS INTEGER), workspace, model,
        {", ".join(f"total({term})" for term in TOTALS.values())}
    FROM exchanges NOT INDEXED WHERE id > :after_id GROUP BY 2, 3, 4
    ON CONFLICT (step_s, bucket, workspace, model)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in TOTALS)}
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


def add(db: sqlite3.Connection, step_s: int, after_id: int) -> None:
    """Count the exchanges that were inserted after `after_id`."""
    for statement in (_ADD_TOTALS, _ADD_FINDINGS):
        db.execute(statement, {"step_s": step_s, "after_id": after_id})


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
