"""Which blocks get the marker slots that the client left free.

Only the last marker costs anything: what lies before it is written anyway. So one decision is
about money, how far to write, and the remaining slots go where a later request may part from
this one.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter

from warmfront.apis.api import Markers, Provider
from warmfront.apis.table import APIS
from warmfront.cache.lookup import window
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.policy.arrival import Arrival
from warmfront.policy.memory import Familiarity
from warmfront.prompt.model import Block, Feature, Marker, Prompt, Tier

_tier_of = attrgetter("tier")


def is_managed(prompt: Prompt, rules: Rules) -> bool:
    """Whether the body is the whole prompt, for a cache that markers steer."""
    whole = bool(prompt.blocks) and Feature.HELD_HISTORY not in prompt.features
    return whole and rules.takes_markers and APIS[prompt.dialect].markers is not None


def may_add_markers(prompt: Prompt, rules: Rules) -> bool:
    # Behind another maker's wire format, only the router knows which marker a model takes.
    native = rules.automatic == (APIS[prompt.dialect].provider is Provider.OPENAI)
    opted_out = Feature.EXPLICIT_ONLY in prompt.features and not prompt.markers
    return native and not opted_out and not rejections(prompt, rules)


def choose_blocks(arrival: Arrival, *, hit: int | None, fork: int | None) -> list[int]:
    """The blocks to mark, in order. `hit` ends the longest prefix that is, or will be, warm."""
    prompt = arrival.prompt
    marked = {marker.block for marker in prompt.markers}
    free = arrival.rules.max_markers - prompt.marker_slots
    chosen: list[int] = []
    for block in _candidates(arrival, hit, fork, marked):
        if len(chosen) >= free:
            break
        if block is not None and block not in marked:
            marked.add(block)
            chosen.append(block)
    return sorted(chosen)


def _candidates(
    arrival: Arrival, hit: int | None, fork: int | None, marked: set[int]
) -> Iterator[int | None]:
    """From the most to the least valuable. `marked` grows as they are taken."""
    blocks, familiarity = arrival.prompt.blocks, arrival.familiarity
    if familiarity is None:
        return
    end = _at_or_before(blocks, len(blocks) - 1) if arrival.writes_end else None
    repeated = _at_or_before(blocks, familiarity.shared) if familiarity.recent else None
    if hit is not None and not _in_easy_reach(arrival, hit, [*marked, end]):
        yield _at_or_after(arrival, hit)
    # Where requests part, the next one is more likely to share the prefix than to continue this.
    yield from (end,) if familiarity.continues and end is not None else (repeated, end)
    last = max(marked, default=-1)
    # A restart may have hidden the previous turn's entry from us, but not from the provider.
    previous = _previous_end(blocks)
    if previous is not None and previous < last and not _in_easy_reach(arrival, previous, marked):
        yield previous
    for block in _likely_forks(blocks, familiarity, fork):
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
    added = []
    for block in chosen:
        at_least = [marker.ttl_s for marker in prompt.markers if marker.block > block]
        at_most = [marker.ttl_s for marker in prompt.markers if marker.block < block]
        lifetime_s = min([max([ttl_s, rules.short_ttl_s, *at_least]), *at_most])
        path = (*prompt.blocks[block].path, _markers_of(prompt).field)
        added.append(Marker(block, lifetime_s, path))
    return tuple(added)


def as_sent(arrival: Arrival, added: tuple[Marker, ...]) -> tuple[Marker, ...]:
    """The same markers, with the block numbers and lifetimes of the request as it is sent."""
    ttls_s, short_ttl_s = _markers_of(arrival.sent).ttls_s, arrival.rules.short_ttl_s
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


def _markers_of(prompt: Prompt) -> Markers:
    markers = APIS[prompt.dialect].markers
    assert markers is not None, "only a managed prompt gets markers"
    return markers


def _in_easy_reach(arrival: Arrival, block: int, marked: Iterable[int | None]) -> bool:
    """Within half the lookback, tool runs counted in full: the edge is not well established."""
    # OpenAI's accounts of its lookup differ, and agree only on a breakpoint at the very place.
    reach = 0 if arrival.rules.automatic else arrival.rules.lookback // 2
    return any(marker is not None and 0 <= marker - block <= reach for marker in marked)


def _likely_forks(
    blocks: Sequence[Block], familiarity: Familiarity, fork: int | None
) -> Iterator[int | None]:
    yield _at_or_before(blocks, fork)
    first_message = bisect_left(blocks, Tier.MESSAGES, key=_tier_of)
    yield _at_or_before(blocks, first_message - 1)
    if familiarity.continues:
        return
    # A question after a document or after examples, and a date after fixed instructions.
    yield _at_or_before(blocks, len(blocks) - 2)
    if familiarity.shared is None:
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
