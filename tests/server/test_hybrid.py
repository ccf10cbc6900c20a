"""Where the server keeps a recurrent model's snapshots, and what they cost."""

import random

import pytest

from support import hybrid_traffic as traffic
from support.server_harness import server
from support.tiny_models import write_tiny_hybrid
from tests.server.fakes import PAGE_BYTES, Rig

FRAMING_TOKENS = 7
"""Between the system text and a question. They follow the marker, so each request computes them."""


@pytest.fixture(autouse=True, scope="module")
def _cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def hybrid(**settings):
    return Rig(recurrent_pages=10, **settings)


def test_snapshots_count_against_the_cache_memory():
    rig = hybrid(memory=3 * 42 - 1)
    assert [rig.ask((f"{name}*", 1024)).split for name in "abc"] == [(0, 1024)] * 2 + [(0, 0)]
    assert (rig.used_pages, rig.store.memory.used_bytes) == (84, 84 * PAGE_BYTES)


def test_each_marker_gets_a_snapshot_that_only_its_workspace_reads():
    rig = hybrid()
    rig.ask(("system*", 700), ("document*", 333), ("a", 5))
    assert rig.ask(("system*", 700), ("other*", 20)).split == (700, 20)
    assert rig.ask(("system", 700), ("document*", 333), ("b", 5)).split == (1033, 0)
    assert rig.engine.prefilled == 1041 + 23 + 8
    assert rig.ask(("system*", 700), workspace="other").split == (0, 700)


def test_a_prompt_that_is_cached_to_its_very_end_resumes_at_the_snapshot_before():
    rig = hybrid()
    splits = [rig.ask(("system*", 700), ("last*", 50), tail=0).split for _ in "12"]
    assert (splits, rig.engine.prefilled) == ([(0, 750), (750, 0)], 800)


def test_a_marker_inside_what_was_read_makes_no_entry_and_its_miss_is_explained():
    rig = hybrid()
    rig.ask(("system", 700), ("document*", 300))
    assert rig.ask(("system*", 700), ("document*", 300)).split == (1000, 0)
    late = rig.ask(("system*", 700))
    assert (late.split, late.started.evicted) == ((0, 700), True)


def test_a_damaged_snapshot_on_disk_is_a_miss(tmp_path):
    rig = hybrid(disk=1000, folder=tmp_path)
    rig.ask(("a*", 1024))
    rig.rest()
    rig.kill()
    min(tmp_path.rglob("*.kv"), key=lambda path: path.stat().st_size).write_bytes(bytes(20))
    rig = hybrid(disk=1000, folder=tmp_path)
    assert [rig.ask(("a*", 1024)).split for _ in "12"] == [(0, 1024), (1024, 0)]


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_under_pressure_gets_cold_answers_and_leaks_no_page(tmp_path, seed):
    choose, calls = random.Random(seed), []
    rig = hybrid(memory=150, working=200, disk=choose.choice([300, 3000]), folder=tmp_path)
    for _ in range(80):
        sizes = [600, 424, 33, 1][: choose.randint(1, 4)]
        blocks = [(choose.choice("ab") + choose.choice(["", "*"]), size) for size in sizes]
        options = {"tail": choose.choice([0, 3]), "max_tokens": choose.choice([0, 1, 5])}
        calls.append(rig.submit(*blocks, workspace=choose.choice("xy"), **options))
        for _ in range(choose.randrange(6)):
            rig.scheduler.step()
            rig.store.save_some()
        rig.now_s += choose.choice([0, 0, 40])
    rig.finish()
    assert all(call.is_right for call in calls)
    assert any(call.split[0] for call in calls)
    rig.now_s += 301
    rig.rest()
    assert rig.used_pages == 0


@pytest.mark.parametrize("route", traffic.ROUTES[:2])
def test_a_cold_burst_computes_its_document_once(route):
    least, computed, _ = traffic.measure(traffic.cold_burst, route, "openvino")
    assert computed == least + 7 * FRAMING_TOKENS


def chat(client, *texts):
    roles = ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    reply = client.chat.completions.create(
        model="any", messages=messages, max_tokens=6, temperature=0
    )
    return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.content


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    with server(
        folder, write_tiny_hybrid(folder / "m"), engine="openvino", min_tokens=64, strict_cache=True
    ) as each:
        yield each


def test_without_markers_a_snapshot_is_kept_where_prompts_have_parted(running, key):
    prompts = [traffic.words(700, 0) + letter * 50 for letter in "ABC"]
    warm = [chat(running.openai(key), prompt) for prompt in prompts]

    assert [read for read, _ in warm] == [0, 0, 640]
    assert chat(running.openai(f"{key}-cold"), prompts[2]) == (0, warm[2][1])


def test_without_markers_each_turn_reads_the_last_and_answers_as_a_cold_one(running, key):
    history, reads = [], []
    for turn in range(3):
        history.append(traffic.words(256, turn))
        read, said = chat(running.openai(key), *history)
        assert chat(running.openai(f"{key}-{turn}"), *history) == (0, said)
        history.append(said)
        reads.append(read)
    assert reads == [0, 261, 546]
