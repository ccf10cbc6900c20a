"""What lets a new process judge a request by those of the last: digests, and no text.

A sketch holds a keyed digest of each block of a request, and of the pieces of its first texts.
When a later request matches one, the earlier request is rebuilt from the later one's own content,
with blanks where the two differ, and replayed. Diagnosis then goes on as it would have anyway.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import blake2b, sha256

from cachetools import LRUCache
from msgspec import Struct

from warmfront.cache.prompt_cache import Entry
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.chunks import pieces, utf8
from warmfront.diagnosis.explain import Case
from warmfront.diagnosis.mirror import EntryNote, Mirror, Outcome
from warmfront.diagnosis.paths import is_api_word, public_path
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.texts import FORGOTTEN, text_of
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import Block, Marker, Setting, Tier

MOST_SKETCHES = 500
"""The latest request of this many conversations is kept."""
_DIGEST_BYTES = 8
_CANDIDATES = 3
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
    """A digest of its conversation and head, whose later sketch replaces it."""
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
    entries: list[tuple[int, int, Entry]]
    """Those that its earlier turns left: the block, the tokens and the lifetime."""


class Recall:
    def __init__(self, secret: bytes, earlier: Iterable[Sketch] = ()) -> None:
        """`earlier` come oldest first."""
        self._hasher = blake2b(key=sha256(secret).digest(), digest_size=_DIGEST_BYTES)
        self._unsaved: LRUCache[object, tuple[TrackedRequest, Outcome]] = LRUCache(_MOST_UNSAVED)
        self._pieces: LRUCache[bytes, list[_Piece]] = LRUCache(200_000, lambda each: len(each) + 1)
        self._holders: dict[tuple[str, bytes], Sketch] = {}
        """By workspace and digest, the latest sketch with that start, block or piece."""
        self._replays: defaultdict[Sketch, list[set[bytes]]] = defaultdict(list)
        """For each time that one was replayed, the blocks that were filled in."""
        for sketch in earlier:
            starts = _starts(sketch.model, (block.digest for block in sketch.blocks))
            for block, start in zip(sketch.blocks, starts, strict=True):
                for digest in (start, block.digest, *(piece for piece, _ in block.pieces)):
                    self._holders[sketch.scope[1], digest] = sketch

    def note(self, request: TrackedRequest, outcome: Outcome) -> None:
        self._unsaved[_version(request)] = request, outcome

    def take_new(self, mirror: Mirror) -> list[Sketch]:
        """Of the conversations that have gone on since the last call."""
        found = [self._sketch(*each, mirror) for each in self._unsaved.values()]
        self._unsaved.clear()
        return found

    def restore(self, case: Case, replay: Replay) -> bool:
        """Replay the earlier requests that are most like this one. Says whether there were any."""
        request = case.request
        if not self._holders or (case.parent and case.parent.is_extended):
            return False
        digests = [self._digest(block.digest) for block in request.prompt.blocks]
        own, restored = dict(zip(digests, request.prompt.blocks, strict=True)), False
        for sketch in sorted(self._most_alike(request, digests), key=lambda each: each.start_s):
            # Each is replayed again only for a request that can fill in other blanks.
            known, earlier = (
                own.keys() & {each.digest for each in sketch.blocks},
                self._replays[sketch],
            )
            if sketch.scope == request.scope and not any(known <= each for each in earlier):
                earlier.append(known)
                restored = True
                _replay(self._rebuilt(sketch, request, own), sketch, replay, case.rules)
        return restored

    def _most_alike(self, request: TrackedRequest, digests: list[bytes]) -> set[Sketch]:
        """Those that share its longest start, its latest blocks, and the most text."""

        def holders(keys: Iterable[bytes]) -> list[Sketch]:
            found = (self._holders.get((request.scope[1], key)) for key in keys)
            return list(dict.fromkeys(filter(None, found)))

        votes: Counter[Sketch] = Counter()
        for at, block in enumerate(request.prompt.blocks):
            for digest, size_bytes in self._cut(request, at) or [(digests[at], block.size_bytes)]:
                if holder := self._holders.get((request.scope[1], digest)):
                    votes[holder] += size_bytes
        by_start = holders(reversed(list(_starts(request.model, digests))))
        by_text = [sketch for sketch, _ in votes.most_common(_CANDIDATES)]
        return {*by_start[:_CANDIDATES], *holders(reversed(digests))[:_CANDIDATES], *by_text}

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

    def _sketch(self, request: TrackedRequest, outcome: Outcome, mirror: Mirror) -> Sketch:
        prompt = request.prompt
        return Sketch(
            self._digest(encode(_version(request))),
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
            [
                (at, mirror.notes[key].tokens, entry)
                for at, key in enumerate(request.keys)
                if key in mirror.notes and (entry := mirror.cache.get(key))
            ],
        )

    def _rebuilt(
        self, sketch: Sketch, later: TrackedRequest, own: dict[bytes, Block]
    ) -> TrackedRequest:
        cut = (b for at, b in enumerate(later.prompt.blocks) if self._cut(later, at))
        texts = {self._digest(p): p for b in cut for p in pieces(utf8(text_of(b)))}
        settings = {self._digest(encode(each)): each for each in later.prompt.settings}
        blocks = tuple(
            own.get(each.digest) or _blank(each, _in_place_of(sketch, at, own, later), texts)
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


def _version(request: TrackedRequest) -> tuple[object, ...]:
    """A conversation under other tools or instructions is kept apart: new ones may start so."""
    head = request.keys[request.first_message - 1].hex() if request.first_message else ""
    return request.scope, request.conversation, head


def _starts(model: str, digests: Iterable[bytes]) -> Iterator[bytes]:
    """A digest of each of a prompt's prefixes."""
    start = utf8(model)
    for digest in digests:
        yield (start := blake2b(start + digest, digest_size=_DIGEST_BYTES).digest())


def _in_place_of(
    sketch: Sketch, at: int, own: dict[bytes, Block], later: TrackedRequest
) -> Block | None:
    """The later request's block that follows the same one, or that is first as well."""
    before = own.get(sketch.blocks[at - 1].digest) if at else None
    if at and before is None:
        return None
    place = later.digests.index(before.digest) + 1 if before else 0
    return later.prompt.blocks[place] if place < len(later.digests) else None


def _blank(sketch: _BlockSketch, in_its_place: Block | None, texts: dict[bytes, bytes]) -> Block:
    """A block that the later request lacks, with as much of its text as that still holds."""
    known = b"".join(texts.get(piece) or utf8(FORGOTTEN) * size for piece, size in sketch.pieces)
    text = known.decode(errors="ignore") or FORGOTTEN
    content, path = {"text": text}, (sketch.tier.name.lower(),)
    if in_its_place and in_its_place.kind == sketch.kind != "tool":
        # What stands in its place lends it the id of its call, and its other fields.
        content = in_its_place.content | content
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
    mirror = replay.mirror
    for at, tokens, entry in sketch.entries:
        if mirror.cache.get(key := request.keys[at]) is None:
            mirror.cache.put(key, entry)
            mirror.notes[key] = EntryNote(request.scope[1], request.model, tokens)
