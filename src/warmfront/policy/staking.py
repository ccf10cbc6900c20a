"""One request, from its prompt to its marked body. What is learned comes in as arguments."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from hashlib import sha256
from operator import attrgetter
from typing import NamedTuple

from warmfront.apis.anthropic.markers import lengthen
from warmfront.cache.effective import as_cached
from warmfront.cache.names import identity
from warmfront.cache.prices import Rates
from warmfront.cache.rules import Rules
from warmfront.policy.allowance import Allowance
from warmfront.policy.arrival import NO_PLAN, USUAL_RATES, Arrival, Decision, Stake
from warmfront.policy.markers import (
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
from warmfront.policy.sizes import Sizes, find_media
from warmfront.prompt.jsontext import Fields, encode
from warmfront.prompt.keys import key_root, prefix_keys
from warmfront.prompt.model import Marker, Prompt, estimate_tokens

_KEY_RUN = 32
_MAX_KNOWN_KEYS = 512
_digest_of = attrgetter("digest")


class WarmPrefix(NamedTuple):
    """The longest prefix of a request that the provider should hold."""

    block: int
    max_tokens: int | None
    """As far as a bill has told."""
    certain: bool
    """Whether marking it takes no stake."""


def read_arrival(
    prompt: Prompt,
    *,
    workspace: str,
    rules: Rules,
    rates: Rates | None,
    now_s: float,
    pingable: bool = False,
    gets_bill: bool = True,
    one_account: bool = False,
    body: Fields | None = None,
    keys: list[bytes] | None = None,
    tokens: list[int] | None = None,
    conversation: bytes | None = None,
) -> Arrival:
    """`prompt` was parsed from `body`. The last three are worked out from it if not given."""
    if (spelling := markers_of(prompt, rules)) and len(set(spelling.ttls_s)) == 1:
        rules = replace(rules, takes_long_ttl=False)
    cached = as_cached(prompt, rules)
    arrival = Arrival(
        prompt, cached, workspace, rules, rates, now_s, pingable, gets_bill, one_account
    )
    if is_managed(cached, rules):
        arrival.keys = keys or _keys(cached, key_root("", workspace, identity(cached.model)))
        arrival.sizes = Sizes(tokens or estimate_tokens(cached), find_media(cached))
        arrival.markable = markable_blocks(prompt, cached, rules, body)
        arrival.conversation = conversation
    return arrival


def choose_affordable_markers(
    arrival: Arrival,
    allowance: Allowance | None,
    *,
    warm: WarmPrefix | None,
    fork: int | None,
    ttl_s: int,
    funded: bool,
) -> Decision:
    """Choose the markers whose write premium fits the allowance, and work out their stake.

    With `funded`, the keep-warm cap covers the rest.
    """
    sent, prompt, rules = arrival.sent, arrival.prompt, arrival.rules
    risk, hit = _Risk(arrival, allowance, warm), warm.block if warm else None
    chosen = choose_blocks(arrival, hit=hit, fork=fork, stop=risk.stop(funded))
    lengthened: tuple[Marker, ...] = ()
    if ttl_s > rules.short_ttl_s and may_lengthen(arrival):
        own = zip(sent.markers, prompt.markers, strict=True)
        lengthened = tuple(marker for marker, cached in own if cached.ttl_s < ttl_s)
        sent, prompt = with_lifetime(sent, ttl_s), with_lifetime(prompt, ttl_s)
    markers = with_lifetimes(prompt, rules, chosen, ttl_s)
    added, cached = as_sent(arrival, markers), with_markers(prompt, markers)
    decision = Decision(arrival, added, with_markers(sent, added), cached, NO_PLAN)
    decision.lengthened = lengthened
    if allowance or funded:
        last_long = _last_long(arrival, arrival.prompt), _last_long(arrival, cached)
        decision.stake = risk.stake(chosen[-1] if chosen else -1, last_long, funded)
    return decision


class _Risk:
    """The write premium that a last marker puts at risk, by the block that it is on."""

    def __init__(
        self, arrival: Arrival, allowance: Allowance | None, warm: WarmPrefix | None
    ) -> None:
        self._arrival, self._sizes = arrival, arrival.sizes
        self._rates = rates = arrival.rates or USUAL_RATES
        self._premium_usd = max(0.0, rates.short_write - rates.input)
        self._density = allowance.density if allowance else 1.0
        self._free_usd = math.inf
        if allowance:
            self._free_usd = allowance.free_usd(rates.input_usd(arrival.direct.usage))
        # The client has its own markers written anyway, so nothing up to them is at risk.
        self._safe = arrival.prompt.markers[-1].block if arrival.prompt.markers else -1
        self._warm, self._warm_max_tokens = self._safe, None
        if warm and warm.block > self._safe:
            self._warm, self._warm_max_tokens = warm.block, warm.max_tokens
            self._safe = warm.block if warm.certain and arrival.gets_bill else self._safe

    def stop(self, funded: bool) -> int:
        """The first block that is too dear to mark."""
        blocks = len(self._sizes.tokens)
        if not self._premium_usd or self._free_usd == math.inf:
            return blocks
        if not self._arrival.gets_bill:
            return self._safe + 1
        affordable = bisect_right(range(blocks), self._free_usd, key=self._likely_usd)
        if funded:
            unsized = self._sizes.first_unsized_file
            affordable = max(affordable, blocks if unsized is None else unsized)
        return max(affordable, self._safe + 1)

    def stake(self, block: int, last_long: tuple[int, int], funded: bool) -> Stake:
        """`last_long` has the last block with the long lifetime, as sent and as changed."""
        sizes, rates, stake = self._sizes, self._rates, Stake()
        if block > self._safe and sizes.at_most(block) >= self._arrival.rules.min_tokens:
            worst_usd = self._premium_usd * self._max_tokens(block)
            unbilled_usd = self._premium_usd * self._likely_tokens(self._safe, block)
            spare_usd = max(0.0, self._free_usd - self._likely_usd(block))
            overdraft_usd = max(0.0, worst_usd - max(0.0, self._free_usd)) if funded else 0.0
            worst_usd -= overdraft_usd
            stake = Stake(worst_usd, min(worst_usd, unbilled_usd), overdraft_usd, 0.0, spare_usd)
        long_usd = self._likely_tokens(*last_long) * (rates.long_write - rates.short_write)
        return stake._replace(long_premium_usd=long_usd) if funded else stake

    def _likely_usd(self, block: int) -> float:
        return self._premium_usd * self._likely_tokens(self._warm, block)

    def _likely_tokens(self, after: int, through: int) -> float:
        likely = partial(self._sizes.likely, density=self._density)
        return max(0.0, likely(through) - likely(after))

    def _max_tokens(self, block: int) -> float:
        at_most = self._sizes.at_most
        tokens = at_most(block) - at_most(self._safe)
        if self._warm_max_tokens is None:
            return tokens
        return min(tokens, self._warm_max_tokens + max(0.0, at_most(block) - at_most(self._warm)))


def marked_body(
    body: Fields, decision: Decision, added: Sequence[Marker], *, openrouter: bool = False
) -> Fields:
    """It shares every untouched part with `body`, and is `body` itself if nothing changes."""
    body = lengthen(body, decision.lengthened)
    if markers := markers_of(decision.prompt, decision.arrival.rules, openrouter=openrouter):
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


def _last_long(arrival: Arrival, prompt: Prompt) -> int:
    """The last block that is marked with the long lifetime, or -1."""
    long = (each for each in prompt.markers if each.ttl_s > arrival.rules.short_ttl_s)
    return max((marker.block for marker in long), default=-1)
