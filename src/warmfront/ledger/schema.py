"""The ledger's tables, and the migrations that bring an older file up to them."""

import sqlite3
from pathlib import Path

from warmfront.errors import InputError
from warmfront.ledger.database import apply_migrations, version_of

FILE_NAME = "ledger.sqlite"
APPLICATION_ID = int.from_bytes(b"wfLG")

# Migration N takes a ledger from version N - 1 to N. A released one is never edited.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE exchanges (
            id INTEGER PRIMARY KEY AUTOINCREMENT, uid INTEGER NOT NULL,
            source TEXT NOT NULL, provider TEXT NOT NULL, model TEXT NOT NULL,
            workspace TEXT NOT NULL, conversation TEXT NOT NULL,
            start_s REAL NOT NULL, first_token_s REAL, status INTEGER, stop_reason TEXT,
            markers INTEGER, rejection TEXT, ping INTEGER NOT NULL, ping_saved_usd REAL NOT NULL,
            billed INTEGER NOT NULL,
            uncached_tokens INTEGER NOT NULL, read_tokens INTEGER NOT NULL,
            short_write_tokens INTEGER NOT NULL, long_write_tokens INTEGER NOT NULL,
            output_tokens INTEGER NOT NULL,
            predicted TEXT, estimated INTEGER NOT NULL,
            input_usd REAL, output_usd REAL, no_cache_input_usd REAL, break_even_tokens REAL,
            finding TEXT, cause TEXT, place TEXT, path TEXT, char_offset INTEGER, pattern TEXT,
            lost_tokens INTEGER, lost_usd REAL, fix TEXT,
            text_before TEXT, text_after TEXT, outline TEXT
        )""",
        "CREATE UNIQUE INDEX exchanges_by_time ON exchanges (start_s, uid)",
        "CREATE INDEX exchanges_by_workspace ON exchanges (workspace, start_s, model)",
        "CREATE INDEX exchanges_by_model ON exchanges (model, start_s)",
        """CREATE INDEX exchanges_by_finding ON exchanges (finding, start_s, workspace, model)
            WHERE finding IS NOT NULL""",
        """CREATE TABLE totals (
            step_s INTEGER, bucket INTEGER, workspace TEXT, model TEXT,
            requests, unpriced_requests, misses,
            uncached_tokens, read_tokens, written_tokens, output_tokens, lost_tokens,
            cost_usd, uncached_cost_usd, lost_usd, priced_written_tokens, break_even_tokens,
            timed_hits, hit_wait_s, timed_misses, miss_wait_s,
            pings, missed_pings, ping_cost_usd, ping_saved_usd,
            PRIMARY KEY (step_s, bucket, workspace, model)
        ) WITHOUT ROWID""",
        """CREATE TABLE findings (
            step_s INTEGER, bucket INTEGER, finding TEXT, workspace TEXT, model TEXT,
            requests, lost_tokens, priced_requests, lost_usd, last_s, last_id,
            PRIMARY KEY (step_s, bucket, finding, workspace, model)
        ) WITHOUT ROWID""",
        """CREATE TABLE alerts (
            id TEXT PRIMARY KEY, time_s REAL NOT NULL, last_s REAL NOT NULL, resolved_s REAL,
            kind TEXT NOT NULL, workspace TEXT NOT NULL, model TEXT NOT NULL,
            cause TEXT, path TEXT, pattern TEXT, symptom TEXT NOT NULL, fix TEXT NOT NULL
        )""",
        "CREATE INDEX alerts_by_time ON alerts (last_s)",
    ),
    (
        "ALTER TABLE exchanges ADD unjudged TEXT",
        "ALTER TABLE exchanges ADD dropped_system INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD failed_requests NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD unjudged_requests NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD dropped_systems NOT NULL DEFAULT 0",
        # The cross join keeps `exchanges` the outer loop, so that it is scanned once.
        """INSERT INTO totals (step_s, bucket, workspace, model, failed_requests)
        SELECT * FROM (
            SELECT step_s, CAST(start_s / step_s AS INTEGER) AS bucket, workspace, model, count(*)
            FROM exchanges NOT INDEXED CROSS JOIN (SELECT DISTINCT step_s FROM totals)
            WHERE NOT (ping OR billed) AND (status >= 400 OR rejection IS NOT NULL)
            GROUP BY 1, 2, 3, 4
        ) WHERE (step_s, bucket, workspace, model)
            IN (SELECT step_s, bucket, workspace, model FROM totals)
        ON CONFLICT (step_s, bucket, workspace, model)
        DO UPDATE SET failed_requests = excluded.failed_requests""",
    ),
    (
        "ALTER TABLE exchanges ADD verdict TEXT",
        "ALTER TABLE exchanges ADD failure TEXT",
        "ALTER TABLE exchanges ADD server TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE exchanges ADD response_key INTEGER",
        "ALTER TABLE exchanges ADD lost_s REAL",
        "ALTER TABLE exchanges ADD estimated_input_usd REAL",
        "ALTER TABLE alerts ADD finding TEXT",
        "ALTER TABLE alerts ADD misses INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE alerts ADD lost_tokens INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE alerts ADD lost_usd REAL",
        "ALTER TABLE totals ADD hits NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD new_requests NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD input_usd NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD no_cache_input_usd NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD lost_s NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD uncounted_rows NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD unbilled_requests NOT NULL DEFAULT 0",
        "ALTER TABLE totals ADD predicted_requests NOT NULL DEFAULT 0",
        # A reply that was cut was stored as any other, but for its stop reason.
        """UPDATE exchanges SET unjudged = CASE
            WHEN NOT billed THEN 'no_usage'
            WHEN stop_reason IS NULL AND output_tokens + read_tokens > 0 THEN 'no_ending' END
        WHERE unjudged IS NULL AND cause IS NULL""",
        """UPDATE exchanges SET verdict = CASE
            WHEN status >= 400 OR (NOT billed AND rejection IS NOT NULL) THEN 'failed'
            WHEN cause IS NOT NULL THEN 'miss'
            WHEN unjudged IS NOT NULL THEN 'unjudged'
            WHEN read_tokens THEN 'hit' ELSE 'new' END""",
        # Predictions stood in for missing bills. They stay in `predicted`, and leave the sums.
        """UPDATE totals SET
            hits = rows.hits, new_requests = rows.new, failed_requests = rows.failed,
            misses = totals.misses - rows.failed_misses,
            unjudged_requests = totals.requests - rows.hits - rows.new - rows.failed
                - totals.misses + rows.failed_misses,
            unbilled_requests = rows.unbilled,
            uncached_tokens = totals.uncached_tokens - rows.uncached,
            read_tokens = totals.read_tokens - rows.read,
            written_tokens = totals.written_tokens - rows.written,
            unpriced_requests = totals.unpriced_requests - rows.unpriced,
            priced_written_tokens = totals.priced_written_tokens - rows.priced_written,
            break_even_tokens = totals.break_even_tokens - rows.break_even,
            cost_usd = totals.cost_usd - rows.usd,
            uncached_cost_usd = totals.uncached_cost_usd - rows.no_cache_usd,
            input_usd = totals.cost_usd - rows.usd - rows.output_usd,
            no_cache_input_usd = totals.uncached_cost_usd - rows.no_cache_usd - rows.output_usd
        FROM (
            SELECT step_s, CAST(start_s / step_s AS INTEGER) AS bucket, workspace, model,
                sum(verdict = 'hit') AS hits, sum(verdict = 'new') AS new,
                sum(verdict = 'failed') AS failed,
                sum(verdict = 'failed' AND cause IS NOT NULL) AS failed_misses,
                sum(NOT billed AND verdict != 'failed') AS unbilled,
                sum(iif(billed, 0, uncached_tokens)) AS uncached,
                sum(iif(billed, 0, read_tokens)) AS read,
                sum(iif(billed, 0, short_write_tokens + long_write_tokens)) AS written,
                sum(NOT billed AND input_usd IS NULL AND predicted IS NOT NULL) AS unpriced,
                sum(iif(billed OR break_even_tokens IS NULL, 0,
                    short_write_tokens + long_write_tokens)) AS priced_written,
                total(iif(billed, 0, break_even_tokens)) AS break_even,
                total(iif(billed, 0, input_usd)) AS usd,
                total(iif(billed, 0, no_cache_input_usd)) AS no_cache_usd,
                total(output_usd) AS output_usd
            FROM exchanges NOT INDEXED CROSS JOIN (SELECT DISTINCT step_s FROM totals)
            WHERE NOT ping GROUP BY 1, 2, 3, 4
        ) AS rows
        WHERE (totals.step_s, totals.bucket, totals.workspace, totals.model)
            = (rows.step_s, rows.bucket, rows.workspace, rows.model)""",
        "UPDATE totals SET input_usd = cost_usd WHERE NOT requests",
        """UPDATE exchanges SET estimated_input_usd = iif(predicted IS NULL, NULL, input_usd),
            uncached_tokens = 0, read_tokens = 0, short_write_tokens = 0, long_write_tokens = 0,
            input_usd = NULL, output_usd = NULL, no_cache_input_usd = NULL, break_even_tokens = NULL
        WHERE NOT billed""",
    ),
)


def checked_version(db: sqlite3.Connection, file: Path) -> int:
    """The file's schema version, or 0 while it is empty."""
    application_id, tables = db.execute(
        "SELECT application_id, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id"
    ).fetchone()
    if tables and application_id != APPLICATION_ID:
        raise InputError(f"{file} is an SQLite database but not a warmfront ledger.")
    return version_of(db, file, MIGRATIONS)


def migrate(db: sqlite3.Connection, file: Path) -> None:
    """Apply the missing migrations, all or none."""
    if checked_version(db, file) == len(MIGRATIONS):
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        apply_migrations(db, file, MIGRATIONS)
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
