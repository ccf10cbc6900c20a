"""Four whole jobs over HTTP: `warmfront serve` against llama-server and OpenVINO GenAI.

python -m benchmarks.race [JOB...] [--contenders NAME...] [--size X] [--seed N] [--precision P]
    [--file-type Q4_K_M|Q4_0|Q8_0] [--wide] [--llama-server PATH]

Needs the `bench` extra, and a machine with nothing else to do. The rules:

- Each job gets a fresh server, alone on the machine, with the same weights and with 16-bit keys
  and values. Start-up and one warm-up request are off the clock for all, after the restart too.
- All get the same script, greedy. As with any client, a history holds the contender's own replies,
  which rounding may make differ. The share that equals the first contender's is printed.
- Every reply has a fixed number of tokens. One that ends early is made to go on, on the clock.
- Only the chat has pauses, which are off the clock. Elsewhere a request follows the last reply at
  once, so that idle work which delays it is counted.
- In the third job, all keys and values in memory, cached or in use, get the same number of bytes.
  Disk is free to whoever can use it.

llama-default has the defaults but for that limit. llama-tuned also has a client that saves and
restores its slots. GenAI's front holds a burst back until its document is cached.
The wheel's llama-server is built for AVX2. On a CPU with AVX-512, a native build is faster.
`benchmarks.race.jobs` says how the agent job makes so small a model copy and edit a file.
"""

import argparse
import signal
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.race.client import FILE_TYPES, Client, Setup
from benchmarks.race.contenders import CONTENDERS, OURS, USUAL
from benchmarks.race.jobs import JOBS, Material
from benchmarks.serve.prompts import MODEL, Prompts
from benchmarks.serve.shaped_model import WIDE, shaped_model


class Lap(NamedTuple):
    seconds: float
    output_tokens: int
    replies: list[str]


def run(job: Any, name: str, setup: Setup, first: Lap | None) -> Lap:
    with TemporaryDirectory(prefix="warmfront-race-") as folder:
        contender = CONTENDERS[name](job.needs, Path(folder), setup)
        try:
            client = Client(contender)
            note = job.run(client)
            seconds, cpu_s = client.seconds(), client.cpu_seconds()
        finally:
            contender.stop()
    prompt_tokens = sum(each.prompt_tokens for each in client.completions)
    lap = Lap(seconds, sum(each.output_tokens for each in client.completions), client.replies)
    same = mean(a == b for a, b in zip(lap.replies, (first or lap).replies, strict=True))
    if client.start_up_s:
        note = f"and {client.start_up_s:.1f} s to start again"
    print(
        f"  {name:<16}{seconds:>8.2f}{cpu_s:>8.1f}{len(client.completions):>10}{prompt_tokens:>11,}"
        f"{lap.output_tokens:>12,}{same:>14.0%}  {note or ''}".rstrip(),
        flush=True,
    )
    if first and lap.output_tokens != first.output_tokens:
        raise RuntimeError(f"{name} wrote {lap.output_tokens} tokens, not {first.output_tokens}")
    return lap


def print_table(results: dict[str, dict[str, Lap]], names: list[str]) -> None:
    print(f"\n{'Seconds':<14}{''.join(f'{name:>17}' for name in names)}  ours / fastest peer")
    for job, laps in results.items():
        row = f"{job:<14}" + "".join(f"{laps[name].seconds:>17.2f}" for name in names)
        if OURS in laps and len(laps) > 1:
            ratio = laps[OURS].seconds / min(laps[n].seconds for n in names if n != OURS)
            target = JOBS[job].target
            row += f"  {ratio:.2f} <= {target:g} {'met' if ratio <= target else 'MISSED'}"
        print(row)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.race",
        epilog="jobs:\n" + "\n".join(f"  {name:<15}{job.__doc__}" for name, job in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(USUAL))
    parser.add_argument(
        "--size", type=float, default=1, help="scales documents and replies, from 0.2 to 2"
    )
    parser.add_argument("--seed", type=int, default=1, help="chooses the text and the code")
    parser.add_argument(
        "--precision", choices=("bf16", "f32"), help="the arithmetic of warmfront and GenAI"
    )
    parser.add_argument("--llama-server", metavar="PATH", help="a build of it, for the wheel's")
    parser.add_argument("--file-type", choices=FILE_TYPES, help="default: 16 bits")
    parser.add_argument(
        "--wide", action="store_true", help="two layers of Qwen3-8B's width, with random weights"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"no job is named {min(unknown)}; choose from {', '.join(JOBS)}")
    if not 0.2 <= arguments.size <= 2:
        parser.error("--size must lie between 0.2 and 2")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no server behind.
    model = str(shaped_model(WIDE)) if arguments.wide else MODEL
    prompts, results = Prompts(model), {}
    setup = Setup(model, arguments.precision, None, arguments.llama_server, arguments.file_type)
    print(
        f"{model}, {setup.file_type or '16 bits'}, size {arguments.size:g}, seed {arguments.seed}."
    )
    for job_name in arguments.jobs or JOBS:
        job = JOBS[job_name](Material(prompts, f"{job_name} {arguments.seed}", arguments.size))
        memory = f" ({job.needs.memory_tokens:,} tokens)" if job.needs.memory_tokens else ""
        print(f"\n{job.__doc__}{memory}")
        print(f"{'seconds':>26}   CPU s  requests  tokens in  tokens out  same replies", flush=True)
        laps = results[job_name] = {}
        for name in arguments.contenders:
            laps[name] = run(job, name, setup, next(iter(laps.values()), None))
    print_table(results, arguments.contenders)
