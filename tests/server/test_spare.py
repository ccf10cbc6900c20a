"""The spare tier saves work, and changes nothing else."""

import random

import pytest

from tests.server.fakes import CLOSE, EXACT, ON_GPU, SAME_CUTS, Call, Rig, cold_answer
from tests.server.test_scheduler import random_blocks

ENGINES = {
    "plain": {},
    "invariant": {"repeatability": EXACT},
    "split-sensitive": {"repeatability": SAME_CUTS},
    "hybrid": {"recurrent_pages": 10, "repeatability": CLOSE},
    "gpu": {"repeatability": EXACT, "costs": ON_GPU, "host_pages": 20},
    "split-sensitive hybrid": {"recurrent_pages": 10},
}
on_every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


def computed(rig, *blocks, **options):
    before = rig.engine.prefilled
    split = rig.ask(*blocks, **options).split
    return split, rig.engine.prefilled - before


@on_every_engine
def test_an_unmarked_prefix_is_reused_by_its_workspace_alone(engine):
    rig = Rig(**engine)
    rig.ask(("doc", 2000), ("a", 10))
    assert computed(rig, ("doc", 2000), ("b", 10)) == ((0, 0), 13)
    assert computed(rig, ("doc", 2000), ("b", 10), workspace="other") == ((0, 0), 2013)


@on_every_engine
@pytest.mark.parametrize(("strict", "work"), [(False, 13), (True, 2013)])
def test_expired_entries_are_written_again_without_their_work(engine, strict, work):
    rig = Rig(strict=strict, **engine)
    rig.ask(("system*", 900), ("doc*", 1100), ("a", 10))
    rig.now_s += 301
    rig.rest()
    assert (rig.engine.free_pages == rig.engine.total_pages) == strict
    assert computed(rig, ("system*", 900), ("doc*", 1100), ("b", 10)) == ((0, 2000), work)
    assert computed(rig, ("system*", 900), ("c", 10)) == ((900, 0), 13)


@on_every_engine
def test_a_full_cache_declines_a_conversation_but_still_computes_only_its_new_turns(engine):
    rig, history = Rig(memory=50, **engine), [("system", 1030)]
    rig.ask(("idle*", 1200))
    for turn in range(4):
        split, work = computed(rig, *history, (f"q{turn}*", 21))
        history += [(f"q{turn}", 21), (f"a{turn}", 30)]
        assert (split, work) == ((0, 0), 54 if turn else 1054)
    assert rig.ask(("idle*", 1200)).split == (1200, 0)


@on_every_engine
def test_a_prompt_cancelled_halfway_computes_only_the_rest(engine):
    rig = Rig(**engine)
    first = rig.submit(("doc*", 4096))
    for _ in range(4):
        rig.scheduler.step()
    rig.scheduler.cancel(first.job)
    assert rig.engine.prefilled == 2048
    assert computed(rig, ("doc*", 4096)) == ((0, 4096), 2051)


@pytest.mark.parametrize(("engine", "work"), [("invariant", 1 + 13), ("plain", 50 + 13)])
@pytest.mark.parametrize("cancelled", [False, True])
def test_a_reply_is_not_computed_again_where_that_would_give_the_same_bits(engine, work, cancelled):
    rig = Rig(**ENGINES[engine])
    first = rig.submit(("doc", 500), tail=0, max_tokens=50 + cancelled)
    for _ in range(50):
        rig.scheduler.step()
    rig.scheduler.cancel(first.job)
    second = Call(("doc", 500), ("reply", 50), ("next", 10))
    second.ids[500:550] = second.job.tokens.ids[500:550] = cold_answer(first.ids, 50)
    rig.engine.passes.clear()

    rig.scheduler.submit(second.job)
    rig.finish()

    assert (rig.engine.prefilled, second.is_right) == (work, True)


@pytest.mark.parametrize(
    ("engine", "work"),
    [("plain", [13, 13]), ("split-sensitive", [467, 467]), ("hybrid", [2003, 19])],
)
def test_a_block_that_changed_near_its_end_is_reused_up_to_there(engine, work):
    rig, calls = Rig(**ENGINES[engine]), [Call(("doc", 2000)) for _ in range(3)]
    counts = []
    for version, call in enumerate(calls):
        call.ids[1990] = call.job.tokens.ids[1990] = version
        rig.engine.passes.clear()
        rig.scheduler.submit(call.job)
        rig.finish()
        counts.append(rig.engine.prefilled)
    assert counts[1:] == work
    assert all(call.is_right for call in calls)


@on_every_engine
def test_an_unmarked_burst_computes_its_document_once(engine):
    rig = Rig(**engine)
    calls = [rig.submit(("doc", 2048), (f"q{i}", 10)) for i in range(8)]
    rig.finish()
    assert rig.engine.prefilled == 2048 + 8 * 13
    assert all(call.is_right and call.split == (0, 0) for call in calls)


def test_waiters_reuse_what_the_writer_has_computed_of_their_question():
    rig = Rig()
    calls = [rig.submit(("doc*", 1000), ("asking", 20), (f"q{i}", 10)) for i in range(4)]
    rig.finish()
    assert rig.engine.prefilled == 1000 + 20 + 4 * 13
    assert all(call.is_right for call in calls)


@pytest.mark.parametrize(("engine", "start"), [("plain", 896), ("split-sensitive", 512)])
def test_a_turn_writes_only_its_last_segment_to_disk(tmp_path, engine, start):
    rig, history = Rig(disk=1000, folder=tmp_path, **ENGINES[engine]), [("system", 900)]
    rig.ask(*history, ("q0*", 20))
    rig.rest()
    before = set(tmp_path.rglob("*.kv"))
    rig.ask(*history, ("q0*", 20), ("q1*", 30))
    rig.rest()
    (written,) = set(tmp_path.rglob("*.kv")) - before
    assert written.stat().st_size == 16 + 4 * (950 - start)


def test_an_entry_that_moved_to_disk_is_not_read_back_while_memory_still_has_it(tmp_path):
    rig = Rig(memory=70, disk=1000, folder=tmp_path)
    rig.ask(("a*", 2000))
    rig.ask(("b*", 2000))
    rig.ask(("unmarked", 2000))
    rig.rest()
    assert len([*tmp_path.rglob("*.kv")]) == 2 * (3 + 4)
    rig.engine.restore = None
    assert computed(rig, ("a*", 2000)) == ((2000, 0), 1)


@on_every_engine
@pytest.mark.parametrize("seed", range(8))
def test_spares_change_no_usage_displace_no_entry_and_leak_no_page(engine, seed, tmp_path):
    rng = random.Random(seed)
    sizes = {"memory": rng.choice([40, 90, 400]), "working": 90, "disk": rng.choice([60, 400])}
    rigs = [
        Rig(strict=strict, folder=tmp_path / str(strict) if seed % 2 else None, **sizes, **engine)
        for strict in (True, False)
    ]
    owners = {}
    for _ in range(120):
        blocks, pause_s = random_blocks(rng), rng.choice([0, 0, 0, 20, 290])
        options = {"max_tokens": rng.randrange(3), "tail": rng.choice([0, 1, 3])}
        workspace, outcomes = rng.choice("ab"), []
        for rig in rigs:
            rig.now_s += pause_s
            call = rig.ask(*blocks, workspace=workspace, **options)
            rig.rest()
            entries = [(one.key, bool(one.state), life) for one, life in rig.store.listing()]
            outcomes.append((call.started[:2], entries, rig.store.memory.used_bytes))
        assert outcomes[0] == outcomes[1]
        owners.clear()
        for name in "ab":
            for spare in rigs[1].store.spares._sorted.get((name, ""), []):
                assert all(owners.setdefault(page, name) == name for page in spare.state.pages)

    assert rigs[1].engine.prefilled < rigs[0].engine.prefilled
    for rig in rigs:
        rig.now_s += 300
        rig.rest()
        assert rig.used_pages == 0
