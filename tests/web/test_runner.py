import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, uvicorn
from starlette.applications import Starlette
from warmfront.web import runner

run = uvicorn.Server.run
uvicorn.Server.run = lambda *given: (signal.raise_signal(signal.Signals[sys.argv[1]]), run(*given))
runner.serve(Starlette(), runner.bind("127.0.0.1", 0))
"""


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_just_before_the_loop_starts_still_stops_the_server(name):
    assert subprocess.run([sys.executable, "-c", SCRIPT, name], timeout=20).returncode == 0
