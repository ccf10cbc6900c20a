"""Small builders for requests to the real model."""

from warmfront.demo.tour import document

FIVE_MINUTES = {"type": "ephemeral"}
ONE_HOUR = {"type": "ephemeral", "ttl": "1h"}
PASSAGE = document()[:700]
"""About 170 tokens."""


def text(words, marker=None):
    return {"type": "text", "text": words} | ({"cache_control": marker} if marker else {})


def user(*content):
    return {"role": "user", "content": [text(c) if isinstance(c, str) else c for c in content]}


def body(question="How high is the station?", system=PASSAGE, marker=FIVE_MINUTES, **fields):
    return {
        "model": "any-name",
        "max_tokens": 1,
        "system": [text(system, marker)],
        "messages": [user(question)],
        **fields,
    }


def greedy(client, **fields):
    return client.messages.create(**fields, extra_body={"temperature": 0})


def split(message):
    return message.usage.cache_read_input_tokens, message.usage.cache_creation_input_tokens


def total(message):
    return sum(split(message)) + message.usage.input_tokens


def words(message):
    return "".join(block.text for block in message.content if block.type == "text")
