"""Move a timestamp or an id from the top of the system text to the end of the request.

A line moves only once the same system text has come with another value in it. It then follows the
newest user message, behind every marker. No later request repeats it there, so history stays whole.
"""

import re
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.apis.api import Dialect
from warmfront.apis.parts import edited
from warmfront.diagnosis.texts import has_timestamp
from warmfront.prompt.jsontext import Fields, Json, encode
from warmfront.prompt.model import Block, JsonPath, Prompt, Tier

_TOP_LINES = 10
_MAX_LINE = 200
_MAX_TEXTS = 1024
_ID = re.compile(r"\d{9}|(?=[a-f-]*\d)[0-9a-f][0-9a-f-]{15}|\b[a-z]+_[0-9a-z]{12}", re.IGNORECASE)


class _Turns(NamedTuple):
    field: str
    content: str
    text_part: Callable[[str], Fields]


_TEXT = _Turns("messages", "content", lambda text: {"type": "text", "text": text})
_TURNS: dict[str, _Turns] = {
    Dialect.MESSAGES: _TEXT,
    Dialect.OPENAI_CHAT: _TEXT,
    Dialect.CONVERSE: _Turns("messages", "content", lambda text: {"text": text}),
    Dialect.GEMINI: _Turns("contents", "parts", lambda text: {"text": text}),
    Dialect.OPENAI_RESPONSES: _Turns(
        "input", "content", lambda text: {"type": "input_text", "text": text}
    ),
}


class VolatileLines:
    """For each system text, digests of the lines that may change, and which of them have."""

    def __init__(self) -> None:
        self._seen: LRUCache[bytes, dict[int, bytes | None]] = LRUCache(_MAX_TEXTS)

    def lift(self, body: Fields, prompt: Prompt, workspace: str) -> tuple[Fields, str]:
        """The body without its volatile lines, and those lines. `put_last` takes them."""
        block = next((b for b in prompt.blocks if b.tier is Tier.SYSTEM and b.kind == "text"), None)
        text = block and block.content.get("text")
        if block is None or not isinstance(text, str) or not _ends_with_user(body, prompt):
            return body, ""
        lines = text.split("\n", _TOP_LINES)
        suspects = {
            at: sha256(encode(line)).digest()
            for at, line in enumerate(lines[:_TOP_LINES])
            if len(line) <= _MAX_LINE and (has_timestamp(line) or _ID.search(line))
        }
        if not suspects:
            return body, ""
        fixed = [None if at in suspects else line for at, line in enumerate(lines)]
        seen = self._seen.setdefault(sha256(encode([workspace, fixed])).digest(), dict(suspects))
        seen.update({at: None for at in suspects if seen[at] != suspects[at]})
        moved = [at for at in suspects if seen[at] is None]
        rest = "\n".join(line for at, line in enumerate(lines) if at not in moved)
        if not moved or not (rest.strip() or _can_go(block, prompt)):
            return body, ""
        return _with_text(body, block.path, rest), "\n".join(lines[at] for at in moved)


def put_last(body: Fields, dialect: str, text: str) -> Fields:
    field, content, text_part = _TURNS[dialect]
    turns, part = body[field], text_part(text)
    if isinstance(turns, str):
        turns = [{"role": "user", content: turns}]
    if turns[-1].get("role", "user" if content in turns[-1] else None) != "user":
        # A tool's output, in OpenAI's dialects.
        return {**body, field: [*turns, {"role": "user", content: [part]}]}
    parts = turns[-1][content]
    parts = parts if isinstance(parts, list) else [text_part(parts)]
    return {**body, field: [*turns[:-1], {**turns[-1], content: [*parts, part]}]}


def _ends_with_user(body: Fields, prompt: Prompt) -> bool:
    turns = body.get(_TURNS[prompt.dialect].field)
    listed = isinstance(turns, list) and bool(turns) and isinstance(turns[-1], dict)
    plain = isinstance(turns, str) and prompt.dialect == Dialect.OPENAI_RESPONSES
    return (listed or plain) and prompt.blocks[-1].role == "user"


def _can_go(block: Block, prompt: Prompt) -> bool:
    """Whether a block with nothing else in it can be taken out of its list."""
    siblings = sum(other.path[:-1] == block.path[:-1] for other in prompt.blocks)
    marked = any(prompt.blocks[marker.block] is block for marker in prompt.markers)
    return isinstance(block.path[-1], int) and siblings > 1 and not marked


def _with_text(body: Fields, path: JsonPath, text: str) -> Json:
    if text.strip():
        return edited(body, path, lambda b: text if isinstance(b, str) else {**b, "text": text})
    return edited(body, path[:-1], lambda old: [b for at, b in enumerate(old) if at != path[-1]])
