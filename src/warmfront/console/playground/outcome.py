"""Sends a scenario's requests through the analyser, and describes the result for the page."""

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.cache.lookup import in_reach
from warmfront.cache.names import identity
from warmfront.cache.usage import Usage
from warmfront.console.playground.costs import compare_costs
from warmfront.console.playground.editing import TypedRequest, cycle_marker, read_request
from warmfront.console.playground.presets import caveat
from warmfront.console.playground.scenario import FIRST_TOKEN_S, START_S, Scenario
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.compare import compare
from warmfront.diagnosis.request import common_length
from warmfront.diagnosis.results import Diagnosis
from warmfront.prompt.jsontext import Fields, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Block, Feature, dotted, estimate_tokens
from warmfront.report.result import miss_json, usage_json

_PREVIEW_CHARS = 80
_HELD = (
    "A request names content that the provider holds, as `previous_response_id` does. That can be "
    "read from the cache, but the playground cannot see it. Paste the whole history instead."
)


def play(scenario: Scenario, catalog: Catalog | None = None) -> Fields:
    catalog = catalog or Catalog()
    requests = [read_request(*each, catalog) for each in enumerate(scenario.requests)]
    if edit := scenario.cycle_marker:
        requests[edit.request] = cycle_marker(requests[edit.request], edit.block, catalog)
    first, second = requests
    keys = (prefix_keys(r.cached, key_root(r.provider, "", identity(r.model))) for r in requests)
    shared = common_length(*keys)
    shared_tokens = sum(block.tokens for block in second.cached.blocks[:shared])

    def send(gap_s: float) -> list[Diagnosis]:
        analyser = Analyser(catalog)
        return [analyser.observe(each) for each in (_sent(first, 0), _sent(second, gap_s))]

    usages, miss, costs, why_not = [Usage(), Usage()], None, None, None
    held = any(Feature.HELD_HISTORY in request.prompt.features for request in requests)
    if not (held or any(any(request.refusals()) for request in requests)):
        sends = send(scenario.gap_s)
        usages = [each.usage for each in sends]
        # In a log, a request with another model or other tools may be another application's.
        miss = sends[1].miss or compare(_sent(first, 0), _sent(second, 0), catalog).miss
        costs = compare_costs(scenario, requests, shared_tokens, lambda s: send(s)[1], catalog)
        why_not = caveat(scenario, first.cached, first.rules, miss, usages[1], costs)
    return {
        "provider": second.provider,
        "model": second.model,
        "requests": [_request(*each) for each in zip(requests, usages, strict=True)],
        "shared_blocks": shared,
        "shared_tokens": shared_tokens,
        "miss": miss and miss_json(miss),
        "sends": scenario.sends,
        "gap_s": scenario.gap_s,
        "costs": costs,
        "caveat": why_not,
        "unjudged": _HELD if held else None,
    }


def _sent(request: TypedRequest, after_s: float) -> Exchange:
    return Exchange(
        provider=request.provider,
        model=request.model,
        start_s=START_S + after_s,
        first_token_s=START_S + after_s + FIRST_TOKEN_S,
        # Told that B follows A, the analyser explains even a pair with little in common.
        conversation="playground",
        request=request.body,
        prompt=request.prompt,
    )


def _request(request: TypedRequest, usage: Usage) -> Fields:
    prompt = request.cached
    ttls_s = {marker.block: marker.ttl_s for marker in prompt.markers if marker.path}
    reachable, ends = set(in_reach(prompt, request.rules)), estimate_tokens(prompt)
    return {
        "text": request.text,
        "tokens": sum(block.tokens for block in prompt.blocks),
        "usage": usage_json(usage),
        "rejections": list(request.refusals()),
        "blocks": [
            {
                "path": dotted(block.path),
                "preview": _preview(block),
                "tokens": block.tokens,
                "markable": block.markable and request.spelling is not None,
                "marker_ttl_s": ttls_s.get(index),
                "in_lookback": index in reachable and not request.rules.automatic,
                "fate": _fate(ends[index] - block.tokens / 2, usage),
            }
            for index, block in enumerate(prompt.blocks)
        ],
    }


def _fate(middle_tokens: float, usage: Usage) -> str:
    """Which part of the usage holds most of a block. A read in steps can end within one."""
    if middle_tokens < usage.read_tokens:
        return "read"
    return "written" if middle_tokens < usage.cached_tokens else "uncached"


def _preview(block: Block) -> str:
    text = block.content.get("text") or block.content.get("name")
    return (text if isinstance(text, str) else encode(block.content).decode())[:_PREVIEW_CHARS]
