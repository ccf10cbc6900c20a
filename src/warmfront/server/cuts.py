"""Where prompts are cut into passes, and so which work may stand in for which.

This is all that the server makes of an engine's `Repeatability`. Where results depend on the cuts,
a pass stops wherever any request could resume, so that cold, cached and unmarked runs of one prompt
are cut alike.
"""

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.base import EngineInfo, Repeatability
from warmfront.engine.images import IDENTIFYING_TOKENS
from warmfront.server.jobs import Tokens


def cuts_matter(info: EngineInfo) -> bool:
    return info.repeatability is Repeatability.SAME_CUTS


def replies_equal_prefill(info: EngineInfo) -> bool:
    """Whether a reply's keys and values are the very ones that prefilling its tokens gives."""
    return info.repeatability is Repeatability.EXACT


def lone_tokens_round_apart(info: EngineInfo) -> bool:
    """Whether a token gets the same logits in a draft of any length, but other ones alone."""
    return info.repeatability is Repeatability.EXACT_PREFILL


def coarse_step_tokens(info: EngineInfo) -> int | None:
    """Where a pass for each step of automatic caching would be too dear, the step to take."""
    return info.chunk_tokens if cuts_matter(info) and info.costs.pass_tokens > 64 else None


def feed_size(tokens: Tokens, position: int, most: int, info: EngineInfo) -> int:
    """How many tokens to feed from `position`."""
    if not cuts_matter(info):
        return most
    following = int(np.searchsorted(tokens.cuts, position, side="right"))
    stops = [position + most, (position // info.chunk_tokens + 1) * info.chunk_tokens]
    stops += tokens.cuts[following : following + 1].tolist()
    # A prompt that is cached to its very end resumes one token early, for the logits.
    if tokens.cuts.size and position + 1 < len(tokens.ids) == tokens.cuts[-1]:
        stops.append(len(tokens.ids) - 1)
    return min(stops) - position


def idle_feed_tokens(info: EngineInfo) -> int:
    """The longest pass in idle time. A request that arrives waits for one at most."""
    if cuts_matter(info):
        return info.chunk_tokens
    return min(info.costs.short_tokens // 2, info.chunk_tokens)


def equal_tokens(first: Tokens, second: Tokens, most: int) -> int:
    length = min(most, len(first.ids), len(second.ids))
    differing = np.flatnonzero(first.ids[:length] != second.ids[:length])
    length = int(differing[0]) if differing.size else length
    # The first few tokens of an image could be another's too.
    last = first.ids[max(length - IDENTIFYING_TOKENS, 0) : length]
    if length and last[-1] < 0 and (texts := np.flatnonzero(last >= 0)).size:
        return length - len(last) + int(texts[-1]) + 1
    return length


def shared_tokens(first: Tokens, second: Tokens, most: int, info: EngineInfo) -> int:
    """How far, up to `most`, the work on one prompt is the very work that the other needs."""
    length = equal_tokens(first, second, most)
    if not cuts_matter(info):
        return length
    # Both must have been cut alike up to there, and must both stop there.
    odd = np.setxor1d(first.cuts, second.cuts)
    length = min(length, int(odd[0])) if odd.size else length
    cuts = np.intersect1d(first.cuts, second.cuts)
    return int(cuts[cuts <= length].max(initial=length - length % info.chunk_tokens))


def are_cut_alike(first: Tokens, second: Tokens, info: EngineInfo) -> bool:
    return not cuts_matter(info) or np.array_equal(first.cuts, second.cuts)


def cuts_within(
    tokens: Tokens, start: int, stop: int, info: EngineInfo
) -> NDArray[np.int32] | None:
    """The cuts that a range's keys and values depend on, if they depend on any."""
    inside = (start < tokens.cuts) & (tokens.cuts < stop)
    return tokens.cuts[inside] if cuts_matter(info) else None


def snapshot_point(shared: int, info: EngineInfo) -> int:
    """A little early, since a third prompt may part from two others a few tokens sooner."""
    free_to_choose = info.recurrent_pages and not cuts_matter(info)
    return shared - shared % info.page_tokens if free_to_choose else shared
