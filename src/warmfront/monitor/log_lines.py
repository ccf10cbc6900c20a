"""The log's lines: one for each exchange and one for each alert, with no prompt text."""

import logging

from warmfront.diagnosis.paths import public_path
from warmfront.ledger.rows import AlertRow, Row
from warmfront.monitor.privacy import plain

ALERTS_LOGGER = "warmfront.alerts"

_requests = logging.getLogger("warmfront.requests")
_alerts = logging.getLogger(ALERTS_LOGGER)


def log_exchange(row: Row, reused_tokens: int | None = None) -> None:
    if not _requests.isEnabledFor(logging.INFO):
        return
    wait_s = None if row.first_token_s is None else row.first_token_s - row.start_s
    fields = {
        "status": row.status,
        "model": row.model,
        "workspace": row.workspace or None,
        "read": row.read_tokens,
        "written": row.usage.written_tokens,
        "uncached": row.uncached_tokens,
        "output": row.output_tokens,
        "first_token": None if wait_s is None else f"{wait_s * 1000:.0f}ms",
        "cause": row.cause,
        "path": row.path and public_path(row.path),
        "offset": row.char_offset,
        "pattern": row.pattern,
        "lost": row.lost_tokens,
        "reused": reused_tokens,
        "verdict": None if row.ping else row.verdict,
    }
    text = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    _requests.info("%s %s", "ping" if row.ping else "request", plain(text))


def log_alert(alert: AlertRow) -> None:
    scope = f"model={alert.model}" + (f" workspace={alert.workspace}" if alert.workspace else "")
    if alert.resolved_s is None:
        _alerts.warning("ALERT %s %s: %s", alert.kind, scope, alert.message)
    else:
        _alerts.info("resolved %s %s", alert.kind, scope)
