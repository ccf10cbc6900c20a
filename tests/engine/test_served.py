"""What the server promises, on the engines and arithmetics that its own tests do not use."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from support.engine_driver import CPU_ENGINES, LLAMA_CPP, TORCH, TORCH_HYBRID, hardware
from support.server_harness import server, wait_until
from support.tiny_models import write_tiny_hybrid, write_tiny_model
from tests.engine.architectures import write_architecture
from tests.engine.ggufs import (
    write_quantised_model,
    write_recurrent_model,
    write_sliding_window_model,
)
from tests.server.on_torch import torch_server
from tests.server.prompts import FIVE_MINUTES, PASSAGE, body, greedy, split, text, user, words
from warmfront.engine.base import Hardware

SETTINGS = {"min_tokens": 64, "cache_memory_bytes": 64 << 20, "working_memory_bytes": 64 << 20}
TORCH_CUT = pytest.param("torch-cut", marks=pytest.mark.torch)
OTHER_LLAMAS = [
    pytest.param(kind, marks=pytest.mark.extras)
    for kind in ("sliding-window", "quantised", "recurrent", "llama-cpp-hybrid")
]


@pytest.fixture(
    scope="module",
    params=[
        "numba-f32",
        "openvino",
        "openvino-f32",
        "openvino-hybrid",
        TORCH,
        TORCH_HYBRID,
        TORCH_CUT,
        LLAMA_CPP,
        *OTHER_LLAMAS,
    ],
)
def start_server(request, tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("model"), "llama-cpp"
    if request.param == "sliding-window":
        path = write_sliding_window_model(folder / "model.gguf")
    elif request.param == "quantised":
        path = write_quantised_model(folder, "Q4_K_M")
    elif request.param == "recurrent":
        path = write_recurrent_model(folder / "model.gguf")
    elif request.param == "torch-hybrid":
        path = write_architecture(folder, "qwen3_5_text")
    elif request.param.endswith("hybrid"):
        path, engine = write_tiny_hybrid(folder), request.param.removesuffix("-hybrid")
    else:
        path = write_tiny_model(folder)
    if request.param == "torch-cut":
        return lambda state, **more: torch_server(state, path, exact=False, **SETTINGS | more)
    chosen = hardware(engine)
    if request.param.startswith("torch"):
        engine, chosen = "torch", hardware("torch")._replace(host_bytes=1 << 19)
    if request.param in CPU_ENGINES:
        engine, _, precision = request.param.partition("-")
        chosen = Hardware(precision=precision or None)
    settings = SETTINGS | {"engine": engine, "hardware": chosen}
    return lambda state, **more: server(state, path, **settings | more)


@pytest.fixture(scope="module")
def running(start_server, tmp_path_factory):
    with start_server(tmp_path_factory.mktemp("state")) as served:
        yield served


def test_a_conversation_reads_its_last_turn_and_says_what_an_unmarked_one_says(running, key):
    client, history, cached = running.anthropic(key), [], 0
    for question in ("How high?", "Why?", "x", "And then what?"):
        marked = [*history, user("Now:", text(question, FIVE_MINUTES))]
        history.append(user("Now:", question))
        reply, again = (greedy(client, **body(messages=marked, max_tokens=12)) for _ in "12")
        unmarked = greedy(client, **body(marker=None, messages=history, max_tokens=12))

        assert words(reply) == words(again) == words(unmarked)
        assert (split(reply)[0], split(unmarked)) == (cached, (0, 0))
        cached = sum(split(reply))
        assert split(again) == (cached, 0)
        history.append({"role": "assistant", "content": words(reply).strip() or "Yes."})


def test_a_burst_of_more_requests_than_slots_writes_once(running, key):
    client = running.anthropic(key)
    with ThreadPoolExecutor(12) as threads:
        requests = [body(f"Question {number}?", max_tokens=8) for number in range(12)]
        splits = sorted(threads.map(lambda each: split(greedy(client, **each)), requests))

    size = splits[0][1]
    assert splits == [(0, size), *[(size, 0)] * 11]
    wait_until(lambda: running.clock.advance(301) or running.used_pages() == 0)


def test_entries_come_back_from_disk_after_pressure_and_after_a_restart(start_server, tmp_path):
    requests = [body(system=f"{number}{PASSAGE * 2}", max_tokens=12) for number in range(2)]
    settings = {"cache_memory_bytes": 1, "cache_disk_bytes": 10**9}
    rounds = []
    for count in (2, 1):
        with start_server(tmp_path, **settings) as served:
            client = served.anthropic()
            rounds += [[greedy(client, **each) for each in requests] for _ in range(count)]

    cold, *later = ([(split(reply), words(reply)) for reply in each] for each in rounds)
    assert all(written > 1024 for (_, written), _ in cold)
    assert later == [[((written, 0), said) for (_, written), said in cold]] * 2


@pytest.mark.torch
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_gpu_whose_cuts_matter_caches_unmarked_prompts_in_whole_passes(tmp_path, name):
    def ask(key, *texts):
        turns = zip(["user", "assistant", "user"], texts, strict=False)
        reply = served.openai(key).chat.completions.create(
            model="any",
            messages=[{"role": role, "content": content} for role, content in turns],
            max_tokens=6,
            temperature=0,
            logprobs=True,
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].logprobs

    folder = write_architecture(tmp_path / "model", name)
    with torch_server(tmp_path / "state", folder, exact=False, strict_cache=True) as served:
        engine = served.service.engine
        chunk = engine.info.chunk_tokens
        start = "x" * (chunk + 1024)
        long = start + "y" * 300
        with mock.patch.object(engine, "run", wraps=engine.run) as run:
            cold = ask("warm", long)
        sizes = [len(feed.tokens) for call in run.call_args_list for feed in call.args[0]]
        later = [[long], [long, "Yes.", "Why?"], *([start + letter * 300] for letter in "AB")]
        warm = [ask("warm", *texts) for texts in later]
        expected = [ask(f"cold{at}", *texts) for at, texts in enumerate(later)]

    whole = len(start) // chunk * chunk
    # The role and its tags come before the text.
    assert sizes[: whole // chunk + 1] == [chunk] * (whole // chunk) + [len(long) + 5 - whole]
    assert [said for _, said in warm] == [said for _, said in expected]
    assert [read for read, _ in (cold, *expected)] == [0] * 5
    # A recurrent model gets a snapshot only once two prompts have parted.
    parted = whole if name == "llama" else 0
    assert [read for read, _ in warm] == [len(long) + 5] * 2 + [parted, whole]


@pytest.mark.extras
def test_a_huge_context_is_cut_to_the_working_memory_before_llama_cpp_fills_it(tmp_path):
    model = write_tiny_model(tmp_path / "model", max_position_embeddings=2**31 - 1024)

    with server(tmp_path, model, engine="llama-cpp", **SETTINGS) as served:
        assert 100_000 < served.service.context_tokens < (64 << 20) // 512
        assert split(served.anthropic().messages.create(**body()))[1] > 0
