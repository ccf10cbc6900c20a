"""Unmarked traffic, sent direct or through a real transport to the reference provider."""

import json
import random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx2

from support.reference_provider import Provider
from warmfront.gateway import Transport

MODEL = "claude-sonnet-4-6"
RESTART = "restart"


class Sent(NamedTuple):
    wait_s: float
    """Since the request before it."""
    body: dict
    key: str = "key"
    path: str = "/v1/messages"


def words(seed, tokens):
    return random.Random(str(seed)).randbytes(2 * tokens).hex()


def request(*turns, **fields):
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    return {"model": MODEL, "max_tokens": 9, "messages": messages, **fields}


def media(name, tokens, kind="document", size_bytes=0):
    """By id, or with this many bytes of data."""
    label = f"file_{name}_{tokens}_tokens"
    inline = {"type": "base64", "media_type": "application/pdf", "data": label + "A" * size_bytes}
    return {"type": kind, "source": inline if size_bytes else {"type": "file", "file_id": label}}


def about(block, question):
    return request([block, {"type": "text", "text": question}])


def conversation(name, turns, first=3000, growth=500, **fields):
    said = [words(name, first)]
    for turn in range(turns):
        yield request(*said, **fields)
        said += [words((name, turn), 50), words((turn, name), growth)]


def tool_result_then_the_end(size):
    for name in range(3 * size):
        question = words(name, 200)
        call = [{"type": "tool_use", "id": "t", "name": "search", "input": {}}]
        result = [{"type": "tool_result", "tool_use_id": "t", "content": words(-name - 1, 25_000)}]
        yield Sent(10, request(question))
        yield Sent(2, request(question, call, result))


def many_keys(size):
    return (Sent(5, request(words(n, 3000)), f"key-{n // 5}") for n in range(2 * size))


def restarts(size):
    for n in range(2 * size):
        yield from [RESTART] * (n > 0 == n % 10)
        yield Sent(5, request(words(n, 3000)))


def rotating_token(size):
    return (Sent(300, request(words(n, 3000)), f"token-{n // 12}") for n in range(2 * size))


def six_minute_pauses(size):
    for name in range(size // 4):
        yield from (Sent(360, body, f"key-{name % 5}") for body in conversation(name, 8))


def exactly_twice_with_pauses(size):
    for name in range(size // 4):
        for turn, body in enumerate(conversation(name, 8, growth=8000)):
            yield Sent(10 if turn % 2 else 360, body)


def conversations(size, gap_s=20, turns=10, **shape):
    for name in range(max(1, size // 10)):
        yield from (Sent(gap_s, body) for body in conversation(name, turns, **shape))


def side_by_side(size):
    for bodies in zip(*(conversation(name, 8) for name in range(size // 2)), strict=True):
        yield from (Sent(1, body, f"key-{name}") for name, body in enumerate(bodies))


def questions(size, tokens=20_000):
    manual = words("manual", tokens)
    return (Sent(20, request(words(n, 100), system=manual)) for n in range(size))


def questions_on_a_file(size, tokens, size_bytes=0):
    file = media("report", tokens, size_bytes=size_bytes)
    return (Sent(20, about(file, f"{n}?")) for n in range(size))


def mixed(size):
    for pair in zip(conversations(size), many_keys(size), strict=False):
        yield from pair


UNREPEATED = {
    "A question, a 25,000-token tool result, the end": tool_result_then_the_end,
    "Many keys, each with 5 unrelated prompts": many_keys,
    "Unrelated prompts, a restart after every 10": restarts,
    "Unrelated prompts, a token that rotates hourly": rotating_token,
    "Unrelated PDFs by id, 60,000 tokens each": lambda size: (
        Sent(5, about(media(n, 60_000), "Sum it up.")) for n in range(size)
    ),
    "Conversations with 6-minute pauses": six_minute_pauses,
}
REPEATING = {
    "Conversations of 10 turns": conversations,
    "The same, from 40,000 tokens": lambda size: conversations(size, first=40_000),
    "Conversations side by side, a key each": side_by_side,
    "Pairs of turns between 6-minute pauses": exactly_twice_with_pauses,
    "Questions on 20,000 tokens": questions,
    "Questions on 150,000 tokens": lambda size: questions(size, 150_000),
    "Questions on a PDF by id, 60,000 tokens": lambda size: questions_on_a_file(size, 60_000),
    "Questions on a 5 MB scan, 20,000 tokens": lambda size: questions_on_a_file(
        size, 20_000, 5_000_000
    ),
    "Conversations among unrelated prompts": mixed,
}


def direct(traffic, provider=None, **fields):
    provider = provider or Provider()
    for sent in traffic:
        if sent is not RESTART:
            provider.now_s += sent.wait_s
            provider.answer(sent.path, sent.key, json.dumps(sent.body | fields))
    return provider


class Gateway(httpx2.BaseTransport):
    """A transport in front of the reference, on the reference's clock."""

    drops_usage = False

    def __init__(self, state_dir, provider=None, **options):
        self.provider, self._options = provider or Provider(), {"state_dir": state_dir, **options}
        self._start()

    def handle_request(self, request):
        body = self.provider.answer(request.url.path, request.headers["x-api-key"], request.read())
        if self.drops_usage:
            del body["usage"]
        return httpx2.Response(200, stream=httpx2.ByteStream(json.dumps(body).encode()))

    def send(self, sent):
        if sent is RESTART:
            self.stop()
            self._start()
            return
        self._wait(sent.wait_s)
        self._client.post(sent.path, json=sent.body, headers={"x-api-key": sent.key})

    def stop(self):
        self._client.close()

    def _start(self):
        transport = Transport(self, **self._options)
        self.pipeline = transport.pipeline
        self.pipeline.clock = lambda: self.provider.now_s
        self._client = httpx2.Client(transport=transport, base_url="http://127.0.0.1")

    def _wait(self, seconds):
        provider, until_s = self.provider, self.provider.now_s + seconds
        while (due_s := self.pipeline.policy.next_ping_s) is not None and due_s <= until_s:
            provider.now_s = max(provider.now_s, due_s)
            self.pipeline.pinger.send_due()
        provider.now_s = until_s


def through_gateway(traffic, provider=None, **options):
    with TemporaryDirectory() as state_dir:
        gateway = Gateway(state_dir, provider, **options)
        for sent in traffic:
            gateway.send(sent)
        gateway.stop()
    return gateway.provider
