"""One workspace cannot starve another. Time is counted in the work of the passes."""

import pytest

from tests.server.fakes import FakeEngine, Rig

FLOODS = {
    "long prompts": lambda i: {"blocks": [(f"long{i}", 3000)], "max_tokens": 5},
    "short prompts": lambda i: {"blocks": [(f"short{i}", 120)], "max_tokens": 1},
    "long replies": lambda i: {"blocks": [(f"q{i}", 20)], "max_tokens": 2000},
}


def work_until_done(rig, call):
    rig.engine.passes.clear()
    while not call.finished:
        rig.scheduler.step()
    pass_tokens, row_tokens = (16, 3) if isinstance(rig.engine, FakeEngine) else (192, 5)
    return sum(
        pass_tokens + sum(len(f.tokens) * (row_tokens if f.decoding else 1) for f in feeds)
        for feeds in rig.engine.passes
    )


@pytest.mark.parametrize("flood", FLOODS.values(), ids=FLOODS)
@pytest.mark.parametrize("max_tokens", [1, 30])
@pytest.mark.parametrize("working", [200, 5000])
def test_a_hit_beside_a_flood_takes_three_times_its_work_at_most(model, flood, max_tokens, working):
    rig = Rig(memory=70, working=working, model=model)
    rig.ask(("doc*", 2000))
    usual = work_until_done(rig, rig.submit(("doc*", 2000), ("a", 17), max_tokens=max_tokens))
    for index in range(200):
        request = flood(index)
        rig.submit(*request.pop("blocks"), workspace="flood", **request)
    for _ in range(10):
        rig.scheduler.step()

    hit = rig.submit(("doc*", 2000), ("b", 17), max_tokens=max_tokens)

    # The pass that is under way when it arrives is the one chunk that it may also wait for.
    assert work_until_done(rig, hit) <= 3 * usual
    assert hit.is_right


def test_two_workspaces_prefill_at_the_same_rate_however_many_prompts_they_send(model):
    rig = Rig(working=5000, model=model)
    many = [rig.submit((f"many{i}", 1000), workspace="many") for i in range(30)]
    work_until_done(rig, rig.submit(("one", 4000), workspace="one"))
    assert 2 <= sum(call.finished for call in many) <= 5


def test_the_streams_of_many_workspaces_share_their_passes(model):
    rig = Rig(model=model)
    for name in "abcdef":
        rig.submit((name, 10), workspace=name, max_tokens=50)
    rig.finish()
    assert len(rig.engine.passes) == 50
