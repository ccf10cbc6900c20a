import dataclasses
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import chain
from pathlib import Path

import pytest

from tests.monitor.traffic import diagnosis, miss, row
from warmfront.apis.errors import Failure
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import Diagnosis, Miss, Stretch, Unjudged
from warmfront.errors import InputError
from warmfront.ledger import find_ledger, read_ledger, reader, schema
from warmfront.ledger.rows import to_row
from warmfront.ledger.schema import MIGRATIONS
from warmfront.ledger.writer import LedgerWriter, Retention

NOW_S = 1_800_000_000.0
ROOT = Path(__file__).parents[2]
WRITE_FOREVER = """
import sys, itertools
from pathlib import Path
from tests.monitor.traffic import diagnosis
from warmfront.monitor import Monitor
monitor = Monitor(sys.argv[1], "proxy")
for batch in itertools.count(1):
    for _ in range(50):
        monitor.record(diagnosis(read=7, cost=None, workspace=monitor.workspace_id("key")))
    monitor.flush()
    if monitor.problem is None:
        print(batch * 50, flush=True)
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "state" / "ledger.sqlite"


def write(file, rows, **limits):
    with closing(LedgerWriter(file, Retention(**limits))) as writer:
        writer.append(rows)
        while limits and writer.prune(NOW_S):
            pass


def sql(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def full_diagnosis():
    return diagnosis(
        start_s=NOW_S,
        written=2000,
        file="f",
        line=1,
        miss=miss(before="at 10:15", after="at 10:16 ✓", lost_s=1.5),
        failure=Failure.CUT,
        server="vllm",
        response_key=7,
        estimated=True,
        rejection="Found 5.",
        ping=True,
        ping_saved_usd=0.25,
        unjudged=Unjudged.SEVERAL_CALLS,
        dropped_system=True,
    )


def test_every_field_of_a_diagnosis_survives(file):
    full = full_diagnosis()
    # Only a report on a log's own files shows these, or only the server's log and metrics.
    unstored = (
        "project",
        "client",
        "requests",
        "reused_tokens",
        "by_prediction",
        "unpriced_tier",
        "omits_writes",
    )
    for kind, value in ((Diagnosis, full), (Miss, full.miss)):
        for field in dataclasses.fields(kind):
            is_set = getattr(value, field.name) != field.default
            assert is_set != (field.name in unstored), f"set {field.name} in this test"
    bare = diagnosis(start_s=NOW_S + 1, billed=None, predicted=None, cost=None, markers=None)
    write(file, [to_row(each, "proxy", each.start_s) for each in (full, bare)])

    assert list(read_ledger(file)) == [
        dataclasses.replace(full, file=str(file), line=1),
        dataclasses.replace(bare, file=str(file), line=2),
    ]


def test_a_ledger_of_the_first_version_stays_readable(file):
    file.parent.mkdir()
    with closing(sqlite3.connect(file)) as db:
        db.executescript(Path(__file__).with_name("ledger-v1.sql").read_text("utf-8"))

    (found,) = read_ledger(file)

    assert found.billed == Usage(10, 0, 2000, 0, 100)
    assert (found.miss.cause, found.miss.offset, found.ping) == ("system_changed", 14, True)
    assert found.miss.outline == (
        Stretch("system.0", "system", "text", 1, 2000, 300, True, False, True, True),
    )
    write(file, [row()])
    assert len(list(read_ledger(file))) == 2


def downgrade(file, version):
    for statement in chain.from_iterable(MIGRATIONS[version:]):
        if added := re.match(r"ALTER TABLE (\w+) ADD (\w+)", statement):
            sql(file, f"ALTER TABLE {added[1]} DROP {added[2]}")
    sql(file, f"PRAGMA user_version = {version}")


def test_the_second_version_counts_the_failures_that_the_first_had_recorded(file):
    failed = {"billed": None, "predicted": None, "cost": None, "status": 529}
    old = [row(start_s=NOW_S + n * 61, **(failed if n % 3 else {})) for n in range(40)]
    write(file, old)
    sql(file, "DELETE FROM totals WHERE step_s = 60 AND bucket % 2")
    expected = sql(file, "SELECT * FROM totals")
    downgrade(file, 1)

    write(file, [])

    assert sql(file, "SELECT * FROM totals") == list(map(pytest.approx, expected))
    assert sql(file, "SELECT sum(failed_requests) FROM totals WHERE step_s = 1800") == [(26,)]


def test_absurd_counts_and_broken_characters_are_stored(file):
    write(file, [row(billed=Usage(10**30, -4), miss=miss(lost=10**30, before="a\ud800"))])

    (found,) = read_ledger(file)
    assert (found.billed, found.miss.before) == (Usage(2**40, 0), "a?")


def test_ledgers_merge_by_time_and_a_shared_row_counts_once(tmp_path):
    shared = row(start_s=2.0, read=2)
    write(tmp_path / "a", [row(start_s=3.0, read=3), shared, shared])
    write(tmp_path / "b", [shared, row(start_s=1.0, read=1), row(start_s=3.0, read=3)])

    merged = read_ledger(tmp_path / "a", tmp_path / "b")

    assert [each.usage.read_tokens for each in merged] == [1, 2, 3, 3]
    assert sql(tmp_path / "a", "SELECT total(requests) FROM totals WHERE step_s = 60") == [(2,)]


def test_a_ledger_is_found_by_folder_name_or_content(file, tmp_path):
    write(file, [row()])
    renamed = Path(shutil.copy(file, tmp_path / "monday ?#%.db"))
    (tmp_path / "log.jsonl").write_text("{}")

    assert find_ledger(file.parent) == find_ledger(file) == file
    assert len(list(read_ledger(find_ledger(renamed)))) == 1
    assert find_ledger(tmp_path) is find_ledger(tmp_path / "log.jsonl") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [("user_version = 99", "newer warmfront.*version 99"), ("application_id = 7", "not a warm")],
)
def test_a_newer_or_foreign_database_is_refused_and_left_alone(file, change, message):
    write(file, [row()])
    sql(file, f"PRAGMA {change}")
    before = file.read_bytes()

    with pytest.raises(InputError, match=message):
        list(read_ledger(file))
    with pytest.raises(InputError, match=message):
        write(file, [row()])
    assert file.read_bytes() == before


def test_only_a_writer_migrates_the_file(file, monkeypatch):
    write(file, [row()])
    later = (*schema.MIGRATIONS, ("ALTER TABLE exchanges ADD COLUMN extra",))
    monkeypatch.setattr(schema, "MIGRATIONS", later)
    monkeypatch.setattr(reader, "MIGRATIONS", later)

    assert len(list(read_ledger(file))) == 1
    assert sql(file, "PRAGMA user_version") == [(len(later) - 1,)]
    write(file, [row()])
    assert sql(file, "PRAGMA user_version") == [(len(later),)]
    assert sql(file, "SELECT extra FROM exchanges") == [(None,), (None,)]


def test_a_damaged_file_gets_a_message(file):
    write(file, [row() for _ in range(200)])
    file.write_bytes(file.read_bytes()[:20_000])

    with pytest.raises(InputError, match="cannot read the ledger"):
        list(read_ledger(file))


def test_rows_past_their_age_are_deleted_without_trace(file):
    old = row(start_s=NOW_S - 2 * 86400 - 1, miss=miss(before="canary"))
    write(file, [old, row(start_s=NOW_S - 2 * 86400 + 1)], days=2)

    assert [each.line for each in read_ledger(file)] == [2]
    assert b"canary" not in file.read_bytes()


def test_the_oldest_rows_go_when_the_file_is_too_large(file):
    rows = [row(start_s=NOW_S - 6000 + n, miss=miss(), workspace=f"w{n}") for n in range(6000)]
    write(file, rows, size_bytes=10**6)

    kept = [each.line for each in read_ledger(file)]
    assert kept == list(range(kept[0], 6001))
    assert 0.5e6 < file.stat().st_size <= 1e6


def test_processes_share_a_folder_and_a_kill_loses_nothing_written(file, tmp_path):
    command = [sys.executable, "-c", WRITE_FOREVER, str(file.parent)]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) for _ in range(3)]
    try:
        written = sum([int(each.stdout.readline()) for _ in range(3)][-1] for each in writers)
        assert len(list(read_ledger(file))) >= written
    finally:
        for each in writers:
            each.kill()
            each.communicate()

    found = list(read_ledger(file))
    assert len(found) >= written >= 450
    assert len({each.workspace for each in found}) == 1
    assert sql(file, "PRAGMA integrity_check") == [("ok",)]
    assert sql(file, "SELECT total(requests) FROM totals WHERE step_s = 60") == [(len(found),)]


def test_a_folder_where_sqlite_can_make_no_side_file_is_read(file, tmp_path):
    with closing(LedgerWriter(file, Retention())) as writer:
        writer.append([row(), row()])
        backup = tmp_path / "backup"
        backup.mkdir()
        for name in ("ledger.sqlite", "ledger.sqlite-wal"):
            shutil.copy(file.with_name(name), backup)
    # Modes do not stop root, but a dangling link in the side file's place does.
    (backup / "ledger.sqlite-shm").symlink_to(backup / "absent" / "file")
    backup.chmod(0o500)

    assert len(list(read_ledger(backup / "ledger.sqlite"))) == 2
    backup.chmod(0o700)
