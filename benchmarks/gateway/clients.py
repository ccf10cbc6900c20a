"""Real clients with and without `warmfront run`, where the only hosts are stand-ins.

    sudo python -m benchmarks.gateway.clients FOLDER [NAME...]

FOLDER has `node_modules` with @anthropic-ai/claude-code, @openai/codex, @google/gemini-cli,
opencode-ai, ai and @ai-sdk/anthropic, and `py`, a virtual environment with litellm. An optional
`node24` holds a newer Node. It needs Linux: it moves itself into a network namespace with nothing
but loopback. The status is 1 if `run` changes where a client's requests go, or breaks the client.
"""

import argparse
import os
import socket
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from support.gateway_harness import ledger
from support.internet import HOSTS, Internet

PATIENCE_S = 120
QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DO_NOT_TRACK": "1",
    "GEMINI_TELEMETRY_ENABLED": "false",
    "GEMINI_CLI_TRUST_WORKSPACE": "true",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "true",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}
CLAUDE, GPT, GEMINI = (
    {"ANTHROPIC_API_KEY": "one"},
    {"OPENAI_API_KEY": "two"},
    {"GEMINI_API_KEY": "3"},
)
PRIVATE = "https://llm.private.example/v1"
ASK = """
manual = "Parcels leave at noon. " * 500
question = [{"role": "user", "content": "Who?"}]
chat = [{"role": "system", "content": manual}, *question]
"""
AI_SDK = """
import { generateText } from "ai";
import { anthropic } from "@ai-sdk/anthropic";
const system = "Parcels leave at noon. ".repeat(500);
await generateText({ model: anthropic("claude-sonnet-4-6"), system, prompt: "Who?" });
"""


def clients(folder):
    """By name: the command, and its variables."""
    tools, litellm = folder / "node_modules/.bin", folder / "py/bin/python"
    (script := folder / "ask.mjs").write_text(AI_SDK)

    def python(code, interpreter=sys.executable):
        return [interpreter, "-c", ASK + code]

    def through_litellm(model):
        return python(
            f"import litellm; litellm.completion(model={model!r}, messages=chat)", litellm
        )

    dotenv = f"open('.env', 'w').write('OPENAI_BASE_URL={PRIVATE}\\nOPENAI_API_KEY=private')\n"
    dotenv += "import dotenv, openai; dotenv.load_dotenv('.env')\n"
    responses = "openai.OpenAI().responses.create(model='gpt-5.6', input=chat)"
    return {
        "Claude Code": ([tools / "claude", "-p", "Hi", "--model", "claude-sonnet-4-6"], CLAUDE),
        "Codex": (
            [
                tools / "codex",
                "exec",
                "--skip-git-repo-check",
                "-c",
                "analytics.enabled=false",
                "Hi",
            ],
            {"CODEX_API_KEY": "two"},
        ),
        "Gemini CLI": ([tools / "gemini", "-m", "gemini-2.5-flash", "-p", "Hi"], GEMINI),
        "opencode": (
            [tools / "opencode", "run", "-m", "anthropic/claude-sonnet-4-6", "Hi"],
            CLAUDE,
        ),
        "LiteLLM, Claude": (through_litellm("claude-sonnet-4-6"), CLAUDE),
        "LiteLLM, OPENAI_API_BASE": (
            through_litellm("gpt-4.1"),
            GPT | {"OPENAI_API_BASE": PRIVATE},
        ),
        "LangChain, streaming": (
            python(
                "from langchain_openai import ChatOpenAI\n"
                "chunks = list(ChatOpenAI(model='gpt-5.6').stream(chat))\n"
                "assert any(chunk.usage_metadata for chunk in chunks)"
            ),
            GPT,
        ),
        "AI SDK, this Node": (["node", script], CLAUDE),
        "AI SDK, this Node, a base URL": (
            ["node", script],
            CLAUDE | {"ANTHROPIC_BASE_URL": "https://api.anthropic.com/v1"},
        ),
        "AI SDK, Node 24": ([folder / "node24/bin/node", script], CLAUDE),
        "anthropic": (
            python(
                "import anthropic; anthropic.Anthropic().messages.create("
                "model='claude-sonnet-4-6', max_tokens=9, system=manual, messages=question)"
            ),
            CLAUDE,
        ),
        "openai": (python(f"import openai; {responses}"), GPT),
        "openai, a .env file": (python(dotenv + responses, litellm), {}),
        "google-genai": (
            python(
                "from google import genai; client = genai.Client()\n"
                "client.models.generate_content(model='gemini-2.5-flash', contents=manual)"
            ),
            GEMINI,
        ),
        "curl": (["curl", "--fail", "-sO", "https://files.example/repo/HEAD"], {}),
        "git": (["git", "clone", "-q", "https://files.example/repo"], {}),
        "pip": (
            [sys.executable, "-m", "pip", "download", "-qi", "https://files.example/", "parcel"],
            {"PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        ),
    }


def publish(files):
    """A git repository and a Python package."""
    (files / "parcel").mkdir(parents=True)
    with zipfile.ZipFile(files / "parcel/parcel-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            "parcel-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: parcel\nVersion: 1"
        )
        wheel.writestr("parcel-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
    subprocess.run(["git", "init", "-q", "--bare", files / "repo"], check=True)
    subprocess.run(["git", "-C", files / "repo", "update-server-info"], check=True)


def attempt(internet, command, variables, *, wrapped):
    internet.visits.clear()
    with TemporaryDirectory() as home:
        trust = ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO")
        environment = dict.fromkeys(trust, str(internet.ca_file)) | QUIET | variables
        environment |= {"HOME": home, "PATH": os.environ["PATH"]}
        state = Path(home, "state")
        wrapper = [sys.executable, "-m", "warmfront", "run", "--state-dir", state, "--"] * wrapped
        start_s = time.monotonic()
        done = subprocess.run(
            ["timeout", str(PATIENCE_S), *wrapper, *command],
            env=environment,
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        seconds = time.monotonic() - start_s
        recorded = len(ledger(state / "ledger.sqlite")) if wrapped and internet.calls else 0
    if done.returncode:
        print(done.stdout[-1000:], done.stderr[-1500:], file=sys.stderr)
    spellings = (b'"cache_control"', b'"prompt_cache_breakpoint"')
    markers = sum(visit.body.count(each) for visit in internet.visits for each in spellings)
    return set(internet.calls), done.returncode == 0, recorded, markers, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="only the clients whose names start so")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        again = [sys.executable, "-m", "benchmarks.gateway.clients", *sys.argv[1:], "--inside"]
        return subprocess.run(["unshare", "--net", "--mount", *again]).returncode
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    passed = True
    with TemporaryDirectory() as folder, Internet(Path(folder), 443) as internet:
        (hosts := Path(folder, "hosts")).write_text(f"127.0.0.1 localhost {' '.join(HOSTS)}\n")
        subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
        publish(internet.files)
        print("| Client | Same destination | Works | Recorded | Markers | Seconds | Goes to |")
        for name, (command, variables) in clients(arguments.folder.resolve()).items():
            if not name.startswith(tuple(arguments.names or [""])):
                continue
            direct, ours = (attempt(internet, command, variables, wrapped=on) for on in (0, 1))
            same, works = direct[0] == ours[0], direct[1] and ours[1]
            passed &= same and works
            places = ", ".join(sorted(host + path for host, path, _ in ours[0]))
            print(
                f"| {name} | {same} | {works} | {ours[2]} | {direct[3]} > {ours[3]} "
                f"| {direct[4]:.0f} > {ours[4]:.0f} | {places} |",
                flush=True,
            )
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
