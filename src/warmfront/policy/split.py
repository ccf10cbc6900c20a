"""Cut a text block in two where requests part, so that its fixed start can take a marker.

A cache matches whole blocks, so fixed instructions and a new question in one string are never read.
The text itself stays the same, character for character. Only digests are kept.
"""

import re
from array import array
from dataclasses import dataclass, field
from itertools import takewhile

from cachetools import LRUCache
from xxhash import xxh3_64, xxh3_64_intdigest

from warmfront.apis.api import Dialect
from warmfront.apis.parts import edited
from warmfront.cache.rules import Rules
from warmfront.policy.markers import is_managed, markers_of
from warmfront.prompt.jsontext import Fields, Json, encode
from warmfront.prompt.model import Block, Prompt

_MIN_CHARS = 1000
"""A cut must add at least this much to the fixed part."""
_MAX_CUTS = 2
_MAX_KNOWN_CUTS = 16
_MAX_PIECES = 1_000_000
_MAX_BLOCKS = 50_000
_PIECE = re.compile(r".{0,255}\n|.{1,256}[^\S\n]|.{1,256}")
"""A line, or as many words of a long one as fit. A cut falls between two pieces."""


@dataclass(slots=True)
class _Texts:
    """The texts that have started alike, at one place in a prompt."""

    latest: "array[int]"
    """For each piece of the last one, a digest of the text up to that piece's end."""
    cuts: dict[int, None] = field(default_factory=dict)
    """The digests at which they have parted, oldest first."""


class Splitter:
    def __init__(self) -> None:
        self._texts: LRUCache[bytes, _Texts] = LRUCache(
            _MAX_PIECES, lambda texts: min(_MAX_PIECES, len(texts.latest) + 100)
        )
        # A block is always cut as it was the first time, or its conversation would miss.
        self._cuts: LRUCache[bytes, tuple[int, ...]] = LRUCache(_MAX_BLOCKS)

    def split(self, body: Fields, prompt: Prompt, rules: Rules, workspace: str) -> Fields:
        """The body with one block cut, or `body` itself. `prompt` was parsed from it."""
        has_room = prompt.marker_slots < rules.max_markers and markers_of(prompt, rules)
        if not (has_room and is_managed(prompt, rules)):
            return body
        place = xxh3_64(encode([workspace, prompt.model]))
        for block in prompt.blocks:
            before = place.digest()
            place.update(block.digest)
            if (text := _long_text(block)) is None:
                continue
            if (cuts := self._cuts.get(place.digest())) is None:
                cuts = self._cuts[place.digest()] = self._find_cuts(before, text)
            if cuts:
                ends = zip((0, *cuts), (*cuts, len(text)), strict=True)
                return _with_parts(body, prompt, block, [text[start:end] for start, end in ends])
        return body

    def _find_cuts(self, place: bytes, text: str) -> tuple[int, ...]:
        ends, digests = [], array("Q", [0])
        for piece in _PIECE.finditer(text):
            ends.append(piece.end())
            digests.append(xxh3_64_intdigest(piece[0].encode(errors="replace"), digests[-1]))
        del digests[0]
        name = place + digests[
            next(at for at, end in enumerate(ends) if end >= _MIN_CHARS)
        ].to_bytes(8)
        texts = self._texts.get(name) or _Texts(array("Q"))
        # The API refuses a blank block, so a cut must leave some text after it.
        last_char = len(text.rstrip())
        cuts = [end for end, digest in zip(ends, digests, strict=True) if digest in texts.cuts]
        cuts = [end for end in cuts if end < last_char]
        alike = zip(ends, digests, texts.latest, strict=False)
        shared = list(takewhile(lambda each: each[1] == each[2] and each[0] < last_char, alike))
        if len(shared) > 1 and text[shared[-2][0] - 1] == "\n" != text[shared[-1][0] - 1]:
            # The provider may put a line break between two blocks, so a line's end is safest.
            shared.pop()
        if shared and shared[-1][0] >= max(cuts, default=0) + _MIN_CHARS:
            cuts.append(shared[-1][0])
            texts.cuts = dict.fromkeys([*texts.cuts, shared[-1][1]][-_MAX_KNOWN_CUTS:])
        self._texts[name] = _Texts(digests, texts.cuts)
        cuts = cuts[:_MAX_CUTS]
        blank = any(text[start:end].isspace() for start, end in zip([0, *cuts], cuts, strict=False))
        return () if blank else tuple(cuts)


def _long_text(block: Block) -> str | None:
    if block.size_bytes < _MIN_CHARS or block.kind != "text" or block.role == "assistant":
        return None
    text = block.content.get("text")
    plain = block.markable and block.content.keys() <= {"text", "type"}
    return text if plain and isinstance(text, str) and len(text) > _MIN_CHARS else None


def _with_parts(body: Fields, prompt: Prompt, block: Block, texts: list[str]) -> Fields:
    """A marker of the client's stays on the last part."""
    *holder, last = block.path
    kind = "input_text" if prompt.dialect == Dialect.OPENAI_RESPONSES else "text"

    def cut(old: Json) -> list[Json]:
        if isinstance(old, str):
            return [{"type": kind, "text": each} for each in texts]
        whole, at = old[last], int(last)
        bare = {"type": whole["type"]} if "type" in whole else {}
        parts = [*(bare | {"text": each} for each in texts[:-1]), whole | {"text": texts[-1]}]
        return [*old[:at], *parts, *old[at + 1 :]]

    return dict(edited(body, block.path if isinstance(last, str) else tuple(holder), cut))
