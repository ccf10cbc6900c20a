"""Six kinds of traffic to a tiny hybrid model, and a count of the tokens that it computes."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from support.server_harness import server
from support.tiny_models import write_tiny_hybrid

ROUTES = ("Messages, marked", "Chat, text parts", "Chat, one string")
# A token's state takes 1 KiB and a recurrent state 58 KiB, so this holds four documents.
_FOUR_DOCUMENTS_BYTES = 9 << 20


class Count(NamedTuple):
    least: int
    computed: int
    idle: int


class Question(NamedTuple):
    document: str
    text: str
    in_system: bool = True


def words(tokens, seed):
    """Digits, which this tokenizer never merges."""
    return "".join(random.Random(seed).choices("0123456789", k=tokens))


def request(route, question):
    document, asked = ({"type": "text", "text": text} for text in question[:2])
    body = {"model": "any", "max_tokens": 1, "temperature": 0}
    if route == ROUTES[0]:
        document["cache_control"] = {"type": "ephemeral"}
    content = [asked] if question.in_system else [document, asked]
    if route == ROUTES[2]:
        content = "\n\n".join(part["text"] for part in content)
    body["messages"] = [{"role": "user", "content": content}]
    if route == ROUTES[0]:
        return "/v1/messages", body | ({"system": [document]} if question.in_system else {})
    if question.in_system:
        body["messages"].insert(0, {"role": "system", "content": question.document})
    return "/v1/chat/completions", body


def shared_tokens(first, second):
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


class Meter:
    """Counts what reaches the engine, and the prompts that were submitted."""

    def __init__(self, folder, model, engine, route):
        self._server = lambda **more: server(folder, model, engine=engine, **more)
        self._route = route
        self._prompts = []
        self.count = Count(0, 0, 0)

    @contextmanager
    def serving(self, **settings):
        with self._server(working_memory_bytes=256 << 20, **settings) as self._running:
            service = self._running.service
            run, scheduler = service.engine.run, service.worker.scheduler
            submit = scheduler.submit

            def counted(feeds):
                tokens = sum(len(feed.tokens) for feed in feeds if not feed.decoding)
                self._add(computed=tokens) if scheduler.busy else self._add(idle=tokens)
                return run(feeds)

            def noted(job):
                ids = job.tokens.ids.tolist()
                shared = (shared_tokens(ids, each) for each in self._prompts)
                self._add(least=max(len(ids) - max(shared, default=0), 1))
                self._prompts.append(ids)
                submit(job)

            service.engine.run, scheduler.submit = counted, noted
            yield

    def ask(self, questions, *, at_once=False):
        def send(question):
            path, body = request(self._route, question)
            client.post(path, json=body).raise_for_status()

        with self._running.http() as client, ThreadPoolExecutor(8 if at_once else 1) as threads:
            list(threads.map(send, questions))

    def restart_count(self):
        self.count = Count(0, 0, 0)

    def _add(self, **tokens):
        self.count = self.count._replace(
            **{name: getattr(self.count, name) + more for name, more in tokens.items()}
        )


def questions(count, document_tokens=3000, tokens=20, seed=0, **fields):
    document = words(document_tokens, f"document {seed}")
    return [
        Question(document, f"{chr(65 + at)}{words(tokens - 1, at)}", **fields)
        for at in range(count)
    ]


def system_prompt(meter):
    """Questions on a document in the system prompt"""
    with meter.serving():
        meter.ask(questions(8))


def one_message(meter):
    """Document and 600-token question in one message"""
    with meter.serving():
        meter.ask(questions(8, tokens=600, in_system=False))


def cold_burst(meter):
    """A cold burst"""
    with meter.serving():
        meter.ask(questions(8), at_once=True)


def warm_burst(meter):
    """A warm burst"""
    first, *rest = questions(9)
    with meter.serving():
        meter.ask([first])
        meter.restart_count()
        meter.ask(rest, at_once=True)


def little_memory(meter):
    """12 documents with memory for 4"""
    rounds = zip(*(questions(3, 2000, seed=seed) for seed in range(12)), strict=True)
    with meter.serving(cache_memory_bytes=_FOUR_DOCUMENTS_BYTES, cache_disk_bytes=10**9):
        meter.ask([question for each in rounds for question in each])


def restart(meter):
    """After a restart"""
    for question in questions(2, 2000):
        with meter.serving(cache_disk_bytes=10**9):
            meter.restart_count()
            meter.ask([question])


TRAFFIC = (system_prompt, one_message, cold_burst, warm_burst, little_memory, restart)


def measure(traffic, route, engine):
    with tempfile.TemporaryDirectory() as folder:
        meter = Meter(
            Path(folder, "state"), write_tiny_hybrid(Path(folder, "model")), engine, route
        )
        traffic(meter)
    return meter.count
