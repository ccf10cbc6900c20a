"""Whether one request will cache, with no other to compare it with."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis import fixes
from warmfront.diagnosis.clock import shared_blocks
from warmfront.diagnosis.facts import Moment, prompt_of, read_facts, track
from warmfront.diagnosis.replay import Replay
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.texts import excerpt, text_of, volatile_spot
from warmfront.prompt.model import PromptError, Tier, dotted


class FlawKind(StrEnum):
    REJECTED = "rejected"
    BELOW_MINIMUM = "below_minimum"
    NO_MARKER = "no_marker"
    VOLATILE = "volatile"
    SYSTEM_PROMPT_DROPPED = "system_prompt_dropped"


class Flaw(NamedTuple):
    kind: FlawKind
    message: str
    path: str | None = None
    offset: int | None = None
    excerpt: str | None = None


class SizedBlock(NamedTuple):
    path: str
    role: str
    kind: str
    tokens: int
    prefix_tokens: int
    """Up to and including it."""
    marker_ttl_s: int | None


@dataclass(frozen=True, kw_only=True)
class Checkup:
    """Sizes are estimates, which a bill corrects."""

    model: str
    known_model: bool
    """If not, its provider's default rules were used."""
    min_tokens: int
    blocks: list[SizedBlock]
    faults: list[Flaw]
    notes: list[str]
    """What does no harm, or cannot be told."""


def check(exchange: Exchange, catalog: Catalog | None = None) -> Checkup:
    """A body that is no prompt raises `PromptError`."""
    if (prompt := prompt_of(exchange)) is None:
        raise PromptError("there is no request body to check")
    catalog = catalog or Catalog()
    facts, record = read_facts(exchange, Moment(0.0, 0.0), catalog)
    rules, whole = facts.rules, facts.request is not None
    request, replay = facts.request or track(facts, prompt, {}), Replay()
    replay.open(request, facts.body, rules)
    if whole and facts.usage:
        replay.mirror.settle(request, facts.usage, rules)
    through, markers = request.sizes.through, request.prompt.markers
    ttls_s = {marker.block: marker.ttl_s for marker in markers}
    blocks = [
        SizedBlock(
            dotted(b.path),
            b.role,
            b.kind,
            through(at) - through(at - 1),
            through(at),
            ttls_s.get(at),
        )
        for at, b in enumerate(request.prompt.blocks)
    ]
    faults = [Flaw(FlawKind.REJECTED, why) for why in rejections(prompt, rules)]
    short = [blocks[at] for at in ttls_s if whole and through(at) < rules.min_tokens]
    notes = [
        f"The marker on {each.path} is under the minimum, and caches nothing." for each in short
    ]
    if record.dropped_system:
        faults.append(
            Flaw(FlawKind.SYSTEM_PROMPT_DROPPED, f"Here {fixes.DROPPED_SYSTEM}", "system")
        )
    elif not markers and not faults:
        faults.append(
            Flaw(
                FlawKind.NO_MARKER,
                f"Nothing is cached. {fixes.within_reach(fixes.UNMARKED, '', rules)}",
            )
        )
    elif short and len(short) == len(markers):
        size = f"The prefix is about {short[-1].prefix_tokens:,} tokens."
        faults.append(
            Flaw(FlawKind.BELOW_MINIMUM, f"{size} {fixes.for_minimum(rules)}", short[-1].path)
        )
        notes = []
    if not whole:
        notes.append("The provider holds a part of this prompt, so its size is not known.")
    priced = facts.tariff.rates(Usage()) is not None
    known = priced or bool(record.server) or catalog.has_own_rules(exchange.model)
    if not known:
        notes.append(
            f"The model {exchange.model} is not known, so its minimum is a guess. Check its "
            "spelling, name it with --model, or describe it with --models FILE."
        )
    return Checkup(
        model=exchange.model,
        known_model=known,
        min_tokens=rules.min_tokens,
        blocks=blocks,
        faults=[*faults, *_volatile(request)],
        notes=notes,
    )


def _volatile(request: TrackedRequest) -> Iterator[Flaw]:
    for block in shared_blocks(request.prompt):
        if block.kind == "text" or block.tier is Tier.TOOLS:
            text = text_of(block)
            if spot := volatile_spot(text):
                pattern, offset = spot
                message = f"This may differ in the next request. {fixes.BY_PATTERN[pattern]}"
                place = dotted(block.path), offset if block.kind == "text" else None
                yield Flaw(FlawKind.VOLATILE, message, *place, excerpt(text, offset))
