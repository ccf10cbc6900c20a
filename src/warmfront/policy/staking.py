"""One request, from its prompt to its marked body. What is learned comes in as arguments."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from operator import attrgetter

from warmfront.apis.anthropic.markers import lengthen
from warmfront.cache.effective import as_cached
from warmfront.cache.names import identity
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.policy.allowance import Allowance
from warmfront.policy.arrival import NO_PLAN, USUAL_RATES, Arrival, Decision
from warmfront.policy.placement import (
    as_sent,
    choose_blocks,
    is_managed,
    markable_blocks,
    markers_of,
    may_lengthen,
    with_lifetime,
    with_lifetimes,
    with_markers,
)
from warmfront.prompt.jsontext import Fields, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Marker, Prompt, estimate_tokens

_KEY_RUN = 32
_MAX_KNOWN_KEYS = 512
_digest_of = attrgetter("digest")


def read_arrival(
    prompt: Prompt,
    *,
    workspace: str,
    rules: Rules,
    rates: Rates | None,
    now_s: float,
    pingable: bool = False,
    body: Fields | None = None,
    keys: list[bytes] | None = None,
    tokens: list[int] | None = None,
    conversation: bytes | None = None,
) -> Arrival:
    """`prompt` was parsed from `body`. The last three are worked out from it if not given."""
    if (spelling := markers_of(prompt, rules)) and len(set(spelling.ttls_s)) == 1:
        rules = replace(rules, takes_long_ttl=False)
    cached = as_cached(prompt, rules)
    arrival = Arrival(prompt, cached, workspace, rules, rates, now_s, pingable)
    if is_managed(cached, rules):
        arrival.keys = keys or _keys(cached, key_root("", workspace, identity(cached.model)))
        arrival.tokens = tokens or estimate_tokens(cached)
        arrival.markable = markable_blocks(prompt, cached, rules, body)
        arrival.conversation = conversation
    return arrival


def staked(
    arrival: Arrival,
    allowance: Allowance | None,
    *,
    hit: int | None,
    fork: int | None,
    ttl_s: int,
    funded: bool,
) -> Decision:
    """Markers as far as the allowance goes, or further if the keep-warm cap has `funded` them."""
    sent, prompt, rules, tokens = arrival.sent, arrival.prompt, arrival.rules, arrival.tokens
    rates, density = arrival.rates or USUAL_RATES, allowance.density if allowance else 1.0
    premium_usd = density * max(0.0, rates.short_write - rates.input)
    # Up to here a marker risks nothing: the client has it written anyway, or it is read.
    safe_tokens = tokens[prompt.markers[-1].block] if prompt.markers else 0
    if hit is not None and (allowance is None or allowance.trusts_reads):
        safe_tokens = max(safe_tokens, tokens[hit])
    free_usd = allowance.free_usd(rates.input_usd(arrival.direct.usage)) if allowance else math.inf
    stop = len(tokens)
    if premium_usd and not funded:
        stop = bisect_right(tokens, safe_tokens + free_usd / premium_usd)
    chosen = choose_blocks(arrival, hit=hit, fork=fork, stop=stop)
    lengthened: tuple[Marker, ...] = ()
    if ttl_s > rules.short_ttl_s and may_lengthen(arrival):
        own = zip(sent.markers, prompt.markers, strict=True)
        lengthened = tuple(marker for marker, cached in own if cached.ttl_s < ttl_s)
        sent, prompt = with_lifetime(sent, ttl_s), with_lifetime(prompt, ttl_s)
    markers = with_lifetimes(prompt, rules, chosen, ttl_s)
    added, cached = as_sent(arrival, markers), with_markers(prompt, markers)
    decision = Decision(arrival, added, with_markers(sent, added), cached, NO_PLAN)
    risk_usd = premium_usd * max(0, tokens[chosen[-1]] - safe_tokens) if chosen else 0.0
    decision.lengthened, decision.stake_usd = lengthened, min(risk_usd, free_usd)
    if funded:
        longer = _long_tokens(arrival, cached) - _long_tokens(arrival, arrival.prompt)
        decision.long_premium_usd = density * longer * (rates.long_write - rates.short_write)
        decision.overdraft_usd = risk_usd - decision.stake_usd
    return decision


def marked_body(body: Fields, decision: Decision, added: Sequence[Marker]) -> Fields:
    """It shares every untouched part with `body`, and is `body` itself if nothing changes."""
    body = lengthen(body, decision.lengthened)
    if markers := markers_of(decision.prompt, decision.arrival.rules):
        # From the last to the first, since a Converse marker moves the blocks after it.
        for marker in sorted(added, reverse=True):
            body = markers.add(body, marker.path[:-1], marker.ttl_s)
    return body


def _keys(prompt: Prompt, root: Sequence[str]) -> list[bytes]:
    """A conversation's earlier keys are worked out once for many turns."""
    settled = min(_MAX_KNOWN_KEYS, len(prompt.blocks) // _KEY_RUN * _KEY_RUN)
    if not settled:
        return prefix_keys(prompt, root)
    digests = b"".join(map(_digest_of, prompt.blocks[:settled]))
    holder = _known_keys(sha256(encode([root, prompt.settings]) + digests).digest())
    keys = prefix_keys(prompt, root, holder[0])
    holder[0] = keys[:settled]
    return keys


@lru_cache(maxsize=256)
def _known_keys(_: bytes) -> list[list[bytes]]:
    """A place for the first keys of some prompts, which any thread may fill."""
    return [[]]


def _long_tokens(arrival: Arrival, prompt: Prompt) -> int:
    """How much of it would be written with the long lifetime, were nothing read."""
    long = (each for each in prompt.markers if each.ttl_s > arrival.rules.short_ttl_s)
    return max((arrival.tokens[marker.block] for marker in long), default=0)
