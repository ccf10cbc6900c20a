"""What a request reads and writes, given the entries that exist. Nothing here mutates.

Entries are written only at markers. Each marker looks back a fixed number of positions for a live
entry, and the longest one found is read. From there to the last marker is written; the rest is
plain input. So read + written + uncached is always the whole prompt.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.prompt.model import Block, Prompt

_RUN_KINDS = ("tool_use", "tool_result")


class Prefix(NamedTuple):
    """The prompt up to and including one block."""

    block: int
    key: bytes
    tokens: int


class Write(NamedTuple):
    """An entry that a marker asks for."""

    prefix: Prefix
    ttl_s: int


class Plan(NamedTuple):
    hit: Prefix | None
    writes: tuple[Write, ...]
    """In block order. Those within the hit cost nothing: they renew or restore an entry."""
    usage: Usage


def window(blocks: Sequence[Block], marked: int, rules: Rules) -> range:
    """The blocks that a marker checks, nearest first."""
    if marked < rules.lookback:
        return range(marked, -1, -1)
    run_kinds = _RUN_KINDS if rules.collapses_tool_runs else ()
    left, later_kind = rules.lookback, None
    for index in range(marked, -1, -1):
        kind = blocks[index].kind
        if kind != later_kind or kind not in run_kinds:
            if left <= 0 and index < marked:
                return range(marked, index, -1)
            left -= 1
        later_kind = kind
    return range(marked, -1, -1)


def in_reach(prompt: Prompt, rules: Rules) -> Iterator[int]:
    """Every block that some marker checks, from the last to the first."""
    lowest = len(prompt.blocks)
    for marker in reversed(prompt.markers):
        for index in window(prompt.blocks, marker.block, rules):
            if index < lowest:
                lowest = index
                yield index


def find_hit(
    prompt: Prompt, keys: Sequence[bytes], is_live: Callable[[bytes], bool], rules: Rules
) -> int | None:
    """The last block of the longest live prefix in reach of a marker."""
    return next((index for index in in_reach(prompt, rules) if is_live(keys[index])), None)


def plan(
    prompt: Prompt,
    keys: Sequence[bytes],
    hit: int | None,
    tokens_through: Callable[[int], int],
    prompt_tokens: int,
    rules: Rules,
) -> Plan:
    """What follows from a hit, or none. `tokens_through` sizes the prefix that ends at a block."""
    read = None if hit is None else Prefix(hit, keys[hit], tokens_through(hit))
    writes = tuple(
        Write(Prefix(marker.block, keys[marker.block], tokens), marker.ttl_s)
        for marker in prompt.markers
        if (tokens := tokens_through(marker.block)) >= rules.min_tokens
    )
    return Plan(read, writes, split_usage(read.tokens if read else 0, writes, prompt_tokens, rules))


def in_steps(tokens: int, rules: Rules) -> int:
    """How much of a prefix can be read, where the provider reads only whole steps."""
    return tokens - tokens % (rules.step_tokens or 1)


def split_usage(
    read_tokens: int, writes: Sequence[Write], prompt_tokens: int, rules: Rules
) -> Usage:
    """Bill the stretch up to each marker beyond the hit at that marker's lifetime."""
    cached, short, long = read_tokens, 0, 0
    for write in writes:
        fresh = max(0, write.prefix.tokens - cached)
        cached += fresh
        if write.ttl_s > rules.short_ttl_s:
            long += fresh
        else:
            short += fresh
    return Usage(prompt_tokens - cached, read_tokens, short, long)
