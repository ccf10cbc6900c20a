"""Both engines on four layers of Qwen3.5-4B's width, with random weights and a tiny vocabulary.

    python -m benchmarks.hybrid_speed [--quick] [--threads N]

The real model has eight such groups of layers. Times are the best of three, interleaved.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

from tests.engine.driving import prefill, random_tokens
from tests.engine.tiny import write_tiny_hybrid
from warmfront.engine.base import Feed, Hardware
from warmfront.engine.loader import load_engine
from warmfront.models.loading import load_model

WIDTHS = {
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


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="128 tokens, in place of 1,024")
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    tokens, hardware = 128 if arguments.quick else 1024, Hardware(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WARMFRONT_CACHE_DIR"] = folder
        model = load_model(str(write_tiny_hybrid(Path(folder, "model"), **WIDTHS)))
        engines = {
            kind: load_engine(model, kind, 0, 256 << 20, 2048, hardware)
            for kind in ("openvino", "llama-cpp")
        }
        runs = [{kind: times_ms(engines[kind], tokens) for kind in engines} for _ in range(3)]
    print(f"| Engine | Cold, {tokens:,} tokens | Snapshot | Hit | A decoded token |")
    print("|---|---|---|---|---|")
    for kind in engines:
        best = map(min, zip(*(run[kind] for run in runs), strict=True))
        print(f"| {kind} | {' | '.join(f'{each:,.0f} ms' for each in best)} |")


if __name__ == "__main__":
    main()
