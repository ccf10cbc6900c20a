"""The Numba engine against llama-server, on the same quantised file, at Qwen3-8B's width.

python -m benchmarks.serve.quantised [FILE_TYPE...] (--llama-server PATH | --avx2) [--threads N]

Needs the `bench` extra. The model has two layers of random weights. Ours are timed in process, and
llama-server by its own timings, with and without flash attention. Each figure is the best of
several runs, taken in turn. --avx2 limits our kernels to what the wheel's llama-server uses.
"""

import argparse
import os
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.race.client import FILE_TYPES, Needs, Setup
from benchmarks.race.contenders import LlamaTuned
from benchmarks.serve.shaped_model import WIDE, shaped_model
from warmfront.engine.base import Engine, Feed, Hardware
from warmfront.engine.cores import usable_cores
from warmfront.engine.loader import load_engine
from warmfront.engine.page_memory import reserve
from warmfront.models.loading import load_model

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
TARGETS = {"Cold, 512 tokens": 0.5, "A hit of 20 tokens": 0.5, "A decoded token": 0.8}
_COLD, _TAIL, _STEPS = 512, 20, 16


class Llama(LlamaTuned):
    threads = 1

    def flags(self) -> dict[str, object]:
        threads = dict.fromkeys(("cpuparams.n_threads", "cpuparams_batch.n_threads"), self.threads)
        return super().flags() | threads | {"drafts": False}

    def times_ms(self, prompt: list[int]) -> list[float]:
        cold, hit = (
            self.call("/completion", {"temperature": 0, "ignore_eos": True} | body)["timings"]
            for body in (
                {"prompt": prompt[:_COLD], "n_predict": 1},
                {"prompt": prompt, "n_predict": _STEPS + 1},
            )
        )
        if (cold["prompt_n"], hit["prompt_n"]) != (_COLD, _TAIL):
            raise RuntimeError(f"llama-server computed other tokens: {cold}, {hit}")
        return [cold["prompt_ms"], hit["prompt_ms"], hit["predicted_ms"] / _STEPS]


def times_ms(engine: Engine, prompt: list[int]) -> list[float]:
    state, marks = engine.open(), [time.perf_counter()]
    for passes in ([prompt[:_COLD]], [prompt[_COLD:]], [[token] for token in prompt[:_STEPS]]):
        for tokens in passes:
            engine.run([Feed(state, tokens, len(tokens) == 1, True)])
        marks.append(time.perf_counter())
    engine.close(state)
    return list(np.diff(marks) * 1000 / [1, 1, _STEPS])


def reading_ms(size_bytes: int, threads: int) -> float:
    """What it takes only to read so much memory."""
    (memory := reserve(size_bytes)).fill(1)
    with ThreadPoolExecutor(threads) as pool:

        def read() -> None:
            list(pool.map(np.max, np.array_split(memory, threads)))

        return 1000 * min(timeit.repeat(read, number=1, repeat=20))


def compare(setup: Setup, threads: int, random: Random, runs: int) -> None:
    model = load_model(str(setup.weights))
    engine = load_engine(model, "numba", 0, 64 << 20, 1024, Hardware(threads))
    with ExitStack() as stack:
        peers = []
        for flash in (False, True):
            folder = Path(stack.enter_context(TemporaryDirectory()))
            peers.append(peer := Llama(Needs(context_tokens=1024), folder, setup, flash=flash))
            peer.threads = threads
            stack.callback(peer.stop)
            peer.start()
        ours, theirs = [], []
        for first in range(300, 300 + runs):
            prompt = [first, *random.choices(range(300, 2000), k=_COLD + _TAIL - 1)]
            ours.append(times_ms(engine, prompt))
            theirs += [peer.times_ms(prompt) for peer in peers]
    for (name, most), a, b in zip(TARGETS.items(), np.min(ours, 0), np.min(theirs, 0), strict=True):
        verdict = f"{most}, {'met' if a / b <= most else 'MISSED'}"
        print(f"| {setup.file_type} | {name} | {a:,.1f} | {b:,.1f} | {a / b:.2f} | {verdict} |")
    least_ms = reading_ms(setup.weights.stat().st_size, threads)
    print(f"| {setup.file_type} | Reading as many bytes as the file has | {least_ms:,.1f} | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="FILE_TYPE", help=", ".join(FILE_TYPES))
    parser.add_argument("--llama-server", metavar="PATH", help="default: the wheel's, for AVX2")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--avx2", action="store_true", help="limit our kernels to it")
    arguments = parser.parse_args()
    os.environ.update(AVX2 if arguments.avx2 else {})
    print(
        "| File | Milliseconds | warmfront | llama-server | Ratio | Target |\n" + "|---" * 6 + "|"
    )
    for file_type in arguments.types or FILE_TYPES:
        setup = Setup(str(shaped_model(WIDE)), llama_server=arguments.llama_server)
        setup = setup._replace(file_type=file_type)
        compare(setup, arguments.threads, Random(arguments.seed), arguments.runs)


if __name__ == "__main__":
    main()
