"""What the release at commit 688ae82 stored must open whole. Never edit the files in `stored/`.

Its monitor wrote the ledger and the shared rows from nine exchanges: four with a timestamp at the
top, a ping, the hit that it saved, a failure, and two to an unpriced model in another workspace.
`console-v1.json` is what its console then showed, less the empty buckets.
"""

import gzip
import json
import time
from pathlib import Path

import pytest

from tests.monitor.traffic import diagnosis
from warmfront.console.sources import ConsoleQuery, LedgerConsole
from warmfront.ledger import read_ledger

STORED = Path(__file__).with_name("stored")
NOW_S = 1_800_000_000.0


def rounded(text, **options):
    return json.loads(text, parse_float=lambda number: round(float(number), 9), **options)


SHOWN = rounded((STORED / "console-v1.json").read_text("utf-8"))


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: NOW_S)
    file = tmp_path / "old" / "ledger.sqlite"
    file.parent.mkdir()
    file.write_bytes(gzip.decompress((STORED / "ledger-v1.sqlite.gz").read_bytes()))
    return file


def shown(file):
    console = LedgerConsole(file)
    found = console.overview(ConsoleQuery())
    found["series"] = [each for each in found["series"] if each["requests"] or each["cost_usd"]]
    found |= console.misses(ConsoleQuery(), found["findings"][0]["id"])
    assert found["totals"]["failed_requests"] == 1
    return rounded(json.dumps(found), object_hook=without_later_fields)


def without_later_fields(fields):
    later = {"failed_requests", "unjudged", "dropped_systems", "gateway", "failing", "waiting"}
    later |= {"verdict", "verdicts", "clear", "failure", "by_prediction", "predicted_requests"}
    later |= {"input_cost_usd", "uncached_input_cost_usd", "lost_seconds"}
    if "symptom" in fields:
        later |= {"finding", "misses", "lost_tokens", "lost_usd"}
    return {name: value for name, value in fields.items() if name not in later}


def test_the_console_shows_its_rows_rollups_and_alerts_as_that_release_did(ledger, open_monitor):
    assert len(list(read_ledger(ledger))) == len(SHOWN["recent"]) == 9
    # A writer migrates it.
    open_monitor("old")

    assert all(SHOWN[part] for part in ("findings", "alerts", "keep_warm", "misses"))
    assert shown(ledger) == SHOWN


def test_new_exchanges_add_to_its_rollups(ledger, open_monitor):
    monitor = open_monitor("old")
    monitor.record(diagnosis(start_s=NOW_S - 600, read=1000))
    assert monitor.flush()

    now = shown(ledger)

    assert (now["series"][0]["requests"], SHOWN["series"][0]["requests"]) == (5, 4)
    assert now["totals"]["cache_read_input_tokens"] == 2600 + 1000
    assert (now["findings"], now["alerts"]) == (SHOWN["findings"], SHOWN["alerts"])


def test_its_shared_rows_are_adopted_and_add_up_to_the_same(ledger, monitor):
    for message in (STORED / "shared-rows-v1.jsonl").read_bytes().splitlines():
        monitor.adopt_row(message)
    assert monitor.flush()

    adopted = shown(monitor.ledger)

    for part in ("totals", "series", "keep_warm", "findings", "causes", "recent"):
        assert adopted[part] == SHOWN[part]
