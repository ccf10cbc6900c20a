"""`warmfront run`, as a process."""

import os
import signal
import subprocess
import sys

from tests.gateway.harness import PATIENCE_S, wait_until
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
    assert said.splitlines()[0] == "warmfront: 3 requests, 50% of the input read from the cache."
    assert "The gateway saved $0.0056 against sending direct." in said


def test_a_signal_is_passed_on_and_silence_is_explained(upstream, tmp_path, monkeypatch):
    script = "import time; print(flush=True); time.sleep(60)"
    process = start(upstream, tmp_path, monkeypatch, sys.executable, "-c", script)
    wait_until(process.stdout.readline)
    process.terminate()
    _, said = process.communicate(timeout=PATIENCE_S)

    assert process.returncode == 128 + signal.SIGTERM
    assert "no request to a model came through" in said


def test_a_base_url_that_was_unset_stays_unset(tmp_path):
    """One that we set would outrank a `.env` file, and send its key to the public host."""
    script = "import os; print([n for n in os.environ if 'BASE_URL' in n or 'ENDPOINT' in n])"
    run = [sys.executable, "-m", "warmfront", "run", "--state-dir", tmp_path, "--"]
    done = subprocess.run(
        [*run, sys.executable, "-c", script],
        env={"PATH": os.defpath, "HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )

    assert done.stdout == "[]\n"
