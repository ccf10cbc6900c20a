import random
from itertools import accumulate

import pytest

from tests.server.fakes import CLOSE, PAGE_BYTES, SAME_CUTS, Call, Rig

DOC = ("doc*", 2000)


def test_a_hit_runs_only_its_tail(model):
    rig = Rig(model=model)
    assert rig.ask(DOC, ("a", 10)).split == (0, 2000)
    assert rig.ask(DOC, ("b", 10)).split == (2000, 0)
    assert rig.engine.prefilled == 2013 + 13


def test_a_cold_burst_prefills_once_and_the_rest_read(model):
    rig = Rig(model=model)
    calls = [rig.submit(DOC, (f"q{i}", 10)) for i in range(8)]
    rig.finish()
    assert [call.split for call in calls] == [(0, 2000)] + [(2000, 0)] * 7
    assert rig.engine.prefilled == 2000 + 8 * 13
    assert all(call.is_right for call in calls)


@pytest.mark.parametrize("mishap", ["cancel", "fail"])
def test_a_waiter_takes_over_from_a_writer_that_goes(model, mishap):
    rig = Rig(model=model)
    writer, heir, reader = (rig.submit(DOC, (f"q{i}", 10)) for i in range(3))
    rig.scheduler.step()
    if mishap == "cancel":
        rig.scheduler.cancel(writer.job)
    else:
        rig.engine.fail_next = True
    rig.finish()
    assert writer.started is None
    assert writer.failed == (mishap == "fail")
    assert (heir.split, reader.split) == ((0, 2000), (2000, 0))


def test_a_hit_overtakes_long_cold_prompts_however_many(model):
    rig = Rig(working=5000, model=model)
    rig.ask(DOC, ("a", 10))
    cold = [rig.submit((f"long{i}", 4000)) for i in range(20)]
    rig.scheduler.step()
    hit = rig.submit(DOC, ("b", 10))
    rig.scheduler.step()
    assert hit.split == (2000, 0)
    assert not any(call.started for call in cold)


def test_a_stream_gets_a_token_in_every_pass_beside_a_cold_prompt():
    rig = Rig()
    rig.submit(("short", 10), max_tokens=30)
    rig.scheduler.step()
    rig.submit(("long", 3000))
    for _ in range(20):
        rig.scheduler.step()
        assert [len(feed.tokens) for feed in rig.engine.passes[-1]] == [1, 128]


def test_a_flood_of_short_prompts_does_not_starve_a_long_one(model):
    rig = Rig(model=model)
    long = rig.submit(("long", 1000))
    for index in range(60):
        rig.submit((f"q{index}", 10), max_tokens=1)
        rig.scheduler.step()
    assert long.finished


def test_a_conversation_takes_no_more_pages_than_its_last_prompt():
    rig, history = Rig(), [("system", 1030)]
    for turn in range(20):
        call = rig.ask(*history, (f"q{turn}*", 21))
        history += [(f"q{turn}", 21), (f"a{turn}", 30)]
    assert rig.used_pages == -(-sum(call.split) // 32)


def test_warming_computes_up_to_the_marker_and_no_further():
    rig = Rig()
    assert rig.ask(DOC, ("a", 500), max_tokens=0).split == (0, 2000)
    assert rig.ask(DOC, ("a", 500), max_tokens=0).split == (2000, 0)
    assert rig.engine.prefilled == 2000


def test_a_prompt_cached_to_its_end_reruns_one_token(model):
    rig = Rig(model=model)
    rig.ask(DOC, tail=0)
    assert rig.ask(DOC, tail=0).split == (2000, 0)
    assert rig.engine.prefilled == 2001


def test_a_reply_prefilled_when_idle_saves_work_and_changes_no_usage():
    rig = Rig()
    rig.ask(("q1*", 1100))
    turn = Call(("q1", 1100), ("reply", 200), tail=0).job.tokens
    rig.scheduler.next_turns.add(("acme", ""), turn)
    rig.rest()
    before = rig.engine.prefilled
    assert rig.ask(("q1", 1100), ("reply", 200), ("q2*", 20)).split == (1100, 220)
    assert rig.engine.prefilled - before == 23


def test_a_prefilled_reply_is_used_only_as_far_as_it_matches():
    rig = Rig()
    rig.ask(("q1*", 1100))
    turn = Call(("q1", 1100), ("reply", 50), ("more", 50), tail=0).job.tokens
    rig.scheduler.next_turns.add(("acme", ""), turn)
    rig.rest()
    before = rig.engine.prefilled
    rig.ask(("q1", 1100), ("reply", 50), ("edited*", 50))
    assert rig.engine.prefilled - before == 53


def test_a_split_sensitive_engine_sees_the_same_cuts_marked_or_not():
    def cuts(*prompts):
        rig = Rig(repeatability=SAME_CUTS, strict=True)
        for blocks in prompts:
            rig.engine.passes.clear()
            read_tokens, _ = rig.ask(*blocks, max_tokens=1).split
        sizes = (len(feeds[0].tokens) for feeds in rig.engine.passes)
        return list(accumulate(sizes, initial=read_tokens))

    marked, unmarked = [("doc*", 1100), ("q", 600)], [("doc", 1100), ("q", 600)]
    assert cuts(unmarked) == cuts(marked) == [0, 512, 1024, 1100, 1536, 1700, 1703]
    assert cuts(marked, marked) == [1100, 1536, 1700, 1703]


def random_blocks(rng):
    names = [f"doc{rng.randrange(6)}"] + [
        f"t{i}{rng.randrange(2)}" for i in range(rng.randrange(4))
    ]
    sizes = [random.Random(name).randrange(1, 900 if name[0] == "d" else 150) for name in names]
    return [
        (name + rng.choice(["", "*", "*"]), size) for name, size in zip(names, sizes, strict=True)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_pages_are_conserved_and_answers_right_whatever_happens(seed, tmp_path):
    rng = random.Random(seed)
    folder = tmp_path if seed % 3 else None
    memory = rng.choice([0, 40, 200])
    rig = Rig(
        memory, 130, rng.choice([60, 400]), folder, repeatability=CLOSE if seed % 5 else SAME_CUTS
    )
    calls, cancelled, failures = [], set(), 0
    for _ in range(250):
        roll = rng.random()
        if roll < 0.3:
            options = {"max_tokens": rng.randrange(5), "tail": rng.choice([0, 1, 3])}
            calls.append(rig.submit(*random_blocks(rng), workspace=rng.choice("ab"), **options))
        elif roll < 0.36 and calls:
            cancelled.add(call := rng.choice(calls[-4:]))
            rig.scheduler.cancel(call.job)
        elif roll < 0.38 and rig.scheduler.busy:
            rig.engine.fail_next, failures = True, failures + 1
            rig.scheduler.step()
            rig.engine.fail_next = False
        elif roll < 0.42:
            rig.now_s += rng.choice([20, 290])
        elif roll < 0.44 and (files := sorted(tmp_path.rglob("*.kv"))):
            rng.choice(files).write_bytes(b"damaged")
        elif roll < 0.5 and calls and calls[-1].job.writes:
            job = calls[-1].job
            if len(job.tokens.ids) > job.writes[-1].prefix.tokens:
                rig.scheduler.next_turns.add(job.scope, job.tokens)
        elif rig.scheduler.busy:
            rig.scheduler.step()
        else:
            rig.scheduler.idle()
        assert rig.store.memory.used_bytes <= memory * PAGE_BYTES
    rig.finish()

    assert all(call.is_right or call.failed or call in cancelled for call in calls)
    assert sum(call.failed for call in calls) <= failures * 8
    assert all(c.started.usage.prompt_tokens == len(c.ids) for c in calls if c.started)
    assert rig.used_pages == len(rig.store.pages_in_memory)
    assert rig.used_pages * PAGE_BYTES <= rig.store.memory.used_bytes
    rig.now_s += 300
    rig.rest()
    assert rig.used_pages == 0
    assert [*tmp_path.rglob("*.kv"), *tmp_path.rglob("*.entry")] == []
