"""What `Engine` promises, on every back end."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.engine_driver import (
    CPU_ENGINES,
    LLAMA_CPP,
    TORCH,
    answer,
    cached,
    prefill,
    random_tokens,
    relative_error,
    run,
    start,
)
from support.tiny_models import write_tiny_model
from tests.engine.ggufs import write_quantised_model, write_sliding_window_model
from warmfront.engine.base import Feed, OutOfPagesError
from warmfront.server.cuts import cuts_matter

OTHER_LLAMAS = [
    pytest.param(kind, marks=pytest.mark.extras)
    for kind in ("llama-cpp-cut", "sliding-window", "quantised")
]
BATCH_TOLERANCE = 0.1


def has_bf16():
    # Imported late, so that llama.cpp's tests also run where OpenVINO does not install.
    from warmfront.engine.openvino.engine import _has_bf16
    from warmfront.engine.openvino.runtime import ov

    return _has_bf16(ov.Core())


@pytest.fixture(scope="module", params=[*CPU_ENGINES, TORCH, LLAMA_CPP, *OTHER_LLAMAS])
def new_engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param == "sliding-window":
        path, kind = write_sliding_window_model(folder / "model.gguf"), "llama-cpp"
    elif request.param == "quantised":
        path, kind = write_quantised_model(folder, "Q4_K_M"), "llama-cpp"
    else:
        path, kind = write_tiny_model(folder), request.param

    def new_engine(**settings):
        engine = start(path, kind, **settings)
        # Where the CPU has no bf16, OpenVINO runs in 32 bits unasked.
        in_f32 = kind == "openvino-f32" or (kind == "openvino" and not has_bf16())
        engine.tolerance = BATCH_TOLERANCE if cuts_matter(engine.info) else 0.001 * in_f32
        engine.needs_equal_cuts = engine.tolerance > 0
        return engine

    return new_engine


@pytest.fixture(scope="module")
def shared_engine(new_engine):
    return new_engine()


@pytest.fixture
def engine(shared_engine):
    free_pages = shared_engine.free_pages
    yield shared_engine
    assert shared_engine.free_pages == free_pages


@pytest.mark.parametrize(
    ("prefix", "tail"), [(100, 20), (96, 20), (100, 1), (95, 1), (96, 1), (1, 1), (700, 40)]
)
def test_a_hit_gives_the_very_logits_of_a_cold_run(engine, prefix, tail):
    prompt = random_tokens(prefix + tail, seed=prefix)
    cuts = [prefix] if engine.needs_equal_cuts else []
    cold = answer(engine, engine.open(), prompt, cuts)
    snapshot = cached(engine, prompt[:prefix])

    answer(engine, engine.open(snapshot), prompt[:prefix] + random_tokens(50, seed=9))
    hit = answer(engine, engine.open(snapshot), prompt)
    engine.close(snapshot)

    assert_array_equal(hit, cold)


@pytest.mark.parametrize("cuts", [[1], [31, 32, 33], [2, 150, 151], range(0, 600, 7), [599]])
def test_the_way_prefill_is_cut_changes_nothing_unless_the_engine_says_so(engine, cuts):
    prompt = random_tokens(600)

    whole, pieces = (answer(engine, engine.open(), prompt, each, steps=0) for each in ([], cuts))

    assert relative_error(pieces, whole) <= engine.tolerance


def test_a_snapshot_outlives_what_its_writer_adds_and_can_be_taken_late(engine):
    prompt = random_tokens(300)
    other = prompt[:70] + random_tokens(9, seed=1)
    state = engine.open()
    prefill(engine, state, prompt, [70, 200])
    longer = engine.snapshot(state, 200)
    shorter = engine.snapshot(longer, 70)

    beside_the_writer = answer(engine, engine.open(shorter), other)
    for each in (state, longer, shorter):
        engine.close(each)

    assert_array_equal(beside_the_writer, answer(engine, engine.open(), other, [70]))


def test_a_hit_shares_whole_pages_and_takes_one_for_the_partial_page(engine):
    page_tokens = engine.info.page_tokens
    snapshot = cached(engine, random_tokens(5 * page_tokens + 3))
    free_pages = engine.free_pages

    hit = engine.open(snapshot)

    assert hit.pages[:5] == snapshot.pages[:5]
    assert hit.pages[5] != snapshot.pages[5]
    assert engine.free_pages == free_pages - 1
    engine.close(hit)
    engine.close(snapshot)


def test_exported_ranges_continue_exactly_in_another_engine(engine, new_engine):
    prompt = random_tokens(1150)
    snapshot = cached(engine, prompt[:1100])
    ranges = [(0, 512), (512, 1024), (1024, 1100)]
    exported = [(engine.export(snapshot, *each), each[1] - each[0]) for each in ranges]
    expected = answer(engine, engine.open(snapshot), prompt)
    engine.close(snapshot)

    restarted = new_engine()
    state = restarted.open()
    for data, tokens in exported:
        restarted.restore(state, data, tokens)

    assert restarted.info.fingerprint == engine.info.fingerprint
    assert_array_equal(answer(restarted, state, prompt), expected)


def test_an_export_holds_its_own_tokens_and_no_leftovers(engine):
    snapshot = cached(engine, random_tokens(40))
    data = engine.export(snapshot, 0, 33)
    engine.close(snapshot)
    state = engine.open()

    assert len(data) == 33 * engine.info.page_bytes // engine.info.page_tokens
    with pytest.raises(ValueError, match="not the state of 34 tokens"):
        engine.restore(state, data, 34)
    assert state.length == 0
    engine.close(state)


def test_a_batch_agrees_with_lone_runs_within_the_tolerance(engine):
    shared = random_tokens(90)
    snapshot = cached(engine, shared)
    tails = [random_tokens(count, seed=count) for count in (1, 5, 20, 30)]
    alone = [answer(engine, engine.open(snapshot), shared + tail, steps=1) for tail in tails]
    states = [engine.open(snapshot) for _ in tails]
    first_tokens = [[int(logits[0].argmax())] for logits in alone]

    run(engine, [Feed(states[3], tails[3], False, False)])
    mixed = run(
        engine,
        [
            Feed(states[2], tails[2], False, True),
            Feed(states[3], first_tokens[3], True, True),
            Feed(states[1], tails[1], False, False),
            Feed(states[0], tails[0], False, True),
        ],
    )
    decoded = run(engine, [Feed(states[at], first_tokens[at], True, True) for at in range(3)])
    for state in (*states, snapshot):
        engine.close(state)

    assert mixed[2] is None
    expected = [alone[2][0], alone[3][1], alone[0][0], *(logits[1] for logits in alone[:3])]
    actual = [mixed[0], mixed[1], mixed[3], *decoded]
    assert relative_error(np.array(actual), np.array(expected)) < BATCH_TOLERANCE


@pytest.mark.parametrize(("prompt_tokens", "draft_tokens"), [(90, 4), (90, 10), (500, 64)])
def test_a_draft_gets_the_same_logits_whole_and_in_pairs(engine, prompt_tokens, draft_tokens):
    snapshot = cached(engine, random_tokens(prompt_tokens))
    draft, states = random_tokens(draft_tokens, 1), [engine.open(snapshot) for _ in range(3)]

    (rows,) = run(engine, [Feed(states[0], draft, True, True)])
    pairs = [Feed(states[1], draft[at : at + 2], True, True) for at in range(0, draft_tokens, 2)]
    in_pairs = np.concatenate([run(engine, [feed])[0] for feed in pairs])
    singly = np.array([run(engine, [Feed(states[2], [token], True, True)])[0] for token in draft])
    for state in (snapshot, *states):
        engine.close(state)

    assert relative_error(rows, in_pairs) <= engine.tolerance
    assert relative_error(rows, singly) <= 2 * BATCH_TOLERANCE


def test_running_out_of_pages_changes_nothing(engine, new_engine):
    small = new_engine(pool_bytes=128 * engine.info.page_bytes)
    small.restore(small.open(), bytes(125 * small.info.page_bytes), 125 * small.info.page_tokens)
    prompt = random_tokens(96)
    state, other = small.open(), small.open()
    prefill(small, state, prompt[:64])

    with pytest.raises(OutOfPagesError):
        run(small, [Feed(state, prompt[64:70], False, True), Feed(other, [5], False, True)])

    assert (state.length, other.length, small.free_pages) == (64, 0, 1)
    expected = answer(engine, engine.open(), prompt, [64, 95], steps=0)
    assert_array_equal(answer(small, state, prompt, [95], steps=0), expected)


@pytest.mark.parametrize("seed", range(3))
def test_random_forks_closes_and_idle_work_never_change_an_answer(engine, seed):
    choose = random.Random(seed)
    snapshots, writers, results = [(None, [], [])], [], []
    for step in range(60):
        prefix, prompt, cuts = choose.choice(snapshots)
        state = engine.open(prefix)
        prompt, cuts = prompt + random_tokens(choose.randint(1, 70), step), [*cuts, len(prompt)]
        results.append((prompt, cuts, prefill(engine, state, prompt)))
        snapshots.append((engine.snapshot(state, len(prompt)), prompt, cuts))
        writers.append(state)
        while writers and (len(writers) > 3 or choose.random() < 0.6):
            engine.close(writers.pop(choose.randrange(len(writers))))
        if len(snapshots) > 12:
            engine.close(snapshots.pop(choose.randrange(1, len(snapshots)))[0])
        if choose.random() < 0.2:
            engine.tidy()
    for state in [*writers, *(snapshot for snapshot, _, _ in snapshots[1:])]:
        engine.close(state)

    for prompt, cuts, logits in results:
        assert_array_equal(logits, answer(engine, engine.open(), prompt, cuts, steps=0)[0])


def test_idle_work_ends_and_leaves_held_pages_alone(new_engine):
    engine, prompt = new_engine(), random_tokens(120)
    snapshot = cached(engine, prompt[:100])
    before = answer(engine, engine.open(snapshot), prompt)

    assert any(not engine.tidy() for _ in range(1000))

    assert_array_equal(answer(engine, engine.open(snapshot), prompt), before)
