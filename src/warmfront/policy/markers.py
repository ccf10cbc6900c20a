"""Which blocks get the marker slots that the client left free.

Only the last marker costs anything: what lies before it is written anyway. So one decision is
about money, how far to write, and the remaining slots go where a later request may part from
this one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from warmfront.apis.anthropic.markers import last_global_marker
from warmfront.apis.api import Markers, Provider
from warmfront.apis.table import APIS
from warmfront.cache.lookup import window
from warmfront.cache.names import family_name
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.policy.arrival import Arrival
from warmfront.policy.history import SeenBefore
from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import Block, Feature, Marker, Prompt, Tier

_tier_of = attrgetter("tier")


def is_managed(prompt: Prompt, rules: Rules) -> bool:
    """Whether the body is the whole prompt, for a cache that markers steer."""
    whole = bool(prompt.blocks) and Feature.HELD_HISTORY not in prompt.features
    return whole and rules.takes_markers and APIS[prompt.dialect].markers is not None


def markers_of(prompt: Prompt, rules: Rules, *, openrouter: bool = False) -> Markers | None:
    """How to spell a marker for this model in this dialect, if that is known."""
    api = APIS[prompt.dialect]
    if rules.automatic == (api.provider is Provider.OPENAI):
        return api.markers
    if rules.automatic or family_name(prompt.model).startswith("nova"):
        return None
    return api.openrouter_markers if openrouter else api.routed_markers


def markable_blocks(sent: Prompt, cached: Prompt, rules: Rules, body: Fields | None) -> range:
    """Those of `cached` that a marker may be added to, going by the request as a whole."""
    if markers_of(sent, rules) is None or rejections(sent, rules):
        return range(0)
    blocks, start, stop = cached.blocks, 0, len(cached.blocks)
    if body is not None:
        start = last_global_marker(body, cached.markers) + 1
    if Feature.EXPLICIT_ONLY in sent.features:
        # The client has chosen how far to write.
        stop = cached.markers[-1].block if cached.markers else 0
    if Feature.TRANSIENT in sent.features:
        # A turn-scoped message takes no marker, and the next prompt parts from this one there.
        stop = next((at + 1 for at in reversed(range(stop)) if blocks[at].role == "user"), 0)
    return range(start, stop)


def choose_blocks(arrival: Arrival, *, hit: int | None, fork: int | None, stop: int) -> list[int]:
    """The blocks to mark, in order and before `stop`.

    `hit` ends the longest prefix that is, or will be, warm.
    """
    allowed = range(arrival.markable.start, min(stop, arrival.markable.stop))
    prompt = arrival.prompt
    marked = {marker.block for marker in prompt.markers}
    free = arrival.rules.max_markers - prompt.marker_slots
    chosen: list[int] = []
    for block in _candidates(arrival, hit, fork, allowed.stop - 1, marked):
        if len(chosen) >= free:
            break
        if block is not None and block in allowed and block not in marked:
            marked.add(block)
            chosen.append(block)
    return sorted(chosen)


def _candidates(
    arrival: Arrival, hit: int | None, fork: int | None, furthest: int, marked: set[int]
) -> Iterator[int | None]:
    """From the most to the least valuable. `marked` grows as they are taken."""
    blocks, seen = arrival.prompt.blocks, arrival.seen
    if seen is None:
        return
    end = _at_or_before(blocks, furthest) if arrival.writes_end else None
    repeated = None
    if arrival.writes_shared and seen.shared is not None:
        repeated = _at_or_before(blocks, min(furthest, seen.shared))
    if hit is not None and not _in_easy_reach(arrival, hit, [*marked, end]):
        yield _at_or_after(arrival, hit)
    # Where requests part, the next one is more likely to share the prefix than to continue this.
    yield from (end,) if seen.continues and end is not None else (repeated, end)
    last = max(marked, default=-1)
    # A restart may have hidden the previous turn's entry from us, but not from the provider.
    previous = _previous_end(blocks)
    if previous is not None and previous < last and not _in_easy_reach(arrival, previous, marked):
        yield previous
    for block in _likely_forks(blocks, seen, fork):
        # Estimates can be low, so a prefix somewhat under the minimum is still worth a slot.
        if (
            block is not None
            and block < last
            and 2 * arrival.tokens[block] >= arrival.rules.min_tokens
        ):
            yield block


def with_lifetimes(
    prompt: Prompt, rules: Rules, chosen: Sequence[int], ttl_s: int
) -> tuple[Marker, ...]:
    """Give each marker `ttl_s`, unless the client's markers and the order of lifetimes forbid."""
    added, spelling = [], _spelling(prompt, rules)
    for block in chosen:
        at_least = [marker.ttl_s for marker in prompt.markers if marker.block > block]
        at_most = [marker.ttl_s for marker in prompt.markers if marker.block < block]
        lifetime_s = min([max([ttl_s, rules.short_ttl_s, *at_least]), *at_most])
        path = (*prompt.blocks[block].path, spelling.field)
        added.append(Marker(block, lifetime_s, path))
    return tuple(added)


def as_sent(arrival: Arrival, added: tuple[Marker, ...]) -> tuple[Marker, ...]:
    """The same markers, with the block numbers and lifetimes of the request as it is sent."""
    if not added:
        return added
    ttls_s, short_ttl_s = _spelling(arrival.sent, arrival.rules).ttls_s, arrival.rules.short_ttl_s
    added = tuple(marker._replace(ttl_s=ttls_s[marker.ttl_s > short_ttl_s]) for marker in added)
    if len(arrival.sent.blocks) == len(arrival.prompt.blocks):
        return added
    places = {block.path: index for index, block in enumerate(arrival.sent.blocks)}
    return tuple(marker._replace(block=places[marker.path[:-1]]) for marker in added)


def with_markers(prompt: Prompt, added: Sequence[Marker]) -> Prompt:
    if not added:
        return prompt
    markers = sorted([*prompt.markers, *added], key=lambda marker: marker.block)
    return replace(prompt, markers=tuple(markers), marker_slots=prompt.marker_slots + len(added))


def may_lengthen(arrival: Arrival) -> bool:
    """Whether all the client's markers can be changed: each is known, and none must stay as is."""
    sent = arrival.sent
    all_known = sent.marker_slots == len(sent.markers) == len(arrival.prompt.markers)
    free = bool(arrival.markable) and arrival.markable.start == 0
    return all_known and free and not arrival.rules.automatic


def with_lifetime(prompt: Prompt, ttl_s: int) -> Prompt:
    return replace(prompt, markers=tuple(each._replace(ttl_s=ttl_s) for each in prompt.markers))


def _spelling(prompt: Prompt, rules: Rules) -> Markers:
    markers = markers_of(prompt, rules)
    assert markers is not None, "only a prompt with markable blocks gets markers"
    return markers


def _in_easy_reach(arrival: Arrival, block: int, marked: Iterable[int | None]) -> bool:
    """Within half the lookback, tool runs counted in full: the edge is not well established."""
    # OpenAI's accounts of its lookup differ, and agree only on a breakpoint at the very place.
    reach = 0 if arrival.rules.automatic else arrival.rules.lookback // 2
    return any(marker is not None and 0 <= marker - block <= reach for marker in marked)


def _likely_forks(
    blocks: Sequence[Block], seen: SeenBefore, fork: int | None
) -> Iterator[int | None]:
    yield _at_or_before(blocks, fork)
    first_message = bisect_left(blocks, Tier.MESSAGES, key=_tier_of)
    yield _at_or_before(blocks, first_message - 1)
    if seen.continues:
        return
    # A question after a document or after examples, and a date after fixed instructions.
    yield _at_or_before(blocks, len(blocks) - 2)
    if seen.shared is None:
        yield _at_or_before(blocks, first_message - 2)
        yield _at_or_before(blocks, bisect_left(blocks, Tier.SYSTEM, key=_tier_of) - 1)


def _previous_end(blocks: Sequence[Block]) -> int | None:
    """Where the request before this one ended, if it was the conversation up to the last reply."""
    for index in range(len(blocks) - 1, 0, -1):
        if blocks[index].role == "assistant" and blocks[index - 1].role != "assistant":
            return _at_or_before(blocks, index - 1)
    return None


def _at_or_before(blocks: Sequence[Block], block: int | None) -> int | None:
    if block is None:
        return None
    return next((index for index in range(block, -1, -1) if blocks[index].markable), None)


def _at_or_after(arrival: Arrival, block: int) -> int | None:
    blocks = arrival.prompt.blocks
    found = next((index for index in range(block, len(blocks)) if blocks[index].markable), None)
    return found if found is not None and block in window(blocks, found, arrival.rules) else None
