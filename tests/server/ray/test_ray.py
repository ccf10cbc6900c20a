"""Runs on_ray.py, the tests that start Ray, in a network namespace that has loopback alone."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.isolation import isolated, why_not_isolated
from tests.programs import unavailable


@pytest.mark.extras
@pytest.mark.timeout(900)
def test_replicas_on_ray(tmp_path):
    if reason := why_not_isolated():
        unavailable(reason)
    tests = Path(__file__).with_name("on_ray.py")
    options = ["-m", "extras", "-p", "no:cacheprovider", "--basetemp", str(tmp_path / "run")]
    command = isolated([sys.executable, "-m", "pytest", str(tests), *options])

    assert subprocess.run(command, check=False).returncode == 0
