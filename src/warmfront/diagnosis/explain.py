"""Why a request read less than it could have.

Three questions, in order. Did it change something in the request that it continues? Was there an
entry for its exact prefix that it did not get? Did it repeat a prefix that nobody could cache?
Each answer names the tokens that would have been read, and counts only if they exceed the read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from warmfront.cache.lookup import in_reach
from warmfront.cache.prompt_cache import Entry
from warmfront.cache.rules import Rules
from warmfront.diagnosis import fixes
from warmfront.diagnosis.change import Change, content_change, stamp_change, value_change
from warmfront.diagnosis.clock import ANY_ZONE_S, current_time
from warmfront.diagnosis.lineage.content import Kinship, Parent
from warmfront.diagnosis.lookalikes import alike_prefixes, common_tokens
from warmfront.diagnosis.mirror import Mirror, Outcome
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Cause
from warmfront.diagnosis.thresholds import floor_tokens, slack_tokens
from warmfront.prompt.model import Tier, dotted

_WORTH_A_FIX_TOKENS = 200
_ESTIMATE_ERROR = 0.25
_SLOW_FIRST_TOKEN_S = 5
"""Where a log does not say when a writer began to answer, it may have taken this long."""


class Loss(NamedTuple):
    cause: Cause
    readable_tokens: int
    """What would have been read but for the cause."""
    fix: str
    change: Change | None = None
    path: str | None = None
    """Of the last readable block, where nothing changed."""
    tentative: bool = False
    """It counts only if the conversation's next request loses in the same way."""


class Neighbour(NamedTuple):
    """An earlier request, related or not."""

    request: TrackedRequest
    shared: int
    """Leading blocks with the same prefix keys."""


class _Left(NamedTuple):
    """An entry that an earlier request left."""

    block: int
    tokens: int
    is_live: bool


@dataclass(slots=True)
class Case:
    """A request with its outcome, against the cache as it was before."""

    request: TrackedRequest
    body: Mapping[str, Any] | None
    outcome: Outcome
    """Predicted, until a bill replaces it."""
    estimated: bool
    """Whether the predicted read rests on an estimate."""
    parent: Parent | None
    neighbours: Sequence[Neighbour]
    mirror: Mirror
    rules: Rules
    evicted: bool = False
    _alike: dict[tuple[int, int], list[int]] = field(default_factory=dict)

    @property
    def is_next_turn(self) -> bool:
        """Whether it adds one turn at most to its parent, so that none can have come between."""
        parent = self.parent
        return bool(
            parent and parent.is_extended and self.request.turns_after(parent.shared - 1) < 2
        )

    def explain(self) -> Loss | None:
        block = self.mirror.last_entry(self.request)
        unread = self._unread_entry(block)
        changed, was_live = self._change(max(block, self.outcome.reached))
        if changed and unread and unread.cause is Cause.EXPIRED and not was_live:
            # The unchanged part had expired too, so undoing the change would have saved nothing.
            return unread
        if changed and (unread is None or changed.readable_tokens >= unread.readable_tokens):
            return changed
        found, spoiled = unread or self._repeat(), self._spoiled_repeat()
        if (
            spoiled
            and found
            and spoiled.readable_tokens - found.readable_tokens < self._floor_tokens
        ):
            return found
        return spoiled or found

    def loss_as_sequel_to(self, before: TrackedRequest) -> Loss | None:
        """The loss to a change, if the request is meant to continue another however unlike."""
        entry = self._left_by(before, None)
        if entry is None or not self.request.prompt.markers:
            return None
        block = entry.block
        kept = self.request.keys[block : block + 1] == before.keys[block : block + 1]
        return None if kept else self._loss_to_change(before, entry.tokens)

    def _exceeds_read(self, tokens: int, by: int = 0) -> bool:
        return tokens - self.outcome.usage.read_tokens > max(by - 1, slack_tokens(self.rules))

    @property
    def _floor_tokens(self) -> int:
        return floor_tokens(self.rules)

    def _at(self, block: int, cause: Cause, tokens: int, fix: str) -> Loss:
        return Loss(cause, tokens, fix, path=dotted(self.request.prompt.blocks[block].path))

    def _unread_entry(self, block: int) -> Loss | None:
        entry = self.mirror.entry(self.request, block)
        if entry is None or block <= self.outcome.reached:
            return None
        tokens = self.request.sizes.through(block)
        # A server reads to the token, so a size that no bill gave would pass for a small loss.
        rough = self.rules.evicts and not self.mirror.is_measured(self.request.keys[block])
        margin = round(_ESTIMATE_ERROR * tokens) if rough else 0
        if (
            not self._exceeds_read(tokens, margin)
            or (found := self._obstacle(block, entry)) is None
        ):
            return None
        if found[0] is Cause.UNEXPLAINED and (change := self._stamp(block) or self._suspect()):
            return Loss(change.cause, tokens, fixes.for_change(change, self.rules), change)
        return self._at(block, found[0], tokens, found[1])

    def _obstacle(self, block: int, entry: Entry) -> tuple[Cause, str] | None:
        """What kept the request from an entry for its very prefix. None if it was no loss."""
        request, rules = self.request, self.rules
        markers, expired = request.prompt.markers, request.start_s >= entry.expires_s
        if not markers or block > markers[-1].block:
            return None if expired else (Cause.NO_MARKER, fixes.UNMARKED)
        if expired and rules.ttl_known:
            return Cause.EXPIRED, fixes.for_expiry(
                request.start_s - entry.used_s, entry.ttl_s, rules
            )
        note = self.mirror.notes.get(request.keys[block])
        written_s = note.written_s if note else entry.used_s
        if request.start_s < entry.visible_s:
            # Live exchanges arrive as they end, so the other request may be the later one.
            overlapped = written_s is not None and written_s < request.visible_s
            return (Cause.CONCURRENT_WRITE, fixes.CONCURRENT) if overlapped else None
        if block not in in_reach(request.prompt, rules):
            return Cause.OUT_OF_LOOKBACK, fixes.for_lookback(rules)
        if self.evicted:
            return Cause.EVICTED, fixes.EVICTED
        if not self.outcome.billed:
            return (Cause.UNEXPLAINED, fixes.BEST_EFFORT) if expired else None
        if rules.evicts:
            return Cause.EVICTED, fixes.EVICTED_OR_ROUTED
        if rules.automatic:
            return Cause.UNEXPLAINED, fixes.BEST_EFFORT
        maybe_early = written_s == entry.visible_s > request.start_s - _SLOW_FIRST_TOKEN_S
        return Cause.UNEXPLAINED, fixes.UNTIMED if maybe_early else fixes.RULES_SAY_HIT

    def _stamp(self, block: int) -> Change | None:
        """The current time within an unread prefix, which the offline provider never reuses."""
        prompt = self.request.prompt
        spot = current_time(prompt, [self.request.start_s], ANY_ZONE_S)
        return stamp_change(prompt, *spot, self.body) if spot and spot[0] <= block else None

    def _suspect(self) -> Change | None:
        if self.parent is None:
            return None
        before, after = self.parent.request.suspects, self.request.suspects
        for name in before:
            if before[name] != after.get(name, before[name]):
                cause = Cause.MODEL_CHANGED if name == "model" else Cause.SETTINGS_CHANGED
                return value_change(cause, 0, name, before[name], after[name])
        return None

    def _change(self, matched: int) -> tuple[Loss | None, bool]:
        """The loss to a change, and whether the entry that it lost was still alive.

        Up to the block `matched`, the request has an entry of its own, whatever the change.
        """
        parent = self.parent
        if not self.request.prompt.markers or (parent and parent.is_extended):
            return None, False
        if parent is None:
            losses = filter(None, (self._lookalike(each, matched) for each in self.neighbours))
            return max(losses, key=lambda loss: loss.readable_tokens, default=None), True
        before, edited = parent.request, parent.kinship is Kinship.EDIT
        entry = self._left_by(before, None if edited else _common_end(parent))
        if entry is None or entry.block < parent.shared:
            return None, False
        own_block = entry.block - before.first_message + self.request.first_message
        expired_fork = parent.kinship is Kinship.FORK and not entry.is_live
        if expired_fork or (not edited and own_block <= matched):
            return None, False
        return self._loss_to_change(before, entry.tokens), entry.is_live

    def _left_by(self, before: TrackedRequest, below: int | None) -> _Left | None:
        """The longest entry of an earlier request that ends before a block."""
        block = self.mirror.last_entry(before, below)
        if (entry := self.mirror.entry(before, block)) is None:
            return None
        note = self.mirror.notes.get(before.keys[block])
        tokens = note.tokens if note else before.sizes.through(block)
        return _Left(block, tokens, self.request.start_s < entry.expires_s)

    def _loss_to_change(self, before: TrackedRequest, tokens: int) -> Loss | None:
        request = self.request
        tokens = min(tokens, request.sizes.through(request.prompt.markers[-1].block))
        if not self._exceeds_read(tokens):
            return None
        change = self.difference(before)
        if change is None:
            return None
        return Loss(change.cause, tokens, fixes.for_change(change, self.rules), change)

    def difference(self, before: TrackedRequest) -> Change | None:
        if before.model != self.request.model:
            return value_change(Cause.MODEL_CHANGED, 0, "model", before.model, self.request.model)
        return content_change(before.prompt, self.request.prompt, self.body)

    def _alike_prefixes(self, before: TrackedRequest, shared: int) -> list[int]:
        """Two causes ask this of each neighbour, and it searches their texts."""
        if (key := (id(before), shared)) not in self._alike:
            self._alike[key] = alike_prefixes(before, self.request, shared)
        return self._alike[key]

    def _lookalike(self, neighbour: Neighbour, matched: int) -> Loss | None:
        before, shared = neighbour
        if shared <= self.outcome.reached:
            # It read past the point where the two part, so that change cost it nothing.
            return None
        entry = self._left_by(before, None)
        if entry is None or entry.block < shared or not self._exceeds_read(entry.tokens):
            return None
        for block in reversed(self._alike_prefixes(before, shared)):
            entry = self._left_by(before, block + 1)
            if entry and entry.block == block and entry.is_live:
                break
        else:
            return None
        if block - before.first_message + self.request.first_message <= matched:
            return None
        if shared < before.first_message:
            worth = self._exceeds_read(entry.tokens, min(self._floor_tokens, _WORTH_A_FIX_TOKENS))
        else:
            # A question that varies after a document wants a marker, not a different question.
            same = self.request.sizes.through(shared - 1) + common_tokens(
                before, self.request, shared
            )
            worth = entry.tokens - same >= self._floor_tokens
        return self._loss_to_change(before, entry.tokens) if worth else None

    def _repeat(self) -> Loss | None:
        """A prefix was sent before, and no entry ends where it does."""
        if self.rules.step_tokens:
            return None
        best: tuple[int, int, Neighbour] | None = None
        for neighbour in self.neighbours:
            before, shared = neighbour
            if abs(self.request.start_s - before.start_s) < self._lifetime_s(before):
                tokens = self.request.sizes.through(shared - 1)
                partial = 0 if self.parent else common_tokens(before, self.request, shared)
                if best is None or tokens + partial > best[0] + best[1]:
                    best = tokens, partial, neighbour
        if best is None or not self._exceeds_read(best[0] + best[1]):
            return None
        tokens, partial, neighbour = best
        return self._marked_repeat(neighbour) or self._unmarked_repeat(neighbour, tokens, partial)

    def _spoiled_repeat(self) -> Loss | None:
        """A prefix would repeat but for a timestamp or the like, whether it is marked or not.

        Whoever stops marking such a prefix saves the write premium, and still loses the read.
        """
        request = self.request
        if self.parent and self.parent.is_extended:
            return None
        if not self._exceeds_read(self.outcome.usage.prompt_tokens, self._floor_tokens):
            return None
        for before, shared in sorted(self.neighbours, key=lambda each: -each.request.start_s):
            if abs(request.start_s - before.start_s) >= self._lifetime_s(before):
                continue
            if not self.outcome.reached < shared < before.first_message:
                continue
            digests = set(request.digests)
            alike = self._alike_prefixes(before, shared)
            same = [
                at for at in alike if at < before.first_message or before.digests[at] in digests
            ]
            tokens = before.sizes.through(same[-1]) if same else 0
            if tokens < self.rules.min_tokens or not self._exceeds_read(tokens, self._floor_tokens):
                continue
            if (change := self.difference(before)) and change.pattern:
                return Loss(change.cause, tokens, fixes.for_change(change, self.rules), change)
        return None

    def _lifetime_s(self, before: TrackedRequest) -> int:
        markers = before.prompt.markers
        return markers[0].ttl_s if markers else self.rules.short_ttl_s

    def _marked_repeat(self, neighbour: Neighbour) -> Loss | None:
        """The earlier request marked it, and nothing was stored."""
        request, rules, usage = self.request, self.rules, self.outcome.usage
        before, shared = neighbour
        marked = [m.block for m in before.prompt.markers if m.block < shared and m.path]
        if not marked or not request.prompt.markers or marked[-1] <= self.outcome.reached:
            return None
        block, tokens = marked[-1], request.sizes.through(marked[-1])
        if not self._exceeds_read(tokens) or self.mirror.entry(request, block):
            return None
        if tokens >= rules.min_tokens:
            if self.evicted:
                return self._at(block, Cause.EVICTED, tokens, fixes.EVICTED)
            if before.cached or before.sizes.through(block) >= rules.min_tokens:
                return self._at(block, Cause.UNEXPLAINED, tokens, fixes.IGNORED_MARKERS)
        elif request.sizes.through(shared - 1) >= rules.min_tokens:
            return None
        if usage.written_tokens and 4 * tokens < rules.min_tokens:
            return None
        return self._at(block, Cause.BELOW_MINIMUM, tokens, fixes.for_minimum(rules))

    def _unmarked_repeat(self, neighbour: Neighbour, tokens: int, partial: int) -> Loss | None:
        request, (before, shared) = self.request, neighbour
        blocks, caches = request.prompt.blocks, bool(request.prompt.markers)
        block = shared - 1
        # A fork repeats a reply that was never the end of a request.
        while caches and self.parent and block >= 0 and blocks[block].role == "assistant":
            block -= 1
            tokens = request.sizes.through(block)
        split = partial >= self._floor_tokens or (partial and tokens < self.rules.min_tokens)
        tokens += partial if split else 0
        if tokens < self.rules.min_tokens or not self._exceeds_read(tokens, self._floor_tokens):
            return None
        if self.mirror.last_entry(request) >= block >= 0 and not split:
            return None
        if split:
            return self._unsplit(before, tokens)
        if caches and before.cached and blocks[block].tier is Tier.TOOLS and not self.parent:
            # Two agents may share their tools and each cache well. A third in a row is a pattern.
            request.tool_repeats = before.tool_repeats + 1
            if request.tool_repeats < 2:
                return None
        return self._at(block, Cause.NO_MARKER, tokens, fixes.UNMARKED)

    def _unsplit(self, before: TrackedRequest, tokens: int) -> Loss | None:
        """What repeats and what varies stand in one block."""
        change = self.difference(before)
        if change is None:
            return None
        in_system = change.cause is Cause.SYSTEM_CHANGED and (before.cached or change.pattern)
        return Loss(change.cause if in_system else Cause.NO_MARKER, tokens, fixes.UNSPLIT, change)


def _common_end(parent: Parent) -> int:
    return parent.request.first_message + parent.common_messages
