"""`warmfront run`, as a process."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from support.gateway_harness import PATIENCE_S, wait_until
from tests.gateway.standins import Billing

SDK_SCRIPT = """
import os, sys, anthropic, openai
manual = "Parcels leave at noon. " * 500
for question in ("Who?", "Why?"):
    messages = [{"role": "user", "content": question}]
    anthropic.Anthropic(api_key="one").messages.create(
        model="claude-sonnet-4-6", max_tokens=9, system=manual, messages=messages
    )
openai.OpenAI(api_key="two").responses.create(model="gpt-5.6", input="Hi")
print(os.environ["ENABLE_TOOL_SEARCH"], sys.argv[1:], sys.stdin.read())
sys.exit(7)
"""


def start(upstream, tmp_path, monkeypatch, *command):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{upstream.url}/claude")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{upstream.url}/gpt/v1")
    monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", upstream.url)
    monkeypatch.delenv("ENABLE_TOOL_SEARCH", raising=False)
    run = [sys.executable, "-m", "warmfront", "run", "--state-dir", tmp_path, "--", *command]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(run, text=True, start_new_session=True, **pipes)


def test_an_sdk_script_is_cached_and_summed_up(upstream, tmp_path, monkeypatch):
    upstream.script = Billing()
    process = start(upstream, tmp_path, monkeypatch, sys.executable, "-c", SDK_SCRIPT, "--", "-h")
    output, said = process.communicate("typed", PATIENCE_S)

    assert (process.returncode, output) == (7, "true ['--', '-h'] typed\n")
    assert [v.target for v in upstream.visits] == ["/claude/v1/messages"] * 2 + [
        "/gpt/v1/responses"
    ]
    assert said.splitlines()[:4] == [
        "warmfront: Cost: $0.0117 for input, and <$0.0001 for output.",
        "warmfront: Wasted: No misses: nothing reusable was lost.",
        "warmfront: Change: These requests show nothing to change.",
        "warmfront: 3 requests (1 hit, 2 new), 50% of the input read from the cache.",
    ]
    assert "the proxy saved $0.0056 against sending direct." in said


def test_a_signal_is_passed_on_and_silence_is_explained(upstream, tmp_path, monkeypatch):
    script = "import time; print(flush=True); time.sleep(60)"
    process = start(upstream, tmp_path, monkeypatch, sys.executable, "-c", script)
    wait_until(process.stdout.readline)
    process.terminate()
    _, said = process.communicate(timeout=PATIENCE_S)

    assert process.returncode == 128 + signal.SIGTERM
    assert "no request to a model came through" in said


COUNT_INTERRUPTS = """
import signal, time
seen = []
signal.signal(signal.SIGINT, lambda *_: seen.append(1))
print("ready", flush=True)
while not seen:
    time.sleep(0.01)
time.sleep(0.6)
print("interrupts", len(seen), flush=True)
"""


def in_terminal(script):
    """Runs a shell script in the foreground of a terminal. Returns a reader and the terminal."""
    ours, theirs = pty.openpty()
    # A test run in the background ignores SIGINT, and would pass that on to the script.
    take_terminal = (
        "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGINT, signal.SIG_DFL); "
        "os.execvp('bash', ['bash', '-c', sys.argv[1]])"
    )
    shell = subprocess.Popen([sys.executable, "-c", take_terminal, script], stdin=theirs)
    os.close(theirs)
    return shell, os.fdopen(ours, "r+b", buffering=0)


def read_until(terminal, word):
    shown = b""
    while word not in shown:
        shown += terminal.read(1000)
    return shown


def run_line(tmp_path, program):
    (tmp_path / "program.py").write_text(program)
    python = sys.executable
    return f"{python} -m warmfront run --state-dir {tmp_path} -- {python} {tmp_path}/program.py"


def test_ctrl_c_ends_a_shell_loop(tmp_path):
    line = run_line(tmp_path, "import time; print('ready', flush=True); time.sleep(60)")
    shell, terminal = in_terminal(f"for n in 1 2; do {line}; touch {tmp_path}/went-on; done")
    with terminal:
        read_until(terminal, b"ready")
        terminal.write(b"\x03")

        assert shell.wait(PATIENCE_S) == -signal.SIGINT
    assert not (tmp_path / "went-on").exists()


@pytest.mark.parametrize("sender", ["terminal", "parent", "parent, to the group"])
def test_an_interrupt_reaches_the_command_once(tmp_path, sender):
    process, terminal = in_terminal(f"exec {run_line(tmp_path, COUNT_INTERRUPTS)}")
    with terminal:
        read_until(terminal, b"ready")
        if sender == "terminal":
            terminal.write(b"\x03")
        else:
            (os.kill if sender == "parent" else os.killpg)(process.pid, signal.SIGINT)

        assert b"interrupts 1" in read_until(terminal, b"warmfront:")
        assert process.wait(PATIENCE_S) == 0
