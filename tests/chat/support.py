"""Chat formats over a tiny tokenizer, and a stand-in for the model that follows a script."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from support.tiny_models import tiny_tokenizer
from warmfront.apis.answer import BlockStart, BlockStop, Delta, Stop
from warmfront.apis.anthropic.request import parse_messages
from warmfront.chat.base import ReplyOptions
from warmfront.chat.formats import load_chat_format
from warmfront.engine.sampling import choose
from warmfront.models.model import Model
from warmfront.models.tokenizer import load_tokenizer

END = "<|im_end|>"
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "input_schema": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}


def with_tags(spec, tags=TAGS, special=False):
    """Add tokens that are not `special`, as Qwen's tags are."""
    first = len(spec["model"]["vocab"])
    spec["added_tokens"] += [
        spec["added_tokens"][0] | {"id": first + at, "content": tag, "special": special}
        for at, tag in enumerate(tags)
    ]
    return json.dumps(spec)


BYTE_LEVEL = with_tags(tiny_tokenizer())


class Chat:
    def __init__(self, template, tokenizer_json):
        self.tokenizer = load_tokenizer(tokenizer_json)
        stop_ids = frozenset([self.tokenizer.token_to_id(END)])
        model = Model("tiny", "llama", Path(), 8192, tokenizer_json, template, {}, stop_ids, "")
        self.format = load_chat_format(model)
        self.size = self.tokenizer.get_vocab_size() + 5  # Checkpoints pad their vocabularies.

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def render(self, body, **options):
        return self.format.render(parse_messages(body), ReplyOptions(**options))

    def spans(self, body, **options):
        spans = self.render(body, **options).tokenize()
        return [self.tokenizer.decode(span, skip_special_tokens=False) for span in spans]

    def text(self, body, **options):
        return "".join(self.spans(body, **options))

    def answer(self, body, logits_at, max_tokens=400, **options):
        """The blocks, the stop and the tokens of a reply whose logits come from a function."""
        reply = self.format.reply(parse_messages(body), ReplyOptions(**options))
        events, tokens = [], []
        while not events or not isinstance(events[-1], Stop):
            assert len(tokens) < max_tokens
            chosen = choose(logits_at(tokens), reply.choice())
            token, more = reply.take(chosen.token, last=len(tokens) + 1 == max_tokens)
            tokens.append(token)
            events += more
        return blocks_of(events[:-1]), events[-1], tokens

    def script(self, ids):
        """Logits that want these tokens and then the end, picking up after any interruption."""
        wanted = list(ids)

        def logits_at(tokens):
            if wanted and tokens and tokens[-1] == wanted[0]:
                wanted.pop(0)
            logits = np.zeros(self.size, np.float32)
            logits[wanted[0] if wanted else self.ids(END)[0]] = 50
            return logits

        return logits_at

    def say(self, body, text, max_tokens=400, **options):
        logits_at = self.script(self.ids(text))
        return self.answer(body, logits_at, max_tokens, temperature=0, **options)[:2]


@cache
def chat(template, tokenizer_json=BYTE_LEVEL):
    return Chat(template, tokenizer_json)


def blocks_of(events):
    """(kind, text) or (tool name, input) for each block. Fails on events out of order."""
    blocks, start, text = [], None, ""
    for event in events:
        assert isinstance(event, BlockStart) == (start is None)
        if isinstance(event, BlockStart):
            start, text = event, ""
        elif isinstance(event, Delta):
            text += event.text
        else:
            assert isinstance(event, BlockStop)
            blocks.append(
                (start.tool_name, json.loads(text)) if start.call_id else (start.kind, text)
            )
            start = None
    assert start is None
    return blocks


def ask(*contents, **fields):
    """A request whose messages take turns, the user first."""
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": each} for at, each in enumerate(contents)]
    return {"messages": messages, **fields}


def text(value):
    return {"type": "text", "text": value}


def call(name="weather", **arguments):
    return {"type": "tool_use", "id": "toolu_1", "name": name, "input": arguments}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **fields}


def thought(value):
    return {"type": "thinking", "thinking": value, "signature": "any"}
