"""One request cut into the parts that its kind repeats, and those that it does not."""

from collections.abc import Sequence
from typing import NamedTuple

from warmfront.diagnosis.layout.runs import LEAST_RUN_BYTES, TAG_BYTES, Flat, Span
from warmfront.diagnosis.request import TrackedRequest
from warmfront.prompt.model import Tier, dotted


class Cut(NamedTuple):
    """A stretch of one request. Neighbouring blocks of one sort and tier make one."""

    block: int
    """Its first."""
    start: int
    end: int
    """In the flat text."""
    tier: Tier
    tokens: int
    fixed: bool
    marked: bool
    """Whether a marker of the request's own ends it."""


class Part(NamedTuple):
    """A part of a kind of prompt. It holds no text."""

    path: str
    offset: int
    """In characters, within the block at `path`."""
    tokens: int
    """Estimated."""
    changes: float
    """The share of requests in which it differs from the one before."""
    marked: bool


def cut_up(request: TrackedRequest, flat: Flat, spans: Sequence[Span]) -> list[Cut]:
    blocks, through, first = request.prompt.blocks, request.sizes.through, flat.first_block
    marked = {marker.block for marker in request.prompt.markers if marker.path}
    tokens_before = through(first - 1)
    tools_marked = any(block < first for block in marked)
    cuts = [Cut(0, 0, 0, Tier.TOOLS, tokens_before, True, tools_marked)] if first else []
    for at in range(first, len(blocks)):
        start, end = flat.starts[at - first], flat.starts[at - first + 1]
        tokens = through(at) - tokens_before
        tokens_before, tier = tokens_before + tokens, blocks[at].tier
        for begin, stop, fixed in _stretches(start, end, spans):
            share = round(tokens * (stop - begin) / (end - start))
            is_marked, last = stop == end and at in marked, cuts[-1] if cuts else None
            if last and last.fixed == fixed and last.tier is tier and not last.marked:
                cuts[-1] = Cut(*last[:2], stop, tier, last.tokens + share, fixed, is_marked)
            else:
                cuts.append(Cut(at, begin, stop, tier, share, fixed, is_marked))
    return cuts


def part_of(cut: Cut, request: TrackedRequest, flat: Flat, tokens: int, changes: float) -> Part:
    if cut.tier is Tier.TOOLS:
        return Part("tools", 0, tokens, changes, cut.marked)
    block = request.prompt.blocks[cut.block]
    before = flat.text[flat.starts[cut.block - flat.first_block] + TAG_BYTES : cut.start]
    # A string is the text itself, and a block holds it under a key.
    in_block = block.kind == "text" and isinstance(block.path[-1], int)
    path = dotted((*block.path, "text") if in_block else block.path)
    return Part(path, len(before.decode(errors="ignore")), tokens, changes, cut.marked)


def _stretches(start: int, end: int, spans: Sequence[Span]) -> list[tuple[int, int, bool]]:
    """Of one block. A few fixed words at its edge, such as "Question:", go with what changes."""
    found, done = [], start
    for begin, stop in spans:
        begin, stop = max(begin, start), min(stop, end)
        is_whole = stop == end and begin <= start + TAG_BYTES
        if stop > begin and (is_whole or stop - begin >= LEAST_RUN_BYTES):
            if begin - done > TAG_BYTES:
                found.append((done, done := begin, False))
            found.append((done, done := stop, True))
    return [*found, (done, end, False)] if done < end else found
