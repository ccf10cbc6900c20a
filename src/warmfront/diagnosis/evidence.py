"""What an exchange gives diagnosis to go on, and what its bill does and does not prove."""

import re
from typing import NamedTuple

from warmfront.apis.anthropic.request import attribution, parse_messages
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import Exchange
from warmfront.apis.parts import Memo
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.effective import as_cached
from warmfront.cache.names import identity, undated
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.request import TrackedRequest
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import ONE_HOUR_S, Feature, Prompt

_HIDDEN_TOKENS = 2500
"""Room for the instructions that a provider adds for its own tools."""
_OTHER_MAKERS = re.compile(r"minimax|glm|kimi|deepseek", re.IGNORECASE)
_CHARS_PER_TOKEN = 4


class Moment(NamedTuple):
    start_s: float
    visible_s: float
    """When the response began, or without that time, the start."""


def prompt_of(exchange: Exchange, memo: Memo | None = None) -> Prompt | None:
    body = exchange.request
    if exchange.prompt is not None or body is None:
        return exchange.prompt
    dialect = detect_dialect(body, exchange.url)
    if dialect is Dialect.MESSAGES and exchange.provider is Provider.OPENAI:
        dialect = Dialect.OPENAI_CHAT
    if dialect is Dialect.MESSAGES and attribution(body) and _is_other_maker(exchange):
        return parse_messages(body, memo, keeps_attribution=True)
    return parse_prompt(body, dialect, memo)


def _is_other_maker(exchange: Exchange) -> bool:
    """A hosted model that is no Claude. warmfront's own server does as Claude's hosts do."""
    hosted = exchange.platform or (exchange.url or "").startswith("https:")
    return "claude" not in exchange.model and bool(hosted or _OTHER_MAKERS.match(exchange.model))


def drops_system(exchange: Exchange, prompt: Prompt) -> bool:
    """Whether a system prompt was joined to the billing header, and so was removed with it."""
    joined = attribution(exchange.request or {}).partition("\n")[2].strip()
    if not joined or prompt.dialect != Dialect.MESSAGES or "claude" not in exchange.model:
        return False
    rest = sum(block.tokens for block in prompt.blocks if block.path != ("system",))
    seen = 1.5 * rest + len(joined) / _CHARS_PER_TOKEN / 2
    return exchange.usage is None or exchange.usage.prompt_tokens < seen


def track(exchange: Exchange, prompt: Prompt, moment: Moment, rules: Rules) -> TrackedRequest:
    cached, model = as_cached(prompt, rules), identity(exchange.model)
    return TrackedRequest(
        prompt, cached, exchange.scope, model, *moment, exchange.conversation, _suspects(exchange)
    )


def billed_usage(exchange: Exchange, prompt: Prompt | None, rules: Rules) -> Usage | None:
    """The bill. Where it does not say how long its writes live, the request's markers do."""
    if (bill := exchange.bill) is None:
        return None
    usage = bill.usage
    if bill.splits_lifetimes or usage.long_write_tokens or rules.automatic:
        return usage
    if prompt is None or not prompt.markers or prompt.markers[-1].ttl_s < ONE_HOUR_S:
        return usage
    return usage._replace(short_write_tokens=0, long_write_tokens=usage.short_write_tokens)


def prompt_usage(exchange: Exchange, prompt: Prompt | None, billed: Usage | None) -> Usage | None:
    """The usage of the prompt as sent. None where the bill sums calls that the provider added."""
    if (bill := exchange.bill) is None or billed is None:
        return None
    if bill.sums_calls:
        return bill.first_call
    if prompt is None or Feature.SERVER_TOOL not in prompt.features:
        return billed
    inflated = billed.prompt_tokens > 2 * sum(b.tokens for b in prompt.blocks) + _HIDDEN_TOKENS
    return bill.first_call or (None if inflated else billed)


def _suspects(exchange: Exchange) -> dict[str, Json]:
    """Fields whose effect on the cache is unpublished."""
    found: dict[str, Json] = {"headers.anthropic-beta": ",".join(exchange.betas)}
    if exchange.request is not None:
        found["context_management"] = exchange.request.get("context_management")
        found["service_tier"] = exchange.request.get("service_tier") or "auto"
    if exchange.model != undated(exchange.model):
        found["model"] = exchange.model
    return found
