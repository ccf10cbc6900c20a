"""What a request reads and writes, given the entries that exist. Nothing here mutates.

Entries are written only at markers. Each marker looks back a fixed number of positions for a live
entry, and the longest one found is read. From there to the last marker is written; the rest is
plain input. So read + written + uncached is always the whole prompt.

A cache that works in steps reads any prefix of an entry, rounded down, and bills no write.
"""

from bisect import bisect_left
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
    covered: Sequence[bytes] = ()
    """With steps, the keys of the shorter prefixes that its last write makes readable too."""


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


class Query(NamedTuple):
    """A request as a cache sees it."""

    prompt: Prompt
    """As `as_cached` gives it."""
    keys: Sequence[bytes]
    tokens_through: Callable[[int], int]
    """Sizes the prefix that ends at a block."""
    prompt_tokens: int
    rules: Rules

    def prefix(self, block: int) -> Prefix:
        return Prefix(block, self.keys[block], self.tokens_through(block))

    def plan(self, hit: int | None, known_tokens: int = 0) -> Plan:
        """What follows from a hit, or none.

        `known_tokens` are readable for a reason that keys cannot show, such as a part of a block.
        """
        rules, read = self.rules, None if hit is None else self.prefix(hit)
        marked = (Write(self.prefix(marker.block), marker.ttl_s) for marker in self.prompt.markers)
        writes = tuple(write for write in marked if write.prefix.tokens >= rules.min_tokens)
        read_tokens = max(known_tokens, read.tokens if read else 0)
        usage = split_usage(read_tokens, writes, self.prompt_tokens, rules)
        return Plan(read, writes, usage, self.covered(writes))

    def covered(self, writes: Sequence[Write]) -> Sequence[bytes]:
        if not self.rules.step_tokens or not writes:
            return ()
        end = writes[-1].prefix.block
        return self.keys[
            bisect_left(range(end), self.rules.min_tokens, key=self.tokens_through) : end
        ]


def in_steps(tokens: int, rules: Rules) -> int:
    """How much of a prefix can be read, where the provider reads only whole steps."""
    return tokens - tokens % (rules.step_tokens or 1)


def step_ends(prompt_tokens: int, rules: Rules) -> range:
    """Every length at which a read of a prompt can end, where the provider works in steps."""
    first = in_steps(max(1, rules.min_tokens) + rules.step_tokens - 1, rules)
    return range(first, prompt_tokens + 1, rules.step_tokens)


def split_usage(
    read_tokens: int, writes: Sequence[Write], prompt_tokens: int, rules: Rules
) -> Usage:
    """Bill the stretch up to each marker beyond the hit at that marker's lifetime."""
    if rules.step_tokens:
        prompt_tokens = max(prompt_tokens, read_tokens)
        read_tokens = in_steps(min(read_tokens, prompt_tokens - rules.unread_tail_tokens), rules)
        read_tokens = read_tokens if read_tokens >= rules.min_tokens else 0
        return Usage(prompt_tokens - read_tokens, read_tokens)
    cached, short, long = read_tokens, 0, 0
    for write in writes:
        fresh = max(0, write.prefix.tokens - cached)
        cached += fresh
        if write.ttl_s > rules.short_ttl_s:
            long += fresh
        else:
            short += fresh
    return Usage(prompt_tokens - cached, read_tokens, short, long)
