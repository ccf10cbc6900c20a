"""Programs that some tests need on PATH."""

import os
import shutil
import subprocess

import pytest


def unavailable(reason):
    """Skip the test, since a developer may lack a part. CI may not, so there it fails."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(*names):
    """The first that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or unavailable(f"{names[0]} is not on PATH")


def promtool(*arguments, stdin=b""):
    done = subprocess.run([program("promtool"), *arguments], input=stdin, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
