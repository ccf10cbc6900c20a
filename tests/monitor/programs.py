"""Programs that some tests need on PATH."""

import os
import shutil
import subprocess

import pytest


def program(*names):
    """The first that is installed. Without one the test is skipped, or in CI fails."""
    if (found := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on PATH")
    return found


def promtool(*arguments, stdin=b""):
    done = subprocess.run([program("promtool"), *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
