"""The one client that drives every contender of the race, and holds the clock."""

import http.client
import json
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from gguf import LlamaFileType

from benchmarks.serve.prompts import MODEL
from support.gguf_copy import gguf_copy
from warmfront.models.folder import read_config
from warmfront.models.loading import load_model
from warmfront.models.user_cache import build_once

_TIMEOUT_S = 600
_GO_ON = "\n\nAlso,"


FILE_TYPES = ("Q4_K_M", "Q4_0", "Q8_0")


@cache
def gguf_of(model: str, file_type: str | None) -> Path:
    """By default in f16, which both peers read, and which holds nearly all bf16 values exactly."""
    source = gguf_copy(load_model(model), LlamaFileType.MOSTLY_F16)

    def quantise(folder: Path) -> None:
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
        if llama_cpp.llama_model_quantize(bytes(source), bytes(folder / source.name), settings):
            raise RuntimeError(f"llama.cpp cannot write {file_type}")

    if file_type is None:
        return source
    return build_once(f"benchmarks/{source.parent.name}-{file_type}", quantise) / source.name


class Setup(NamedTuple):
    """What all contenders of a race run. The model must have the ChatML format."""

    model: str = MODEL
    precision: str | None = None
    engine: str | None = None
    llama_server: str | None = None
    """A build's executable. None takes the wheel's."""
    file_type: str | None = None
    """One of `FILE_TYPES`, for a quantised file that all then read."""

    @property
    def weights(self) -> Path:
        return gguf_of(self.model, self.file_type)

    @property
    def serve_command(self) -> list[object]:
        model = self.weights if self.file_type else self.model
        words: list[object] = [sys.executable, "-m", "warmfront", "serve", model]
        for flag, value in (("--precision", self.precision), ("--engine", self.engine)):
            words += [flag, value] if value else []
        return words

    @property
    def token_bytes(self) -> int:
        config = read_config(load_model(self.model).path)
        return 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


class Needs(NamedTuple):
    """What an operator would know of a job, and set a server's flags by."""

    context_tokens: int = 8192
    at_once: int = 1
    copies: bool = False
    held_chats: int | None = None
    """All keys and values in memory must fit in the room of so many full contexts."""

    @property
    def memory_tokens(self) -> int | None:
        return self.held_chats and self.held_chats * self.context_tokens


@dataclass(eq=False)
class Chat:
    system: str
    marked: bool = True
    grows: bool = True
    messages: list[tuple[str, str]] = field(default_factory=list)
    """Roles and texts. In a request, the last is the opening of the reply."""

    def text(self) -> str:
        """The prompt in SmolLM2's chat format."""
        turns = [("system", self.system), *self.messages]
        return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in turns)


class Completion(NamedTuple):
    text: str
    prompt_tokens: int
    output_tokens: int


class Contender(ABC):
    """A server in a process of its own, on loopback."""

    def __init__(self, needs: Needs, folder: Path, setup: Setup) -> None:
        self.needs, self.folder, self.setup = needs, folder, setup
        self.port = 0
        self.process: psutil.Popen | None = None

    @abstractmethod
    def command(self) -> list[object]:
        """The program and its arguments."""

    @abstractmethod
    def complete(self, chat: Chat, max_tokens: int) -> Completion: ...

    def share(self, chats: Sequence[Chat]) -> None:  # noqa: B027
        """Whatever a client can do for chats that begin alike and are about to be sent at once."""

    def save(self) -> None:  # noqa: B027
        """Whatever a client can do before a restart."""

    def start(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        log = self.folder / "log"
        with log.open("ab") as output:
            words = list(map(str, self.command()))
            self.process = psutil.Popen(words, stdout=output, stderr=subprocess.STDOUT)
        deadline_s = time.monotonic() + _TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            with suppress(OSError, RuntimeError):
                self.call("/health")
                return
            time.sleep(0.05)
        raise RuntimeError(f"it did not start:\n{log.read_text(errors='replace')[-2000:]}")

    def stop(self) -> None:
        if self.process and self.process.poll() is None:
            self.process.terminate()
            try:
                self.process.wait(30)
            except psutil.TimeoutExpired:
                self.process.kill()
                raise

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"content-type": "application/json", "x-api-key": "race"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, _TIMEOUT_S)) as connection:
            raw = body and json.dumps(body).encode()
            connection.request("POST" if body else "GET", path, raw, headers)
            response = connection.getresponse()
            answer = response.read()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {answer[:500]!r}")
        return body and json.loads(answer)


class Client:
    """Its clock runs from the first request to the last token, but for pauses and start-ups."""

    def __init__(self, contender: Contender) -> None:
        self.completions: list[Completion] = []
        self.replies: list[str] = []
        self.start_up_s = self._paused_s = self._cpu_s = 0.0
        self._contender = contender
        self._start()
        self._began_s, self.start_up_s = time.perf_counter(), 0.0

    def seconds(self) -> float:
        return time.perf_counter() - self._began_s - self._paused_s - self.start_up_s

    def cpu_seconds(self) -> float:
        return self._cpu_s + sum(self._contender.process.cpu_times()[:2])

    def turn(self, chat: Chat, question: str, opening: str, tokens: int) -> str:
        chat.messages += [("user", question), ("assistant", opening)]
        self.replies.append(self._finish(chat, tokens))
        return self.replies[-1]

    def at_once(self, document: str, questions: Sequence[str], opening: str, tokens: int) -> None:
        base = Chat(document, grows=False)
        chats = [replace(base, messages=[("user", q), ("assistant", opening)]) for q in questions]
        self._contender.share(chats)
        with ThreadPoolExecutor(len(chats)) as pool:
            self.replies += pool.map(lambda chat: self._finish(chat, tokens), chats)

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)
        self._paused_s += seconds

    def restart(self) -> None:
        """Saving and stopping are on the clock, since that is where state is written."""
        self._contender.save()
        self._cpu_s = self.cpu_seconds()
        self._contender.stop()
        self._start()

    def _start(self) -> None:
        began_s = time.perf_counter()
        self._contender.start()
        # Kernels are set up on first use, and this shares no prefix with any job.
        greeting = [("user", "Count to twenty."), ("assistant", "1, 2, 3,")]
        self._contender.complete(Chat("Hello.", marked=False, grows=False, messages=greeting), 8)
        self._cpu_s -= sum(self._contender.process.cpu_times()[:2])
        self.start_up_s += time.perf_counter() - began_s

    def _finish(self, chat: Chat, tokens: int) -> str:
        """Exactly so many tokens. A reply that ends sooner is made to go on."""
        opening, reply = chat.messages[-1][1], ""
        while tokens:
            completion = self._contender.complete(chat, tokens)
            if not 0 < completion.output_tokens <= tokens:
                raise RuntimeError(f"asked for {tokens} tokens, got {completion.output_tokens}")
            self.completions.append(completion)
            tokens -= completion.output_tokens
            reply += completion.text + (_GO_ON if tokens else "")
            chat.messages[-1] = ("assistant", opening + reply)
        return reply
