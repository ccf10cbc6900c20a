"""What an exchange gives diagnosis to go on, and what its bill does and does not prove."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.parts import Memo
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.effective import as_cached
from warmfront.cache.names import undated
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.diagnosis.request import TrackedRequest
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import Dialect, Feature, Prompt

_HIDDEN_TOKENS = 2500
"""Room for the instructions that a provider adds for its own tools."""
_SPLIT_FIELDS = ("cache_creation", "cacheDetails")


class Moment(NamedTuple):
    start_s: float
    visible_s: float
    """When the response began, or without that time, the start."""


def scope_of(exchange: Exchange) -> str:
    return f"{exchange.provider}:{exchange.workspace}"


def prompt_of(exchange: Exchange, memo: Memo | None = None) -> Prompt | None:
    body = exchange.request
    if exchange.prompt is not None or body is None:
        return exchange.prompt
    dialect = detect_dialect(body, exchange.url)
    if dialect is Dialect.MESSAGES and exchange.provider is Provider.OPENAI:
        dialect = Dialect.OPENAI_CHAT
    return parse_prompt(body, dialect, memo)


def track(exchange: Exchange, prompt: Prompt, moment: Moment, rules: Rules) -> TrackedRequest:
    return TrackedRequest(
        as_cached(prompt, rules),
        scope_of(exchange),
        exchange.workspace,
        undated(exchange.model),
        moment.start_s,
        moment.visible_s,
        exchange.conversation,
        _suspects(exchange),
    )


def billed_usage(exchange: Exchange, prompt: Prompt | None, rules: Rules) -> Usage | None:
    """The bill. Where it does not say how long its writes live, the request's markers do."""
    usage = exchange.usage
    if usage is None or prompt is None or not usage.short_write_tokens or usage.long_write_tokens:
        return usage
    markers = prompt.markers
    if not markers or markers[-1].ttl_s <= rules.short_ttl_s or exchange.response is None:
        return usage
    if rules.automatic or any(map(_raw_usage(exchange).get, _SPLIT_FIELDS)):
        return usage
    return usage._replace(short_write_tokens=0, long_write_tokens=usage.short_write_tokens)


def prompt_usage(exchange: Exchange, prompt: Prompt | None, billed: Usage | None) -> Usage | None:
    """The usage of the prompt as sent. None where the bill sums calls that the provider added."""
    if billed is None or exchange.response is None:
        return billed
    raw = _raw_usage(exchange)
    iterations, calls = raw.get("iterations"), raw.get("server_tool_use")
    iterated = isinstance(iterations, list) and len(iterations) > 1
    called = isinstance(calls, dict) and any(calls.values())
    offered = prompt is not None and Feature.SERVER_TOOL in prompt.features
    if not (iterated or called or offered):
        return billed
    first = exchange.response.get("usage_at_message_start")
    if first is None and isinstance(iterations, list) and iterations:
        first = iterations[0]
    if isinstance(first, dict):
        return _claude_usage(first)
    return None if called or _is_inflated(billed, prompt) else billed


def _suspects(exchange: Exchange) -> dict[str, Json]:
    """Fields whose effect on the cache is unpublished."""
    found: dict[str, Json] = {"headers.anthropic-beta": ",".join(exchange.betas)}
    if exchange.request is not None:
        found["context_management"] = exchange.request.get("context_management")
        found["service_tier"] = exchange.request.get("service_tier") or "auto"
    if exchange.model != undated(exchange.model):
        found["model"] = exchange.model
    return found


def _is_inflated(billed: Usage, prompt: Prompt | None) -> bool:
    if prompt is None:
        return False
    return billed.prompt_tokens > 2 * sum(b.tokens for b in prompt.blocks) + _HIDDEN_TOKENS


def _raw_usage(exchange: Exchange) -> Mapping[str, Any]:
    usage = (exchange.response or {}).get("usage")
    return usage if isinstance(usage, dict) else {}


def _claude_usage(raw: Mapping[str, Any]) -> Usage:
    split = raw.get("cache_creation")
    long = _count(split, "ephemeral_1h_input_tokens") if isinstance(split, dict) else 0
    short = max(0, _count(raw, "cache_creation_input_tokens") - long)
    return Usage(_count(raw, "input_tokens"), _count(raw, "cache_read_input_tokens"), short, long)


def _count(raw: Mapping[str, Any], name: str) -> int:
    value = raw.get(name)
    return max(0, value) if isinstance(value, int) else 0
