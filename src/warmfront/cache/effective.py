"""The prompt that a provider really caches, where that is not quite the one that was sent."""

from dataclasses import replace
from itertools import accumulate, compress

from warmfront.cache.rules import Rules
from warmfront.prompt.model import (
    FIVE_MINUTES_S,
    ONE_DAY_S,
    ONE_HOUR_S,
    Feature,
    Marker,
    Prompt,
    Tier,
)

_THINKING_KINDS = ("thinking", "redacted_thinking")
_SERVERS_SETTINGS = ("reasoning_effort", "reasoning.effort", "cache_salt")
"""A self-hosted server matches tokens, so only what its template renders counts, and a salt."""


def as_cached(prompt: Prompt, rules: Rules) -> Prompt:
    """Apply what the model's rules add and take away. Take keys and plans from the result."""
    if Feature.COMPACTION in prompt.features:
        prompt = _compacted(prompt)
    if rules.strips_thinking and Feature.THINKING in prompt.features:
        prompt = _without_earlier_thinking(prompt)
    if rules.settings_lose_all and prompt.settings:
        settings = tuple(setting._replace(tier=Tier.TOOLS) for setting in prompt.settings)
        prompt = replace(prompt, settings=settings)
    if rules.evicts and prompt.settings:
        rendered = tuple(each for each in prompt.settings if each.name in _SERVERS_SETTINGS)
        prompt = replace(prompt, settings=rendered)
    if rules.marks_text_only:
        blocks = (b if b.kind == "text" else b._replace(markable=False) for b in prompt.blocks)
        prompt = replace(prompt, blocks=tuple(blocks))
    markers = tuple(_with_lifetime(marker, rules) for marker in prompt.markers)
    if markers != prompt.markers:
        prompt = replace(prompt, markers=markers)
    return _with_automatic_marker(prompt, rules) if rules.automatic else prompt


def _with_lifetime(marker: Marker, rules: Rules) -> Marker:
    """A request asks for the default lifetime or the longer one. The rules give the seconds."""
    ttl_s = rules.long_ttl_s if marker.ttl_s >= ONE_HOUR_S else rules.short_ttl_s
    return marker if ttl_s == marker.ttl_s else marker._replace(ttl_s=ttl_s)


def _compacted(prompt: Prompt) -> Prompt:
    """A compaction block stands for all messages before it."""
    blocks = prompt.blocks
    last = max((at for at, block in enumerate(blocks) if block.kind == "compaction"), default=0)
    return _keep(prompt, [at >= last or b.tier < Tier.MESSAGES for at, b in enumerate(blocks)])


def _without_earlier_thinking(prompt: Prompt) -> Prompt:
    blocks = prompt.blocks
    # Text beside a tool result is still part of the tool loop.
    loop = {block.path[:2] for block in blocks if block.kind == "tool_result"}
    turns = (at for at, b in enumerate(blocks) if b.role == "user" and b.path[:2] not in loop)
    last = max(turns, default=0)
    return _keep(
        prompt, [at > last or b.kind not in _THINKING_KINDS for at, b in enumerate(blocks)]
    )


def _keep(prompt: Prompt, kept: list[bool]) -> Prompt:
    kept_before = list(accumulate(kept, initial=0))
    return replace(
        prompt,
        blocks=tuple(compress(prompt.blocks, kept)),
        markers=tuple(
            marker._replace(block=kept_before[marker.block])
            for marker in prompt.markers
            if kept[marker.block]
        ),
    )


def _with_automatic_marker(prompt: Prompt, rules: Rules) -> Prompt:
    """The provider's own marker goes on the last block and takes a slot. Its path is empty."""
    markers = list(prompt.markers) if rules.takes_markers else []
    last = len(prompt.blocks) - 1
    wanted = Feature.EXPLICIT_ONLY not in prompt.features and last >= 0
    if wanted and not (markers and markers[-1].block == last):
        markers.append(Marker(last, rules.short_ttl_s, ()))
    if Feature.LONG_RETENTION in prompt.features:
        markers = [marker._replace(ttl_s=rules.long_ttl_s) for marker in markers]
    elif Feature.IN_MEMORY in prompt.features and rules.step_tokens and not rules.evicts:
        markers = [marker._replace(ttl_s=FIVE_MINUTES_S) for marker in markers]
    elif Feature.DAY_RETENTION in prompt.features and rules.step_tokens and not rules.evicts:
        markers = [marker._replace(ttl_s=ONE_DAY_S) for marker in markers]
    markers = markers[max(0, len(markers) - rules.max_markers) :]
    return replace(prompt, markers=tuple(markers), marker_slots=len(markers))
