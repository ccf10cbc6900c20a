"""Diagnoses and rows with chosen figures, and requests for traffic that is really diagnosed."""

import time

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.bill import Bill
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Cause, Cost, Diagnosis, Estimate, Miss, Pattern, Stretch
from warmfront.ledger.rows import to_row

MODEL = "claude-sonnet-4-5"
RULES_TEXT = "Answer from the handbook, and name the page that you used. " * 200
MARKER = {"type": "ephemeral"}


def diagnosis(*, read=0, written=0, uncached=10, wait_s=0.5, **fields):
    """Priced at $3 a million tokens, $0.30 read, $3.75 written and $15 of output."""
    start_s = fields.pop("start_s", time.time())
    usage = Usage(uncached, read, written, 0, 100)
    input_usd = (uncached * 3 + read * 0.3 + written * 3.75) / 1e6
    break_even_tokens = written * 0.75 / 2.7 if written else None
    defaults = {
        "file": "",
        "line": 0,
        "provider": Provider.ANTHROPIC,
        "model": MODEL,
        "workspace": "acme",
        "start_s": start_s,
        "first_token_s": None if start_s is None else start_s + wait_s,
        "status": 200,
        "stop_reason": "end_turn",
        "conversation": "c1",
        "markers": 1,
        "billed": usage,
        "predicted": Estimate(usage._replace(output_tokens=0)),
        "unjudged": None,
        "estimated": False,
        "cost": Cost(input_usd, 0.0015, usage.prompt_tokens * 3 / 1e6, break_even_tokens),
        "miss": None,
    }
    return Diagnosis(**defaults | fields)


def miss(cause=Cause.SYSTEM_CHANGED, lost=2000, **fields):
    changed = cause == Cause.SYSTEM_CHANGED
    defaults = {
        "lost_usd": lost * 3.45 / 1e6,
        "fix": "Move it below the last marker.",
        "path": "system.0.text" if changed else None,
        "offset": 14 if changed else None,
        "pattern": Pattern.TIMESTAMP if changed else None,
        "outline": (Stretch("system.0", "system", "text", 1, lost, 300, True, False, True, True),),
    }
    return Miss(cause=cause, lost_tokens=lost, **defaults | fields)


def row(**fields):
    made = diagnosis(**fields)
    return to_row(made, "proxy", made.start_s)


def request(system=RULES_TEXT, question="Where do I park?", **fields):
    return {
        "model": MODEL,
        "max_tokens": 4,
        "system": [{"type": "text", "text": system, "cache_control": MARKER}],
        "messages": [{"role": "user", "content": question}],
    } | fields


def stamped(second):
    return f"Current time: 2026-03-04T10:15:{second:02}Z\n{RULES_TEXT}"


def exchange(body, start_s, *, read=0, written=0, **fields):
    defaults = {
        "provider": Provider.ANTHROPIC,
        "model": body["model"],
        "start_s": start_s,
        "first_token_s": start_s + 0.2,
        "status": 200,
        "workspace": "acme",
        "request": body,
        "usage": Usage(12, read, written, 0, 4),
    }
    usage = (fields := defaults | fields).pop("usage")
    return Exchange(**fields, bill=usage and Bill(usage))
