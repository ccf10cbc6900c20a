"""The disk tier: hits from it, hits under pressure, and hits while it is being written."""

import os
import time
from random import Random
from statistics import mean

from benchmarks.serve.client import Server, serving
from benchmarks.serve.figures import Run, figure, target
from benchmarks.serve.prompts import Document

PREFIXES = 20
_TOKEN_BYTES = 23_040
_DISK = ("--cache-disk", "16GiB")


def disk(run: Run) -> None:
    """Hits from disk, with ten times more live prefixes than fit in memory"""
    prompts = run.prompts
    documents = [prompts.document(run.tokens) for _ in range(PREFIXES)]
    memory_bytes = PREFIXES // 10 * (run.tokens + 64) * _TOKEN_BYTES
    cold, hits = [], 0
    samples: dict[bool, list[float]] = {False: [], True: []}
    # Any more working memory would keep the prefixes as spares, and no hit would read the disk.
    room = "--context", run.tokens + 64, "--working-memory", (run.tokens + 768) * _TOKEN_BYTES
    with serving("--cache-memory", memory_bytes, *room, *_DISK) as server:
        for document in documents:
            cold.append(server.ask(prompts.question(document), 2, hit=False).first_s)
            server.settle()
        # In this order, the entry that is asked for always left memory long ago.
        for from_device, timings in samples.items():
            for document in documents:
                if from_device:
                    _forget_files(server)
                reply = server.send(prompts.question(document).body, 2)
                hits += reply.read == run.tokens
                timings.append(reply.timing.first_s)
                server.settle()
        held = server.cache_bytes("disk") / server.cache_bytes("memory")

    cold_s = figure("cold", cold, "ms")
    buffered_s = figure("hit from disk, files in the system's page cache", samples[False], "ms")
    device_s = figure("hit from disk, files dropped from the page cache", samples[True], "ms")
    figure("bytes on disk / bytes in memory", [held], "x")
    target("cold / a hit from disk, page cache", cold_s / buffered_s, at_least=20)
    target("cold / a hit from disk, device", cold_s / device_s, at_least=20)
    target("share of requests that hit", hits / (2 * PREFIXES), at_least=1)


def writes(run: Run) -> None:
    """Hits while a new entry is being written to disk"""
    prompts, document = run.prompts, run.prompts.document(run.tokens)
    random = Random(1)
    with serving() as plain, serving(*_DISK) as writing:
        samples: dict[Server, list[float]] = {plain: [], writing: []}
        for server in samples:
            server.ask(prompts.question(document), 2, hit=False)
            server.settle()
        for number in range(2 * run.cold_rounds):
            new, pauses = prompts.question(prompts.document(run.tokens)), []
            writing.ask(new, 2, hit=False)
            # Hits arrive until the entry is on disk. An idle server then gets the same pauses.
            while len(list(writing.folder.glob("kv/*/*.entry"))) < number + 2:
                pauses.append(random.uniform(0, 0.04))
                samples[writing].append(_hit_after(pauses[-1], run, writing, document))
            writing.settle()
            samples[plain] += [_hit_after(pause_s, run, plain, document) for pause_s in pauses]
            plain.settle()

    plain_s = figure("hit, on an idle server with no disk tier", samples[plain], "ms")
    writing_s = figure("hit, while the disk tier writes", samples[writing], "ms")
    target("while writing / idle, medians", writing_s / plain_s, at_most=1.1)
    ratio = mean(samples[writing]) / mean(samples[plain])
    target("while writing / idle, means", ratio, at_most=1.1)


def _hit_after(pause_s: float, run: Run, server: Server, document: Document) -> float:
    question = run.prompts.question(document)
    time.sleep(pause_s)
    return server.ask(question, 2, hit=True).first_s


def _forget_files(server: Server) -> None:
    """Drop the disk tier from the page cache, so that the next read goes to the device."""
    for path in server.folder.glob("kv/*/*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
