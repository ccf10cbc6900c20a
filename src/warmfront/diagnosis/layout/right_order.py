"""The order and markers that would cost a kind of prompt least, and the bill that they give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmfront.cache.lookup import Prefix, Write, split_usage
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.layout.parts import Part
from warmfront.diagnosis.pricing import Tariff
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Diagnosis


class Opening(NamedTuple):
    """A request that starts a conversation, or stands alone."""

    diagnosis: Diagnosis
    tariff: Tariff
    prefill_s: float | None
    usage: Usage
    """By its bill, or else by the rules."""
    start_s: float
    front_tokens: int
    """Of the fixed text that it has ahead of any change."""
    follows_in_time: bool
    """Whether an entry of the last request of its kind would still have been alive."""
    only_stamp_changed: bool
    """Whether no more than a time or an id differs ahead of its fixed text."""


@dataclass(slots=True, kw_only=True)
class Layout:
    """A kind of prompt, as it is sent and as it would cost least."""

    example: Diagnosis
    first_s: float
    requests: int
    """Those that opened a conversation or stood alone."""
    continued: bool
    parts: list[Part]
    best: list[Part]
    input_usd: float | None
    best_input_usd: float | None
    """Of those requests. Both are None for a model with no price."""
    keeps_markers: bool
    """Whether the markers on what changes are worth keeping."""
    misses: int = 0
    """Those that are put down to the order."""
    fix: str = ""

    def lies_within(self, since_s: float, until_s: float) -> bool:
        return since_s <= self.first_s and (self.example.start_s or 0.0) < until_s

    @property
    def saving_usd(self) -> float:
        return (self.input_usd or 0.0) - (self.best_input_usd or 0.0)


def lifetime_s(request: TrackedRequest, rules: Rules) -> int:
    markers = request.prompt.markers
    return markers[0].ttl_s if markers else rules.short_ttl_s


def draw(
    parts: list[Part],
    openings: Sequence[Opening],
    request: TrackedRequest,
    rules: Rules,
    *,
    continued: bool,
    moves: bool,
) -> Layout:
    """`moves` is whether the order is at fault. If not, only the markers are chosen anew."""
    ordered = sorted(parts, key=lambda part: part.changes > 0) if moves else parts
    front = next((at for at, part in enumerate(ordered) if part.changes), len(ordered))
    fixed_tokens, ttl_s = sum(part.tokens for part in ordered[:front]), lifetime_s(request, rules)
    as_sent = _usd(openings, (each.usage for each in openings))
    with_others, alone = (
        _usd(openings, _usages(openings, fixed_tokens, ttl_s, rules, keeps_markers=keeps))
        for keeps in (True, False)
    )
    # A conversation reads its opening back, and what that saves is not in these sums.
    keeps = continued or (with_others or 0.0) < (alone or 0.0)
    best_usd, marks = with_others if keeps else alone, rules.takes_markers
    marks &= fixed_tokens >= rules.min_tokens
    last_marked = max((at for at, part in enumerate(parts) if part.marked), default=-1)
    under_marker = [part for part in parts[: last_marked + 1] if part.changes]
    kept = [part for part in ordered if part.changes and part.marked] + under_marker[-1:]
    best = [
        part._replace(marked=(marks and at == front - 1) or (keeps and part in kept))
        for at, part in enumerate(ordered)
    ]
    if not moves and (best_usd is None or as_sent is None or best_usd > 0.98 * as_sent):
        best, best_usd = parts, as_sent
    return Layout(
        example=openings[-1].diagnosis,
        first_s=openings[0].start_s,
        requests=len(openings),
        continued=continued,
        parts=parts,
        best=best,
        input_usd=as_sent,
        best_input_usd=best_usd,
        keeps_markers=keeps,
    )


def _usages(
    openings: Sequence[Opening], fixed_tokens: int, ttl_s: int, rules: Rules, *, keeps_markers: bool
) -> Iterator[Usage]:
    """What each would be billed with the fixed text first, and a marker at its end."""
    for opening in openings:
        usage = opening.usage
        fixed = min(fixed_tokens, usage.prompt_tokens) * (fixed_tokens >= rules.min_tokens)
        # One that read an entry from before the log would have found the fixed text too.
        read = fixed if opening.follows_in_time or usage.read_tokens >= fixed else 0
        ends = [(fixed, ttl_s)]
        if keeps_markers or rules.step_tokens:
            read = max(read, usage.read_tokens)
            last_ttl_s = rules.short_ttl_s if usage.short_write_tokens else ttl_s
            ends.append((usage.cached_tokens, last_ttl_s))
        writes = [Write(Prefix(0, b"", tokens), seconds) for tokens, seconds in ends]
        yield split_usage(read, writes, usage.prompt_tokens, rules)


def _usd(openings: Sequence[Opening], usages: Iterator[Usage]) -> float | None:
    total = 0.0
    for opening, usage in zip(openings, usages, strict=True):
        if (rates := opening.tariff.rates(usage)) is None:
            return None
        total += rates.input_usd(usage)
    return total
