"""A real `warmfront serve` process, timed over HTTP."""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil

from benchmarks.serve.prompts import MODEL, TAIL_TOKENS, Question

_START_TIMEOUT_S = 600


class Timing(NamedTuple):
    """Seconds from the start of a request to its first token, and to its last."""

    first_s: float
    last_s: float
    output_tokens: int

    @property
    def tokens_per_s(self) -> float:
        return (self.output_tokens - 1) / (self.last_s - self.first_s)


class Reply(NamedTuple):
    timing: Timing
    text: str
    read: int
    written: int
    uncached: int


class Server:
    def __init__(self, port: int, pid: int, folder: Path) -> None:
        self.folder = folder
        self.port = port
        self._process = psutil.Process(pid)

    def send(self, body: dict[str, Any], max_tokens: int, key: str = "benchmark") -> Reply:
        """One streamed, greedy request. The clock starts once the connection is open."""
        settings = {"model": MODEL, "max_tokens": max_tokens, "temperature": 0, "stream": True}
        raw = json.dumps(body | settings).encode()
        headers = {"content-type": "application/json", "x-api-key": key}
        with closing(self._connect()) as connection:
            start_s = time.perf_counter()
            connection.request("POST", "/v1/messages", raw, headers)
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"the server answered {response.status}: {response.read()!r}")
            lines = [(time.perf_counter() - start_s, line) for line in response]
        return _reply(
            [(at_s, json.loads(line[5:])) for at_s, line in lines if line[:5] == b"data:"]
        )

    def ask(
        self, question: Question, max_tokens: int, *, hit: bool, key: str = "benchmark"
    ) -> Timing:
        """Fails unless usage shows the hit, or the write, that the benchmark meant to time."""
        reply = self.send(question.body, max_tokens, key)
        size = question.prefix_tokens
        expected = (size, 0, TAIL_TOKENS) if hit else (0, size, TAIL_TOKENS)
        if reply[2:] != expected:
            raise RuntimeError(f"read, written and uncached are {reply[2:]}, not {expected}")
        return reply.timing

    def cache_bytes(self, tier: str) -> float:
        with closing(self._connect()) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        return float(re.findall(rf'^warmfront_cache_bytes{{tier="{tier}"}} (.+)', metrics, re.M)[0])

    def resident_bytes(self) -> int:
        return self._process.memory_info().rss

    def settle(self) -> None:
        """Wait until its idle work is done, so that it takes no time from whoever runs next."""
        used_s = None
        while used_s != (used_s := sum(self._process.cpu_times()[:2])):
            time.sleep(0.06)

    def _connect(self) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        connection.connect()
        return connection


def _reply(events: Sequence[tuple[float, dict[str, Any]]]) -> Reply:
    events = [each for each in events if each[1]["type"] != "ping"]
    if events[-1][1]["type"] != "message_stop":
        raise RuntimeError(f"the stream ended with {events[-1][1]}")
    deltas = [each for each in events if each[1]["type"] == "content_block_delta"]
    usage = events[0][1]["message"]["usage"]
    return Reply(
        Timing((deltas or events)[0][0], events[-1][0], events[-2][1]["usage"]["output_tokens"]),
        "".join(event["delta"]["text"] for _, event in deltas),
        usage["cache_read_input_tokens"],
        usage["cache_creation_input_tokens"],
        usage["input_tokens"],
    )


@contextmanager
def serving(*flags: object, model: str = MODEL) -> Iterator[Server]:
    """The command as a user runs it: default settings but for `flags`, ledger and log on."""
    with TemporaryDirectory(prefix="warmfront-benchmark-") as name:
        folder, log = Path(name, "state"), Path(name, "log")
        words = ["-m", "warmfront", "serve", model, "--port", 0, "--state-dir", folder, *flags]
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, *map(str, words)], stdout=output, stderr=output
            )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_S
            while not (ready := re.search(r"Serving .* on http://\S+:(\d+)", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            server = Server(int(ready[1]), process.pid, folder)
            server.cache_bytes("memory")
            server.settle()
            yield server
        finally:
            process.kill()
            process.wait()
