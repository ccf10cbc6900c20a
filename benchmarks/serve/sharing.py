"""What requests share: one prefill in a burst, pages in a conversation, nothing across keys."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from random import Random

from benchmarks.serve.client import serving
from benchmarks.serve.figures import Run, figure, in_turn, target
from benchmarks.serve.prompts import Conversation
from warmfront.models.checkpoint import read_checkpoint

PARALLEL = 8
TURNS = 20
TURN_WORDS = 60
PROBE_TOKENS = 128
PROBES = 100
SIGNIFICANCE = 0.01


def burst(run: Run) -> None:
    """8 parallel requests on a cold prefix, then 8 documents in turn"""
    prompts, documents, prefills = run.prompts, [], []
    with serving() as server, ThreadPoolExecutor(PARALLEL) as threads:

        def alone() -> float:
            documents.append(prompts.document(run.tokens))
            return server.ask(prompts.question(documents[-1]), 8, hit=False).first_s

        def together() -> float:
            documents.append(prompts.document(run.tokens))
            bodies = [prompts.question(documents[-1]).body for _ in range(PARALLEL)]
            replies = list(threads.map(lambda body: server.send(body, 8), bodies))
            prefills.append(sum(reply.read < run.tokens for reply in replies))
            return max(reply.timing.first_s for reply in replies)

        server.send(prompts.question(prompts.document(600)).body, 4)
        cold = in_turn({"alone": alone, "together": together}, run.cold_rounds, server.settle)
        while len(documents) < PARALLEL:
            alone()
        rotation = cycle(documents[:PARALLEL])
        samples: dict[str, list[float]] = {"one": [], "eight": []}
        for _ in range(-(-run.hit_rounds // PARALLEL)):
            for name, source in (("one", cycle(documents[:1])), ("eight", rotation)):
                for _ in range(PARALLEL):
                    server.settle()
                    question = prompts.question(next(source))
                    samples[name].append(server.ask(question, 2, hit=True).first_s)
        beside, long_prompt = [], threads.submit(alone)
        while not long_prompt.done():
            beside.append(server.ask(prompts.question(documents[0]), 1, hit=True).first_s)

    alone_s = figure("one cold request", cold["alone"], "ms")
    together_s = figure("the last first token of 8 on a cold prefix", cold["together"], "ms")
    one_s = figure("hit: one document", samples["one"], "ms")
    eight_s = figure("hit: 8 documents in turn", samples["eight"], "ms")
    figure("hit: one after another beside a cold request", beside, "ms")
    figure("that cold request", [long_prompt.result()], "ms")
    target("prefills in a burst", max(prefills), at_most=1)
    target("a burst / one cold request", together_s / alone_s, at_most=1.3)
    target("8 documents in turn / one document", eight_s / one_s, at_most=1.1)


def conversation(run: Run) -> None:
    """The memory of a 20-turn conversation"""
    prompts, config = run.prompts, read_checkpoint(run.prompts.model.path).config
    # Keys and values, at two bytes a number.
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    turn_tokens = len(prompts.turn_ids(prompts.words(TURN_WORDS))) + 8
    talk = Conversation(prompts.document(max(run.tokens - TURNS * turn_tokens, 1024)))
    with serving() as server:
        for _ in range(TURNS):
            reply = server.send(talk.ask(prompts.words(TURN_WORDS)), 8)
            talk.hear(reply.text)
        held_bytes = server.cache_bytes("memory")

    tokens = reply.read + reply.written + reply.uncached
    held = figure(f"KV memory of all {TURNS + 1} entries", [held_bytes / 1e6], "MB")
    last = figure(f"the last prompt's, {tokens:,} tokens", [tokens * token_bytes / 1e6], "MB")
    target("KV memory / the last prompt's", held / last, at_most=1.2)


def isolation(run: Run) -> None:
    """Whether first-token times show what another workspace has cached"""
    prompts, order = run.prompts, Random(1)
    samples: dict[str, list[float]] = {"fresh": [], "theirs": [], "own": []}
    # A short prefix is the harder test: a small leak is a larger share of its time.
    with serving("--min-tokens", PROBE_TOKENS) as server:
        for _ in range(PROBES):
            for kind in order.sample(list(samples), len(samples)):
                probed, other = (prompts.document(PROBE_TOKENS) for _ in range(2))
                written = prompts.question(other if kind == "fresh" else probed)
                server.ask(written, 1, hit=False, key="prober" if kind == "own" else "victim")
                timing = server.ask(prompts.question(probed), 1, hit=kind == "own", key="prober")
                samples[kind].append(timing.first_s)

    figure("a fresh prefix", samples["fresh"], "ms")
    figure("a prefix that another workspace cached", samples["theirs"], "ms")
    figure("control: a prefix that the same workspace cached", samples["own"], "ms")
    theirs, own = (
        kolmogorov_smirnov(samples[kind], samples["fresh"]) for kind in ("theirs", "own")
    )
    target("p, another workspace's against fresh", theirs, at_least=SIGNIFICANCE)
    target("p, the control against fresh", own, at_most=SIGNIFICANCE)


def kolmogorov_smirnov(first: Sequence[float], second: Sequence[float]) -> float:
    """The exact two-sided p-value for two samples of one size (Gnedenko and Korolyuk)."""
    size, first, second = len(first), sorted(first), sorted(second)
    gap = max(abs(bisect_right(first, at) - bisect_right(second, at)) for at in first + second)
    if gap == 0:
        return 1.0
    steps = range(1, size // gap + 1)
    paths = sum((-1) ** (step + 1) * math.comb(2 * size, size - step * gap) for step in steps)
    return 2 * paths / math.comb(2 * size, size)
