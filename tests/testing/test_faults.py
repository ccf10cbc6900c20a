"""Faults that a short test would not show by itself."""

import shutil
import sys
import time
from datetime import UTC, datetime

import pytest

from tests.diagnosis.apps import prose
from tests.gateway.test_offline import NODE, PYTHON, offline
from tests.testing.test_provider import MANUAL, claude, request
from warmfront.testing import FakeProvider, assert_hit, assert_nothing_lost

FORMATS = ["%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%B %d, %Y at %I:%M %p", "The time is now %H:%M"]


@pytest.mark.parametrize("spelling", FORMATS)
@pytest.mark.parametrize("options", [{}, {"clock": time.time}], ids=["still", "running"])
def test_a_prefix_that_holds_the_current_time_is_no_hit(spelling, options):
    provider, now = FakeProvider(**options), datetime.now(UTC).strftime(spelling)
    for question in ("When?", "Where?"):
        claude(provider).messages.create(**request(question, f"{now}\n{MANUAL}"))

    for check in (assert_hit, assert_nothing_lost):
        with pytest.raises(AssertionError, match=r"system\.0\.text.*Move the date or time"):
            check(provider)


def test_a_timetable_and_a_time_behind_the_marker_are_hits():
    provider, now = FakeProvider(), datetime.now(UTC)
    timetable = " ".join(f"{hour}:{minute:02}" for hour in range(24) for minute in range(60))
    for question in ("When?", "Where?"):
        body = request(f"It is {now:%Y-%m-%d %H:%M}. {question}", f"Vans leave at {timetable}")
        claude(provider).messages.create(**body)

    assert_hit(provider)
    assert_nothing_lost(provider)


def test_fixed_text_last_is_a_loss():
    provider = FakeProvider()
    for number in range(3):
        claude(provider).messages.create(**request(system=prose(500, number) + MANUAL))

    with pytest.raises(AssertionError, match=r"Call 2: fixed_text_last at system\.0\.text"):
        assert_nothing_lost(provider)


@pytest.mark.parametrize(
    ("program", "script"),
    [([sys.executable, "-c"], PYTHON), (["node", "-e"], NODE)],
    ids=["py", "js"],
)
@pytest.mark.parametrize(
    ("layout", "advice"),
    [
        ("[[now, marked], [question]]", "Move the date or time"),
        ("[[question, marked], [question]]", "Move the fixed text at system.1.text"),
    ],
    ids=["time", "order"],
)
def test_an_offline_run_fails_with_the_fix(tmp_path, program, script, layout, advice):
    if not shutil.which(program[0]):
        pytest.skip("node is not on PATH")

    done = offline(tmp_path, *program, script.replace("LAYOUT", layout))

    assert (done.returncode, advice in done.stderr) == (1, True), done.stderr
