"""Cache reads of 8 interleaved conversations: one replica, two routed by prefix, two at random.

    python -m benchmarks.serve.replicas [MODEL] [--turns N]

It needs the ray extra and Linux. Once the model is fetched, it runs again in a network namespace
that has loopback alone.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import httpx2

from support.conversations import CONVERSATIONS, converse, turn
from support.isolation import is_isolated, isolated, why_not_isolated
from warmfront.models.loading import load_model
from warmfront.monitor import Monitor
from warmfront.server.http.app import create_app
from warmfront.server.ray.service import PREFIX_ROUTER, open_cluster
from warmfront.server.service import Settings, open_service
from warmfront.web.runner import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETUPS = {
    "one process": (0, None),
    "1 replica": (1, PREFIX_ROUTER),
    "2 replicas, by prefix": (2, PREFIX_ROUTER),
    "2 replicas, at random": (2, "benchmarks.serve.random_router.RandomRouter"),
}
HITS = 30


def hit_ms(url):
    """The median time of a lone request that reads all but its last few tokens."""
    times_s = []
    with httpx2.Client(base_url=url, timeout=600) as client:
        for _ in range(HITS):
            reply = client.post("/v1/messages", json=turn(0, 0, shared=True)).raise_for_status()
            times_s.append(reply.elapsed.total_seconds())
    return 1000 * statistics.median(times_s)


def measure(model, name, turns):
    """One line of figures for a set-up."""
    replicas, router = SETUPS[name]
    with tempfile.TemporaryDirectory() as folder, closing(Monitor(folder, "serve")) as monitor:
        settings = Settings(state_dir=Path(folder), model=model, min_tokens=64)
        opened = (
            open_cluster(settings, replicas, router=router) if router else open_service(settings)
        )
        with opened as backend, serving(create_app(backend, monitor)) as url:
            own, shared = (converse(url, f"k{same}", turns, shared=same) for same in (False, True))
            print(*own, *shared, hit_ms(url))


def compare(model, turns):
    figures = {}
    for name in SETUPS:
        command = [sys.executable, "-m", __spec__.name, model, f"--turns={turns}", "--only", name]
        output = subprocess.run(isolated(command), stdout=subprocess.PIPE, text=True, check=True)
        figures[name] = [float(word) for word in output.stdout.splitlines()[-1].split()]
    for title, start in (("own system prompts", 0), ("one shared system prompt", 3)):
        print(f"\n{CONVERSATIONS} conversations of {turns} turns, {title}")
        print(f"{'':24}{'read':>8}{'of 1 replica':>14}{'computed':>10}{'seconds':>9}")
        for name, row in figures.items():
            read, computed, seconds = row[start : start + 3]
            share = read / figures["1 replica"][start]
            print(f"{name:24}{read:8,.0f}{share:14.1%}{computed:10,.0f}{seconds:9.1f}")
    print("\nA lone hit:", "; ".join(f"{name} {row[-1]:.0f} ms" for name, row in figures.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--only", choices=SETUPS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        if not is_isolated():
            sys.exit("Ray starts only in a network namespace that has loopback alone.")
        measure(arguments.model, arguments.only, arguments.turns)
        return
    if reason := why_not_isolated():
        sys.exit(reason)
    load_model(arguments.model)
    compare(arguments.model, arguments.turns)


if __name__ == "__main__":
    main()
