"""How many tokens must go unread before that counts as a miss."""

from warmfront.cache.rules import Rules

_WORTH_A_MARKER_TOKENS = 1024
"""Between unrelated requests, less than this is not worth one of four markers."""
_WORTH_A_PREFILL_TOKENS = 64
_TEMPLATE_TOKENS = 24
"""A chat template ends a prompt with the start of a reply, which the next turn may spell anew."""


def slack_tokens(rules: Rules) -> int:
    """How far a bill may fall short of an entry's size and still be a hit on it."""
    if not rules.ttl_known:
        return _WORTH_A_MARKER_TOKENS
    return (2 * rules.step_tokens or 4) + _TEMPLATE_TOKENS * rules.evicts


def floor_tokens(rules: Rules) -> int:
    """The least repeated text whose loss is worth a finding."""
    return max(
        min(rules.min_tokens, _WORTH_A_MARKER_TOKENS), _WORTH_A_PREFILL_TOKENS * rules.evicts
    )


def entry_tokens(rules: Rules) -> int:
    """The least that is both cached and worth a finding."""
    return max(rules.min_tokens, floor_tokens(rules))
