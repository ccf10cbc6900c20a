import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from warmfront.gateway.budget import DAY_S, FILE_NAME, BudgetError, FileBudget, new_charge

SPENDER = """
import os, sys, pathlib
from warmfront.gateway.budget import FileBudget, new_charge
budget = FileBudget(pathlib.Path(sys.argv[1]), 1.0)
print(sum(budget.reserve(new_charge(0.03125, 0.0)) for _ in range(20)), flush=True)
os.kill(os.getpid(), 9)
"""


def test_the_cap_covers_any_24_hours(tmp_path):
    budget = FileBudget(tmp_path, 1.0)

    assert budget.reserve(new_charge(0.75, 100.0))
    assert not budget.reserve(new_charge(0.5, 99.0 + DAY_S))
    assert budget.reserve(new_charge(0.25, 99.0 + DAY_S))
    assert budget.reserve(new_charge(0.75, 100.0 + DAY_S))


def test_the_bill_replaces_what_was_set_aside(tmp_path):
    budget, charge = FileBudget(tmp_path, 1.0), new_charge(1.0, 0.0)
    budget.reserve(charge)

    budget.amend(charge._replace(micro_usd=250_000))

    assert not budget.reserve(new_charge(0.76, 1.0))
    assert budget.reserve(new_charge(0.75, 1.0))


def test_threads_share_the_cap(tmp_path):
    budget = FileBudget(tmp_path, 1.0)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(lambda _: budget.reserve(new_charge(0.125, 0.0)), range(24))) == 8


def test_processes_share_the_cap_and_a_kill_loses_nothing(tmp_path):
    command = [sys.executable, "-c", SPENDER, tmp_path]
    spenders = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]

    assert sum(int(spender.communicate()[0]) for spender in spenders) == 32
    assert not FileBudget(tmp_path, 1.0).reserve(new_charge(0.000001, 1.0))


def test_nothing_is_spent_on_a_damaged_record(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"not a database" * 100)

    with pytest.raises(BudgetError):
        FileBudget(tmp_path, 1.0).reserve(new_charge(0.01, 0.0))


def test_nothing_is_spent_on_a_later_releases_record(tmp_path):
    sqlite3.connect(tmp_path / FILE_NAME).execute("PRAGMA user_version = 2").connection.close()

    with pytest.raises(BudgetError, match="newer warmfront"):
        FileBudget(tmp_path, 1.0).reserve(new_charge(0.01, 0.0))
