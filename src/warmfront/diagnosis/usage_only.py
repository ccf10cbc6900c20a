"""What usage and timing can tell of a miss, where a log has no request bodies."""

from warmfront.cache.lookup import in_steps
from warmfront.cache.prompt_cache import Entry
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis import fixes
from warmfront.diagnosis.change import value_change
from warmfront.diagnosis.evidence import Moment
from warmfront.diagnosis.explain import Loss, slack_tokens
from warmfront.diagnosis.lineage.usage import (
    BilledRequest,
    cached_tokens,
    lifetime_s,
    parent_among,
    remember,
)
from warmfront.diagnosis.results import Cause


def expected_read(recent: list[BilledRequest], model: str, start_s: float, rules: Rules) -> int:
    """What the next request reads if it extends the conversation's last."""
    for last in recent:
        if last.model != model:
            continue
        if last.entry.is_live(start_s):
            return in_steps(last.cached_tokens, rules)
        return last.long_tokens * last.entry._replace(ttl_s=rules.long_ttl_s).is_live(start_s)
    return 0


def record(
    recent: list[BilledRequest], model: str, moment: Moment, usage: Usage, rules: Rules
) -> Loss | None:
    """Add a bill to its conversation, and say what it lost."""
    parent = parent_among(recent, model, usage)
    ttl_s = lifetime_s(usage, parent.entry.ttl_s if parent else None, rules)
    writes = usage.written_tokens or rules.step_tokens
    entry = Entry(ttl_s, moment.start_s, moment.visible_s if writes else moment.start_s)
    long_tokens = min(parent.long_tokens, usage.read_tokens) if parent else 0
    if usage.long_write_tokens:
        long_tokens = usage.read_tokens + usage.long_write_tokens
    new = BilledRequest(model, usage, entry, cached_tokens(usage, rules), long_tokens)
    loss = _loss(parent, new, rules) if parent else None
    succeeds = parent and (loss or usage.read_tokens >= parent.cached_tokens)
    remember(recent, new, parent if succeeds else None)
    return loss


def _loss(parent: BilledRequest, new: BilledRequest, rules: Rules) -> Loss | None:
    read, start_s, entry = new.usage.read_tokens, new.entry.used_s, parent.entry
    tokens = min(parent.cached_tokens, new.usage.prompt_tokens)
    if tokens - read <= slack_tokens(rules):
        return None
    if parent.model != new.model:
        change = value_change(Cause.MODEL_CHANGED, 0, "model", parent.model, new.model)
        return Loss(change.cause, tokens, fixes.for_change(change, rules), change)
    if start_s >= entry.expires_s and rules.ttl_known:
        fix = fixes.for_expiry(start_s - entry.used_s, entry.ttl_s, rules)
        return Loss(Cause.EXPIRED, tokens, fix)
    if start_s < entry.visible_s:
        return Loss(Cause.CONCURRENT_WRITE, tokens, fixes.CONCURRENT)
    if read and read == parent.usage.read_tokens and not rules.step_tokens:
        # Both read the same start, as two questions about one document would.
        return None
    return Loss(Cause.UNEXPLAINED, tokens, fixes.USAGE_ONLY)
