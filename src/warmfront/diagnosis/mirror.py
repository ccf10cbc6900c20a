"""The provider's cache, as the rules and the bills so far show it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmfront.cache.lookup import Plan, Query, Write
from warmfront.cache.prompt_cache import Entry, PromptCache
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.request import TrackedRequest

_MOST_READ_CANDIDATES = 8
_SIZE_TOLERANCE = 0.5
_CLOSE_SHARE = 0.1


@dataclass(slots=True)
class EntryNote:
    """What is known about an entry besides its lifetime."""

    workspace: str
    model: str
    tokens: int = 0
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
    def __init__(self, most_entries: int) -> None:
        self._most_entries = most_entries
        self.cache = PromptCache()
        self.notes: dict[bytes, EntryNote] = {}
        """For each entry that a marker asked for."""

    def last_entry(self, request: TrackedRequest, below: int | None = None) -> int:
        """The last block before `below` at which an entry, live or not, ends. -1 if none."""
        return self.cache.last_in(request.keys[:below])

    def predict(self, request: TrackedRequest, rules: Rules, known_tokens: int) -> Plan:
        """Apply the rules. The request's sizes take up what earlier bills have measured."""
        prompt, last, hit = request.prompt, self.last_entry(request), None
        if last >= 0:
            hit = self.cache.find(prompt, request.keys, rules, request.start_s)
            blocks = [marker.block for marker in prompt.markers if marker.block < last]
            for block in (*blocks, last, *(() if hit in (None, last) else (hit,))):
                if block is not None and self.is_measured(key := request.keys[block]):
                    request.sizes.pin(block, self.notes[key].tokens)
        return request.query(rules).plan(hit, known_tokens)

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
            sizes.pin(markers[-1].block, billed.cached_tokens)
            long = [marker.block for marker in markers[:-1] if marker.ttl_s > rules.short_ttl_s]
            if long and billed.long_write_tokens and billed.short_write_tokens:
                sizes.pin(long[-1], billed.read_tokens + billed.long_write_tokens)
        reached = self._read_block(request, billed) if billed.read_tokens else -1
        return Outcome(billed, reached, billed=True)

    def commit(self, request: TrackedRequest, outcome: Outcome, rules: Rules) -> None:
        """Renew what was read and store what was written."""
        query, reached, start_s = request.query(rules), outcome.reached, request.start_s
        read = query.prefix(reached) if outcome.usage.read_tokens and reached >= 0 else None
        if read and (note := self.notes.get(read.key)):
            note.reads += 1
            if outcome.billed and not note.certain and request.sizes.is_pinned(reached):
                note.tokens, note.measured = read.tokens, True
        writes = list(self._noted_writes(request, query, outcome))
        if outcome.billed:
            # What a bill shows to have been read was there already, known to the mirror or not.
            for write in (each for each in writes if each.prefix.block <= reached):
                self.cache.write(write, start_s, start_s, paid=False)
        done = Plan(read, tuple(writes), outcome.usage, query.covered(writes))
        self.cache.commit(done, start_s, request.visible_s)
        request.cached = bool(writes or outcome.usage.read_tokens)
        if len(self.cache) > self._most_entries:
            for key in self.cache.expire(-math.inf, keep=self._most_entries):
                self.notes.pop(key, None)

    def _noted_writes(
        self, request: TrackedRequest, query: Query, outcome: Outcome
    ) -> Iterator[Write]:
        """The markers that left an entry. A bill overrules the minimum."""
        rules, markers = query.rules, request.prompt.markers
        wrote = outcome.usage.written_tokens > 0 or rules.step_tokens > 0
        for marker in markers:
            prefix, paid = query.prefix(marker.block), marker.block > outcome.reached
            measured = outcome.billed and request.sizes.is_pinned(marker.block)
            too_short = prefix.tokens < rules.min_tokens and (rules.step_tokens or not measured)
            if too_short or (paid and not wrote):
                continue
            note = self.notes.setdefault(prefix.key, EntryNote(request.scope[1], request.model))
            note.tokens = prefix.tokens
            note.written_s = request.start_s if paid else note.written_s
            note.measured |= measured
            note.certain |= paid and outcome.billed and marker is markers[-1]
            yield Write(prefix, marker.ttl_s)

    def live(self, now_s: float) -> Iterator[LiveEntry]:
        for key, note in self.notes.items():
            if (entry := self.cache.get(key)) and now_s < entry.expires_s:
                yield LiveEntry(
                    key,
                    note.workspace,
                    note.model,
                    note.tokens,
                    note.reads,
                    entry.ttl_s,
                    entry.expires_s,
                    tier="provider",
                )

    def entry(self, request: TrackedRequest, block: int) -> Entry | None:
        return self.cache.get(request.keys[block]) if block >= 0 else None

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
        if len(unsure) > 1 and not self.cache.is_live(request.keys[unsure[0]], request.start_s):
            # Where estimates cannot tell two entries apart, the one that was alive was read.
            live = [at for at in unsure if self.cache.is_live(request.keys[at], request.start_s)]
            if live and abs(sizes.through(live[0]) - read) <= _CLOSE_SHARE * read:
                unsure = live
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
        note = self.notes.get(request.keys[block])
        return note is not None and note.measured and note.tokens == tokens

    def _is_certain(self, request: TrackedRequest, block: int) -> bool:
        note = self.notes.get(request.keys[block])
        return note is not None and note.certain
