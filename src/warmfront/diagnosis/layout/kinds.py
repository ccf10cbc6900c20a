"""Sorts the requests that open conversations into kinds, and finds what each kind always holds.

A kind keeps the text that every one of its requests has had. So a retrieved document that came
twice by chance drops out with the first request that lacks it. A request joins the kind with which
it shares most, found through an index of pieces. Time and memory do not grow with the log.

Sorting by shared text could by itself gather the requests that happen to hold one document. Three
things prevent that: a request that starts as a kind does always joins it, two kinds that one
request fits become one, and a kind is not trusted while new kinds appear faster than it grows.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from xxhash import xxh3_64_intdigest

from warmfront.diagnosis.chunks import pieces
from warmfront.diagnosis.layout.runs import Flat, Span, common_spans, find_all

_KIND_BYTES = 2000
_CANDIDATES = 4
_FAVOURITES = 4
_ANCHOR_EVERY = 4
_SETTLED_REQUESTS = 8
"""From this many on, what a kind has always held is no accident."""
_TRUSTED_REQUESTS = 20
_SHARED_BYTES = 1500
_FRONT_BYTES = 256
_MANY_STRANGERS = 64
_SPARSEST_SAMPLE = 16

Notes = TypeVar("Notes")


@dataclass(slots=True, eq=False)
class _Family(Generic[Notes]):
    """The kinds that have one cache, model and set of tools."""

    anchors: dict[int, "Kind[Notes]"] = field(default_factory=dict)
    favourites: list["Kind[Notes]"] = field(default_factory=list)
    """Settled kinds, the latest first. They are tried before any piece is cut."""
    founded: int = 0
    living: int = 0
    strangers: int = 0
    """How many in a row have each founded a kind, leaving out those that a favourite took."""


@dataclass(slots=True, eq=False)
class Kind(Generic[Notes]):
    root: Hashable
    runs: list[bytes]
    front: bytes
    """How its requests have all begun, if that is long enough to know them by."""
    notes: Notes
    founded_as: int
    requests: int = 1
    rivals: int = 0
    """How many other kinds appeared between its first request and its latest."""
    has_shrunk: bool = False
    """Whether text that came twice has since failed to come."""
    absorbed: bool = False
    size_bytes: int = 0
    anchors: list[int] = field(default_factory=list)

    @property
    def run_bytes(self) -> int:
        return sum(map(len, self.runs))

    @property
    def is_trusted(self) -> bool:
        return self.requests >= _TRUSTED_REQUESTS or self.rivals < self.requests


class Kinds(Generic[Notes]):
    def __init__(
        self,
        new_notes: Callable[[], Notes],
        on_end: Callable[[Kind[Notes]], None],
        limit_bytes: int,
    ) -> None:
        """`on_end` gets each kind that is forgotten."""
        self._new_notes, self._on_end = new_notes, on_end
        self._limit_bytes = limit_bytes
        self._families: dict[Hashable, _Family[Notes]] = {}
        self._kinds: OrderedDict[Kind[Notes], None] = OrderedDict()
        self._size_bytes = 0

    def place(
        self, root: Hashable, flat: Flat, held_bytes: int
    ) -> tuple[Kind[Notes], list[Span]] | None:
        """The request's kind, and where that kind's fixed text stands in it.

        Unrelated prompts are the dearest to sort. In a long row of them only a sample is, until
        one finds its kind, and the others give None. `held_bytes` is what its notes will hold
        of this request, besides the text.
        """
        family, text = (
            self._families.get(root) or self._families.setdefault(root, _Family()),
            flat.text,
        )
        for kind in family.favourites:
            if (spans := find_all(kind.runs, text)) is not None:
                return self._joined(family, kind, text, spans, held_bytes)
        if family.strangers >= _MANY_STRANGERS:
            one_in = min(4 * (family.strangers // _MANY_STRANGERS), _SPARSEST_SAMPLE)
            if xxh3_64_intdigest(text) % one_in:
                return None
        cut = pieces(text)
        votes = Counter(filter(None, map(family.anchors.get, map(hash, cut))))
        fits = [(kind, _shared(kind, text, cut)) for kind, _ in votes.most_common(_CANDIDATES)]
        if not (fits := [each for each in fits if _may_join(*each, text)]):
            return self._founded(root, family, text, cut, held_bytes), []
        family.strangers = 0
        kind, spans = max(fits, key=lambda each: (_holds_whole(*each), _size(each[1])))
        for other, its_spans in fits:
            if other is not kind and _holds_whole(other, its_spans):
                # It holds what each of the two always has, so only what both have is fixed.
                spans = _overlap(spans, its_spans)
                self._absorb(family, kind, other)
        return self._joined(family, kind, text, spans, held_bytes)

    def end(self) -> None:
        while self._kinds:
            self._forget(next(iter(self._kinds)))

    def _founded(
        self, root: Hashable, family: _Family[Notes], text: bytes, cut: list[bytes], held_bytes: int
    ) -> Kind[Notes]:
        family.founded, family.living = family.founded + 1, family.living + 1
        family.strangers += 1
        kind = Kind(root, [text], text[:_FRONT_BYTES], self._new_notes(), family.founded)
        self._index(family, kind, [*cut[:_ANCHOR_EVERY], *cut[_ANCHOR_EVERY::_ANCHOR_EVERY]])
        self._keep(kind, text, held_bytes)
        return kind

    def _joined(
        self,
        family: _Family[Notes],
        kind: Kind[Notes],
        text: bytes,
        spans: list[Span],
        held_bytes: int,
    ) -> tuple[Kind[Notes], list[Span]]:
        if (lost_bytes := kind.run_bytes - _size(spans)) or len(spans) != len(kind.runs):
            kind.has_shrunk |= kind.requests > 1 and lost_bytes > _FRONT_BYTES
            kind.runs = [text[start:end] for start, end in spans]
            if kind.requests == 1 or lost_bytes > _FRONT_BYTES:
                self._index(family, kind, [p for run in kind.runs for p in pieces(run)[::2]])
        kind.front = kind.front if text.startswith(kind.front) else b""
        kind.requests, kind.rivals = kind.requests + 1, family.founded - kind.founded_as
        settled = kind.requests >= _SETTLED_REQUESTS and kind.is_trusted and kind.runs
        if family.favourites[:1] != [kind] or not settled:
            others = [each for each in family.favourites if each is not kind]
            family.favourites = [kind, *others[: _FAVOURITES - 1]] if settled else others
        self._keep(kind, text, held_bytes)
        return kind, spans

    def _absorb(self, family: _Family[Notes], kind: Kind[Notes], other: Kind[Notes]) -> None:
        family.anchors.update(dict.fromkeys(other.anchors, kind))
        kind.anchors += other.anchors
        other.absorbed = True
        self._forget(other)

    def _index(self, family: _Family[Notes], kind: Kind[Notes], cut: list[bytes]) -> None:
        """A kind with several requests keeps its anchors against a newcomer."""
        anchors, is_new = family.anchors, kind.requests == 1 and not kind.anchors
        for anchor in map(hash, cut):
            holder = anchors.get(anchor)
            if holder is not kind and not (is_new and holder and holder.requests > 1):
                anchors[anchor] = kind
                kind.anchors.append(anchor)

    def _keep(self, kind: Kind[Notes], text: bytes, held_bytes: int) -> None:
        # Its notes hold its latest request.
        size_bytes = 3 * len(text) + 100 * len(kind.anchors) + _KIND_BYTES + held_bytes
        self._size_bytes += size_bytes - kind.size_bytes
        kind.size_bytes, self._kinds[kind] = size_bytes, None
        self._kinds.move_to_end(kind)
        while self._size_bytes > self._limit_bytes and len(self._kinds) > 1:
            self._forget(next(iter(self._kinds)))

    def _forget(self, kind: Kind[Notes]) -> None:
        family = self._families[kind.root]
        del self._kinds[kind]
        self._size_bytes -= kind.size_bytes
        for anchor in kind.anchors:
            if family.anchors.get(anchor) is kind:
                del family.anchors[anchor]
        family.favourites = [each for each in family.favourites if each is not kind]
        family.living -= 1
        if not family.living:
            del self._families[kind.root]
        self._on_end(kind)


def _size(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)


def _shared(kind: Kind[Notes], text: bytes, cut: list[bytes]) -> list[Span]:
    return find_all(kind.runs, text) or common_spans(kind.runs, text, cut)


def _holds_whole(kind: Kind[Notes], spans: list[Span]) -> bool:
    return kind.requests > 1 and bool(spans) and 10 * _size(spans) >= 9 * kind.run_bytes


def _may_join(kind: Kind[Notes], spans: list[Span], text: bytes) -> bool:
    shared_bytes, run_bytes = _size(spans), kind.run_bytes
    if 2 * shared_bytes >= run_bytes:
        # That holds too for a kind with nothing fixed, which goes on gathering its documents.
        return True
    # Once a kind is settled, a request that lacks most of its text is of a new version.
    starts_alike = len(kind.front) == _FRONT_BYTES and text.startswith(kind.front)
    return kind.requests < _SETTLED_REQUESTS and (starts_alike or shared_bytes >= _SHARED_BYTES)


def _overlap(spans: list[Span], others: list[Span]) -> list[Span]:
    both = ((max(a, c), min(b, d)) for a, b in spans for c, d in others)
    return [(start, end) for start, end in both if end - start >= _FRONT_BYTES]
