"""Sends a scenario's requests through the analyser, and describes the result for the page."""

from collections.abc import Sequence
from dataclasses import replace

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.cache.lookup import in_reach
from warmfront.cache.names import identity
from warmfront.cache.usage import Usage
from warmfront.cache.validation import rejections
from warmfront.console.playground.editing import TypedRequest, cycle_marker, read_request
from warmfront.console.playground.scenario import Scenario
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.request import common_length
from warmfront.diagnosis.results import Diagnosis
from warmfront.diagnosis.totals import Totals
from warmfront.prompt.jsontext import Fields, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Block, Prompt, dotted, estimate_tokens
from warmfront.report.result import miss_json, usage_json

FIRST_TOKEN_S = 2.0
_START_S = 1_798_675_200.0
"""31 December 2026. A fixed day gives fixed prices, so a lesson always comes out the same."""
_PREVIEW_CHARS = 80

_CATALOG = Catalog()


def play(scenario: Scenario) -> Fields:
    names = ("Request A", "Request B")
    requests = [read_request(*each) for each in zip(names, scenario.requests, strict=True)]
    if edit := scenario.cycle_marker:
        requests[edit.request] = cycle_marker(requests[edit.request], edit.block)
    sends = _send(requests, scenario)
    first, second = (request.cached for request in requests)
    keys = (prefix_keys(each, key_root("", "", identity(each.model))) for each in (first, second))
    shared = common_length(*keys)
    miss = sends[1].miss
    return {
        "model": second.model,
        "requests": [
            _request(each, send.usage) for each, send in zip(requests, sends, strict=False)
        ],
        "shared_blocks": shared,
        "shared_tokens": sum(block.tokens for block in second.blocks[:shared]),
        "miss": miss and miss_json(miss),
        "sends": [
            {
                "start_s": count * scenario.gap_s,
                "usage": usage_json(send.usage),
                "cause": send.miss and send.miss.cause,
            }
            for count, send in enumerate(sends)
        ],
        "input_cost_usd": _costs(requests, scenario, sends),
    }


def _send(requests: Sequence[TypedRequest], scenario: Scenario) -> list[Diagnosis]:
    """A once, then B, to a cache that starts empty."""
    analyser, sends = Analyser(_CATALOG), []
    for count in range(scenario.sends):
        request, start_s = requests[min(count, 1)], _START_S + count * scenario.gap_s
        exchange = Exchange(
            provider=Provider.ANTHROPIC,
            model=request.prompt.model,
            start_s=start_s,
            first_token_s=start_s + FIRST_TOKEN_S,
            # Told that B follows A, the analyser explains even a pair with little in common.
            conversation="playground",
            request=request.body,
            prompt=request.prompt,
        )
        sends.append(analyser.observe(exchange))
    return sends


def _costs(
    requests: Sequence[TypedRequest], scenario: Scenario, sends: list[Diagnosis]
) -> Fields | None:
    """The input cost as sent, with no markers, and with every marker at each lifetime."""
    as_sent, rules = Totals.of(sends), requests[1].rules
    if as_sent.unpriced_requests:
        return None
    costs = {"as_sent": as_sent.input_usd}
    lifetimes_s = {"no_cache": None, "ttl_5m": rules.short_ttl_s, "ttl_1h": rules.long_ttl_s}
    for policy, ttl_s in lifetimes_s.items():
        changed = [
            request._replace(prompt=_with_lifetime(request.prompt, ttl_s)) for request in requests
        ]
        costs[policy] = Totals.of(_send(changed, scenario)).input_usd
    return costs


def _with_lifetime(prompt: Prompt, ttl_s: int | None) -> Prompt:
    markers = tuple(marker._replace(ttl_s=ttl_s) for marker in prompt.markers if ttl_s)
    return replace(prompt, markers=markers, marker_slots=len(markers), faults=())


def _request(request: TypedRequest, usage: Usage) -> Fields:
    prompt = request.cached
    ttls_s = {marker.block: marker.ttl_s for marker in prompt.markers}
    reachable, ends = set(in_reach(prompt, request.rules)), estimate_tokens(prompt)
    return {
        "text": request.text,
        "tokens": sum(block.tokens for block in prompt.blocks),
        "rejections": rejections(request.prompt, request.rules),
        "blocks": [
            {
                "path": dotted(block.path),
                "preview": _preview(block),
                "tokens": block.tokens,
                "markable": block.markable,
                "marker_ttl_s": ttls_s.get(index),
                "in_lookback": index in reachable,
                "fate": _fate(ends[index], usage),
            }
            for index, block in enumerate(prompt.blocks)
        ],
    }


def _fate(end_tokens: int, usage: Usage) -> str:
    """Which part of the usage holds the block that ends there."""
    if end_tokens <= usage.read_tokens:
        return "read"
    return "written" if end_tokens <= usage.read_tokens + usage.written_tokens else "uncached"


def _preview(block: Block) -> str:
    text = block.content.get("text") or block.content.get("name")
    return (text if isinstance(text, str) else encode(block.content).decode())[:_PREVIEW_CHARS]
