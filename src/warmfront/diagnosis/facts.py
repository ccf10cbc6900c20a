"""An exchange, read once into the facts that diagnosis goes on. No later step sees the exchange."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from warmfront.apis.anthropic.request import attribution, parse_messages
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.exchange import UNIQUE_ID_CHARS, Exchange
from warmfront.apis.gemini.caches import changed_cache, creates_cache, stored_hours
from warmfront.apis.gemini.request import cached_content
from warmfront.apis.parts import Memo
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.bill import Bill
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.names import identity, undated
from warmfront.cache.rules import Rules
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.diagnosis.pricing import Tariff, tariff_of
from warmfront.diagnosis.request import TrackedRequest
from warmfront.diagnosis.results import Diagnosis, Unjudged
from warmfront.prompt.jsontext import Json
from warmfront.prompt.model import (
    FIVE_MINUTES_S,
    ONE_HOUR_S,
    Feature,
    Marker,
    Prompt,
    PromptError,
    estimate_tokens,
)

_HIDDEN_TOKENS = 2500
"""Room for the instructions that a provider adds for its own tools."""
_OTHER_MAKERS = re.compile(r"minimax|glm|kimi|deepseek", re.IGNORECASE)
_CHARS_PER_TOKEN = 4
_GEMINI = Provider.GEMINI


class Moment(Struct, gc=False):
    start_s: float
    visible_s: float
    """When the response began, or without that time, the start."""


class CacheCall(NamedTuple):
    """A call that creates, extends or deletes one of Gemini's explicit caches."""

    name: str
    creates: bool
    deletes: bool
    hours: float
    """How long the cache is to be stored from now on."""


class Facts(Struct, gc=False):
    scope: tuple[str, str]
    model: str
    """As it was named."""
    moment: Moment
    rules: Rules
    tariff: Tariff
    conversation: str | None
    bill: Bill | None
    usage: Usage | None
    """Of the prompt as it was sent. None without a bill, or if that sums several calls."""
    prompt: Prompt | None
    """None without a body, or with one that is no prompt."""
    request: TrackedRequest | None
    """None unless the body holds the whole prompt."""
    body: Mapping[str, Any] | None
    """Only to spell a path as the request does."""
    response_id: str
    effort: str | None
    evicted: bool
    marked_on_trial: bool
    omits_zero_counts: bool
    """Bedrock itself leaves the cache's counts out where nothing was cached."""
    prefill_s: float | None
    """About how long its unread tokens took to compute."""
    rewritten: bool
    """Its markers are not on record."""
    stands_alone: bool
    """Its reader knows that it cannot be judged, so it is no part of any conversation."""
    billing_header: str = ""
    """Claude Code's, where the model reads it as prompt text."""
    cache_name: str | None = None
    """The explicit cache that it reads."""
    cache_call: CacheCall | None = None
    named_conversation: str | None = None
    previous_response: str = ""
    """What it goes on from, of the conversations and responses that OpenAI holds."""


def read_facts(
    exchange: Exchange, moment: Moment, catalog: Catalog, memo: Memo | None = None
) -> tuple[Facts, Diagnosis]:
    """The facts, and a diagnosis that holds what is on record and judges nothing yet."""
    server, body, bill = exchange.server, exchange.request, exchange.bill
    rules = catalog.rules(server or exchange.provider, exchange.model)
    try:
        prompt = prompt_of(exchange, memo)
    except PromptError:
        # A body that is no prompt still has a bill.
        prompt = None
    if prompt and exchange.rewritten and not rules.automatic:
        prompt, rules = _with_billed_marker(prompt, bill), _without_lookback(rules)
    billed = bill and _billed_usage(bill, prompt, rules)
    facts = Facts(
        exchange.scope,
        exchange.model,
        moment,
        rules,
        tariff_of(exchange, catalog),
        exchange.conversation,
        bill,
        bill and billed and _prompt_usage(bill, prompt, billed),
        prompt,
        None,
        body,
        exchange.response_id,
        exchange.effort,
        exchange.evicted,
        exchange.marked_on_trial,
        bool(exchange.url) and exchange.provider is Provider.BEDROCK,
        _prefill_s(exchange),
        exchange.rewritten,
        exchange.unjudged is not None and exchange.unjudged != Unjudged.NO_USAGE,
    )
    # By position, since keywords would make this a tenth of the time for a log of bills.
    diagnosis = Diagnosis(
        exchange.file,
        exchange.line,
        exchange.provider,
        exchange.model,
        exchange.workspace,
        exchange.start_s,
        exchange.first_token_s,
        exchange.status,
        exchange.stop_reason,
        exchange.conversation or "",
        None if prompt is None else prompt.marker_slots,
        billed,
    )
    diagnosis.project, diagnosis.client = exchange.project, exchange.client
    diagnosis.requests, diagnosis.failure = exchange.requests, exchange.failure
    diagnosis.server = server
    if exchange.unjudged:
        diagnosis.unjudged = Unjudged(exchange.unjudged)
    if len(exchange.response_id) >= UNIQUE_ID_CHARS:
        diagnosis.response_key = (
            xxh3_64_intdigest(exchange.response_id.encode(errors="replace")) >> 1
        )
    if exchange.provider is _GEMINI:
        facts.cache_name, facts.cache_call = (
            cached_content(body or {}),
            _cache_call(exchange, moment),
        )
    if prompt is not None:
        _read_prompt(exchange, prompt, facts, diagnosis)
    return facts, diagnosis


def prompt_of(exchange: Exchange, memo: Memo | None = None) -> Prompt | None:
    body = exchange.request
    if exchange.prompt is not None or body is None:
        return exchange.prompt
    dialect = detect_dialect(body, exchange.url)
    if exchange.rewritten or (dialect is Dialect.MESSAGES and exchange.provider is Provider.OPENAI):
        dialect = Dialect.OPENAI_CHAT
    if dialect is Dialect.MESSAGES and attribution(body) and _is_other_maker(exchange):
        return parse_messages(body, memo, keeps_attribution=True)
    return parse_prompt(body, dialect, memo)


def track(facts: Facts, prompt: Prompt, suspects: dict[str, Json]) -> TrackedRequest:
    cached, model = as_cached(prompt, facts.rules), identity(facts.model)
    return TrackedRequest(
        prompt,
        cached,
        facts.scope,
        model,
        facts.moment.start_s,
        facts.moment.visible_s,
        facts.conversation,
        suspects,
    )


def _read_prompt(exchange: Exchange, prompt: Prompt, facts: Facts, diagnosis: Diagnosis) -> None:
    body = exchange.request or {}
    if facts.bill is None:
        diagnosis.rejection = next(iter(rejections(prompt, facts.rules)), None)
        answered = exchange.status or exchange.unjudged or exchange.failure
        diagnosis.by_prediction = not answered
        diagnosis.unjudged = Unjudged.NO_USAGE if answered else Unjudged.NO_RESPONSE
    if Feature.HELD_HISTORY not in prompt.features:
        facts.request = track(facts, prompt, _suspects(exchange))
    elif named := body.get("conversation"):
        facts.named_conversation = str(named.get("id") if isinstance(named, dict) else named)
    else:
        facts.previous_response = str(body.get("previous_response_id"))
    header, _, joined = attribution(body).partition("\n")
    if "claude" not in exchange.model:
        facts.billing_header = header
    elif joined.strip() and prompt.dialect == Dialect.MESSAGES:
        # A system prompt that was joined to the billing header is removed with it.
        rest = sum(block.tokens for block in prompt.blocks if block.path != ("system",))
        seen = 1.5 * rest + len(joined.strip()) / _CHARS_PER_TOKEN / 2
        diagnosis.dropped_system = exchange.usage is None or exchange.usage.prompt_tokens < seen


def _is_other_maker(exchange: Exchange) -> bool:
    """A hosted model that is no Claude. warmfront's own server does as Claude's hosts do."""
    hosted = exchange.platform or (exchange.url or "").startswith("https:")
    return "claude" not in exchange.model and bool(hosted or _OTHER_MAKERS.match(exchange.model))


def _with_billed_marker(prompt: Prompt, bill: Bill | None) -> Prompt:
    """Put a marker where the bill shows the cached part to end, counted from the prompt's end."""
    if bill is None or not bill.usage.cached_tokens or not prompt.blocks:
        return prompt
    ends = estimate_tokens(prompt)
    block = min(
        range(len(ends)), key=lambda at: abs(ends[-1] - ends[at] - bill.usage.uncached_tokens)
    )
    ttl_s = ONE_HOUR_S if bill.usage.long_write_tokens else FIVE_MINUTES_S
    return replace(prompt, markers=(Marker(block, ttl_s, ()),), marker_slots=1)


@cache
def _without_lookback(rules: Rules) -> Rules:
    return replace(rules, lookback=1_000_000)


def _billed_usage(bill: Bill, prompt: Prompt | None, rules: Rules) -> Usage:
    """Where a bill does not say how long its writes live, the request's markers do."""
    usage = bill.usage
    if bill.splits_lifetimes or usage.long_write_tokens or rules.automatic:
        return usage
    if prompt is None or not prompt.markers or prompt.markers[-1].ttl_s < ONE_HOUR_S:
        return usage
    return usage._replace(short_write_tokens=0, long_write_tokens=usage.short_write_tokens)


def _prompt_usage(bill: Bill, prompt: Prompt | None, billed: Usage) -> Usage | None:
    if bill.sums_calls:
        return bill.first_call
    if prompt is None or Feature.SERVER_TOOL not in prompt.features:
        return billed
    inflated = billed.prompt_tokens > 2 * sum(b.tokens for b in prompt.blocks) + _HIDDEN_TOKENS
    return bill.first_call or (None if inflated else billed)


def _prefill_s(exchange: Exchange) -> float | None:
    if exchange.bill and exchange.bill.prefill_s is not None:
        return exchange.bill.prefill_s
    if exchange.start_s is None or exchange.first_token_s is None:
        return None
    # A gateway sees nothing of an answer that is not streamed until all of it is generated.
    whole = exchange.request and not exchange.request.get("stream") and not exchange.file
    return None if whole else max(0.0, exchange.first_token_s - exchange.start_s)


def _cache_call(exchange: Exchange, moment: Moment) -> CacheCall | None:
    body, deletes = exchange.request or {}, exchange.method == "DELETE"
    if name := changed_cache(exchange.method, exchange.url):
        return CacheCall(name, False, deletes, 0 if deletes else stored_hours(body, moment.start_s))
    if creates_cache(body, exchange.url):
        name = exchange.response_id or exchange.model
        return CacheCall(name, True, False, stored_hours(body, exchange.start_s))
    return None


def _suspects(exchange: Exchange) -> dict[str, Json]:
    """Fields whose effect on the cache is unpublished."""
    found: dict[str, Json] = {"headers.anthropic-beta": ",".join(exchange.betas)}
    if exchange.request is not None:
        found["context_management"] = exchange.request.get("context_management")
        found["service_tier"] = exchange.request.get("service_tier") or "auto"
    if exchange.model != undated(exchange.model):
        found["model"] = exchange.model
    return found
