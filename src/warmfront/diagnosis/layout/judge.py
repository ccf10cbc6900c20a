"""Finds fixed text that stands behind changing text, and draws each kind of prompt.

Live traffic is judged by what a kind has held so far. A log is judged again at its end, by what
the kind held throughout, so that its second request is found too and early chance is taken back.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.rules import Rules
from warmfront.diagnosis import fixes
from warmfront.diagnosis.explain import Case, Loss
from warmfront.diagnosis.facts import Facts
from warmfront.diagnosis.judging import Context
from warmfront.diagnosis.layout.kinds import Kind, Kinds
from warmfront.diagnosis.layout.parts import Cut, Part, cut_up, part_of
from warmfront.diagnosis.layout.right_order import Layout, Opening, draw, lifetime_s
from warmfront.diagnosis.layout.runs import LEAST_RUN_BYTES, Flat, find_all, flatten
from warmfront.diagnosis.lineage.content import Kinship
from warmfront.diagnosis.outline import outline
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Cause, Diagnosis, Miss, Pattern
from warmfront.diagnosis.texts import without_stamps
from warmfront.diagnosis.thresholds import floor_tokens, slack_tokens
from warmfront.prompt.model import Tier, unshared_bytes

_MOST_BLOCKS = 200
_MOST_BYTES = 2 << 20
_MOST_LAYOUTS = 1000
_WORTH_MOVING_TOKENS = 512
"""Less, such as a closing reminder, is often last on purpose."""
_REACHES_MINIMUM_TOKENS = 200
"""This much is worth moving if the fixed start is too short to be cached without it."""
_STAMP_BYTES = 2000
_SURE_REQUESTS = 6
_VAGUER = (Cause.SYSTEM_CHANGED, Cause.MESSAGES_CHANGED, Cause.NO_MARKER, Cause.BELOW_MINIMUM)
_ACCIDENTS = (Pattern.WHITESPACE, Pattern.KEY_ORDER)


class _Sample(NamedTuple):
    request: TrackedRequest
    flat: Flat
    cuts: list[Cut]
    rules: Rules


@dataclass(slots=True)
class _Tally:
    """Of one part, over a kind's requests."""

    digest: int
    tokens: int = 0
    requests: int = 0
    changes: int = 0


@dataclass(slots=True)
class _Notes:
    last: _Sample | None = None
    misordered: _Sample | None = None
    """The latest with fixed text behind a change. The program may have been mended since."""
    tallies: dict[tuple[Tier, int], _Tally] = field(default_factory=dict)
    ahead: int | None = None
    """A digest of the changing text ahead of the fixed text, without its times and ids."""
    losses: int = 0
    continued: bool = False
    """Whether a conversation has gone on from one of its requests."""
    openings: list[Opening] = field(default_factory=list)


class LayoutJudge:
    def __init__(self, context: Context, *, hindsight: bool) -> None:
        """With `hindsight` nothing is judged until `finish`, and each opening is kept till then."""
        self._context, self._hindsight = context, hindsight
        self._kinds = Kinds(_Notes, self._ended, context.limits.kinds_bytes)
        self._layouts: list[Layout] = []
        self._opened: LRUCache[str, _Notes] = LRUCache(context.limits.open_conversations)

    def judge(self, facts: Facts, case: Case, diagnosis: Diagnosis) -> None:
        request, rules, parent = case.request, case.rules, case.parent
        if parent and parent.kinship is not Kinship.FORK:
            grew = len(request.digests) > len(parent.request.digests)
            if grew and request.conversation in self._opened:
                self._opened.pop(request.conversation).continued = True
            return
        caches = rules.takes_markers or rules.automatic
        if not caches or not 0 < len(request.digests) <= _MOST_BLOCKS or diagnosis.dropped_system:
            return
        if not 0 < len((flat := flatten(request)).text) <= _MOST_BYTES:
            return
        root = request.keys[flat.first_block - 1] if flat.first_block else request.root
        held_bytes = 0 if self._context.limits.shares_blocks else unshared_bytes(request.prompt)
        if (placed := self._kinds.place(root, flat, held_bytes)) is None:
            return
        kind, spans = placed
        notes, cuts = kind.notes, cut_up(request, flat, spans) if kind.requests > 1 else []
        earlier, notes.last = notes.last, _Sample(request, flat, cuts, rules)
        self._opened[request.conversation] = notes
        if kind.requests == 2 and earlier:
            _count_first(notes, earlier, kind)
        ahead = _count(notes, flat, cuts)
        stamped, notes.ahead = ahead is not None and notes.ahead in (None, ahead), ahead
        alive = earlier is not None and request.start_s - earlier.request.start_s < lifetime_s(
            request, rules
        )
        # No order lets a request read what another is still writing.
        alive &= not (diagnosis.miss and diagnosis.miss.cause is Cause.CONCURRENT_WRITE)
        opening = Opening(
            diagnosis,
            facts.tariff,
            facts.prefill_s,
            case.outcome.usage,
            request.start_s,
            _front_tokens(cuts),
            alive,
            stamped,
        )
        fixed_tokens = _fixed_tokens(cuts)
        if self._hindsight:
            notes.openings.append(opening)
            if opening.front_tokens < fixed_tokens:
                notes.misordered = notes.last
        elif _loses(opening, fixed_tokens, rules):
            notes.losses += 1
            if _is_sure(kind, notes.losses) and self._blame(opening, notes, None):
                assert diagnosis.miss
                diagnosis.miss.outline = outline(case, fixed_tokens, None)

    def finish(self) -> list[Layout]:
        """Put the misses into their diagnoses, and give each kind that came more than once."""
        self._kinds.end()
        return self._layouts

    def _ended(self, kind: Kind[_Notes]) -> None:
        notes = kind.notes
        self._judge_all(kind, notes)
        # An open conversation may still hold the notes.
        notes.last, notes.misordered, notes.openings = None, None, []

    def _judge_all(self, kind: Kind[_Notes], notes: _Notes) -> None:
        if len(notes.openings) < 2 or notes.last is None or not kind.runs or kind.absorbed:
            return
        _, _, cuts, rules = notes.last
        fixed_tokens = _fixed_tokens(cuts)
        losers = [each for each in notes.openings if _loses(each, fixed_tokens, rules)]
        sure = _is_sure(kind, len(losers)) or _is_sure_of_two(kind, losers, cuts)
        if sure and notes.misordered:
            notes.last = notes.misordered
        elif kind.is_trusted:
            sure = False
        else:
            return
        request, _, _, rules = notes.last
        layout = draw(
            _parts(notes), notes.openings, request, rules, continued=notes.continued, moves=sure
        )
        if sure:
            layout.fix = _fix(notes, keeps_markers=layout.keeps_markers)
            layout.misses = sum([self._blame(each, notes, layout) for each in losers])
        if len(self._layouts) < _MOST_LAYOUTS or layout.misses:
            self._layouts.append(layout)

    def _blame(self, opening: Opening, notes: _Notes, layout: Layout | None) -> bool:
        """Put the miss down to the order, unless it has a cause that says more."""
        diagnosis, last = opening.diagnosis, notes.last
        assert last
        if (known := diagnosis.miss) and _says_more(known, opening):
            return False
        parts = layout.parts if layout else _parts(notes)
        changing = parts[_first_change(parts)]
        fix = layout.fix if layout else _fix(notes, keeps_markers=notes.continued)
        loss = Loss(Cause.FIXED_TEXT_LAST, _fixed_tokens(last.cuts), fix, path=changing.path)
        miss = self._context.priced(
            loss, opening.usage, last.rules, opening.tariff, opening.prefill_s, diagnosis
        )
        miss.offset, miss.outline = changing.offset, known.outline if known else ()
        diagnosis.miss, diagnosis.unjudged = miss, None
        return True


def _fixed_tokens(cuts: list[Cut]) -> int:
    return sum(cut.tokens for cut in cuts if cut.fixed)


def _front_tokens(cuts: list[Cut]) -> int:
    tokens = 0
    for cut in cuts:
        if not cut.fixed:
            break
        tokens += cut.tokens
    return tokens


def _loses(opening: Opening, fixed_tokens: int, rules: Rules) -> bool:
    """Whether it would have read much more, had all of the fixed text stood first."""
    behind_tokens = fixed_tokens - opening.front_tokens
    least = min(_WORTH_MOVING_TOKENS, 2 * floor_tokens(rules))
    if opening.front_tokens < rules.min_tokens:
        least = min(least, _REACHES_MINIMUM_TOKENS)
    unread_tokens = fixed_tokens - opening.usage.read_tokens
    worth = behind_tokens >= least and unread_tokens >= max(least, slack_tokens(rules))
    return opening.follows_in_time and worth and fixed_tokens >= rules.min_tokens


def _is_sure(kind: Kind[_Notes], losses: int) -> bool:
    """One loss may be an edit of the prompt, and three requests may share a document by chance."""
    return (
        losses >= 2 and kind.is_trusted and (not kind.has_shrunk or kind.requests >= _SURE_REQUESTS)
    )


def _is_sure_of_two(kind: Kind[_Notes], losers: list[Opening], cuts: list[Cut]) -> bool:
    """With only two requests of a kind, it takes instructions that end the system prompt."""
    system = [cut for cut in cuts if cut.tier is Tier.SYSTEM]
    ends_system = len(system) > 1 and system[-1].fixed and system[-1].tokens >= _WORTH_MOVING_TOKENS
    unexplained = len(losers) == 1 and losers[0].diagnosis.miss is None
    return kind.requests == 2 and not kind.rivals and ends_system and unexplained


def _says_more(miss: Miss, opening: Opening) -> bool:
    if miss.cause not in _VAGUER or miss.pattern in _ACCIDENTS:
        return True
    return opening.only_stamp_changed and miss.pattern in (Pattern.TIMESTAMP, Pattern.ID)


def _changing(cuts: list[Cut]) -> list[tuple[tuple[Tier, int], Cut]]:
    """Each part that changes, with its place among those of its tier."""
    places: Counter[Tier] = Counter()
    found = []
    for cut in cuts:
        if not cut.fixed:
            places[cut.tier] += 1
            found.append(((cut.tier, places[cut.tier]), cut))
    return found


def _count(notes: _Notes, flat: Flat, cuts: list[Cut]) -> int | None:
    """Count each part's change. Gives a digest of what changes ahead of fixed text, if short."""
    ahead, last_fixed = b"", max((cut.start for cut in cuts if cut.fixed), default=0)
    for place, cut in _changing(cuts):
        text = flat.text[cut.start : cut.end]
        tally = notes.tallies.get(place) or notes.tallies.setdefault(place, _Tally(hash(text)))
        tally.changes += tally.digest != (digest := hash(text))
        tally.digest, tally.tokens, tally.requests = (
            digest,
            tally.tokens + cut.tokens,
            tally.requests + 1,
        )
        ahead += text if cut.start < last_fixed else b""
    return (
        hash(without_stamps(ahead.decode(errors="ignore")))
        if 0 < len(ahead) < _STAMP_BYTES
        else None
    )


def _count_first(notes: _Notes, first: _Sample, kind: Kind[_Notes]) -> None:
    """A kind's first request can be cut up only once a second has shown what is fixed."""
    if (spans := find_all(kind.runs, first.flat.text)) is not None:
        notes.ahead = _count(notes, first.flat, cut_up(first.request, first.flat, spans))


def _parts(notes: _Notes) -> list[Part]:
    assert notes.last
    request, flat, cuts, _ = notes.last
    tallies = {cut: notes.tallies[place] for place, cut in _changing(cuts)}
    parts = []
    for cut in cuts:
        tokens, changes = cut.tokens, 0.0
        if tally := tallies.get(cut):
            tokens = round(tally.tokens / tally.requests)
            # A block that is too short to be a run is fixed all the same if it never changed.
            is_fixed = tally.requests > 1 and cut.end - cut.start < LEAST_RUN_BYTES
            changes = max(tally.changes, not is_fixed) / max(tally.requests - 1, 1)
        parts.append(part_of(cut, request, flat, tokens, changes))
    return parts


def _first_change(parts: list[Part]) -> int:
    return next((at for at, part in enumerate(parts) if part.changes), 0)


def _fix(notes: _Notes, *, keeps_markers: bool) -> str:
    assert notes.last
    parts = _parts(notes)
    first = _first_change(parts)
    behind = [part for part in parts[first:] if not part.changes]
    largest = max(behind, key=lambda part: part.tokens, default=parts[first])
    changing = fixes.place_words(parts[first].path, parts[first].offset)
    return fixes.for_order(
        fixes.place_words(largest.path, largest.offset),
        sum(part.tokens for part in behind),
        "the start of that block" if changing == largest.path else changing,
        notes.last.request.sent,
        notes.last.rules,
        keeps_markers=keeps_markers,
    )
