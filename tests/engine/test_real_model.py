"""The promises that depend on a real model's sizes, where libraries choose other kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tokenizers import Tokenizer

from tests.engine.driving import LLAMA_CPP, answer, cached, prefill, relative_error, start
from warmfront.engine.base import Feed
from warmfront.engine.openvino.engine import _has_bf16
from warmfront.engine.openvino.runtime import ov
from warmfront.models.loading import load_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = " ".join(f"Crate {n} holds {n * 7} apples." for n in range(14))
PROMPT = (
    f"<|im_start|>system\n{NOTES}<|im_end|>\n<|im_start|>user\n"
    "What is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.mark.parametrize("kind", ["numba", "numba-f32", "openvino", LLAMA_CPP])
def test_cold_cached_and_batched_answers_agree(kind, monkeypatch):
    monkeypatch.delenv("WARMFRONT_CACHE_DIR")  # Share one conversion with the other tests.
    engine = start(NAME, kind, pool_bytes=256 << 20)
    tokenizer = Tokenizer.from_str(load_model(NAME).tokenizer_json).compile()
    prompt = tokenizer.encode(PROMPT).ids
    in_f32 = kind == "openvino" and not _has_bf16(ov.Core())

    for tail in (1, 20):
        cuts = [len(prompt) - tail] if engine.info.split_sensitive or in_f32 else []
        cold = answer(engine, engine.open(), prompt, cuts, steps=6)
        snapshot = cached(engine, prompt[:-tail])
        assert_array_equal(answer(engine, engine.open(snapshot), prompt, steps=6), cold)
    states = [engine.open(snapshot) for _ in range(3)]
    prefill(engine, states[0], prompt)
    batched = engine.run(
        [Feed(states[0], [int(cold[0].argmax())], True, True)]
        + [Feed(state, prompt[-20:], False, True) for state in states[1:]]
    )

    assert tokenizer.decode(cold.argmax(axis=1).tolist()) == "The capital of France is Paris."
    error = relative_error(np.array(batched), cold[[1, 0, 0]])
    assert error == 0 if engine.info.invariant else error < 0.25
