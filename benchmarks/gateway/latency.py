"""What the proxy adds to a 200 KB streamed request, and what 500 streams at once cost it.

python -m benchmarks.gateway.latency [--quick] [--litellm PATH | --soak N]

PATH is the `litellm` command of a virtual environment that has `litellm[proxy]`.
`--soak` measures memory instead, over N different conversations.
"""

import argparse
import asyncio
import http.client
import json
import random
import re
import resource
import string
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import count, islice
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import psutil

from benchmarks.gateway import servers
from benchmarks.gateway.servers import EVENTS, KEY, MODEL, Server

BODY_BYTES = 200_000
ROUNDS = 5
REQUESTS = 120
PEER_REQUESTS = 15
SUSTAINED = 1000
STREAMS = 500
LARGE_BYTES = 4_000_000
LARGE_EVERY_S = 0.5
CREDENTIALS = 5000
HEADERS = {"content-type": "application/json", "anthropic-version": "2023-06-01", "x-api-key": KEY}

_random = random.Random(1)
_WORDS = [
    "".join(_random.choices(string.ascii_lowercase, k=_random.randint(2, 9))) for _ in range(2000)
]
_serial = count()


def text(size_bytes: int) -> str:
    words = _random.choices(_WORDS, k=size_bytes * 2 // 13)
    return "\n".join(" ".join(words[at : at + 12]) for at in range(0, len(words), 12))


def tool_turn() -> list[dict[str, Any]]:
    name = f"toolu_{next(_serial)}"
    call = {"type": "tool_use", "id": name, "name": "tool_1", "input": {"path": text(40)}}
    result = {"type": "tool_result", "tool_use_id": name, "content": text(2400)}
    return [
        {"role": "assistant", "content": [{"type": "text", "text": text(300)}, call]},
        {"role": "user", "content": [result]},
    ]


def agent_turns(*, grow: bool = True) -> Iterator[bytes]:
    """Conversations that share 20 tools, and each grow a turn at a time from 190 KB to 210 KB."""
    fields = {f"field_{n}": {"type": "string", "description": text(80)} for n in range(4)}
    schema = {"type": "object", "properties": fields}
    tools = [
        {"name": f"tool_{n}", "description": text(500), "input_schema": schema} for n in range(20)
    ]
    head = {"model": MODEL, "max_tokens": 99, "stream": True, "tools": tools, "system": text(12000)}
    while True:
        messages = [{"role": "user", "content": text(400)}]
        size_bytes = len(json.dumps(head))
        while size_bytes < 1.05 * BODY_BYTES:
            messages += (turn := tool_turn())
            size_bytes += len(json.dumps(turn))
            if size_bytes > 0.95 * BODY_BYTES:
                yield json.dumps({**head, "messages": messages}).encode()
                if not grow:
                    break


def document_questions() -> Iterator[bytes]:
    """One long string, which is the quickest shape for `json` and so the hardest ratio."""
    head = {"model": MODEL, "max_tokens": 99, "stream": True, "system": text(BODY_BYTES)}
    while True:
        yield json.dumps({**head, "messages": [{"role": "user", "content": text(100)}]}).encode()


def times_ms(work: Callable[[bytes], object], bodies: list[bytes], gap_s: float = 0) -> list[float]:
    taken = []
    for body in bodies:
        start = time.perf_counter()
        work(body)
        taken.append((time.perf_counter() - start) * 1000)
        if gap_s:
            time.sleep(gap_s)
    return taken


def call_times_ms(server: Server, bodies: list[bytes], gap_s: float = 0) -> list[float]:
    """One after another on one connection, each to its last byte."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:

        def call(body: bytes) -> None:
            connection.request("POST", "/v1/messages", body, HEADERS)
            answer = connection.getresponse().read()
            if b"message_stop" not in answer:
                raise SystemExit(f"a request failed: {answer[:500]!r}")

        return times_ms(call, bodies, gap_s)


def latency(
    name: str, traffic: Iterator[bytes], targets: dict[str, Server], rounds: int, requests: int
) -> None:
    """The first round warms up, and is not counted."""
    taken: dict[str, list[float]] = {target: [] for target in ("json", *targets)}
    for round_number in range(rounds + 1):
        bodies = list(islice(traffic, requests if round_number else REQUESTS))
        taken["json"] += times_ms(lambda body: json.dumps(json.loads(body)), bodies)
        recorded = metric(targets["warmfront"], "requests") + len(bodies)
        for target, server in targets.items():
            share = PEER_REQUESTS if target == "LiteLLM" else requests
            taken[target] += call_times_ms(server, bodies[:share])
            # So that one server's background work never falls into another's turn.
            while target == "warmfront" and metric(server, "requests") < recorded:
                time.sleep(0.1)
            time.sleep(0.1)
        if round_number == 0:
            taken = {target: [] for target in taken}
    json_ms, direct = median(taken.pop("json")), taken.pop("direct")
    print(f"\n{name}: json.loads + json.dumps {json_ms:.2f} ms, direct {median(direct):.2f} ms")
    added = {target: median(values) - median(direct) for target, values in taken.items()}
    for target, values in taken.items():
        print(
            f"  {target:10} adds {added[target]:6.2f} ms at the median "
            f"({added[target] / json_ms:.1f}x json), {mean(values) - mean(direct):.2f} ms on "
            f"average, {quantiles(values, n=100)[-1] - median(direct):.1f} ms at p99"
        )
    if "LiteLLM" in added:
        print(f"  warmfront adds {added['warmfront'] / added['LiteLLM']:.3f} of what LiteLLM adds")


def send_large(port: int) -> None:
    """Another 4 MB conversation twice a second, until this process is ended."""
    turns = [message for _ in range(LARGE_BYTES // 3000) for message in tool_turn()]
    body = json.dumps({"model": MODEL, "max_tokens": 9, "stream": True, "messages": turns})
    for n in count():
        call_times_ms(Server(port, 0), [body.replace("toolu_", f"toolu_{n}_").encode()])
        print(flush=True)
        time.sleep(LARGE_EVERY_S)


def beside_large(upstream: Server, proxy: Server, requests: int) -> None:
    """A small request every 5 ms stands for the chunks of other streams."""
    small = {"model": MODEL, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    taken = []
    for server in (upstream, proxy):
        script = f"from benchmarks.gateway.latency import send_large; send_large({server.port})"
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as sender:
            sender.stdout.readline()
            taken.append(call_times_ms(server, [json.dumps(small).encode()] * requests, 0.005))
            sender.kill()
    added = [ms - median(taken[0]) for ms in taken[1]]
    print(
        f"\nSmall requests beside 4 MB ones: warmfront adds {median(added):.2f} ms at the median, "
        f"{quantiles(added, n=100)[-1]:.1f} ms at p99 and {max(added):.0f} ms at most"
    )


async def streams(proxy: Server) -> None:
    """Different conversations that start cold, so that all but one are held, and then all open."""
    bodies = list(islice(agent_turns(grow=False), STREAMS))
    headers, url = HEADERS | {"x-together": str(STREAMS)}, f"http://127.0.0.1:{proxy.port}"
    process, peak_bytes = psutil.Process(proxy.pid), 0
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:

        async def whole(body: bytes) -> bool:
            async with session.post("/v1/messages", data=body, headers=headers) as response:
                return await response.read() == b"".join(EVENTS)

        calls = asyncio.gather(*map(whole, bodies), return_exceptions=True)
        recorded, deadline = 0.0, time.monotonic() + 60
        while recorded < STREAMS and time.monotonic() < deadline:
            peak_bytes = max(peak_bytes, memory_bytes(process))
            await asyncio.sleep(0.02)
            if calls.done():
                recorded = metric(proxy, "requests")
        calls.cancel()
        print(
            f"\n{STREAMS} streams of 200 KB at once: {(await calls).count(True)} whole, "
            f"peak memory {peak_bytes / 1e6:.0f} MB"
        )
    print_recording(proxy)


def soak(proxy: Server, conversations: int) -> None:
    """They share only tools and a system prompt. Half have one key, and the rest have many."""
    process, peak_bytes = psutil.Process(proxy.pid), 0
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as connection:
        for n, body in enumerate(islice(agent_turns(grow=False), conversations), 1):
            key = {"x-api-key": f"{KEY}-{n // 2 % CREDENTIALS}" if n % 2 else KEY}
            connection.request("POST", "/v1/messages", body, HEADERS | key)
            connection.getresponse().read()
            if n % 10 == 0:
                peak_bytes = max(peak_bytes, memory_bytes(process))
            if n % max(1, conversations // 10) == 0:
                print(f"{n:,} conversations: peak memory {peak_bytes / 1e6:.0f} MB", flush=True)
    print_recording(proxy)


def memory_bytes(process: psutil.Process) -> int:
    """With the process that diagnoses."""
    return sum(each.memory_info().rss for each in (process, *process.children()))


def metric(proxy: Server, name: str) -> float:
    with closing(http.client.HTTPConnection("127.0.0.1", proxy.port)) as connection:
        connection.request("GET", "/metrics")
        page = connection.getresponse().read().decode()
    return sum(map(float, re.findall(rf"^warmfront_{name}\w*_total\S* (\S+)$", page, re.MULTILINE)))


def print_recording(proxy: Server) -> None:
    print(
        f"  {metric(proxy, 'requests'):.0f} exchanges recorded, "
        f"{metric(proxy, 'undiagnosed'):.0f} of them with their bill alone"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", metavar="PATH")
    parser.add_argument("--soak", type=int, metavar="N")
    parser.add_argument("--quick", action="store_true", help="one round, and no 500 streams")
    arguments = parser.parse_args()
    rounds, sustained = (1, SUSTAINED // 2) if arguments.quick else (ROUNDS, SUSTAINED)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * STREAMS, hard_limit), hard_limit))
    with TemporaryDirectory() as place, servers.upstream(folder := Path(place)) as upstream:
        if arguments.soak:
            flags = ("--keep-warm", "1", "--stabilize")
            with servers.warmfront(folder / "soak", upstream.port, *flags) as proxy:
                soak(proxy, arguments.soak)
            return
        with ExitStack() as stack:
            proxy = stack.enter_context(servers.warmfront(folder / "latency", upstream.port))
            targets = {"direct": upstream, "warmfront": proxy}
            if arguments.litellm:
                peer = servers.litellm(folder, upstream.port, arguments.litellm)
                targets["LiteLLM"] = stack.enter_context(peer)
            latency("Agent conversations", agent_turns(), targets, rounds, REQUESTS)
            latency("Questions on one document", document_questions(), targets, rounds, REQUESTS)
            # Diagnosis gets no lull here, so it runs beside the requests.
            name = f"{sustained:,} agent requests without a pause"
            latency(name, agent_turns(), targets, 1, sustained)
            print_recording(proxy)
            beside_large(upstream, proxy, sustained)
        if arguments.quick:
            return
        with servers.warmfront(folder / "streams", upstream.port) as proxy:
            asyncio.run(streams(proxy))


if __name__ == "__main__":
    main()
