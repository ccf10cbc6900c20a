"""Prompts of exact sizes, both as text for the server and as token ids for its peers."""

import json
import random
import re
from typing import Any, NamedTuple

from warmfront.models.loading import load_model
from warmfront.models.tokenizer import load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAIL_TOKENS = 20
MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_TURN = "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
# A reply that begins so goes on counting, and does not stop before its limit.
_COUNTING = "1, 2, 3,"


class Document(NamedTuple):
    text: str
    ids: list[int]


class Question(NamedTuple):
    """A marked document and a tail that no earlier question had."""

    body: dict[str, Any]
    ids: list[int]
    prefix_tokens: int


class Prompts:
    """Random words that are one token each, in SmolLM2's chat format."""

    def __init__(self, model: str = MODEL) -> None:
        self.model = load_model(model)
        self._tokenizer = load_tokenizer(self.model.tokenizer_json)
        vocabulary = json.loads(self.model.tokenizer_json)["model"]["vocab"]
        words = [f" {token[1:]}" for token in vocabulary if re.fullmatch("Ġ[a-z]{3,8}", token)]
        self._words = [word for word in words[:6000] if len(self.encode(word)) == 1]
        self._random = random.Random(1)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def words(self, count: int) -> str:
        return "".join(self._random.choices(self._words, k=count))

    def document(self, tokens: int) -> Document:
        """A system prompt that takes so many tokens, with its framing."""
        frame = "<|im_start|>system\n{}"
        text = self._filling(frame, tokens)
        return Document(text, self.encode(frame.format(text)))

    def question(self, document: Document) -> Question:
        frame = _TURN + _COUNTING
        text = self._filling(frame, TAIL_TOKENS)
        body = {
            "system": [{"type": "text", "text": document.text, **MARKER}],
            "messages": [
                {"role": "user", "content": text},
                {"role": "assistant", "content": _COUNTING},
            ],
        }
        return Question(body, document.ids + self.encode(frame.format(text)), len(document.ids))

    def turn_ids(self, text: str) -> list[int]:
        return self.encode(_TURN.format(text))

    def _filling(self, frame: str, tokens: int) -> str:
        return self.words(tokens - len(self.encode(frame.format(""))))


class Conversation:
    """A growing request with a marker on its newest block, as agents send."""

    def __init__(self, system: Document) -> None:
        self._system = [{"type": "text", "text": system.text, **MARKER}]
        self._messages: list[dict[str, Any]] = []

    def ask(self, text: str) -> dict[str, Any]:
        self._messages.append({"role": "user", "content": text})
        newest = {"role": "user", "content": [{"type": "text", "text": text, **MARKER}]}
        return {"system": self._system, "messages": [*self._messages[:-1], newest]}

    def hear(self, reply: str) -> None:
        self._messages.append({"role": "assistant", "content": reply or "Yes."})
