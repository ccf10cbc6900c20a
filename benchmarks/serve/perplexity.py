"""What `--weights 8` and `4` cost in perplexity. It is no timing.

python -m benchmarks.serve.perplexity [MODEL] [--engine ENGINE] [--files] [--quick]

The texts are the demo's handbook, which is prose, and a source file, each in windows of 512 tokens.
With --files, llama.cpp's quantised files are measured too, on this engine and on its own.
"""

import argparse
import math
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.race.client import FILE_TYPES, gguf_of
from benchmarks.serve.prompts import MODEL
from warmfront.engine.base import Feed, Hardware
from warmfront.engine.loader import EngineKind, find_model, load_engine
from warmfront.models.loading import load_model
from warmfront.models.tokenizer import load_tokenizer

SOURCE = Path(__file__).parents[2] / "src/warmfront"
TEXTS = {"prose": SOURCE / "demo/handbook.txt", "code": SOURCE / "cache/prompt_cache.py"}
WINDOW_TOKENS = 512
PASS_TOKENS = 64


def perplexity(engine, ids):
    losses = []
    for start in range(0, len(ids) - 1, WINDOW_TOKENS):
        window, state = ids[start : start + WINDOW_TOKENS + 1], engine.open()
        for at in range(0, len(window) - 1, PASS_TOKENS):
            *fed, last = window[at : at + PASS_TOKENS + 1]
            logits = engine.run([Feed(state, fed, True, True)]).array()
            logits -= logits.max(axis=1, keepdims=True)
            right = logits[range(len(fed)), [*fed[1:], last]]
            losses += (np.log(np.exp(logits).sum(axis=1)) - right).tolist()
        engine.close(state)
    return math.exp(np.mean(losses))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve.perplexity")
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--engine", choices=get_args(EngineKind))
    parser.add_argument("--quick", action="store_true", help="one window of each text")
    parser.add_argument("--files", action="store_true", help="needs llama-cpp-python")
    arguments = parser.parse_args()
    model, kind = find_model(arguments.model, arguments.engine, Hardware())
    tokenizer = load_tokenizer(model.tokenizer_json)
    most = WINDOW_TOKENS + 1 if arguments.quick else None
    texts = {
        name: list(tokenizer.encode(path.read_text(encoding="utf-8")).ids)[:most]
        for name, path in TEXTS.items()
    }
    runs = [(f"{bits} bits", model, kind, bits) for bits in (16, 8, 4)]
    for file_type in FILE_TYPES * arguments.files:
        file = load_model(str(gguf_of(arguments.model, file_type)))
        runs += [(f"{file_type} on {each}", file, each, None) for each in (kind, "llama-cpp")]
    full = {}
    for label, weights, chosen, bits in runs:
        engine = load_engine(weights, chosen, 0, 1 << 28, 1024, Hardware(weight_bits=bits))
        for name, ids in texts.items():
            value = perplexity(engine, ids)
            change = value / full.setdefault(name, value) - 1
            print(
                f"{label}, {len(ids):,} tokens of {name}: {value:.2f} ({change:+.1%})", flush=True
            )


if __name__ == "__main__":
    main()
