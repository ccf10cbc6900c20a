"""`warmfront serve` on a GPU beside llama-server, over HTTP, on a model of Qwen3-8B's shape.

python -m benchmarks.serve.gpu [--llama-server PATH] [--no-race] [--dry-run]

Needs the `torch` and `dev` extras, a GPU with 80 GB, 32 GB of disk, and no network. PATH is a CUDA
build of llama-server. The servers run one at a time, and both get the same requests on the Chat
Completions route. `benchmarks.serve.shaped_model` says how the model is made to copy. The targets
are for an H100. `--dry-run` tries the script on a CPU, with a tiny model and short prompts.
"""

import argparse
import http.client
import json
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from benchmarks.race import run as race
from benchmarks.race.client import Contender, Needs, Setup
from benchmarks.race.contenders import OURS, llama_command
from benchmarks.race.jobs import JOBS, Material
from benchmarks.serve.prompts import Prompts
from benchmarks.serve.shaped_model import QWEN3_8B, TINY, shaped_model, words

TARGETS = {
    "A hit just after a reply, 8,000 tokens, ms": 14,
    "A hit just after a reply, 32,000 tokens, ms": 19,
    "Cold, 8,000 tokens, ms": 270,
    "A decoded token, ms": 7.8,
    "Rewriting a file in the prompt, tokens/s": 1000,
    "16 streams on distinct prefixes, tokens/s": 1450,
    "64 sampled streams on one 2,900-token prefix, tokens/s": 5000,
    "64 sampled streams on one 32,000-token prefix, tokens/s": 3000,
    "A hit on 8,000 tokens that moved to host memory, ms": 50,
}
SAMPLED = {"temperature": 1, "top_k": 20, "top_p": 0.95, "min_p": 0}
_ROUNDS = 5


class Stream(NamedTuple):
    began_s: float
    first_s: float
    ended_s: float
    text: str
    output_tokens: int
    cached_tokens: int


class Server(Contender):
    words: list[object]

    def command(self) -> list[object]:
        return [str(word).replace("PORT", str(self.port)) for word in self.words]

    def complete(self, *_: Any) -> Any:
        raise NotImplementedError("only streams are timed")

    def stream(
        self, document: str, question: str, opening: str, tokens: int, **fields: Any
    ) -> Stream:
        roles = {"system": document, "user": question, "assistant": opening}
        body = {"messages": [{"role": role, "content": text} for role, text in roles.items()]}
        body |= {"max_tokens": tokens, "temperature": 0, "stream": True, **fields}
        raw = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, 1200)) as connection:
            connection.connect()
            began_s = time.perf_counter()
            connection.request(
                "POST", "/v1/chat/completions", raw, {"content-type": "application/json"}
            )
            response = connection.getresponse()
            lines = [(time.perf_counter(), line) for line in response]
        if response.status != 200:
            raise RuntimeError(f"the server answered {response.status}: {lines[0][1][:300]!r}")
        events = [(at_s, json.loads(line[6:])) for at_s, line in lines if line[:7] == b"data: {"]
        deltas = [
            (at_s, x["choices"][0]["delta"].get("content")) for at_s, x in events if x["choices"]
        ]
        deltas, usage = [each for each in deltas if each[1]], events[-1][1]["usage"]
        text, cached = (
            "".join(text for _, text in deltas),
            usage["prompt_tokens_details"]["cached_tokens"],
        )
        return Stream(
            began_s, deltas[0][0], events[-1][0], text, usage["completion_tokens"], cached
        )


class Table:
    """Measures the rows of `TARGETS`, in order, on one kind of server."""

    def __init__(self, setup: Setup, vocabulary: list[str], *, ours: bool, scale: float) -> None:
        self._setup, self._words, self._ours, self._scale = setup, vocabulary, ours, scale
        self._random = Random(1)

    def measure(self) -> Iterator[float]:
        with self._serving(slots=2, slot_tokens=33_000) as server:
            for tokens in (8000, 32_000):
                document = self._text(tokens)
                self._ask(server, document, 8)
                yield median(self._hit_ms(server, document) for _ in range(2 * _ROUNDS))
            yield median(self._cold_ms(server) for _ in range(_ROUNDS))
            document = self._text(2900)
            yield 1000 / median(_rate([self._ask(server, document, 200)]) for _ in range(_ROUNDS))
            yield median(self._rewriting_rate(server) for _ in range(_ROUNDS))
        with self._serving(slots=16, slot_tokens=3600) as server:
            yield self._batch_rate(server, [self._text(2900) for _ in range(16)])
        for tokens in (2900, 32_000):
            # llama-server holds a copy of the prefix for each slot, and 8 of 32,000 fill the GPU.
            with self._serving(
                slots=64 if tokens < 4000 else 8, slot_tokens=tokens + 700
            ) as server:
                yield self._batch_rate(server, [self._text(tokens)] * 64, **SAMPLED)
        with self._serving(slots=2, slot_tokens=8700, crowded=True) as server:
            documents = [self._text(8000) for _ in range(8)]
            for document in documents:
                self._ask(server, document, 1)
            yield median(self._hit_ms(server, document) for document in documents)

    def _hit_ms(self, server: Server, document: str) -> float:
        stream = self._ask(server, document, 8)
        if self._ours and stream.cached_tokens < len(document.split()) - 128:
            raise RuntimeError(f"a hit reused only {stream.cached_tokens} tokens")
        return 1000 * (stream.first_s - stream.began_s)

    def _cold_ms(self, server: Server) -> float:
        request = self._text(8000), self._text(12, scaled=False), self._opening(), 16
        cold, cached = (
            server.stream(*request, seed=1, **SAMPLED),
            server.stream(*request, seed=1, **SAMPLED),
        )
        if self._ours and cold.text != cached.text:
            raise RuntimeError("a cached answer differs from the cold one")
        return 1000 * (cold.first_s - cold.began_s)

    def _rewriting_rate(self, server: Server) -> float:
        length = self._scaled(2000)
        file = self._words[self._random.randrange(len(self._words) - length) :][:length]
        stream = server.stream("".join(file), "Write it again.", "".join(file[:4]), length - 4)
        if not stream.text.endswith("".join(file[4:])):
            raise RuntimeError("the model did not copy the file")
        return _rate([stream])

    def _batch_rate(self, server: Server, documents: list[str], **fields: Any) -> float:
        """The second of two rounds, so that every prefix is warm."""
        for tokens in (1, self._scaled(400)):
            requests = [
                (each, self._text(12, scaled=False), self._opening(), tokens) for each in documents
            ]
            with ThreadPoolExecutor(len(requests)) as threads:
                streams = list(threads.map(lambda each: server.stream(*each, **fields), requests))
        return _rate(streams)

    def _ask(self, server: Server, document: str, tokens: int) -> Stream:
        return server.stream(document, self._text(12, scaled=False), self._opening(), tokens)

    def _opening(self) -> str:
        """Each reply goes on from a word of its own, and so repeats no earlier reply."""
        return self._random.choice(self._words)

    def _text(self, tokens: int, *, scaled: bool = True) -> str:
        return "".join(
            self._random.choices(self._words, k=self._scaled(tokens) if scaled else tokens)
        )

    def _scaled(self, tokens: int) -> int:
        return max(round(tokens * self._scale), 24)

    @contextmanager
    def _serving(self, slots: int, slot_tokens: int, *, crowded: bool = False) -> Iterator[Server]:
        """A `crowded` server has room on the GPU for two prompts, and for the rest in the host."""
        setup, slot_tokens = self._setup, self._scaled(slot_tokens) + 128
        with TemporaryDirectory(prefix="warmfront-gpu-") as folder:
            server = Server(Needs(), Path(folder), setup)
            if self._ours:
                server.words = [*setup.serve_command, "--port", "PORT", "--state-dir", folder]
                server.words += ["--min-tokens", 64]
                if crowded:
                    room = (slot_tokens + 700) * setup.token_bytes
                    server.words += ["--cache-memory", room, "--working-memory", room]
                    server.words += ["--host-memory", 12 * room, "--context", slot_tokens]
            else:
                flags = {"n_parallel": slots, "n_ctx": slots * slot_tokens, "port": "PORT"}
                server.words = llama_command(
                    setup, flags | {"cache_ram_mib": 16_384, "drafts": slots == 2}
                )
            try:
                server.start()
                self._ask(server, self._text(600), 8)
                yield server
            finally:
                server.stop()


def _rate(streams: list[Stream]) -> float:
    """Tokens a second, from the first stream's first token to the last one's end."""
    seconds = max(each.ended_s for each in streams) - min(each.first_s for each in streams)
    return sum(each.output_tokens - 1 for each in streams) / seconds


def _race_row(setup: Setup, size: float) -> str:
    prompts, ratios = Prompts(setup.model), []
    for name in list(JOBS)[:3]:
        job = JOBS[name](Material(prompts, f"{name} 1", size))
        ours, *peers = (
            race.run(job, contender, setup, None).seconds
            for contender in (OURS, "llama-flash", "llama-default")
        )
        ratios.append(ours / min(peers))
    figures, verdict = " / ".join(f"{each:.2f}" for each in ratios), _verdict(max(ratios) <= 0.5)
    name = "The race's first three jobs, of llama-server's best time"
    return f"| {name} | {figures} | 1 | 0.5, {verdict} |"


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--llama-server", metavar="PATH", help="default: measure warmfront alone")
    parser.add_argument("--no-race", action="store_true")
    parser.add_argument(
        "--race-model", metavar="MODEL", help="a trained one, such as Qwen/Qwen3-8B"
    )
    parser.add_argument("--dry-run", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Leave no server behind.
    shape, scale = (TINY, 0.03) if arguments.dry_run else (QWEN3_8B, 1)
    setup = Setup(str(shaped_model(shape)), engine="torch", llama_server=arguments.llama_server)
    columns = []
    for ours in (True, False)[: 1 + bool(arguments.llama_server)]:
        columns.append(column := [])
        for name, figure in zip(
            TARGETS, Table(setup, words(shape), ours=ours, scale=scale).measure(), strict=True
        ):
            print(f"{OURS if ours else 'llama-server'}: {name}: {figure:,.1f}", flush=True)
            column.append(figure)
    rows = ["| | warmfront | llama-server | Target |", "|---|---|---|---|"]
    for (name, target), ours, *peer in zip(TARGETS.items(), *columns, strict=True):
        verdict = _verdict(ours <= target if name.endswith("ms") else ours >= target)
        theirs = f"{peer[0]:,.1f}" if peer else ""
        rows.append(f"| {name} | {ours:,.1f} | {theirs} | {target:,}, {verdict} |")
    if arguments.llama_server and not arguments.no_race:
        racing = setup._replace(model=arguments.race_model or setup.model)
        rows.append(_race_row(racing, 0.2 if arguments.dry_run else 2))
    print("", *rows, sep="\n")
    if arguments.dry_run:
        print(
            "\nA dry run has a tiny model and short prompts. Its figures and verdicts mean nothing."
        )


if __name__ == "__main__":
    main()
