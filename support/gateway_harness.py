"""A scripted upstream on loopback, and the three ways into the gateway behind one client."""

import json
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import anyio.from_thread
import httpx2
import pytest

from warmfront.gateway import AsyncTransport, Transport
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import upstream_url
from warmfront.logs.reader import read_exchanges
from warmfront.monitor import Monitor
from warmfront.web.runner import serving

MODEL = "claude-sonnet-4-6"
KEY = {"x-api-key": "test-key"}
PATIENCE_S = 60
USAGE = {"input_tokens": 3, "cache_creation_input_tokens": 3000, "output_tokens": 5}
MESSAGE = json.dumps({"type": "message", "model": MODEL, "stop_reason": "end_turn", "usage": USAGE})
FIRST_EVENT = b'event: message_start\ndata: {"type":"message_start","message":%s}\n\n' % (
    MESSAGE.encode()
)
LAST_EVENT = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'


def prose(seed, words=2500):
    return " ".join(f"{seed}{index % 97}" for index in range(words))


def ask(question="Why?", system="rule", **fields):
    messages = [{"role": "user", "content": question}]
    return {"model": MODEL, "max_tokens": 9, "system": prose(system), "messages": messages} | fields


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def ledger(*state_dirs):
    caches = read_exchanges(state_dirs, on_problem=pytest.fail)
    return [row for cache in caches for row in cache]


def chat(turns, system="rule", **fields):
    """An unmarked conversation, up to its user's `turns`th message."""
    roles = ("user", "assistant")
    messages = [
        {"role": roles[n % 2], "content": prose(f"{system}{n}-", 30)} for n in range(2 * turns - 1)
    ]
    return ask(system=system, messages=messages, **fields)


class Visit(BaseHTTPRequestHandler):
    """One request at the upstream: `command`, `target`, `headers` and `body`, and how to answer."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status=200, body=MESSAGE, headers=()):
        body = body.encode() if isinstance(body, str) else body
        self._start(status, [*headers, ("content-length", str(len(body)))])
        if self.command != "HEAD":
            self.wfile.write(body)

    def answer_as(self, provider):
        url = self.server.url + self.target
        answer = provider.answer(self.command, url, dict(self.headers), self.body)
        kind = ("content-type", answer.headers["content-type"])
        self.answer(answer.status, b"".join(answer.chunks), [kind])

    def begin_stream(self, headers=()):
        self._start(200, [("content-type", "text/event-stream"), *headers, *_CHUNKED])

    def write(self, chunk):
        """An empty chunk ends the stream."""
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True
        self.rfile.close()
        self.connection.close()

    def hang(self):
        """Until the other side hangs up."""
        with suppress(OSError):
            self.connection.recv(1)
        self.close_connection = self.abandoned = True

    def _start(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def _serve(self):
        # A handler serves every request of its connection, so each gets a copy.
        visit = object.__new__(Visit)
        visit.__dict__.update(self.__dict__, abandoned=False, body=self._body())
        visit.target = self.requestline.split()[1]
        self.server.visits.append(visit)
        self.server.script(visit)
        self.close_connection = visit.close_connection

    def _body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = _serve  # noqa: N815


_CHUNKED = [("transfer-encoding", "chunked")]


class Upstream(ThreadingHTTPServer):
    """Set `script` to a function of a `Visit`."""

    request_queue_size = 128

    def __init__(self, port=0, handler=Visit):
        super().__init__(("127.0.0.1", port), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.visits, self.script = [], Visit.answer
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Gateway(NamedTuple):
    client: httpx2.Client
    pipeline: Pipeline
    url: str

    def post(self, body, path="/v1/messages", headers=KEY, **options):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        return self.client.post(path, content=content, headers=headers, **options)

    def stream(self, body):
        return self.client.stream("POST", "/v1/messages", json=body, headers=KEY)

    def recorded(self, count):
        """The ledger's diagnoses, once there are this many."""

        def read():
            monitor = self.pipeline.monitor
            monitor.flush()
            rows = ledger(monitor.state_dir)
            return len(rows) >= count and [rows]

        return wait_until(read)[0]


@contextmanager
def open_gateway(kind, upstream, state_dir, *, clock=None, silence_timeout_s=600, **options):
    """`kind` is `proxy`, `sync` or `async`."""
    with ExitStack() as stack:
        url, transport = upstream, None
        if kind == "proxy":
            pipeline = Pipeline(Monitor(state_dir, "proxy"), **options)
            app = proxy_app(upstream_url(url), pipeline, silence_timeout_s=silence_timeout_s)
            url = stack.enter_context(serving(app))
            transport = httpx2.HTTPTransport(verify=False)
        elif kind == "sync":
            transport = Transport(state_dir=state_dir, **options)
            pipeline = transport.pipeline
        else:
            inner = AsyncTransport(state_dir=state_dir, **options)
            portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
            transport, pipeline = _Blocking(portal, inner), inner.pipeline
        if clock:
            pipeline.clock = clock
        client = httpx2.Client(base_url=url, transport=transport, timeout=PATIENCE_S)
        yield Gateway(stack.enter_context(client), pipeline, url)


class _Blocking(httpx2.BaseTransport):
    def __init__(self, portal, inner):
        self._portal, self._inner = portal, inner

    def handle_request(self, request):
        request.read()
        response = self._portal.call(self._inner.handle_async_request, request)
        response.stream = _BlockingStream(self._portal, response.stream)
        return response

    def close(self):
        self._portal.call(self._inner.aclose)


class _BlockingStream(httpx2.SyncByteStream):
    def __init__(self, portal, stream):
        self._portal, self._stream = portal, stream

    def __iter__(self):
        chunks = aiter(self._stream)

        async def take():
            return await anext(chunks, None)

        yield from iter(lambda: self._portal.call(take), None)

    def close(self):
        self._portal.call(self._stream.aclose)


@contextmanager
def proxy_process(upstream, folder, *flags, prelude=""):
    """The real command. Yields the process, with its `url` and its `log` file.

    `prelude` is Python to run in the process first.
    """
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "output.log"
    script = f"{prelude}\nfrom warmfront.cli import main\nraise SystemExit(main())"
    command = [sys.executable, "-c", script, "proxy", upstream, "--port", "0", *flags]
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, "--state-dir", folder / "state"], stdout=output, stderr=output
        )
    try:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Proxying (\S+)", log.read_text())

        process.url, process.log = wait_until(address)[1], log
        assert httpx2.get(f"{process.url}/health", timeout=PATIENCE_S).status_code == 200
        yield process
    finally:
        process.terminate()
        process.wait(PATIENCE_S)


def unmarked(value):
    """The value without markers, and with every lone text block as a string."""
    if isinstance(value, dict):
        markers = ("cache_control", "prompt_cache_breakpoint")
        return {key: unmarked(item) for key, item in value.items() if key not in markers}
    if not isinstance(value, list):
        return value
    items = [unmarked(i) for i in value if not (isinstance(i, dict) and "cachePoint" in i)]
    match items:
        case [{"type": "text" | "input_text", "text": text, **rest}] if not rest:
            return text
    return items
