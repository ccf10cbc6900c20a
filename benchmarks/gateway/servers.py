"""The processes that `benchmarks.gateway.latency` starts. Run as a module, this is the upstream."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

from warmfront.web.runner import bind, serve

MODEL = "claude-sonnet-4-6"
KEY = "sk-benchmark-0123456789abcdef"
DELTAS = 20
START_TIMEOUT_S = 120
LITELLM_OFFLINE = {
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "LITELLM_TELEMETRY_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
}


def _event(kind: str, **fields: object) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


_USAGE = {"input_tokens": 3, "cache_read_input_tokens": 48_000, "cache_creation_input_tokens": 900}
_MESSAGE = {"id": "msg_1", "type": "message", "role": "assistant", "model": MODEL, "content": []}
EVENTS = [
    _event("message_start", message={**_MESSAGE, "usage": {**_USAGE, "output_tokens": 1}}),
    _event("content_block_start", index=0, content_block={"type": "text", "text": ""}),
    *[_event("content_block_delta", index=0, delta={"type": "text_delta", "text": "word "})]
    * DELTAS,
    _event("content_block_stop", index=0),
    _event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": DELTAS}),
    _event("message_stop"),
]


class Upstream:
    """Streams a fixed reply at once. With `x-together: N`, no stream goes on until N are open."""

    def __init__(self) -> None:
        self._barrier: asyncio.Barrier | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        while (await receive()).get("more_body"):
            pass
        together = int(dict(scope["headers"]).get(b"x-together", 0))
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for event in EVENTS:
            await send({"type": "http.response.body", "body": event, "more_body": True})
            if together and event is EVENTS[0]:
                self._barrier = self._barrier or asyncio.Barrier(together)
                await self._barrier.wait()
            elif together:
                await asyncio.sleep(0.05)
        await send({"type": "http.response.body"})


class Server(NamedTuple):
    port: int
    pid: int


def upstream(folder: Path) -> AbstractContextManager[Server]:
    return _running([sys.executable, "-m", "benchmarks.gateway.servers"], folder / "upstream", "/")


def warmfront(folder: Path, upstream_port: int, *flags: str) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "warmfront", "proxy", f"http://127.0.0.1:{upstream_port}"]
    return _running([*command, *flags, "--state-dir", str(folder), "--port"], folder, "/health")


def litellm(folder: Path, upstream_port: int, executable: str) -> AbstractContextManager[Server]:
    route = {
        "model": f"anthropic/{MODEL}",
        "api_base": f"http://127.0.0.1:{upstream_port}",
        "api_key": KEY,
    }
    config = {
        "model_list": [{"model_name": MODEL, "litellm_params": route}],
        "general_settings": {"master_key": KEY},
    }
    (path := folder / "litellm.yaml").write_text(json.dumps(config))
    command = [executable, "--config", str(path), "--host", "127.0.0.1", "--port"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "LITELLM_RUST": "0"}
    return _running(
        command, folder / "litellm", "/health/liveliness", environment | LITELLM_OFFLINE
    )


@contextmanager
def _running(
    command: Sequence[str], name: Path, health: str, environment: dict[str, str] | None = None
) -> Iterator[Server]:
    """Start a command whose last argument is its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log = name.with_suffix(".log")
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, str(port)], stdout=output, stderr=output, env=environment
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not _answers(f"http://127.0.0.1:{port}{health}"):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.1)
        yield Server(port, process.pid)
    finally:
        process.kill()
        process.wait()


def _answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(url, timeout=5):
        return True
    return False


if __name__ == "__main__":
    serve(Upstream(), bind("127.0.0.1", int(sys.argv[1])))
