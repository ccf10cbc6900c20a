"""Lineage from bills alone, where a log has no request bodies.

Within a conversation, a prompt that is not much shorter than the one before is taken to continue
it. A much shorter one may have been compacted or begun anew. Where lines name no conversation
either, only those are linked whose figures leave little doubt.
"""

from collections import OrderedDict
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from warmfront.cache.lookup import in_steps
from warmfront.cache.prompt_cache import Entry
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage

_MOST_RECENT = 6
"""Side calls and subagents share a conversation's id, so its last bill may not be the parent's."""
_LEAST_KEPT_SHARE = 0.8
"""Agents drop old reasoning and tool output, which takes less from a prompt than compaction."""


class BilledRequest(Struct, eq=False, gc=False):
    model: str
    usage: Usage
    entry: Entry
    """The lifetime of all that it left in the cache."""
    cached_tokens: int
    long_tokens: int
    """The first of those, which have the longer lifetime."""
    name: str = ""
    """The model as it was named, which may be a snapshot."""
    effort: str | None = None
    frozen: bool = False
    """It read no more than its parent did, and wrote all the rest again."""


class _Link(NamedTuple):
    conversation: str
    cached_tokens: int
    prompt_tokens: int
    run: int | None
    """How many lines in a row it has continued. None once the log has shown a second chain."""


class UsageLineage:
    def __init__(self, most_conversations: int) -> None:
        self._most_conversations = most_conversations
        # Not an `LRUCache`, which is written in Python and asked for every line.
        self._recent: OrderedDict[object, list[BilledRequest]] = OrderedDict()
        self._by_size: LRUCache[tuple[object, int], str] = LRUCache(most_conversations)
        self._last: LRUCache[object, _Link] = LRUCache(most_conversations)

    def recent(self, scope: tuple[str, str], conversation: str) -> list[BilledRequest]:
        """A conversation's last few bills, latest first. The list is the stored one."""
        key = scope, conversation
        if (found := self._recent.get(key)) is not None:
            self._recent.move_to_end(key)
            return found
        if len(self._recent) >= self._most_conversations:
            self._recent.popitem(last=False)
        return self._recent.setdefault(key, [])

    def link(self, root: tuple[str, ...], usage: Usage, rules: Rules, new_name: str) -> str:
        """The conversation of a bill that names none: `new_name` if it continues none.

        A bill continues the one whose cached size it reads to the token. One that reads nothing
        continues the line before it, if it writes the same size again or the log is one chain.
        """
        last, cached = self._last.get(root), in_steps(cached_tokens(usage, rules), rules)
        found = self._by_size.pop((root, usage.read_tokens), None)
        if last is not None and cached and not usage.read_tokens:
            rewrites = usage.written_tokens == last.cached_tokens
            if rewrites or (last.run and last.prompt_tokens <= usage.prompt_tokens):
                found = last.conversation
                self._by_size.pop((root, last.cached_tokens), None)
        conversation, run = found or new_name, None if last else 0
        if last is not None and last.run is not None and found == last.conversation:
            run = last.run + 1
        if cached:
            self._by_size[root, cached] = conversation
            self._last[root] = _Link(conversation, cached, usage.prompt_tokens, run)
        return conversation


def parent_among(recent: list[BilledRequest], model: str, usage: Usage) -> BilledRequest | None:
    read = usage.read_tokens
    for each in recent:
        if read and read == each.cached_tokens and each.model == model:
            return each
    own, total = [each for each in recent if each.model == model], usage.prompt_tokens
    if own:
        return own[0] if _may_continue(own[0], total) else None
    # Another model's request is the parent only if it accounts for most of this prompt.
    if recent and total / 2 <= recent[0].cached_tokens and _may_continue(recent[0], total):
        return recent[0]
    return None


def _may_continue(earlier: BilledRequest, prompt_tokens: int) -> bool:
    return _LEAST_KEPT_SHARE * earlier.usage.prompt_tokens <= prompt_tokens


def remember(
    recent: list[BilledRequest], new: BilledRequest, instead_of: BilledRequest | None
) -> None:
    if instead_of is not None:
        recent.remove(instead_of)
    recent.insert(0, new)
    del recent[_MOST_RECENT:]


def cached_tokens(usage: Usage, rules: Rules) -> int:
    """What a bill shows to be in the cache afterwards."""
    if rules.step_tokens:
        return usage.prompt_tokens if usage.prompt_tokens >= rules.min_tokens else 0
    return usage.cached_tokens


def lifetime_s(usage: Usage, parent_ttl_s: int | None, rules: Rules) -> int:
    """How long the whole of that lives. A bill that only reads keeps its parent's lifetime."""
    if parent_ttl_s and not usage.written_tokens:
        return parent_ttl_s
    long = usage.long_write_tokens and not usage.short_write_tokens
    return rules.long_ttl_s if long else rules.short_ttl_s
