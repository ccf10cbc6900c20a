"""The promises that depend on a real model's sizes, where libraries choose other kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.engine_driver import (
    LLAMA_CPP,
    TORCH,
    answer,
    cached,
    prefill,
    relative_error,
    run,
    start,
)
from support.server_harness import server
from tests.server.prompts import body, greedy, split, total, words
from warmfront.engine.base import Feed, Hardware
from warmfront.engine.openvino.engine import _has_bf16
from warmfront.engine.openvino.runtime import ov
from warmfront.models.loading import load_model
from warmfront.models.tokenizer import load_tokenizer
from warmfront.server.cuts import cuts_matter, replies_equal_prefill

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = " ".join(f"Crate {n} holds {n * 7} apples." for n in range(14))
PROMPT = (
    f"<|im_start|>system\n{NOTES}<|im_end|>\n<|im_start|>user\n"
    "What is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
)


@pytest.mark.parametrize("kind", ["numba", "numba-f32", "openvino", LLAMA_CPP, TORCH])
def test_cold_cached_and_batched_answers_agree(kind, monkeypatch):
    monkeypatch.delenv("WARMFRONT_CACHE_DIR")  # Share one conversion with the other tests.
    engine = start(NAME, kind, pool_bytes=256 << 20)
    tokenizer = load_tokenizer(load_model(NAME).tokenizer_json)
    prompt = tokenizer.encode(PROMPT).ids
    in_f32 = kind == "openvino" and not _has_bf16(ov.Core())

    for tail in (1, 20):
        cuts = [len(prompt) - tail] if cuts_matter(engine.info) or in_f32 else []
        cold = answer(engine, engine.open(), prompt, cuts, steps=6)
        snapshot = cached(engine, prompt[:-tail])
        assert_array_equal(answer(engine, engine.open(snapshot), prompt, steps=6), cold)
    states = [engine.open(snapshot) for _ in range(3)]
    prefill(engine, states[0], prompt)
    batched = run(
        engine,
        [Feed(states[0], [int(cold[0].argmax())], True, True)]
        + [Feed(state, prompt[-20:], False, True) for state in states[1:]],
    )

    assert tokenizer.decode(cold.argmax(axis=1).tolist()) == "The capital of France is Paris."
    error = relative_error(np.array(batched), cold[[1, 0, 0]])
    assert error == 0 if replies_equal_prefill(engine.info) else error < 0.25


@pytest.mark.torch
def test_the_torch_engine_serves_transformers_own_greedy_text(tmp_path):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    plain = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    settings = {"engine": "torch", "hardware": Hardware(precision="f32"), "min_tokens": 64}
    with server(tmp_path, NAME, **settings) as served:
        for at, question in enumerate(["How many apples are in crate 3?", "Describe a crate."]):
            reply = greedy(served.anthropic(), **body(question, NOTES, max_tokens=30))
            messages = [{"role": "system", "content": NOTES}, {"role": "user", "content": question}]
            inputs = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
            ids = plain.generate(**inputs, max_new_tokens=30, do_sample=False)[0, total(reply) :]

            assert words(reply) == tokenizer.decode(ids, skip_special_tokens=True)
            assert [count > 0 for count in split(reply)] == [at == 1, at == 0]
