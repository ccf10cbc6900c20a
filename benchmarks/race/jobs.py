"""The race's four jobs, written from a made-up manual and source code.

A 135M model follows no instruction to edit, but it does continue a copy that has been begun. So
the agent's replies are begun for it. To read a file, it completes a path that its task named. To
edit one, it is shown the file, asked to rename a function's parameter, and given the new `def`
line; the body is then its own work, with as many tokens as the right body has. The race prints
how near those bodies come to the right ones.
"""

import ast
import re
from bisect import bisect
from collections.abc import Iterator
from difflib import SequenceMatcher
from random import Random
from statistics import mean
from typing import NamedTuple

from benchmarks.race.client import Chat, Client, Needs
from benchmarks.race.text import module, paragraph
from benchmarks.serve.prompts import Prompts

_ANSWER = "Here is a detailed explanation, step by step:"
_NEW_NAMES = ("given", "subject", "chosen", "incoming", "original")
_FRAMING = "<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"
_QUESTION_TOKENS = 24
_PAUSE_S = 0.5


class Edit(NamedTuple):
    path: str
    task: str
    listing: str
    signature: str
    body: str


class Material:
    """Text and code, chosen by a seed. `size` scales the lengths, but not the number of turns."""

    def __init__(self, prompts: Prompts, seed: str, size: float) -> None:
        self.random = Random(seed)
        self._prompts, self._size = prompts, size

    def scaled(self, tokens: int) -> int:
        return max(round(tokens * self._size), 4)

    def count(self, text: str) -> int:
        return len(self._prompts.encode(text))

    def document(self, tokens: int) -> str:
        text = f"Answer questions about part {self.random.randrange(1000)} of this manual.\n"
        paragraphs = [paragraph(self.random) for _ in range(tokens // 30 + 1)]
        words = re.findall(r"\s*\S+", text + "\n\n".join(paragraphs))[:tokens]
        kept = bisect(range(len(words)), tokens, key=lambda n: self.count("".join(words[: n + 1])))
        return "".join(words[:kept])

    def question(self, document: str) -> str:
        phrase = self.random.choice(re.findall(r"(?:\b[a-z]+ ){2,5}[a-z]+", document))
        words = f'What is meant by "{phrase}", and why does it matter?'.split()
        while self.count(" ".join(words)) > _QUESTION_TOKENS:  # With a tokenizer of few words.
            words.pop()
        return " ".join(words)

    def edits(self, count: int, body_tokens: int) -> list[Edit]:
        wanted = self.scaled(body_tokens)
        found = [e for _ in range(5 * count) for e in self._edits_in(*module(self.random))]
        found.sort(key=lambda edit: abs(self.count(edit.body) - wanted))
        return self.random.sample(found[: 5 * count], count)

    def _edits_in(self, name: str, source: str) -> Iterator[Edit]:
        lines = source.splitlines()
        for node in ast.parse(source).body:
            if not isinstance(node, ast.FunctionDef) or not node.args.args:
                continue
            old, new = node.args.args[0].arg, self.random.choice(_NEW_NAMES)
            function = "\n".join(lines[node.lineno - 1 : node.end_lineno])
            signature, _, body = re.sub(rf"(?<![.\w]){old}\b", new, function).partition(":\n")
            if new in body and new not in function:
                # As a reading tool does, it shows the lines around the ones that matter.
                start = max(node.lineno - 1 - self.scaled(8), 0)
                listing = "\n".join(lines[start : node.end_lineno])
                task = f"In {name}, rename the parameter `{old}` of `{node.name}` to `{new}`."
                yield Edit(name, task, listing, f"{signature}:", f"\n{body}")


class Agent:
    """An agent reads and edits files for 20 turns"""

    target = 0.5

    def __init__(self, material: Material) -> None:
        self._system = material.document(material.scaled(500))
        self._edits = material.edits(10, body_tokens=90)
        self._count = material.count
        self.needs = Needs(copies=True)

    def run(self, client: Client) -> str:
        chat, likeness = Chat(self._system), []
        for edit in self._edits:
            path_tokens = self._count(edit.path.removeprefix("src"))
            client.turn(chat, edit.task, "read_file src", path_tokens)
            result = f"```python\n{edit.listing}\n```\nWrite the function again, with the new name."
            opening = f"```python\n{edit.signature}"
            body = client.turn(chat, result, opening, self._count(edit.body))
            likeness.append(SequenceMatcher(None, body.split(), edit.body.split()).ratio())
        return f"edits {mean(likeness):.0%} right"


class Burst:
    """16 questions at once on a cold document"""

    target = 0.5

    def __init__(self, material: Material) -> None:
        self._document = material.document(material.scaled(1500))
        self._questions = [material.question(self._document) for _ in range(16)]
        self._reply_tokens = material.scaled(24)
        self.needs = Needs(at_once=16, context_tokens=material.scaled(1500 + 24) + 128)

    def run(self, client: Client) -> None:
        client.at_once(self._document, self._questions, _ANSWER, self._reply_tokens)


class Conversations:
    """12 conversations with memory for 4, and a restart halfway"""

    target = 0.5
    _ROUNDS = 4

    def __init__(self, material: Material) -> None:
        # llama.cpp rounds each slot up to 256 tokens, which must not give it more than the others.
        context_tokens = max(round(material.scaled(512) / 256), 2) * 256
        self._reply_tokens = material.scaled(12)
        # Each conversation ends up nearly filling its context.
        turn_tokens = material.count(_FRAMING + _ANSWER) + self._reply_tokens + _QUESTION_TOKENS
        room = context_tokens - self._ROUNDS * (turn_tokens + 4)
        self._documents = [material.document(room) for _ in range(12)]
        # In a fixed order, a cache that evicts the least recently used would never hit.
        self._turns = [
            (number, material.question(self._documents[number]))
            for _ in range(self._ROUNDS)
            for number in material.random.sample(range(12), 12)
        ]
        self.needs = Needs(context_tokens=context_tokens, held_chats=4)

    def run(self, client: Client) -> None:
        chats = [Chat(document) for document in self._documents]
        for done, (number, question) in enumerate(self._turns):
            if done == len(self._turns) // 2:
                client.restart()
            client.turn(chats[number], question, _ANSWER, self._reply_tokens)


class Unmarked:
    """An unmarked chat of 8 turns, with pauses"""

    target = 1.0

    def __init__(self, material: Material) -> None:
        self._document = material.document(material.scaled(1000))
        self._questions = [material.question(self._document) for _ in range(8)]
        self._reply_tokens = material.scaled(40)
        self.needs = Needs()

    def run(self, client: Client) -> None:
        chat = Chat(self._document, marked=False)
        for question in self._questions:
            if chat.messages:
                client.pause(_PAUSE_S)
            client.turn(chat, question, _ANSWER, self._reply_tokens)


JOBS = {"agent": Agent, "burst": Burst, "conversations": Conversations, "chat": Unmarked}
