"""Builders of requests, and a log whose bills come from the naive cache. A word is a token."""

import copy
import random

from tests.diagnosis.wires import WIRES
from warmfront.diagnosis.analyser import Analyser
from warmfront.logs.formats.native import exchange_from_record

MODEL = "claude-sonnet-4-6"
START_S = 1_796_000_000.0
MARKER = {"type": "ephemeral"}
HOUR_MARKER = {"type": "ephemeral", "ttl": "1h"}
WRITE_LOSS_USD = (3.75 - 0.30) / 1e6
_WORDS = [a + b + c for a in "bcdfgh" for b in "aeiou" for c in "lmnrst"]


def words(count, seed):
    return " ".join(random.Random(str(seed)).choices(_WORDS, k=count))


def text(content, marker=None):
    return {"type": "text", "text": content, **({"cache_control": marker} if marker else {})}


def user(*blocks):
    return {"role": "user", "content": [text(b) if isinstance(b, str) else b for b in blocks]}


def assistant(*blocks):
    return {**user(*blocks), "role": "assistant"}


def call(name):
    return {"type": "tool_use", "id": f"toolu_{name}", "name": "tool_0", "input": {"q": name}}


def result(name, content):
    return {"type": "tool_result", "tool_use_id": f"toolu_{name}", "content": content}


def tools(count, seed="tools", size=60):
    schema = {"type": "object", "properties": {"q": {"type": "string"}, "n": {"type": "integer"}}}
    return [
        {
            "name": f"tool_{n}",
            "description": words(size, (seed, n)),
            "input_schema": copy.deepcopy(schema),
        }
        for n in range(count)
    ]


def request(system, *messages, **fields):
    """`system` is a list of blocks, or a text that gets a marker."""
    blocks = [text(system, MARKER)] if isinstance(system, str) else system
    return {"model": MODEL, "system": blocks, "messages": list(messages), **fields}


class Chat:
    """A conversation with a marker on its system prompt and on its newest block."""

    def __init__(self, name, system=None, marker=MARKER, **fields):
        self.name, self.marker, self.turns = name, marker, 0
        self.system = [text(system or words(2000, "system"))]
        self.fields = {"model": MODEL, "tools": tools(3), **fields}
        self.messages = [user(words(100, name))]

    def talk(self, reply_tokens=80, question_tokens=120):
        self.turns += 1
        seed = (self.name, self.turns)
        self.messages += [
            assistant(words(reply_tokens, (seed, "reply"))),
            user(words(question_tokens, seed)),
        ]
        return self

    def use_tools(self, count=1, result_tokens=280):
        self.turns += 1
        names = [f"{self.name}_{self.turns}_{n}" for n in range(count)]
        self.messages += [
            assistant(*map(call, names)),
            user(*(result(name, words(result_tokens, name)) for name in names)),
        ]
        return self

    def fork(self, name, messages=None):
        other = copy.deepcopy(self)
        other.name, other.messages = name, other.messages[:messages]
        return other

    def body(self):
        body = copy.deepcopy({**self.fields, "system": self.system, "messages": self.messages})
        body["system"][-1]["cache_control"] = self.marker
        body["messages"][-1]["content"][-1]["cache_control"] = self.marker
        return body


class Log:
    """Sends Messages bodies to a modelled provider, and diagnoses the lines that it would log."""

    def __init__(self, wire="anthropic", *, timed=True, billed=True, bodies=True, **options):
        self.timed, self.billed, self.bodies, self.now_s = timed, billed, bodies, START_S
        self.wire = WIRES[wire]()
        self.analyser = Analyser(**options)
        self.records, self.diagnoses = [], []

    def send(self, body, after_s=10.0, *, cold=False, **fields):
        """Diagnose a body or a chat. With `cold`, the provider has lost its cache."""
        body = body.body() if isinstance(body, Chat) else body
        self.now_s += after_s
        if cold:
            self.wire.cache.entries.clear()
        record, visible_s = self.wire.record(body), self.now_s + 2
        if fields.get("status", 200) == 200:
            response = self.wire.answer(body, self.now_s, visible_s)
            record["response"] = response if self.billed else None
        if self.timed:
            record |= {"time": self.now_s, "first_token_time": visible_s}
        if not self.bodies:
            del record["request"]
        return self.add(record | fields)

    def add(self, record):
        self.records.append(record)
        exchange = exchange_from_record(record)
        exchange.file, exchange.line = "log", len(self.records)
        self.diagnoses.append(self.analyser.observe(exchange))
        return self.diagnoses[-1]

    @property
    def causes(self):
        return [each.miss and each.miss.cause for each in self.diagnoses]


def cached(diagnosis):
    return diagnosis.usage.read_tokens + diagnosis.usage.written_tokens
