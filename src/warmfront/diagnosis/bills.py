"""What usage and timing can tell where a log has no request bodies.

Within a conversation, a prompt that is no shorter than the one before is taken to extend it. A
shorter one was compacted or begun anew, and has lost nothing that the log can show. Where lines
name no conversation either, `Chains` links those whose figures leave little doubt.
"""

from typing import NamedTuple

from warmfront.cache.lookup import in_steps
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis import fixes
from warmfront.diagnosis.change import value_change
from warmfront.diagnosis.explain import Loss, slack_tokens
from warmfront.diagnosis.latest import Latest
from warmfront.diagnosis.results import Cause

_MOST_RECENT = 6
"""Side calls and subagents share a conversation's id, so its last bill may not be the parent's."""


class Bill(NamedTuple):
    model: str
    start_s: float
    visible_s: float
    usage: Usage
    cached_tokens: int
    ttl_s: int


class Bills:
    """The last few bills of each conversation."""

    def __init__(self) -> None:
        self._recent: Latest[tuple[str, str], list[Bill]] = Latest()

    def recent(self, scope: str, conversation: str) -> list[Bill]:
        """Latest first. The list is the stored one, for `record` to change."""
        key = (scope, conversation)
        return self._recent.put(key, self._recent.get(key, []))


class _Link(NamedTuple):
    conversation: str
    cached_tokens: int
    prompt_tokens: int
    run: int | None
    """How many lines in a row it has continued. None once the log has shown a second chain."""


class Chains:
    """Conversations among bills that name none.

    A bill continues the one whose cached size it reads to the token. One that reads nothing
    continues the line before it, if it writes the same size again or the log is one conversation.
    """

    def __init__(self) -> None:
        self._by_size: Latest[tuple[tuple[str, str], int], str] = Latest()
        self._last: Latest[tuple[str, str], _Link] = Latest()

    def link(self, cache: tuple[str, str], usage: Usage, rules: Rules, new_name: str) -> str:
        """The bill's conversation: `new_name` if it continues none. `cache` is scope and model."""
        last, cached = self._last.get(cache), in_steps(_cached_tokens(usage, rules), rules)
        found = self._by_size.pop((cache, usage.read_tokens), None)
        if last is not None and cached and not usage.read_tokens:
            rewrites = usage.written_tokens == last.cached_tokens
            if rewrites or (last.run and last.prompt_tokens <= usage.prompt_tokens):
                found = last.conversation
                self._by_size.pop((cache, last.cached_tokens), None)
        conversation, run = found or new_name, None if last else 0
        if last is not None and last.run is not None and found == last.conversation:
            run = last.run + 1
        if cached:
            self._by_size.put((cache, cached), conversation)
            self._last.put(cache, _Link(conversation, cached, usage.prompt_tokens, run))
        return conversation


def expected_read(bills: list[Bill], model: str, start_s: float, rules: Rules) -> int:
    """What the next request reads if it extends the conversation's last."""
    for bill in bills:
        if bill.model == model:
            live = bill.visible_s <= start_s < bill.start_s + bill.ttl_s
            return in_steps(bill.cached_tokens, rules) if live else 0
    return 0


def record(
    bills: list[Bill], model: str, start_s: float, visible_s: float, usage: Usage, rules: Rules
) -> Loss | None:
    """Add a bill to its conversation, and say what it lost."""
    parent = _parent(bills, model, usage)
    if usage.written_tokens or parent is None:
        long = usage.long_write_tokens and not usage.short_write_tokens
        ttl_s = rules.long_ttl_s if long else rules.short_ttl_s
    else:
        ttl_s = parent.ttl_s
    if not usage.written_tokens and not rules.step_tokens:
        visible_s = start_s
    bill = Bill(model, start_s, visible_s, usage, _cached_tokens(usage, rules), ttl_s)
    loss = None
    if parent is not None:
        loss = _loss(parent, bill, rules)
        if loss or usage.read_tokens >= parent.cached_tokens:
            bills.remove(parent)
    bills.insert(0, bill)
    del bills[_MOST_RECENT:]
    return loss


def _cached_tokens(usage: Usage, rules: Rules) -> int:
    if rules.step_tokens:
        return usage.prompt_tokens if usage.prompt_tokens >= rules.min_tokens else 0
    return usage.read_tokens + usage.written_tokens


def _parent(bills: list[Bill], model: str, usage: Usage) -> Bill | None:
    read, total = usage.read_tokens, usage.prompt_tokens
    for bill in bills:
        if read and read == bill.cached_tokens and bill.model == model:
            return bill
    own = [bill for bill in bills if bill.model == model]
    if own and own[0].usage.prompt_tokens <= total:
        return own[0]
    # Another model's request is the parent only if it accounts for most of this prompt.
    last = bills[0] if bills else None
    if last and not own and total / 2 <= last.cached_tokens and last.usage.prompt_tokens <= total:
        return last
    return None


def _loss(parent: Bill, bill: Bill, rules: Rules) -> Loss | None:
    read = bill.usage.read_tokens
    tokens = min(parent.cached_tokens, bill.usage.prompt_tokens)
    if tokens - read <= slack_tokens(rules):
        return None
    if parent.model != bill.model:
        change = value_change(Cause.MODEL_CHANGED, 0, "model", parent.model, bill.model)
        return Loss(change.cause, tokens, fixes.for_change(change, rules), change)
    idle_s = bill.start_s - parent.start_s
    if idle_s >= parent.ttl_s and rules.ttl_known:
        return Loss(Cause.EXPIRED, tokens, fixes.for_expiry(idle_s, parent.ttl_s, rules))
    if bill.start_s < parent.visible_s:
        return Loss(Cause.CONCURRENT_WRITE, tokens, fixes.CONCURRENT)
    if read and read == parent.usage.read_tokens and not rules.step_tokens:
        # Both read the same start, as two questions about one document would.
        return None
    return Loss(Cause.UNEXPLAINED, tokens, fixes.USAGE_ONLY)
