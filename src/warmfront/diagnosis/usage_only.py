"""What usage and timing can tell of a miss, where a log has no request bodies."""

from typing import NamedTuple

from warmfront.cache.bill import StatedMiss
from warmfront.cache.lookup import in_steps
from warmfront.cache.names import identity, undated
from warmfront.cache.prompt_cache import Entry
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis import fixes
from warmfront.diagnosis.change import value_change
from warmfront.diagnosis.explain import Loss
from warmfront.diagnosis.facts import Facts
from warmfront.diagnosis.lineage.usage import (
    BilledRequest,
    cached_tokens,
    lifetime_s,
    parent_among,
    remember,
)
from warmfront.diagnosis.results import Cause
from warmfront.diagnosis.thresholds import entry_tokens, slack_tokens

_TAIL_TOKENS = 128
"""Up to this many at the end of a prompt may rightly stay unwritten."""
_STATED_SETTINGS = {
    "prompt_cache_key_changed": "prompt_cache_key",
    "text_format_changed": "text.format",
    "reasoning_effort_changed": "reasoning.effort",
    "verbosity_changed": "text.verbosity",
    "service_tier_changed": "service_tier",
}
_STATED_CAUSES: dict[str, Cause] = {
    **dict.fromkeys(_STATED_SETTINGS, Cause.SETTINGS_CHANGED),
    **dict.fromkeys(("messages_changed", "input_changed"), Cause.MESSAGES_CHANGED),
    **{cause: cause for cause in (Cause.MODEL_CHANGED, Cause.TOOLS_CHANGED, Cause.SYSTEM_CHANGED)},
}


class Reading(NamedTuple):
    """What a bill shows beside the earlier ones of its conversation."""

    loss: Loss | None = None
    in_doubt: bool = False
    """It read less than they left, and may or may not have started with that."""
    omits_writes: bool = False


_CLEAR, _IN_DOUBT = Reading(), Reading(in_doubt=True)


def as_stated(loss: Loss | None, stated: StatedMiss, usage: Usage, rules: Rules) -> Loss | None:
    """The provider's own reason wins. A loss that agrees with it keeps its place in the prompt."""
    if stated.reason == "context_compacted":
        return None if loss and loss.cause is Cause.UNEXPLAINED else loss
    cause = _STATED_CAUSES.get(stated.reason)
    if cause is None or (loss and loss.cause is cause):
        return loss
    if not stated.tokens and loss and loss.cause is not Cause.UNEXPLAINED:
        # A difference to which no loss is put down.
        return loss
    tokens = loss.readable_tokens if loss else usage.read_tokens + stated.tokens
    tokens = min(tokens, usage.prompt_tokens)
    if tokens < rules.min_tokens or tokens - usage.read_tokens <= slack_tokens(rules):
        return loss
    return Loss(cause, tokens, fixes.BY_CAUSE[cause], path=_STATED_SETTINGS.get(stated.reason))


def expected_read(recent: list[BilledRequest], model: str, start_s: float, rules: Rules) -> int:
    """What the next request reads if it extends the conversation's last."""
    for last in recent:
        if last.model != model:
            continue
        if last.entry.is_live(start_s):
            return in_steps(last.cached_tokens, rules)
        return last.long_tokens * last.entry._replace(ttl_s=rules.long_ttl_s).is_live(start_s)
    return 0


def record(recent: list[BilledRequest], facts: Facts, usage: Usage) -> Reading:
    """Add a bill to its conversation, and say what it lost."""
    name, moment, rules = facts.model, facts.moment, facts.rules
    model = identity(name)
    parent = parent_among(recent, model, usage)
    ttl_s = lifetime_s(usage, parent.entry.ttl_s if parent else None, rules)
    writes = usage.written_tokens or rules.step_tokens
    entry = Entry(ttl_s, moment.start_s, moment.visible_s if writes else moment.start_s)
    long_tokens = min(parent.long_tokens, usage.read_tokens) if parent and parent.long_tokens else 0
    if usage.long_write_tokens:
        long_tokens = usage.read_tokens + usage.long_write_tokens
    cached = cached_tokens(usage, rules)
    if rules.automatic and facts.prompt is None and _may_omit_writes(usage, rules):
        cached = usage.prompt_tokens
    new = BilledRequest(model, usage, entry, cached, long_tokens, name, facts.effort)
    hit = parent and usage.read_tokens >= parent.cached_tokens
    if parent is None:
        left = max((each.cached_tokens for each in recent), default=0)
        reading = _IN_DOUBT if _falls_short(left, usage, rules) else _CLEAR
    else:
        reading = _CLEAR if hit else _compared(parent, new, rules)
        if rules.automatic and usage.read_tokens > parent.usage.cached_tokens:
            reading = reading._replace(omits_writes=_may_omit_writes(parent.usage, rules))
    loss = reading.loss
    if loss and loss.fix is fixes.FROZEN_READ:
        new.frozen = True
    succeeds = hit or (loss and not loss.tentative)
    remember(recent, new, parent if succeeds else None)
    return reading


def _may_omit_writes(usage: Usage, rules: Rules) -> bool:
    """From GPT-5.6 on a prompt is written unasked and at a price, and some clients log a 0."""
    unwritten = not usage.written_tokens and usage.prompt_tokens >= rules.min_tokens
    return (
        rules.automatic
        and not rules.step_tokens
        and unwritten
        and usage.uncached_tokens > _TAIL_TOKENS
    )


def _falls_short(left_tokens: int, usage: Usage, rules: Rules) -> bool:
    """Whether enough of what was left went unread to be an entry of its own."""
    unread = min(left_tokens, usage.prompt_tokens) - usage.read_tokens
    return unread >= max(entry_tokens(rules), slack_tokens(rules))


def _compared(parent: BilledRequest, new: BilledRequest, rules: Rules) -> Reading:
    usage, loss = new.usage, _loss(parent, new, rules)
    if loss is None:
        return _CLEAR
    if usage.prompt_tokens >= parent.usage.prompt_tokens:
        return Reading(loss, in_doubt=loss.tentative)
    # Something was taken out of a shorter prompt, so its end cannot be known to have repeated.
    if 2 * usage.read_tokens < loss.readable_tokens:
        return Reading(loss)
    return _IN_DOUBT if _falls_short(parent.cached_tokens, usage, rules) else _CLEAR


def _loss(parent: BilledRequest, new: BilledRequest, rules: Rules) -> Loss | None:
    read, start_s, entry = new.usage.read_tokens, new.entry.used_s, parent.entry
    tokens = min(parent.cached_tokens, new.cached_tokens or new.usage.prompt_tokens)
    if new.usage.prompt_tokens >= parent.usage.prompt_tokens:
        tokens = parent.cached_tokens
    # Where the log has no count of the writes, they may have stopped well short of the end.
    guessed = not rules.step_tokens and tokens > parent.usage.cached_tokens
    if tokens - read <= (rules.min_tokens + _TAIL_TOKENS if guessed else slack_tokens(rules)):
        return None
    names = parent.name, new.name
    # An alias shares with its snapshot, but two snapshots are two models.
    two_snapshots = names[0] != names[1] and all(each != undated(each) for each in names)
    if parent.model != new.model or two_snapshots:
        names = names if parent.model == new.model else (parent.model, new.model)
        change = value_change(Cause.MODEL_CHANGED, 0, "model", *names)
        return Loss(change.cause, tokens, fixes.for_change(change, rules), change)
    if None not in (parent.effort, new.effort) and parent.effort != new.effort:
        efforts = parent.effort, new.effort
        change = value_change(Cause.SETTINGS_CHANGED, 0, "reasoning.effort", *efforts)
        return Loss(change.cause, tokens, fixes.for_change(change, rules), change)
    if start_s >= entry.expires_s and rules.ttl_known:
        fix = fixes.for_expiry(start_s - entry.used_s, entry.ttl_s, rules)
        return Loss(Cause.EXPIRED, tokens, fix)
    if start_s < entry.visible_s:
        return Loss(Cause.CONCURRENT_WRITE, tokens, fixes.CONCURRENT)
    if read and read == parent.usage.read_tokens and not rules.step_tokens:
        # Two questions about one document read the same start too, but do not keep growing.
        grew = new.usage.prompt_tokens > parent.usage.prompt_tokens
        if not grew or tokens - read < rules.min_tokens:
            return None
        return Loss(Cause.UNEXPLAINED, tokens, fixes.FROZEN_READ, tentative=not parent.frozen)
    return Loss(Cause.UNEXPLAINED, tokens, fixes.USAGE_ONLY)
