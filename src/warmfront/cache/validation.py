"""Markers that a provider would answer with a 400."""

from itertools import pairwise

from warmfront.cache.rules import Rules
from warmfront.prompt.model import Prompt, Tier, dotted


def rejections(prompt: Prompt, rules: Rules) -> list[str]:
    """Every reason to refuse the prompt's markers, in the provider's words and checking order."""
    if rules.evicts:
        # A self-hosted server ignores markers.
        return []
    if rules.automatic:
        return [*_unknown_markers(prompt, rules), *prompt.faults]
    found = []
    if prompt.marker_slots > rules.max_markers:
        found.append(
            f"A maximum of {rules.max_markers} blocks with cache_control may be provided. "
            f"Found {prompt.marker_slots}."
        )
    found += [
        f"{dotted(later.path)}.ttl: a ttl='1h' cache_control block must not come after a "
        "ttl='5m' cache_control block. Note that blocks are processed in the following order: "
        "`tools`, `system`, `messages`."
        for earlier, later in pairwise(prompt.markers)
        if later.ttl_s > earlier.ttl_s
    ]
    if rules.marks_text_only:
        found += [
            f"{dotted(marker.path)}: this model takes no cache point among its tools"
            for marker in prompt.markers
            if prompt.blocks[marker.block].tier is Tier.TOOLS
        ]
    return [*found, *prompt.faults]


def _unknown_markers(prompt: Prompt, rules: Rules) -> list[str]:
    return [
        f"{dotted(marker.path)}: this model does not take {marker.path[-1]}"
        for marker in prompt.markers
        if marker.path and (not rules.takes_markers or marker.path[-1] == "cache_control")
    ]
