"""vLLM, SGLang, llama-server, Ollama and LM Studio, by their own rules and counts."""

import json
import shutil
import socket
import subprocess
from contextlib import suppress

import httpx2
import pytest

from support.gateway_harness import proxy_process, wait_until
from support.log_writers import iso
from tests.diagnosis.traffic import words
from tests.logs.samples import write
from warmfront import analyze
from warmfront.cli import main

RULES = words(500, "rules")


def answer(server, prompt, read):
    usage = {"prompt_tokens": prompt, "completion_tokens": 2}
    counted = {
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": read} if read else None}
    }
    timings = {"cache_n": read, "prompt_n": prompt - read, "prompt_ms": 2.0 * (prompt - read)}
    return {"model": "qwen3"} | {
        "vllm": counted | {"system_fingerprint": "vllm-0.30.0-1a2b3c4d"},
        "sglang": counted | {"choices": [{"finish_reason": "stop", "matched_stop": 2}]},
        "llama.cpp": {"timings": timings},
        "ollama": {"prompt_eval_count": prompt, "prompt_eval_cached_count": read, "done": True},
        "lmstudio": {"usage": usage, "system_fingerprint": "qwen3"},
    }[server]


def line(server, n, read, *, stamp=0, at_s=None):
    system = {"role": "system", "content": f"Now: 09:00:0{stamp}\n{RULES}"}
    body = {"model": "qwen3", "messages": [system, {"role": "user", "content": words(20, n)}]}
    start_s = 10 * n if at_s is None else at_s
    times = {"time": iso(start_s), "first_token_time": iso(start_s + 1.06)}
    return times | {"request": body, "response": answer(server, 530, read)}


@pytest.fixture
def report(tmp_path):
    return lambda *lines: analyze(write(tmp_path / "log", lines)).to_json()


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama.cpp", "ollama"])
def test_no_minimum_no_lifetime_and_eviction(report, server):
    found = report(
        line(server, 0, 0), line(server, 1, 496, at_s=10**6), line(server, 2, 0, at_s=10**6 + 9)
    )

    assert [each["verdict"] for each in found["requests"]] == ["new", "hit", "miss"]
    assert {each["server"] for each in found["requests"]} == {server}
    (finding,) = found["findings"]
    assert (finding["cause"], finding["lost_usd"]) == ("evicted", None)
    assert "another replica" in finding["fix"]
    assert finding["lost_seconds"] == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama.cpp", "ollama", "lmstudio"])
def test_a_timestamp_in_a_short_prompt_is_named_with_or_without_counts(report, server):
    found = report(*(line(server, n, 0, stamp=n) for n in range(3)))

    assert [(f["cause"], f["pattern"], f["requests"]) for f in found["findings"]] == [
        ("system_changed", "timestamp", 2)
    ]


@pytest.mark.parametrize(
    ("server", "advice"),
    [("vllm", "--enable-prompt-tokens-details"), ("sglang", "--enable-cache-report")],
)
def test_a_server_without_counts_is_unjudged_and_gets_its_flag(
    report, tmp_path, capsys, server, advice
):
    found = report(*(line(server, n, 0) for n in range(3)))
    main(["report", str(tmp_path / "log")])

    assert [each["verdict"] for each in found["requests"]] == ["new", "unjudged", "unjudged"]
    assert advice in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "server"),
    [
        ({"url": "http://localhost:11434/v1/chat/completions"}, "ollama"),
        ({"url": "http://10.0.0.7:8000/v1/chat/completions"}, "self-hosted"),
        ({"provider": "hosted_vllm"}, "vllm"),
        ({"url": "https://api.example.com/v1/chat/completions"}, None),
        ({"url": "http://localhost:4000/v1/chat/completions", "model": "gpt-5"}, None),
        (
            {"url": "https://api.deepseek.com/chat/completions", "system_fingerprint": "vllm-1"},
            None,
        ),
    ],
)
def test_a_server_is_told_from_a_provider(report, fields, server):
    response = {"model": "qwen3", "usage": {"prompt_tokens": 9}} | fields

    assert report(fields | {"response": response})["requests"][0]["server"] == server


def test_ollamas_own_stream(report):
    chunks = [{"model": "qwen3", "done": False}, answer("ollama", 530, 500)]
    whole, cut = ("\n".join(map(json.dumps, each)) for each in (chunks, chunks[:1] * 2))
    record = line("ollama", 0, 0) | {"url": "http://localhost:11434/api/chat"}

    found = report(record | {"response": whole}, record | {"response": cut, "time": iso(9)})

    assert [each["verdict"] for each in found["requests"]] == ["hit", "failed"]


def test_with_no_price_tokens_and_seconds_lead(report, tmp_path, capsys):
    lost = report(*(line("llama.cpp", n, 0, stamp=n) for n in range(3)))["totals"]["lost_tokens"]

    assert main(["report", str(tmp_path / "log")]) == 0
    assert (
        f"Wasted     {lost:,} tokens computed again (about 2 s of prefill)"
        in capsys.readouterr().out.splitlines()[3]
    )
    assert main(["simulate", str(tmp_path / "log"), "--json"]) == 0
    policies = json.loads(capsys.readouterr().out)["policies"]
    assert [policies[name]["computed_tokens"] for name in ("as_sent", "nothing_lost")] == [
        1590,
        1590 - lost,
    ]


@pytest.fixture
def llama_server():
    if (executable := shutil.which("llama-server")) is None:
        pytest.skip("llama-server is not on PATH. conda-forge's llama.cpp has it.")
    from gguf import LlamaFileType

    from support.gguf_copy import gguf_copy
    from warmfront.models.loading import load_model

    model = gguf_copy(load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), LlamaFileType.MOSTLY_F16)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 4096 -np 1 --cache-ram 0".split()
    with subprocess.Popen(
        [executable, "-m", model, *options], stderr=subprocess.DEVNULL
    ) as process:

        def is_ready():
            with suppress(httpx2.TransportError):
                return httpx2.get(f"http://127.0.0.1:{port}/health").is_success

        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.mark.extras
def test_a_real_llama_server_behind_the_proxy(llama_server, tmp_path):
    rules = " ".join(f"Parcels for depot {n} leave at noon." for n in range(40))
    counts, history = [], []

    def send(system, question, *, stream=False, earlier=()):
        messages = [
            {"role": "system", "content": system},
            *earlier,
            {"role": "user", "content": question},
        ]
        body = {"model": "m", "max_tokens": 4, "stream": stream, "messages": messages}
        text = httpx2.post(f"{proxy.url}/v1/chat/completions", json=body, timeout=120).text
        last = json.loads(text.split("data: ")[-2] if stream else text)
        counts.append(last["timings"]["cache_n"])
        return [messages[-1], {"role": "assistant", "content": "Soon."}]

    with proxy_process(llama_server, tmp_path) as proxy:
        send(rules, "When do they leave?")
        for n in range(3):
            history += send(rules, f"And from depot {n}?", stream=n > 0, earlier=history)
        send("You write poems about the sea. " * 30, "One, please.")
        send(rules, "And on Sundays?", earlier=history)
        for n in range(3):
            send(
                f"The time is 09:15:0{n}. Be brief. {rules.replace('noon', 'dawn')}",
                "When?",
                stream=True,
            )

    found = analyze(tmp_path / "state").diagnoses
    assert [each.billed.read_tokens for each in found] == counts
    assert [each.verdict for each in found[:4]] == ["new", "hit", "hit", "hit"]
    assert found[5].miss.cause == "evicted"
    assert [(each.miss.pattern, each.miss.lost_s > 0) for each in found[7:]] == [
        ("timestamp", True)
    ] * 2
