"""Follows each guide as a reader would: its commands in order, with the output that it shows.

A `text` block is output of the `sh` block before it, where `…` stands for anything and timings may
differ. A `diff` block is an edit to helpdesk.py.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

from support.server_harness import wait_until
from tests.docs.pages import ROOT, blocks_of, name_of
from warmfront.models.user_cache import cache_folder

GUIDES = [
    ROOT / "README.md",
    *(
        ROOT / f"docs/guides/{name}.md"
        for name in ("cut-a-bill", "coding-agents", "serve-a-model", "write-prompts")
    ),
]
PORTS = {"warmfront serve": "8480", "warmfront proxy": "8484"}


class Terminal:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._ports = folder, stack, {}
        shutil.copytree(ROOT / "examples", folder / "examples")
        for_downloads = [name for name in os.environ if "HF_" in name or "CERT" in name]
        self._variables = {name: os.environ[name] for name in for_downloads} | {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "HOME": str(folder),
            "HF_HOME": HF_HOME,
            "WARMFRONT_CACHE_DIR": str(cache_folder()),
            "NUMBA_CACHE_DIR": os.environ["NUMBA_CACHE_DIR"],
            "PYTHONUTF8": "1",
        }

    def with_our_ports(self, text):
        return re.sub(
            r"(?<=127\.0\.0\.1:)\d+", lambda port: self._ports.get(port[0], port[0]), text
        )

    def run(self, command):
        """Its status and its output. A server is left running, on a free port."""
        if usual := PORTS.get(" ".join(command.split()[:2])):
            return 0, self._start(command, usual)
        with self._open(command, subprocess.PIPE) as process:
            output = process.communicate(timeout=120)[0]
        return process.returncode, output

    def _start(self, command, usual_port):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._ports[usual_port] = port = str(free.getsockname()[1])
        log = self.folder / f"{port}.log"
        with log.open("w") as file:
            process = self._stack.enter_context(self._open(f"exec {command} --port {port}", file))
        self._stack.callback(process.terminate)
        wait_until(lambda: process.poll() is not None or "/console" in log.read_text(), 280)
        assert process.poll() is None, log.read_text()
        return log.read_text()

    def _open(self, command, output):
        return subprocess.Popen(
            ["sh", "-c", self.with_our_ports(command)],
            cwd=self.folder,
            env=self._variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )


def shows(output, expected):
    """Whether the expected lines are in the output, in order, however they are wrapped."""
    output = re.sub(r"(?m)^[\d-]{10} [\d:]{8} ", "", output)  # The time of a log line.
    output, expected = (re.sub(r"\d+ ms", "N ms", " ".join(x.split())) for x in (output, expected))
    return re.search(".*".join(re.escape(part.strip()) for part in expected.split("…")), output)


@pytest.fixture
def terminal(tmp_path):
    with ExitStack() as stack:
        yield Terminal(tmp_path, stack)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_does_what_it_shows(page, terminal):
    output, compared = None, 0
    for block in blocks_of(page):
        if block.remark.startswith("not run"):
            output = None
        elif block.language == "sh":
            for command in block.commands:
                status, output = terminal.run(command)
                assert status == int(block.remark.removeprefix("exits with ") or 0), output
        elif block.language == "text" and output is not None:
            assert shows(output, terminal.with_our_ports(block.text)), f"{block.text}\n{output}"
            compared += 1
        elif block.language == "diff":
            app, lines = terminal.folder / "helpdesk.py", block.text.splitlines()
            old, new = ("\n".join(each[1:] for each in lines if each[0] == sign) for sign in "-+")
            assert old in app.read_text()
            app.write_text(app.read_text().replace(old, new))

    assert compared >= 3


def test_the_guides_ci_job_fails_until_the_app_is_fixed(terminal):
    [step] = [x for x in blocks_of(ROOT / "docs/guides/cut-a-bill.md") if x.language == "yaml"]
    terminal.run("cp examples/helpdesk.py .")

    status, output = terminal.run(step.text.partition("run: ")[2])

    assert status == 1
    assert all(words in output for words in ("fixed_text_last", "Move the fixed text"))
