"""The provider's cache, as the rules and the bills so far show it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress, count
from typing import NamedTuple

from warmfront.cache.entries import Entries, Entry
from warmfront.cache.lookup import Plan, Prefix, Write, find_hit, plan
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.request import TrackedRequest

_MOST_ENTRIES = 60_000
"""Expired entries count too: they are what tells an expiry from new content."""
_MOST_READ_CANDIDATES = 8
_SIZE_TOLERANCE = 0.5


@dataclass(slots=True)
class Note:
    """What is known about an entry besides its lifetime."""

    workspace: str
    model: str
    written_s: float | None = None
    """When the request started that paid for it. None if it was warm before the log began."""
    reads: int = 0
    measured: bool = False
    """A bill gave its size, as a read or a write."""
    certain: bool = False
    """A write's bill did. A read's does not say which entry was read."""


class LiveEntry(NamedTuple):
    key: bytes
    workspace: str
    model: str
    tokens: int
    reads: int
    ttl_s: int
    expires_s: float
    """Seconds since the epoch."""
    size_bytes: int | None = None
    tier: str = "memory"
    """`memory`, `disk`, or `provider` for an entry that the rules say a provider holds."""


class Outcome(NamedTuple):
    """What a request did to the cache: by its bill, or else by the rules."""

    usage: Usage
    reached: int
    """The last block that it read, or -1."""
    billed: bool


class Mirror:
    def __init__(self) -> None:
        self.entries = Entries()
        self.notes: dict[bytes, Note] = {}

    def last_entry(self, request: TrackedRequest, below: int | None = None) -> int:
        """The last block before `below` at which an entry, live or not, ends. -1 if none."""
        keys = request.keys[:below]
        found = map(self.notes.__contains__, reversed(keys))
        return next(compress(count(len(keys) - 1, -1), found), -1)

    def predict(self, request: TrackedRequest, rules: Rules) -> Plan:
        """Apply the rules. The request's sizes take up what earlier bills have measured."""
        prompt, keys, sizes = request.prompt, request.keys, request.sizes
        last = self.last_entry(request)
        hit = None
        if last >= 0:
            for marker in prompt.markers:
                if marker.block < last:
                    self._recall_size(request, marker.block)
            self._recall_size(request, last)
            hit = find_hit(
                prompt, keys, lambda key: self.entries.is_live(key, request.start_s), rules
            )
        if hit is not None and hit != last:
            self._recall_size(request, hit)
        return plan(prompt, keys, hit, sizes.through, sizes.total, rules)

    def is_measured(self, key: bytes) -> bool:
        return key in self.notes and self.notes[key].measured

    def settle(self, request: TrackedRequest, billed: Usage, rules: Rules) -> Outcome:
        """Work out from a bill which entry was read, and pin the sizes that it gives."""
        sizes, markers = request.sizes, request.prompt.markers
        sizes.pin_total(billed.prompt_tokens)
        if rules.step_tokens:
            sizes.pin(sizes.end - 1, billed.prompt_tokens)
            return Outcome(billed, sizes.within(billed.read_tokens), billed=True)
        if markers and self._has_size(request, markers[-1].block, billed.read_tokens):
            # A few tokens may be billed as written though the last marker was read.
            return Outcome(billed, markers[-1].block, billed=True)
        if billed.written_tokens and markers:
            sizes.pin(markers[-1].block, billed.read_tokens + billed.written_tokens)
            long = [marker.block for marker in markers[:-1] if marker.ttl_s > rules.short_ttl_s]
            if long and billed.long_write_tokens and billed.short_write_tokens:
                sizes.pin(long[-1], billed.read_tokens + billed.long_write_tokens)
        reached = self._read_block(request, billed) if billed.read_tokens else -1
        return Outcome(billed, reached, billed=True)

    def commit(self, request: TrackedRequest, outcome: Outcome, rules: Rules) -> None:
        """Renew what was read and store what was written."""
        keys, sizes, reached = request.keys, request.sizes, outcome.reached
        wrote = outcome.usage.written_tokens > 0 or rules.step_tokens > 0
        if outcome.usage.read_tokens and reached >= 0 and (note := self.notes.get(keys[reached])):
            note.reads += 1
            self.entries.renew(keys[reached], request.start_s)
            self._measure(request, reached, note, outcome)
        for marker in request.prompt.markers:
            block, tokens = marker.block, sizes.through(marker.block)
            paid = block > reached
            billed_size = outcome.billed and sizes.is_pinned(block) and not rules.step_tokens
            if (paid and not wrote) or (tokens < rules.min_tokens and not billed_size):
                continue
            write = Write(Prefix(block, keys[block], tokens), marker.ttl_s)
            visible_s = request.visible_s if paid else request.start_s
            self.entries.write(write, request.start_s, visible_s, paid=paid)
            note = self.notes.get(keys[block])
            if note is None:
                note = self.notes[keys[block]] = Note(request.workspace, request.model)
            if paid:
                note.written_s = request.start_s
            note.measured |= outcome.billed and sizes.is_pinned(block)
            note.certain |= paid and outcome.billed and marker is request.prompt.markers[-1]
            request.cached = True
        request.cached |= outcome.usage.read_tokens > 0
        if len(self.notes) > _MOST_ENTRIES:
            for key in self.entries.expire(-math.inf, keep=_MOST_ENTRIES):
                del self.notes[key]

    def imply(self, earlier: TrackedRequest, block: int, rules: Rules) -> None:
        """Where any prefix can be read, an earlier request has left an entry at every block."""
        key, tokens = earlier.keys[block], earlier.sizes.through(block)
        if tokens >= rules.min_tokens and earlier.prompt.markers:
            note = self.notes.setdefault(
                key, Note(earlier.workspace, earlier.model, earlier.start_s)
            )
            old = self.entries.get(key)
            tokens = old.tokens if old and note.measured else tokens
            write = Write(Prefix(block, key, tokens), earlier.prompt.markers[-1].ttl_s)
            self.entries.write(write, earlier.start_s, earlier.visible_s)

    def live(self, now_s: float) -> Iterator[LiveEntry]:
        for key, note in self.notes.items():
            if (entry := self.entries.get(key)) and now_s < entry.expires_s:
                yield LiveEntry(
                    key,
                    note.workspace,
                    note.model,
                    entry.tokens,
                    note.reads,
                    entry.ttl_s,
                    entry.expires_s,
                    tier="provider",
                )

    def entry(self, request: TrackedRequest, block: int) -> Entry | None:
        return self.entries.get(request.keys[block]) if block >= 0 else None

    def _recall_size(self, request: TrackedRequest, block: int) -> None:
        if (entry := self.entry(request, block)) and self.notes[request.keys[block]].measured:
            request.sizes.pin(block, entry.tokens)

    def _measure(self, request: TrackedRequest, block: int, note: Note, outcome: Outcome) -> None:
        entry = self.entry(request, block)
        if entry and outcome.billed and not note.certain and request.sizes.is_pinned(block):
            note.measured = True
            self.entries.put(
                request.keys[block], entry._replace(tokens=request.sizes.through(block))
            )

    def _read_block(self, request: TrackedRequest, billed: Usage) -> int:
        """The block at which the billed read ends: a known entry if one fits, else a guess."""
        sizes, markers, read = request.sizes, request.prompt.markers, billed.read_tokens
        # Whatever was written lies beyond the read.
        below = markers[-1].block + (not billed.written_tokens) if markers else 0
        unsure, block = [], below
        for _ in range(_MOST_READ_CANDIDATES):
            block = self.last_entry(request, block)
            if block < 0:
                break
            if self._has_size(request, block, read):
                sizes.pin(block, read)
                return block
            if not self._is_certain(request, block):
                unsure.append(block)
        nearest = min(sizes.nearest(read), below - 1)
        if markers and not billed.written_tokens and not sizes.is_pinned(markers[-1].block):
            # Had it stopped short of the last marker, the rest would have been written.
            unsure.append(markers[-1].block)
        unsure += [marker.block for marker in markers if marker.block == nearest]
        best = min(unsure, key=lambda block: abs(sizes.through(block) - read), default=None)
        if best is None or abs(sizes.through(best) - read) > _SIZE_TOLERANCE * read:
            return nearest
        if self._is_certain(request, best):
            return nearest
        sizes.pin(best, read)
        return best

    def _has_size(self, request: TrackedRequest, block: int, tokens: int) -> bool:
        entry = self.entry(request, block)
        return (
            entry is not None and entry.tokens == tokens and self.is_measured(request.keys[block])
        )

    def _is_certain(self, request: TrackedRequest, block: int) -> bool:
        note = self.notes.get(request.keys[block])
        return note is not None and note.certain
