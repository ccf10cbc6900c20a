"""Models with recurrent layers, on both engines. transformers judges Qwen3.5."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.engine_driver import (
    LLAMA_CPP,
    answer,
    cached,
    prefill,
    random_tokens,
    relative_error,
    run,
    start,
)
from support.tiny_models import write_tiny_hybrid
from tests.engine.from_transformers import LAST, LOGITS_FILE, PROMPT, write_falsely_tied
from tests.engine.ggufs import write_convolution_model, write_recurrent_model
from warmfront.engine.base import Feed, OutOfPagesError

TOLERANCES = {"openvino": 0.01, "llama-cpp": 0.1}
GGUFS = {
    "mamba": write_recurrent_model,
    "lfm2": write_convolution_model,
    "lfm2 with a window": lambda path: write_convolution_model(path, window=64),
}
OTHERS = [pytest.param(name, marks=pytest.mark.extras) for name in GGUFS]


def restarted(engine, snapshot, new_engine):
    """The snapshot as a writable state of an engine that has only its exported bytes."""
    state = new_engine.open()
    for first in range(0, snapshot.length, 512):
        last = min(first + 512, snapshot.length)
        new_engine.restore(state, engine.export(snapshot, first, last), last - first)
    new_engine.restore_recurrent(state, engine.export_recurrent(snapshot))
    return state


def last_logits(engine, state, cuts=(), neighbours=()):
    """After each of PROMPT's last tokens. Every pass but the long ones has the neighbours too."""
    first = len(PROMPT) - LAST + 1
    prefill(engine, state, PROMPT[: first - 20], cuts)
    rows = []
    for step, tokens in enumerate([PROMPT[first - 20 : first], *([t] for t in PROMPT[first:])]):
        feeds = [
            Feed(each, random_tokens(1 + 9 * at, step), at == 0, True)
            for at, each in enumerate(neighbours)
        ]
        feeds.insert(1, Feed(state, tokens, step > 0, True))
        rows.append(run(engine, feeds)[min(len(neighbours), 1)])
    for each in (state, *neighbours):
        engine.close(each)
    return np.array(rows)


@pytest.mark.parametrize("kind", ["openvino", LLAMA_CPP])
def test_logits_agree_with_transformers_cold_on_a_hit_restored_and_in_a_batch(tmp_path, kind):
    engine, other = (start(write_tiny_hybrid(tmp_path), kind) for _ in "12")
    cold = last_logits(engine, engine.open(), [570])
    snapshot = cached(engine, PROMPT[:570])
    hit = last_logits(engine, engine.open(snapshot))
    restored = last_logits(other, restarted(engine, snapshot, other))
    neighbours = [engine.open(snapshot), engine.open(), engine.open(snapshot)]
    batched = last_logits(engine, engine.open(snapshot), neighbours=neighbours)

    assert_array_equal(hit, cold)
    assert_array_equal(restored, cold)
    for logits in (cold, batched):
        assert relative_error(logits, np.load(LOGITS_FILE)["hybrid"]) < TOLERANCES[kind]


@pytest.mark.parametrize("kind", ["openvino", LLAMA_CPP])
def test_a_head_that_differs_from_tied_embeddings_is_used_as_in_transformers(tmp_path, kind):
    engine = start(write_falsely_tied(tmp_path), kind)

    logits = last_logits(engine, engine.open())

    assert relative_error(logits, np.load(LOGITS_FILE)["falsely_tied"]) < 0.1


@pytest.fixture(scope="module", params=["openvino", LLAMA_CPP, *OTHERS])
def new_engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    if request.param in GGUFS:
        path, kind = GGUFS[request.param](folder / "model.gguf"), "llama-cpp"
    else:
        path, kind = write_tiny_hybrid(folder), request.param
    return lambda: start(path, kind)


def test_no_conversation_reaches_another_however_they_fork_and_end(new_engine):
    engine, other, choose = new_engine(), new_engine(), np.random.default_rng(0)
    snapshots, writers, results = [(None, [], [])], [], []
    for step in range(40):
        prefix, prompt, cuts = snapshots[choose.integers(len(snapshots))]
        state = engine.open(prefix)
        tail = random_tokens(choose.choice([1, 2, 32, 45]), step)
        prompt, cuts = prompt + tail, [*cuts, len(prompt)]
        results.append((prompt, cuts, prefill(engine, state, prompt)))
        snapshots.append((engine.snapshot(state, len(prompt)), prompt, cuts))
        run(engine, [Feed(state, [5], True, True)])
        writers.append(state)
        while writers and (len(writers) > 3 or choose.random() < 0.6):
            engine.close(writers.pop(choose.integers(len(writers))))
        if len(snapshots) > 8:
            engine.close(snapshots.pop(choose.integers(1, len(snapshots)))[0])
        if choose.random() < 0.2:
            engine.tidy()
    snapshot, prompt, _ = snapshots[-1]
    assert_array_equal(
        answer(other, restarted(engine, snapshot, other), [*prompt, 7, 8]),
        answer(engine, engine.open(snapshot), [*prompt, 7, 8]),
    )
    for state in [*writers, *(snapshot for snapshot, _, _ in snapshots[1:])]:
        engine.close(state)

    assert engine.free_pages == engine.total_pages
    for prompt, cuts, logits in results:
        assert np.isfinite(logits).all()
        assert_array_equal(logits, answer(other, other.open(), prompt, cuts, steps=0)[0])


def test_a_snapshot_takes_pages_once_and_a_shorter_one_cannot_run(new_engine):
    engine, prompt = new_engine(), random_tokens(64)
    state = engine.open()
    prefill(engine, state, prompt)
    free_pages = engine.free_pages
    first, second, shorter = (engine.snapshot(state, length) for length in (64, 64, 32))

    assert free_pages - engine.free_pages == engine.info.recurrent_pages > 0
    assert first.recurrent == second.recurrent
    with pytest.raises(ValueError, match="no recurrent state"):
        prefill(engine, engine.open(shorter), prompt)

    prefill(engine, state, [*prompt, 9])
    engine.extend([(engine.open(), engine.free_pages * engine.info.page_tokens)])
    with pytest.raises(OutOfPagesError):
        engine.snapshot(state, 65)


@pytest.mark.extras
@pytest.mark.parametrize("name", GGUFS)
def test_a_hit_rebuilt_from_pages_agrees_with_the_bare_library(tmp_path, name):
    from llama_cpp import Llama

    path, prompt = GGUFS[name](tmp_path / "model.gguf"), random_tokens(300)
    bare = Llama(str(path), n_ctx=512, logits_all=True, verbose=False, n_threads_batch=1)
    bare.eval(prompt)
    engine = start(path, "llama-cpp")
    writer = engine.open()
    prefill(engine, writer, prompt[:280])

    hit = answer(engine, engine.open(engine.snapshot(writer, 280)), prompt, steps=0)

    assert relative_error(hit[0], bare.scores[299]) < TOLERANCES["llama-cpp"]
