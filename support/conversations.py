"""Several marked conversations that take turns on a server."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx2

from warmfront.demo.tour import document

CONVERSATIONS = 8
MARKER = {"type": "ephemeral"}
SYSTEM_CHARS, TURN_CHARS = 1200, 400


class Tally(NamedTuple):
    read: int
    computed: int
    seconds: float


def turn(conversation, number, *, shared):
    """A request whose system prompt is its conversation's own, or the same for all."""
    text = document()
    system = f"Desk {0 if shared else conversation}. {text[:SYSTEM_CHARS]}"
    messages = []
    for index in range(number + 1):
        start = SYSTEM_CHARS + 37 * conversation + index * TURN_CHARS % 4000
        words = f"Caller {conversation}, note {index}: {text[start : start + TURN_CHARS]}"
        messages += [{"role": "user", "content": words}, {"role": "assistant", "content": "Noted."}]
    return {
        "model": "any-name",
        "max_tokens": 1,
        "system": [{"type": "text", "text": system, "cache_control": MARKER}],
        "messages": messages[:-1],
        "cache_control": MARKER,
    }


def converse(url, key, turns, *, shared):
    """All conversations at once, each sending its next turn as soon as it has an answer."""
    with httpx2.Client(base_url=url, headers={"x-api-key": key}, timeout=600) as client:

        def talk(conversation):
            bodies = (turn(conversation, number, shared=shared) for number in range(turns))
            replies = (client.post("/v1/messages", json=body) for body in bodies)
            return [reply.raise_for_status().json()["usage"] for reply in replies]

        began_s = time.monotonic()
        with ThreadPoolExecutor(CONVERSATIONS) as pool:
            usages = [usage for each in pool.map(talk, range(CONVERSATIONS)) for usage in each]
    return Tally(
        sum(usage["cache_read_input_tokens"] for usage in usages),
        sum(usage["input_tokens"] + usage["cache_creation_input_tokens"] for usage in usages),
        time.monotonic() - began_s,
    )
