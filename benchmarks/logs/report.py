"""`warmfront report` against a Python process that only parses the same log with `json.loads`.

    python -m benchmarks.logs.report [--megabytes 200] [--runs 3]
    python -m benchmarks.logs.report --formats [--megabytes 200] [--runs 3]

The logs are generated: 50 interleaved, growing agent conversations with full bodies and a miss in
every tenth request. Times are of whole processes, start-up included, and the best of the runs.

With `--formats`, each other format is timed on a folder of 2 MB and on one of `--megabytes`. A file
is a session of 100 turns, each with 6 KB of text where the format keeps text.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from support.log_writers import WRITERS

CONVERSATIONS = 50
MOST_TIMES_BASELINE = 3.0
MOST_MEGABYTES = 300
MOST_SCALING = 12.0
SCALING_TURNS = 10
USAGE_ONLY_REQUESTS = 100_000
SESSION_TURNS = 100
SMALL_BYTES = 2e6
BASELINE = """
import glob, json, os, sys
for name in glob.glob(f"{sys.argv[1]}/*") if os.path.isdir(sys.argv[1]) else sys.argv[1:]:
    for line in open(name, "rb"): json.loads(line)
"""
WORDS = "the a of to parcel depot invoice route weight late refund label carrier order is".split()  # noqa: SIM905
MARKER = {"type": "ephemeral"}
START = datetime(2026, 12, 1, tzinfo=UTC)

Json = dict[str, Any]


class Run(NamedTuple):
    seconds: float
    megabytes: float


class Conversation:
    """An agent loop, billed as a cache would bill it."""

    def __init__(self, rng: random.Random, head: Json, turn_chars: int) -> None:
        self._rng, self._head, self._turn_chars = rng, head, turn_chars
        self._system = text(rng, 12_000)
        self._messages: list[Json] = [message("user", {"type": "text", "text": text(rng, 400)})]
        self._tokens = 3100 + len(json.dumps(head)) // 4
        self.turns = 0

    def step(self, *, miss: bool) -> Json:
        read = self._tokens if self.turns and not miss else 0
        if self.turns:
            self._grow()
        if miss:
            self._system = f"Run {self._rng.getrandbits(64):016x}. {self._system[22:]}"
        self.turns += 1
        *earlier, last = self._messages
        marked = message("user", {**last["content"][0], "cache_control": MARKER})
        system = [{"type": "text", "text": self._system, "cache_control": MARKER}]
        usage = {
            "input_tokens": 3,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": self._tokens - read,
            "output_tokens": 100,
        }
        return {
            "request": {**self._head, "system": system, "messages": [*earlier, marked]},
            "response": {"model": self._head["model"], "usage": usage},
        }

    def _grow(self) -> None:
        rng, call_id = self._rng, f"toolu_{self._rng.getrandbits(64):016x}"
        said = {"type": "text", "text": text(rng, self._turn_chars // 6)}
        call = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": {"id": call_id[-6:]}}
        result = text(rng, self._turn_chars * 5 // 6)
        self._messages += [
            message("assistant", said, call),
            message("user", {"type": "tool_result", "tool_use_id": call_id, "content": result}),
        ]
        self._tokens += self._turn_chars // 4 + 40


def text(rng: random.Random, chars: int) -> str:
    return " ".join(rng.choices(WORDS, k=chars // 3))[:chars]


def message(role: str, *blocks: Json) -> Json:
    return {"role": role, "content": list(blocks)}


def records(turn_chars: int, most_turns: float = float("inf")) -> Iterator[Json]:
    """A conversation that reaches `most_turns` gives way to a new one."""
    rng = random.Random(0)
    schema = {"type": "object", "properties": {"id": {"type": "string"}}}
    tools = [
        {"name": f"tool_{n}", "description": text(rng, 300), "input_schema": schema}
        for n in range(8)
    ]
    head = {"model": "claude-sonnet-4-6", "max_tokens": 500, "tools": tools}
    live = [Conversation(rng, head, turn_chars) for _ in range(CONVERSATIONS)]
    order: list[int] = []
    for number in count():
        order = order or rng.sample(range(CONVERSATIONS), CONVERSATIONS)
        slot = order.pop()
        if live[slot].turns >= most_turns:
            live[slot] = Conversation(rng, head, turn_chars)
        start = START + timedelta(seconds=number)
        yield {
            "time": start.isoformat(),
            "first_token_time": (start + timedelta(seconds=0.5)).isoformat(),
            "provider": "anthropic",
            **live[slot].step(miss=number % 10 == 9),
        }


def usage_records() -> Iterator[Json]:
    sizes = [0] * CONVERSATIONS
    for number in count():
        slot = number % CONVERSATIONS
        before = sizes[slot] if sizes[slot] < 150_000 else 0
        read, sizes[slot] = 0 if number % 11 == 10 else before, before + 2000
        usage = {
            "input_tokens": 3,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": sizes[slot] - read,
            "output_tokens": 100,
        }
        yield {
            "time": (START + timedelta(seconds=number)).isoformat(),
            "provider": "anthropic",
            "conversation": f"c{slot}",
            "response": {"model": "claude-sonnet-4-6", "usage": usage},
        }


def one_shot_records(*, related: bool) -> Iterator[Json]:
    """Fresh text before fixed instructions, or prompts that share nothing. Each is all written."""
    rng = random.Random(0)
    rules = text(rng, 12_000)
    for number in count():
        system = text(rng, 4000) + (rules if related else text(rng, 12_000))
        body = {
            "model": "claude-sonnet-4-6",
            "system": [{"type": "text", "text": system, "cache_control": MARKER}],
            "messages": [message("user", {"type": "text", "text": text(rng, 200)})],
        }
        usage = {"input_tokens": 50, "cache_creation_input_tokens": 4000, "output_tokens": 100}
        yield {
            "time": (START + timedelta(seconds=number)).isoformat(),
            "request": body,
            "response": {"usage": usage | {"cache_read_input_tokens": 0}},
        }


def write_log(path: Path, lines: Iterator[Json], most_bytes: float = float("inf")) -> int:
    written = 0
    with path.open("w") as file:
        for written, record in enumerate(lines, 1):  # noqa: B007
            file.write(json.dumps(record) + "\n")
            if file.tell() >= most_bytes:
                break
    return written


def write_sessions(folder: Path, name: str, most_bytes: float) -> int:
    """Text with a line break and a quote every few words, as code and tool output have."""
    rng, sessions, size_bytes = random.Random(0), 0, 0
    said = text(rng, 6000).replace("late", '"late"').replace(" depot ", "\n")
    folder.mkdir()
    while size_bytes < most_bytes:
        lines: list[Json] = []
        for n in range(SESSION_TURNS):
            read = 0 if n % 25 == 0 else 10_000 + 1500 * (n - 1)
            call = 3, read, 10_000 + 1500 * n - read, 100
            at_s = 7200 * sessions + 20 * n + 600 * (n // 25)
            lines += WRITERS[name](n, at_s, call, f"{sessions} {n} {said}", f"s{sessions}")
        write_log(path := folder / f"{sessions}.jsonl", iter(lines))
        sessions, size_bytes = sessions + 1, size_bytes + path.stat().st_size
    return sessions * SESSION_TURNS


def race_formats(size_bytes: float, runs: int) -> bool:
    ratios = []
    for name in WRITERS:
        for most_bytes in (SMALL_BYTES, size_bytes):
            with tempfile.TemporaryDirectory() as parent:
                folder = Path(parent, "logs")
                ratio = race(name, folder, write_sessions(folder, name, most_bytes), runs)[1]
        ratios.append(ratio)
    return max(ratios) <= MOST_TIMES_BASELINE


def timed(*arguments: str) -> Run:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, resources = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{' '.join(arguments)} ended with {process.returncode}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Run(time.perf_counter() - started, resources.ru_maxrss * unit / 1e6)


def race(name: str, path: Path, requests: int, runs: int) -> tuple[Run, float]:
    """Print and return the report's best run, and its ratio to the baseline's."""
    pairs = [
        (timed("-c", BASELINE, str(path)), timed("-m", "warmfront", "report", str(path)))
        for _ in range(runs)
    ]
    baseline, report = (min(each) for each in zip(*pairs, strict=True))
    ratio = report.seconds / baseline.seconds
    size_bytes = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
    print(
        f"{name:<22}{requests:>9,}{size_bytes / 1e6:>7.0f}{baseline.seconds:>12.2f}"
        f"{report.seconds:>10.2f}{ratio:>7.2f}{report.megabytes:>9.0f}",
        flush=True,
    )
    return report, ratio


def main() -> int:
    parser = argparse.ArgumentParser(description="Time `warmfront report` on generated logs.")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--formats", action="store_true", help="time the other log formats")
    arguments = parser.parse_args()
    size_bytes, runs, met = arguments.megabytes * 1e6, arguments.runs, True
    print(f"{'log':<22} requests     MB  json.loads s  report s  ratio  peak MB")
    if arguments.formats:
        return 0 if race_formats(size_bytes, runs) else 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.jsonl")
        for name, turn_chars in (("turns of 1.5 KB", 1500), ("turns of 6 KB", 6000)):
            requests = write_log(path, records(turn_chars), size_bytes)
            report, ratio = race(name, path, requests, runs)
            met &= ratio <= MOST_TIMES_BASELINE and report.megabytes < MOST_MEGABYTES
        # Conversations of a fixed length, so that ten times the requests is ten times the bytes.
        seconds, fewer = [], max(CONVERSATIONS, arguments.megabytes * 5)
        for name, requests in (("scaling, 1x", fewer), ("scaling, 10x", 10 * fewer)):
            write_log(path, islice(records(1500, SCALING_TURNS), requests))
            seconds.append(race(name, path, requests, runs)[0].seconds)
        requests = write_log(path, islice(usage_records(), USAGE_ONLY_REQUESTS))
        race("usage only", path, requests, runs)
        for name, related in (("fixed text last", True), ("unrelated prompts", False)):
            race(name, path, write_log(path, one_shot_records(related=related), size_bytes), runs)
    scaling = seconds[1] / seconds[0]
    met &= scaling <= MOST_SCALING
    print(f"\nTen times the requests took {scaling:.1f} times as long.")
    print(
        f"Targets ({MOST_TIMES_BASELINE:g}x and {MOST_MEGABYTES} MB on the first two logs, "
        f"{MOST_SCALING:g}x for scaling): {'met' if met else 'missed'}."
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
