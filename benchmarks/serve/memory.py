"""The server's memory over many small, distinct requests. It should level off.

python -m benchmarks.serve.memory [--requests N] [SERVE OPTION...]

The model is tiny, and has 12 MiB for entries and running requests together.
"""

import argparse
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from benchmarks.serve.client import Server, serving
from benchmarks.serve.figures import target
from support.tiny_models import write_tiny_model

_SIZES = ("--cache-memory", "6MiB", "--working-memory", "6MiB", "--min-tokens", 64)


def send(server: Server, numbers: range) -> None:
    """In turn on each route, from 20 workspaces."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    for number in numbers:
        system, question = (
            Random(number).randbytes(70).hex(),
            {"role": "user", "content": f"{number}?"},
        )
        marked = [{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}]
        path, body = [
            ("messages", {"system": marked, "messages": [question], "diagnostics": {}}),
            ("chat/completions", {"messages": [{"role": "system", "content": system}, question]}),
            ("responses", {"instructions": system, "input": [question], "max_output_tokens": 2}),
        ][number % 3]
        raw = json.dumps(body | {"model": "any", "max_tokens": 2})
        connection.request("POST", f"/v1/{path}", raw, {"x-api-key": f"key-{number % 20}"})
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(response.read())
        response.read()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=120_000)
    arguments, flags = parser.parse_known_args()
    step, sizes = arguments.requests // 12, []
    with TemporaryDirectory() as folder:
        model = str(write_tiny_model(Path(folder), num_hidden_layers=1))
        with serving(*_SIZES, *flags, model=model) as server, ThreadPoolExecutor(4) as threads:
            for done in range(0, 13 * step, step):
                parts = [range(max(done - step, 0) + at, done, 4) for at in range(4)]
                list(threads.map(send, [server] * 4, parts))
                sizes.append(server.resident_bytes() / 1e6)
                print(f"  {done:>9,} requests {sizes[-1]:>7,.0f} MB", flush=True)
    target("growth over the last quarter, percent", 100 * (sizes[-1] / sizes[-4] - 1), at_most=2)


if __name__ == "__main__":
    main()
