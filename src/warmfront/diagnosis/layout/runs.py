"""A request as one text, and the runs of it that other requests have too."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from warmfront.diagnosis.chunks import pieces, utf8
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.texts import text_of
from warmfront.prompt.model import Block, Tier

LEAST_RUN_BYTES = 128
"""Shorter texts, such as a heading, are shared by chance."""
TAG_BYTES = 2
"""Each block's text follows a zero and the first letter of its role."""
_STAND_IN_COPIES = 8

Span = tuple[int, int]


class Flat(NamedTuple):
    """The system prompt and the messages. Tools cannot move, so they are left out."""

    text: bytes
    first_block: int
    starts: list[int]
    """Of each block, and last the text's end."""


def flatten(request: TrackedRequest) -> Flat:
    first = request.tier_start(Tier.SYSTEM)
    texts = list(map(_tagged, request.prompt.blocks[first:]))
    return Flat(b"".join(texts), first, list(accumulate(map(len, texts), initial=0)))


def find_all(runs: Sequence[bytes], text: bytes) -> list[Span] | None:
    """Where the runs stand, in their order. None unless each is there whole."""
    spans, end = [], 0
    for run in runs:
        # A search for a long run would first have to study all of it.
        start = text.find(run[:LEAST_RUN_BYTES], end)
        if start >= 0 and not text.startswith(run, start):
            start = text.find(run, start)
        if start < 0:
            return None
        spans.append((start, end := start + len(run)))
    return spans


def common_spans(runs: Sequence[bytes], text: bytes, cut: Sequence[bytes]) -> list[Span]:
    """The stretches of `text` that stand in one of the runs too. `cut` are its pieces.

    A piece that both have is widened as far as they agree, so the time is linear in their sizes.
    """
    found = []
    places = dict(
        zip(reversed(cut), reversed(list(accumulate(map(len, cut), initial=0))[:-1]), strict=True)
    )
    for run in runs:
        at = done = 0
        for piece in pieces(run):
            if at >= done and (place := places.get(piece)) is not None:
                before = _agreeing(run, at, text, place, min(at - done, place), -1)
                after = _agreeing(run, at, text, place, min(len(run) - at, len(text) - place), 1)
                found.append((place - before, place + after))
                done = at + after
            at += len(piece)
    spans, end = [], 0
    for start, stop in sorted(found):
        if stop - (start := max(start, end)) >= LEAST_RUN_BYTES:
            spans.append((start, end := stop))
    return spans


def _agreeing(one: bytes, at: int, other: bytes, place: int, most: int, way: int) -> int:
    """How many bytes are equal from two positions, forwards (1) or backwards (-1)."""
    equal, step = 0, 64
    while step and equal < most:
        size = min(step, most - equal)
        shift = equal if way > 0 else -equal - size
        if other.startswith(one[at + shift : at + shift + size], place + shift):
            equal, step = equal + size, 2 * size
        else:
            step = size // 2
    return equal


def _tagged(block: Block) -> bytes:
    tag = b"\0" + block.role[:1].encode()
    if block.kind == "text":
        return tag + utf8(text_of(block))
    # No part of an image or a call can be moved, so it repeats whole or not at all.
    return tag + block.digest.hex().encode() * _STAND_IN_COPIES
