"""`run --offline`: a script goes from failing to passing by following what the output says."""

import os
import shutil
import subprocess
import sys

import pytest

from support.gateway_harness import PATIENCE_S

PYTHON = """
import anthropic, datetime, os, random
rules = {"type": "text", "text": "Parcels leave at noon. " * 500}
marked = rules | {"cache_control": {"type": "ephemeral"}}
now = {"type": "text", "text": f"Now: {datetime.datetime.now():%Y-%m-%d %H:%M}"}
for number in range(12):
    question = {"type": "text", "text": f"Question {number}?"}
    system, content = LAYOUT
    messages = [{"role": "user", "content": content}]
    anthropic.Anthropic().messages.create(
        model="claude-sonnet-4-6", max_tokens=9, system=system, messages=messages
    )
print(os.environ["ANTHROPIC_API_KEY"], os.environ["ANTHROPIC_AUTH_TOKEN"])
"""
NODE = """
const rules = { type: "text", text: "Parcels leave at noon. ".repeat(500) };
const marked = { ...rules, cache_control: { type: "ephemeral" } };
const now = { type: "text", text: `Now: ${new Date().toISOString().slice(0, 16)}` };
(async () => {
  for (let number = 0; number < 12; number++) {
    const question = { type: "text", text: `Question ${number}?` };
    const [system, content] = LAYOUT;
    const messages = [{ role: "user", content }];
    const response = await fetch(`${process.env.ANTHROPIC_BASE_URL}/v1/messages`, {
      method: "POST",
      headers: { "x-api-key": process.env.ANTHROPIC_API_KEY },
      body: JSON.stringify({ model: "claude-sonnet-4-6", max_tokens: 9, system, messages }),
    });
    await response.json();
  }
  console.log(process.env.ANTHROPIC_API_KEY, process.env.ANTHROPIC_AUTH_TOKEN);
})();
"""


def offline(home, *command, flags=("--max-lost", "5")):
    keys = dict.fromkeys(("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "real-key")
    return subprocess.run(
        [sys.executable, "-m", "warmfront", "run", "--offline", *flags, "--", *command],
        env={"PATH": os.environ["PATH"], "HOME": str(home), **keys},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


@pytest.mark.parametrize(
    ("program", "script"),
    [([sys.executable, "-c"], PYTHON), (["node", "-e"], NODE)],
    ids=["py", "js"],
)
def test_following_the_output_fixes_a_script(tmp_path, program, script):
    if not shutil.which(program[0]):
        pytest.skip("node is not on PATH")
    unmarked, fixed = (
        offline(tmp_path, *program, script.replace("LAYOUT", layout))
        for layout in (
            "[[now, rules], [question]]",
            "[[marked], [now, question]]",
        )
    )

    assert [each.returncode for each in (unmarked, fixed)] == [1, 0]
    assert "over the limit of 5%" in unmarked.stderr
    assert fixed.stdout == "offline-dummy-key offline-dummy-key\n"
    assert "No misses" in fixed.stderr
    assert list(tmp_path.rglob("*.sqlite")) == []


@pytest.mark.parametrize(("script", "status"), [("pass", 1), ("raise SystemExit(7)", 7)])
def test_a_command_that_sends_nothing_does_not_pass(tmp_path, script, status):
    done = offline(tmp_path, sys.executable, "-c", script, flags=())

    assert (done.returncode, "no request to a model came through" in done.stderr) == (status, True)


def test_a_fixed_host_and_a_stream_without_usage_are_answered_and_judged(tmp_path):
    script = """
import openai
client = openai.OpenAI(base_url="https://api.openai.com/v1")
for number in range(3):
    messages = [{"role": "system", "content": "Parcels leave at noon. " * 500}]
    messages.append({"role": "user", "content": f"{number}?"})
    stream = client.chat.completions.create(model="gpt-4.1", messages=messages, stream=True)
    print("".join(chunk.choices[0].delta.content or "" for chunk in stream))
"""
    flags = ("--max-lost", "5", "--state-dir", tmp_path / "state")
    done = offline(tmp_path, sys.executable, "-c", script, flags=flags)

    assert (done.returncode, done.stdout) == (0, "OK\n" * 3)
    assert "2 hit" in done.stderr
    assert (tmp_path / "state/ledger.sqlite").exists()
    assert not (tmp_path / "state/savings.sqlite").exists()
