"""What lets a new process judge a request by those of the last: digests, and no text.

A sketch holds a keyed digest of each block of a request, and of the pieces of its first texts.
When a later request matches one, the earlier request is rebuilt from the later one's own content,
with blanks where the two differ, and replayed. Diagnosis then goes on as it would have anyway.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from hashlib import blake2b, sha256

from cachetools import LRUCache
from msgspec import Struct

from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.chunks import pieces, utf8
from warmfront.diagnosis.explain import Case
from warmfront.diagnosis.mirror import Outcome
from warmfront.diagnosis.paths import is_api_word, public_path
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.texts import FORGOTTEN, text_of
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Block, Marker, Setting, Tier

MOST_SKETCHES = 500
"""The latest request of this many conversations is kept."""
_DIGEST_BYTES = 8
_CUT_MESSAGES = 2
_MOST_CUT_CHARS = 2**18
_MOST_UNSAVED = 64
_BYTES_PER_TOKEN = 4

_Piece = tuple[bytes, int]
"""A digest, and the length in bytes."""


class _BlockSketch(Struct, array_like=True):
    tier: Tier
    role: str
    kind: str
    digest: bytes
    tokens: int
    pieces: list[_Piece]


class Sketch(Struct, eq=False):
    name: bytes
    """A digest of its conversation, whose later sketch replaces it."""
    scope: tuple[str, str]
    model: str
    conversation: str
    """Empty if the client named it."""
    start_s: float
    visible_s: float
    blocks: list[_BlockSketch]
    markers: list[tuple[int, int]]
    settings: list[tuple[Tier, str, bytes]]
    usage: Usage
    billed: bool


class Recall:
    def __init__(self, secret: bytes, earlier: Iterable[Sketch] = ()) -> None:
        """`earlier` come oldest first."""
        self._hasher = blake2b(key=sha256(secret).digest(), digest_size=_DIGEST_BYTES)
        self._unsaved: LRUCache[object, tuple[TrackedRequest, Outcome]] = LRUCache(_MOST_UNSAVED)
        self._pieces: LRUCache[bytes, list[_Piece]] = LRUCache(200_000, lambda each: len(each) + 1)
        self._holders: dict[tuple[str, bytes], Sketch] = {}
        """By workspace and digest, the latest sketch with that block or piece."""
        self._replayed_tokens: dict[Sketch, int] = {}
        for sketch in earlier:
            for block in sketch.blocks:
                for digest in (block.digest, *(piece for piece, _ in block.pieces)):
                    self._holders[sketch.scope[1], digest] = sketch

    def note(self, request: TrackedRequest, outcome: Outcome) -> None:
        self._unsaved[request.scope, request.conversation] = request, outcome

    def take_new(self) -> list[Sketch]:
        """Of the conversations that have gone on since the last call."""
        found = [self._sketch(*each) for each in self._unsaved.values()]
        self._unsaved.clear()
        return found

    def restore(self, case: Case, replay: Replay) -> bool:
        """Replay the earlier requests that are most like this one. Says whether there were any."""
        request = case.request
        if not self._holders or (case.parent and case.parent.is_extended):
            return False
        votes: Counter[Sketch] = Counter()
        own = {self._digest(block.digest): block for block in request.prompt.blocks}
        for at, block in enumerate(request.prompt.blocks):
            if holder := self._holders.get((request.scope[1], self._digest(block.digest))):
                votes[holder] += block.tokens
                continue
            for piece, size_bytes in self._cut(request, at):
                if holder := self._holders.get((request.scope[1], piece)):
                    votes[holder] += size_bytes // _BYTES_PER_TOKEN
        restored = False
        for sketch in sorted((each for each, _ in votes.most_common(3)), key=lambda s: s.start_s):
            # Each is replayed again only for a request that can fill in more of its blanks.
            known = sum(block.tokens for block in sketch.blocks if block.digest in own)
            if sketch.scope == request.scope and known > self._replayed_tokens.get(sketch, -1):
                self._replayed_tokens[sketch], restored = known, True
                _replay(self._rebuilt(sketch, request, own), sketch, replay, case.rules)
        return restored

    def _digest(self, data: bytes) -> bytes:
        hasher = self._hasher.copy()
        hasher.update(data)
        return hasher.digest()

    def _cut(self, request: TrackedRequest, at: int) -> list[_Piece]:
        block = request.prompt.blocks[at]
        if block.kind != "text" or at >= request.first_message + _CUT_MESSAGES:
            return []
        if (found := self._pieces.get(block.digest)) is None:
            cut = pieces(utf8(text_of(block)[:_MOST_CUT_CHARS]))
            found = self._pieces[block.digest] = [(self._digest(p), len(p)) for p in cut]
        return found

    def _sketch(self, request: TrackedRequest, outcome: Outcome) -> Sketch:
        prompt = request.prompt
        return Sketch(
            self._digest(encode([request.scope, request.conversation])),
            request.scope,
            request.model,
            "" if request.given_conversation else request.conversation,
            request.start_s,
            request.visible_s,
            [
                _BlockSketch(
                    block.tier,
                    block.role,
                    block.kind if is_api_word(block.kind) else "other",
                    self._digest(block.digest),
                    block.tokens,
                    self._cut(request, at),
                )
                for at, block in enumerate(prompt.blocks)
            ],
            [(marker.block, marker.ttl_s) for marker in prompt.markers],
            [(s.tier, public_path(s.name), self._digest(encode(s))) for s in prompt.settings],
            outcome.usage,
            outcome.billed,
        )

    def _rebuilt(
        self, sketch: Sketch, later: TrackedRequest, own: dict[bytes, Block]
    ) -> TrackedRequest:
        cut = (b for at, b in enumerate(later.prompt.blocks) if self._cut(later, at))
        texts = {self._digest(p): p for b in cut for p in pieces(utf8(text_of(b)))}
        settings = {self._digest(encode(each)): each for each in later.prompt.settings}
        blocks = tuple(
            own.get(each.digest) or _blank(each, later.prompt.blocks[at : at + 1], texts)
            for at, each in enumerate(sketch.blocks)
        )
        prompt = replace(
            later.prompt,
            blocks=blocks,
            markers=tuple(Marker(at, ttl_s, blocks[at].path) for at, ttl_s in sketch.markers),
            settings=tuple(
                settings.get(digest) or Setting(tier, name, FORGOTTEN)
                for tier, name, digest in sketch.settings
            ),
        )
        times_s = sketch.start_s, sketch.visible_s
        request = TrackedRequest(prompt, prompt, sketch.scope, sketch.model, *times_s, None, {})
        request.conversation = sketch.conversation
        return request


def _blank(
    sketch: _BlockSketch, in_its_place: tuple[Block, ...], texts: dict[bytes, bytes]
) -> Block:
    """A block that the later request lacks, with as much of its text as that still holds."""
    known = b"".join(texts.get(piece) or utf8(FORGOTTEN) * size for piece, size in sketch.pieces)
    text = known.decode(errors="ignore") or FORGOTTEN
    content, path = {"text": text}, (sketch.tier.name.lower(),)
    if in_its_place and in_its_place[0].kind == sketch.kind == "text":
        content = in_its_place[0].content | content
    digest, size_bytes = sha256(sketch.digest).digest(), sketch.tokens * _BYTES_PER_TOKEN
    return Block(
        sketch.tier,
        sketch.role,
        sketch.kind,
        path,
        content,
        digest,
        size_bytes,
        False,
        sketch.tokens,
    )


def _replay(request: TrackedRequest, sketch: Sketch, replay: Replay, rules: Rules) -> None:
    case = replay.open(request, None, rules)
    if sketch.billed:
        case.outcome = replay.mirror.settle(request, sketch.usage, rules)
    replay.commit(case)
