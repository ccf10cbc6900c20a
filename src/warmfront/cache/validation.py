"""Markers that a provider would answer with a 400."""

from itertools import pairwise

from warmfront.cache.rules import Rules
from warmfront.prompt.model import Prompt, dotted


def rejections(prompt: Prompt, rules: Rules) -> list[str]:
    """Every reason to refuse the prompt's markers, in the provider's words and checking order."""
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
    return [*found, *prompt.faults]
