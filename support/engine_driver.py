"""Drive an engine as the scheduler does."""

import os
from itertools import pairwise

import numpy as np
import pytest

from warmfront.engine.base import Feed, Hardware
from warmfront.engine.loader import load_engine
from warmfront.models.loading import load_model

LLAMA_CPP = pytest.param("llama-cpp", marks=pytest.mark.extras)
TORCH = pytest.param("torch", marks=pytest.mark.torch)
TORCH_HYBRID = pytest.param("torch-hybrid", marks=pytest.mark.torch)
ON_GPU = os.environ.get("TEST_GPU") == "1"
CPU_ENGINES = ["numba", "numba-f32", "openvino", "openvino-f32"]


def hardware(kind):
    """TEST_GPU_LAYERS sets llama.cpp's `--gpu-layers`. Above 0, a build without a GPU fails."""
    if kind == "torch":
        return Hardware(gpu_layers=None if ON_GPU else 0)
    layers = os.environ.get("TEST_GPU_LAYERS")
    return Hardware(gpu_layers=int(layers) if layers and kind == "llama-cpp" else None)


def start(path, kind, pool_bytes=32 << 20, weight_bits=None, host_bytes=None):
    """`kind` may also end in "-f32", for the arithmetic of a CPU without bf16, or be
    "llama-cpp-cut", for that of a GPU or of weights whose results depend on the cuts."""
    with pytest.MonkeyPatch.context() as patch:
        if kind == "llama-cpp-cut":
            patch.setattr("warmfront.engine.llama.engine._ignores_cuts", lambda context: False)
        precision = "f32" if kind.endswith("-f32") else None
        kind = kind.removesuffix("-f32").removesuffix("-cut")
        chosen = hardware(kind)._replace(
            precision=precision, weight_bits=weight_bits, host_bytes=host_bytes
        )
        return load_engine(load_model(str(path)), kind, 0, pool_bytes, 2048, chosen)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, 270, count).tolist()


def run(engine, feeds):
    """One pass. For each feed, its row of logits, its several rows, or None."""
    rows, results = engine.run(feeds).array(), []
    for feed in feeds:
        own, rows = rows[: feed.logit_rows], rows[feed.logit_rows :]
        results.append((own if len(own) > 1 else own[0]) if len(own) else None)
    return results


def prefill(engine, state, prompt, cuts=()):
    """Feed the rest of `prompt`, cut at `cuts` and at each full chunk. Returns the last logits."""
    chunks = range(0, len(prompt), engine.info.chunk_tokens)
    ends = sorted(at for at in {*cuts, *chunks, len(prompt)} if state.length < at <= len(prompt))
    for first, last in pairwise([state.length, *ends]):
        (logits,) = run(engine, [Feed(state, prompt[first:last], False, last == len(prompt))])
    return logits


def answer(engine, state, prompt, cuts=(), steps=4):
    """The logits of the prompt and of some greedy steps. Closes the state."""
    logits = [prefill(engine, state, prompt, cuts)]
    for _ in range(steps):
        logits += run(engine, [Feed(state, [int(logits[-1].argmax())], True, True)])
    engine.close(state)
    return np.array(logits)


def cached(engine, prompt, cuts=()):
    """A snapshot of the whole prompt, whose writer has gone."""
    state = engine.open()
    prefill(engine, state, prompt, cuts)
    snapshot = engine.snapshot(state, len(prompt))
    engine.close(state)
    return snapshot


def relative_error(logits, expected):
    """The largest difference, in standard deviations of the expected logits."""
    return np.abs(logits - expected).max() / expected.std()
