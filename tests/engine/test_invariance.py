"""On the Numba engine, a token's results depend on its prefix and on nothing else."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from support.engine_driver import answer, cached, prefill, random_tokens, relative_error, run, start
from support.reference_transformer import reference_logits
from support.tiny_models import write_tiny_model
from warmfront.engine.base import BadFeedError, Feed, Hardware
from warmfront.engine.loader import load_engine
from warmfront.engine.numba.runtime import FEATURES
from warmfront.errors import InputError
from warmfront.models.loading import load_model

needs_bf16 = pytest.mark.skipif("+avx512bf16" not in FEATURES, reason="this CPU has no bf16")
on_both_arithmetics = pytest.mark.parametrize(
    "kind", [pytest.param("numba", marks=needs_bf16), "numba-f32"]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 10, "intermediate_size": 4150}
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", **sizes)


def every_logit(engine, tokens):
    state = engine.open()
    feeds = [Feed(state, tokens[at : at + 400], True, True) for at in range(0, len(tokens), 400)]
    logits = np.concatenate([run(engine, [feed])[0] for feed in feeds])
    engine.close(state)
    return logits


@on_both_arithmetics
@pytest.mark.parametrize(("bits", "threads"), [(16, 1), (16, 5), (8, 2), (4, 3)])
def test_any_cuts_batches_and_threads_give_the_same_bits(folder, kind, bits, threads):
    choose = random.Random(f"{kind} {bits} {threads}")
    hardware = Hardware(threads, precision=kind.partition("-")[2] or None, weight_bits=bits)
    engine = load_engine(load_model(str(folder)), "numba", 0, 32 << 20, 2048, hardware)
    left = {engine.open(): random_tokens(count, seed=count) for count in (1100, 600, 530, 40, 3)}
    alone = start(folder, kind, weight_bits=bits)
    expected = {state: every_logit(alone, tokens) for state, tokens in left.items()}

    while running := [state for state in left if left[state]]:
        feeds = []
        for state in choose.sample(running, choose.randint(1, len(running))):
            size = choose.choice([1, 1, 2, choose.randint(3, 14), choose.randint(15, 100)])
            feeds.append(Feed(state, left[state][:size], *choose.choices([True, False], k=2)))
            left[state] = left[state][size:]
        for feed, logits in zip(feeds, run(engine, feeds), strict=True):
            if feed.want_logits:
                wanted = expected[feed.state][: feed.state.length][-feed.logit_rows :]
                assert_array_equal(np.atleast_2d(logits), wanted)


@on_both_arithmetics
@pytest.mark.parametrize(("streams", "bits"), [(3, 16), (20, 16), (3, 8), (20, 4)])
def test_sequences_that_share_pages_get_the_bits_of_lone_ones(folder, kind, streams, bits):
    choose, document = random.Random(streams), random_tokens(1100)
    engine = start(folder, kind, weight_bits=bits)
    whole, states, expected = cached(engine, document), {}, {}
    for number in range(streams):
        shared, tail = choose.choice([20, 512, 700, 1000, 1100]), random_tokens(30, number + 1)
        states[state := engine.open(engine.snapshot(whole, shared))] = document[:shared] + tail
        expected[state] = every_logit(engine, states[state])

    for _ in range(10):
        feeds = [Feed(x, states[x][x.length :][: choose.randint(1, 3)], True, True) for x in states]
        for feed, logits in zip(feeds, run(engine, feeds), strict=True):
            wanted = expected[feed.state][: feed.state.length][-feed.logit_rows :]
            assert_array_equal(np.atleast_2d(logits), wanted)


@on_both_arithmetics
def test_attention_over_several_partitions_agrees_with_the_reference(folder, kind):
    tokens = random_tokens(1100)

    error = relative_error(
        every_logit(start(folder, kind), tokens), reference_logits(folder, tokens)
    )

    assert error < (0.01 if kind == "numba-f32" else 0.1)


@pytest.mark.parametrize("ending", ["", "-f32"])
@pytest.mark.parametrize(("writer", "reader"), [("openvino", "numba"), ("numba", "openvino")])
def test_each_cpu_engine_continues_what_the_other_exported(folder, writer, reader, ending):
    writer, reader, prompt = (
        start(folder, writer + ending),
        start(folder, reader + ending),
        random_tokens(110),
    )
    state = reader.open()

    reader.restore(state, writer.export(cached(writer, prompt[:100]), 0, 100), 100)

    cold = prefill(reader, reader.open(), prompt)
    assert relative_error(prefill(reader, state, prompt), cold) < (0.01 if ending else 0.1)


@pytest.mark.parametrize("tokens", [[288], [-1], [5] * 513])
def test_a_pass_that_the_kernels_cannot_hold_is_refused(folder, tokens):
    engine = start(folder, "numba")
    state = engine.open()

    with pytest.raises(ValueError, match="too many tokens, or one that"):
        run(engine, [Feed(state, tokens, False, True)])
    assert state.length == 0


def rewrite(folder, name, change):
    weights = load_file(folder / "model.safetensors")
    change(weights[name])
    save_file(weights, folder / "model.safetensors")


@on_both_arithmetics
def test_a_prompt_that_gives_nan_leaves_nothing_in_the_pages_for_the_next(tmp_path, kind):
    folder = write_tiny_model(tmp_path, dtype=np.float32)
    rewrite(folder, "model.embed_tokens.weight", lambda rows: rows[287].fill(np.nan))
    engine, prompt = start(folder, kind), random_tokens(40)
    before = answer(engine, engine.open(), prompt, steps=0)

    assert np.isnan(answer(engine, engine.open(), [287] * 64, steps=0)).all()

    assert_array_equal(answer(engine, engine.open(), prompt, steps=0), before)


def with_huge_values(folder):
    """Token 287 alone has a first channel, which the first layer's values multiply."""
    write_tiny_model(folder, dtype=np.float32)
    rewrite(folder, "model.embed_tokens.weight", lambda rows: rows[:287, 0].fill(0))
    rewrite(folder, "model.embed_tokens.weight", lambda rows: rows[287, :1].fill(9))
    rewrite(folder, "model.layers.0.self_attn.v_proj.weight", lambda rows: rows[:, 0].fill(6e4))
    return folder


def test_a_value_beyond_f16_fails_its_own_feed_and_changes_nothing(tmp_path):
    engine, prompt = start(with_huge_values(tmp_path), "numba-f32"), random_tokens(40)
    expected, free_pages = answer(engine, engine.open(), prompt), engine.free_pages
    bad, good = engine.open(), engine.open()

    with pytest.raises(BadFeedError, match=r"beyond the range.*--precision bf16") as caught:
        run(engine, [Feed(bad, [5, 287, 6], False, False), Feed(good, prompt, False, True)])

    assert (caught.value.state, good.length, engine.free_pages) == (bad, 0, free_pages)
    assert_array_equal(answer(engine, good, prompt), expected)


@needs_bf16
def test_bf16_holds_a_value_beyond_f16(tmp_path):
    folder, tokens = with_huge_values(tmp_path), [5, 287, 6, 7]

    logits = every_logit(start(folder, "numba"), tokens)

    assert relative_error(logits, reference_logits(folder, tokens)) < 0.1


def test_weights_that_f16_cannot_hold_are_refused(tmp_path):
    folder = write_tiny_model(tmp_path, dtype=np.float32)
    rewrite(folder, "lm_head.weight", lambda rows: rows[7].fill(1e5))

    with pytest.raises(InputError, match=r"beyond f16.*--engine openvino"):
        start(folder, "numba-f32")


def test_a_conversion_that_is_cut_short_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    start(folder := write_tiny_model(tmp_path / "model"), "numba")
    os.truncate(next(tmp_path.rglob("weights.bin")), 5000)

    with pytest.raises(InputError, match="cut short"):
        start(folder, "numba")


AVX2 = "+avx,+avx2,+fma,+f16c"


@pytest.mark.extras
@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
        pytest.param(
            {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"{AVX2},+avxvnni"},
            marks=pytest.mark.skipif("+avxvnni" not in FEATURES, reason="this CPU has no AVX-VNNI"),
        ),
        {"NUMBA_BOUNDSCHECK": "1"},
    ],
    ids=["avx2", "avx-vnni", "checked bounds"],
)
def test_the_kernels_pass_when_compiled_otherwise(settings):
    """With AVX2 there are narrower and fewer registers, and other integer instructions."""
    chosen = "numba-f32 and (bits or reference) or block_format"
    others = [__file__.replace("invariance", name) for name in ("architectures", "integers")]
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, __file__, *others]

    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout
