"""The engines on a few layers of a real model's width, with random weights and a tiny vocabulary.

    python -m benchmarks.serve.wide_models [MODEL...] [--tokens N] [--threads N] [--precision P]

Times are the best of three, interleaved.
"""

import argparse
import itertools
import os
import tempfile
import time
from functools import partial
from pathlib import Path

from support.engine_driver import prefill, random_tokens
from support.tiny_models import write_tiny_hybrid, write_tiny_model
from warmfront.engine.base import Feed, Hardware
from warmfront.engine.loader import load_engine
from warmfront.models.loading import load_model

QWEN3_8B = {
    "architecture": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_5_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
MODELS = {
    "Qwen3-8B": (partial(write_tiny_model, **QWEN3_8B), ("numba", "openvino", "llama-cpp")),
    "Qwen3.5-4B": (partial(write_tiny_hybrid, **QWEN3_5_4B), ("openvino", "llama-cpp")),
}


def times_ms(engine, tokens):
    """A cold prompt, its snapshot, a hit with a 20-token tail, and a decoded token."""
    prompt, state, marks = random_tokens(tokens + 20), engine.open(), [time.perf_counter()]
    prefill(engine, state, prompt[:tokens])
    marks.append(time.perf_counter())
    snapshot = engine.snapshot(state, tokens)
    marks.append(time.perf_counter())
    engine.close(state)
    state = engine.open(snapshot)
    prefill(engine, state, prompt)
    marks.append(time.perf_counter())
    engine.run([Feed(state, [5], True, True)])
    marks.append(time.perf_counter())
    engine.close(state)
    engine.close(snapshot)
    return [1000 * (end - start) for start, end in itertools.pairwise(marks)]


def compare(name, tokens, hardware):
    write, kinds = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARMFRONT_CACHE_DIR"] = folder
        model = load_model(str(write(Path(folder, "model"))))
        engines = {kind: load_engine(model, kind, 0, 512 << 20, 8192, hardware) for kind in kinds}
        runs = [{kind: times_ms(engines[kind], tokens) for kind in engines} for _ in range(3)]
    print(f"| Four layers of {name} | Cold, {tokens:,} tokens | Snapshot | Hit | A decoded token |")
    print("|---|---|---|---|---|")
    for kind in engines:
        best = map(min, zip(*(run[kind] for run in runs), strict=True))
        print(f"| {kind} | {' | '.join(f'{each:,.0f} ms' for each in best)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(MODELS))
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--precision", choices=["bf16", "f32"], help="llama.cpp ignores it")
    arguments = parser.parse_args()
    for name in arguments.models or MODELS:
        compare(name, arguments.tokens, Hardware(arguments.threads, precision=arguments.precision))


if __name__ == "__main__":
    main()
