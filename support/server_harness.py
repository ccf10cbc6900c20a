"""Real servers for tests: in this process, where their insides can be seen, or as commands."""

import re
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import anthropic
import httpx2
import numpy as np
import openai

from warmfront.chat.vocabulary import Vocabulary
from warmfront.engine.choice import Choice
from warmfront.engine.sampling import choose
from warmfront.models.loading import load_model
from warmfront.monitor import Monitor
from warmfront.server.http.app import create_app
from warmfront.server.service import Service, Settings, open_service
from warmfront.web.runner import serving

TEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Clock:
    """Real time, plus whatever a test has skipped."""

    def __init__(self):
        self.skipped_s = 0

    def __call__(self):
        return time.time() + self.skipped_s

    def advance(self, seconds):
        self.skipped_s += seconds


@dataclass
class Clients:
    url: str

    def anthropic(self, key="dummy"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, max_retries=0)

    def openai(self, key="dummy"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def http(self, key="dummy"):
        headers = {"x-api-key": key}
        return httpx2.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)


@dataclass
class Server(Clients):
    service: Service
    monitor: Monitor
    clock: Clock

    def on_worker(self, look):
        """Evaluate something between two forward passes."""
        result = Future()
        self.service.worker.call(lambda: result.set_result(look()))
        return result.result(120)

    @contextmanager
    def saying(self, *texts):
        """Have the model want to write these replies in turn. All but its logits stays real."""
        vocabulary = Vocabulary(load_model(self.service.settings.model))
        chat, texts = self.service.planner.chat, list(texts)
        real_reply = chat.reply

        def reply(*arguments):
            real, text = real_reply(*arguments), texts.pop(0)
            wanted = iter(vocabulary.encode(vocabulary.parse(text)))

            def take(_, *, last):
                logits = np.zeros(vocabulary.size, np.float32)
                logits[next(wanted, min(vocabulary.stop_ids))] = 100
                return real.take(choose(logits, real.choice()).token, last=last)

            return mock.Mock(forced=list, choice=Choice, take=take)

        with mock.patch.object(chat, "reply", reply):
            yield

    def used_pages(self):
        """Those that remain when the spares have gone."""
        engine = self.service.engine
        self.on_worker(self.service.store.spares.clear)
        return self.on_worker(lambda: engine.total_pages - engine.free_pages)


@dataclass
class Process(Clients):
    process: subprocess.Popen
    log: Path


@contextmanager
def server(state_dir, model=TEST_MODEL, **settings):
    """`settings` are fields of `Settings`."""
    clock = Clock()
    settings = Settings(state_dir=Path(state_dir), model=str(model), clock=clock, **settings)
    with (
        closing(Monitor(state_dir, "serve")) as monitor,
        open_service(settings) as service,
        serving(create_app(service, monitor)) as url,
    ):
        yield Server(url, service, monitor, clock)


@contextmanager
def command(state_dir, *flags, model=TEST_MODEL, **popen):
    """`warmfront serve` on a free port. Its output goes to a file beside the state folder."""
    log = Path(f"{state_dir}.log")
    words = ["serve", model, "--port", 0, "--state-dir", state_dir, *flags]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "warmfront", *map(str, words)],
            stdout=output,
            stderr=output,
            **popen,
        )
    try:
        pattern = re.compile(r"Serving .* on (http://\S+)")
        wait_until(lambda: process.poll() is not None or pattern.search(log.read_text()), 280)
        assert process.poll() is None, log.read_text()
        yield Process(pattern.search(log.read_text())[1], process, log)
    finally:
        process.terminate()
        process.wait(60)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
