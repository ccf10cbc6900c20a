"""A prompt's shape for display: markers, lookback, what was read and lost. It holds no text."""

from itertools import pairwise

from warmfront.cache.lookup import window
from warmfront.diagnosis.change import Change
from warmfront.diagnosis.explain import Case
from warmfront.diagnosis.results import Stretch
from warmfront.prompt.model import Tier, dotted

_MOST_SINGLE_BLOCKS = 16
"""A longer prompt is shown in runs, cut wherever something happens."""
_MOST_MARKERS = 8


def outline(case: Case, readable_tokens: int, change: Change | None) -> tuple[Stretch, ...]:
    """`readable_tokens` is what would have been read but for a miss, or 0."""
    request, rules, reached = case.request, case.rules, case.outcome.reached
    changed = change.block if change else None
    blocks, sizes = request.prompt.blocks, request.sizes
    ttls_s = {marker.block: marker.ttl_s for marker in request.prompt.markers[-_MOST_MARKERS:]}
    if rules.evicts:
        ttls_s = {}
    windows = [window(blocks, block, rules) for block in ttls_s]
    lost_end = sizes.nearest(readable_tokens) if readable_tokens else -1
    cuts = {0, len(blocks), request.tier_start(Tier.SYSTEM), request.first_message}
    cuts |= {reached + 1, lost_end + 1, *(each[-1] for each in windows)}
    for block in (*ttls_s, *(() if changed is None else (changed,))):
        cuts |= {block, min(block + 1, len(blocks))}
    if len(blocks) <= _MOST_SINGLE_BLOCKS:
        cuts.update(range(len(blocks)))
    return tuple(
        Stretch(
            path=dotted(blocks[start].path),
            role=blocks[start].role,
            kind=blocks[start].kind[:40],
            blocks=end - start,
            tokens=sizes.through(end - 1) - sizes.through(start - 1),
            marker_ttl_s=ttls_s.get(start),
            in_lookback=any(start in each for each in windows),
            read=start <= reached,
            lost=reached < start <= lost_end,
            changed=start == changed,
        )
        for start, end in pairwise(sorted(cuts))
    )
