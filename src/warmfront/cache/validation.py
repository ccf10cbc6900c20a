"""Markers and pre-warming requests that a provider would answer with a 400."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from warmfront.cache.rules import Rules
from warmfront.prompt.model import Prompt, dotted


def rejections(prompt: Prompt, rules: Rules) -> list[str]:
    """Every reason to refuse the prompt's markers, in the provider's words and checking order."""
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
    return [*found, *prompt.faults]


def prewarm_clash(body: Mapping[str, Any]) -> str | None:
    """The field of a Messages request that cannot go with `max_tokens: 0`, if there is one."""
    if body.get("stream"):
        return "stream"
    if _inner(body, "thinking", "type") == "enabled":
        return "thinking"
    if _inner(body, "output_config", "format") is not None:
        return "output_config.format"
    return "tool_choice" if _inner(body, "tool_choice", "type") in ("any", "tool") else None


def _inner(body: Mapping[str, Any], outer: str, name: str) -> object:
    holder = body.get(outer)
    return holder.get(name) if isinstance(holder, dict) else None


def _unknown_markers(prompt: Prompt, rules: Rules) -> list[str]:
    return [
        f"{dotted(marker.path)}: this model does not take {marker.path[-1]}"
        for marker in prompt.markers
        if marker.path and (not rules.takes_markers or marker.path[-1] == "cache_control")
    ]
