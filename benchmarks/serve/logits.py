"""How far each engine's logits are from a 64-bit reference, and from its own in a batch.

python -m benchmarks.serve.logits

It is no timing. Each figure is the largest difference in any logit, in standard deviations of the
logits, over a prompt and four decoded tokens. It needs the `dev` and `bench` extras.
"""

from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.serve.perplexity import TEXTS
from benchmarks.serve.prompts import MODEL
from support.engine_driver import CPU_ENGINES, answer, relative_error, run, start
from support.reference_transformer import reference_logits
from warmfront.engine.base import Feed
from warmfront.models.loading import load_model
from warmfront.models.tokenizer import load_tokenizer

PROMPT_TOKENS = 163
OTHERS = 3


def in_a_batch(engine, prompt, reply):
    """The same prompt and reply, in passes that they share with shorter prompts."""
    states = [engine.open() for _ in range(1 + OTHERS)]
    prompts = [prompt, *(prompt[at : at + 20] for at in range(1, 1 + OTHERS))]
    logits = []
    for at in range(0, len(prompt), engine.info.chunk_tokens):
        chunks = [each[at : at + engine.info.chunk_tokens] for each in prompts]
        feeds = [Feed(*pair, False, True) for pair in zip(states, chunks, strict=True) if pair[1]]
        logits = run(engine, feeds)[:1]
    for token in reply:
        logits += run(engine, [Feed(state, [token], True, True) for state in states])[:1]
    for state in states:
        engine.close(state)
    return np.array(logits)


def main():
    tokenizer = load_tokenizer(load_model(MODEL).tokenizer_json)
    prompt = list(tokenizer.encode(TEXTS["prose"].read_text(encoding="utf-8")).ids)[:PROMPT_TOKENS]
    folder = Path(snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"]))
    for kind in (*CPU_ENGINES, "llama-cpp"):
        engine = start(MODEL, kind, pool_bytes=1 << 30)
        alone = answer(engine, engine.open(), prompt)
        reply = alone[:-1].argmax(axis=1).tolist()
        expected = reference_logits(folder, prompt + reply)[-len(alone) :]
        batched = in_a_batch(engine, prompt, reply)
        print(
            f"{kind:<14}batch against alone {relative_error(batched, alone):.2g}, "
            f"against the reference {relative_error(alone, expected):.2g}"
        )


if __name__ == "__main__":
    main()
