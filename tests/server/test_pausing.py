"""Replies that reserve as they go, entries in three tiers, and a GPU that runs out of memory."""

import random
from unittest import mock

import pytest

from tests.server.fakes import CLOSE, EXACT, ON_GPU, SAME_CUTS, FakeEngine, Rig
from tests.server.test_scheduler import random_blocks
from warmfront.apis.answer import Finished, Started
from warmfront.engine.base import GPU_COSTS, OutOfMemoryError

GPU = {"repeatability": EXACT, "costs": ON_GPU}


def on_torch(*values):
    return pytest.param(*values, marks=pytest.mark.torch)


@pytest.mark.parametrize(("repeatability", "at_once"), [(EXACT, 5), (CLOSE, 1)])
def test_replies_without_a_limit_run_together_where_they_can_be_paused(repeatability, at_once):
    rig = Rig(memory=0, working=110, repeatability=repeatability)
    for number in range(6):
        rig.submit((f"q{number}", 40), max_tokens=3000)
    for _ in range(5):
        rig.scheduler.step()
    assert len(rig.engine.passes[-1]) == at_once


@pytest.mark.parametrize(
    ("model", "settings", "working", "tokens"),
    [
        *(("fake", each, 75, 1200) for each in ({}, {"strict": True}, {"recurrent_pages": 3})),
        on_torch("torch", {}, 57, 560),
        on_torch("torch-hybrid", {}, 61, 560),
    ],
    indirect=["model"],
)
def test_the_newest_reply_pauses_and_neither_it_nor_any_entry_changes(
    model, settings, working, tokens
):
    rig = Rig(memory=40, working=working, model=model, **GPU, **settings)
    rig.ask(("doc*", 1100))
    calls = [rig.submit(("doc*", 1100), (name, 9), max_tokens=tokens) for name in "abc"]
    while not calls[0].finished:
        rig.scheduler.step()
    assert len(calls[0].updates) > len(calls[2].updates) > 1000
    rig.finish()

    for call in calls:
        assert call.is_right
        told = [one for one in call.updates if isinstance(one, Started | Finished)]
        assert (len(told), call.split, told[1].output_tokens) == (2, (1100, 0), tokens)
    assert [stored.reads for stored, _ in rig.store.listing()] == [3]


def test_a_paused_reply_can_be_cancelled(model):
    rig = Rig(memory=0, working=45, model=model, **GPU)
    first, second = (rig.submit((name, 9), max_tokens=720) for name in "ab")
    for _ in range(600):
        rig.scheduler.step()
    assert len(rig.engine.passes[-1]) == 1

    rig.scheduler.cancel(second.job)
    rig.finish()

    assert (first.is_right, second.finished, rig.used_pages) == (True, False, 0)


def test_a_flood_of_growing_replies_leaves_room_for_another_workspace():
    rig = Rig(memory=0, working=400, **GPU)
    rig.ask(("hello", 9))
    for number in range(6):
        rig.submit((f"q{number}", 9), workspace="flood", max_tokens=9000)
    for _ in range(2100):
        rig.scheduler.step()
    call = rig.submit(("again", 9))
    for _ in range(6):
        rig.scheduler.step()
    assert call.is_right


def test_running_out_of_gpu_memory_fails_the_largest_request_alone(model):
    rig = Rig(model=model, **GPU)
    streams = [rig.submit((name, 9), max_tokens=20) for name in "ab"]
    for _ in range(3):
        rig.scheduler.step()
    large = rig.submit(("long", 400))
    rig.engine.fail_next = OutOfMemoryError()
    rig.finish()

    assert (large.failed, [call.is_right for call in streams]) == (True, [True, True])
    assert rig.used_pages == 0


def test_entries_move_to_host_memory_and_then_to_disk_and_keep_their_lifetimes(model, tmp_path):
    rig = Rig(memory=33, working=55, disk=200, folder=tmp_path, model=model, host_pages=66, **GPU)
    for name in "abcd":
        rig.ask((f"{name}*", 1024))
        rig.now_s += 10
    places = [(bool(one.state), bool(one.host_segments)) for one, _ in rig.store.listing()]
    assert places == [(False, False), (False, True), (False, True), (True, False)]

    rig.now_s = 305
    splits = [rig.ask((f"{name}*", 1024)).split for name in "bcda"]

    assert splits == [(1024, 0)] * 3 + [(0, 1024)]


def test_streams_go_on_while_an_entry_comes_back_from_host_memory(model):
    rig = Rig(memory=33, working=80, model=model, host_pages=200, strict=True, **GPU)
    rig.ask(("a*", 1024))
    rig.ask(("b*", 1024))
    stream = rig.submit(("talk", 9), max_tokens=50)
    rig.scheduler.step()
    hit, before = rig.submit(("a*", 1024)), rig.engine.prefilled
    rig.scheduler.step()

    assert [feed.decoding for feed in rig.engine.passes[-1]] == [True]
    rig.finish()
    assert (hit.split, hit.is_right, stream.is_right) == ((1024, 0), True, True)
    assert rig.engine.prefilled - before == 3


def test_a_workspace_cannot_keep_another_out_of_host_memory(model):
    rig = Rig(memory=0, model=model, host_pages=128, **GPU)
    written = [rig.ask((f"{name}*", 1024)).split[1] for name in "abcde"]
    assert written == [1024] * 4 + [0]
    assert rig.ask(("x*", 1024), workspace="other").split == (0, 1024)


def test_a_short_tail_is_not_kept_where_keeping_it_costs_a_copy():
    costs = GPU_COSTS._replace(least_spare_tokens=512)
    rig = Rig(repeatability=SAME_CUTS, costs=costs)
    rig.ask(("doc*", 2000), ("question", 100))
    rig.ask(("unmarked", 1000))
    lengths = {spare.state.length for spare in rig.store.spares._sorted["acme", ""]}
    assert lengths == {2000, 1003}


@pytest.mark.parametrize(
    ("model", "seed"),
    [
        *(("fake", seed) for seed in range(12)),
        on_torch("torch", 12),
        on_torch("torch-hybrid", 11),
    ],
    indirect=["model"],
)
def test_pages_are_conserved_through_pauses_and_all_three_tiers(model, seed, tmp_path):
    rng = random.Random(seed)
    sizes = {"memory": rng.choice([0, 40]), "working": 95, "disk": 150, "host_pages": 70}
    rig = Rig(
        folder=tmp_path,
        model=model,
        strict=seed % 4 == 0,
        recurrent_pages=2 * (seed % 3 == 0),
        **sizes,
        **GPU,
    )
    reloads = rig.engine.host.reload = mock.Mock(wraps=rig.engine.host.reload)
    reads = rig.disk.read_segment = mock.Mock(wraps=rig.disk.read_segment)
    rounds, lengths = (110, [0, 3, 700, 1100]) if model is FakeEngine else (60, [0, 3, 3, 600])
    calls, cancelled, failures, paused = [], set(), 0, set()
    for _ in range(rounds):
        roll = rng.random()
        if roll < 0.35:
            options = {"max_tokens": rng.choice(lengths), "workspace": rng.choice("ab")}
            calls.append(rig.submit(*random_blocks(rng), **options))
        elif roll < 0.42 and calls:
            cancelled.add(call := rng.choice(calls[-6:]))
            rig.scheduler.cancel(call.job)
        elif roll < 0.45:
            rig.engine.fail_next, failures = OutOfMemoryError(), failures + 1
        elif roll < 0.48:
            rig.now_s += rng.choice([20, 290])
        elif roll < 0.5 and (files := sorted(tmp_path.rglob("*.kv"))):
            rng.choice(files).write_bytes(b"damaged")
        for _ in range(rng.choice([1, 2, 90])):
            rig.scheduler.step() if rig.scheduler.busy else rig.scheduler.idle()
            paused |= rig.scheduler._continued.keys()
        assert rig.store.host.used_bytes <= 70 * rig.engine.info.page_bytes
    rig.engine.fail_next = False
    rig.finish()

    assert all(call.is_right or call.failed or call in cancelled for call in calls)
    assert sum(call.failed for call in calls) <= failures
    assert paused
    assert reloads.called
    assert reads.called or model is FakeEngine  # Which has many seeds, and one stays off the disk.
    assert rig.used_pages == len(rig.store.pages_in_memory)
    rig.now_s += 300
    rig.rest()
    assert (rig.used_pages, rig.store.host.used_bytes, rig.store._host.copies) == (0, 0, {})
    assert [*tmp_path.rglob("*.kv"), *tmp_path.rglob("*.entry")] == []
