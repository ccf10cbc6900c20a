"""When one of Gemini's explicit caches pays. Digests only.

Gemini also caches unasked, for free and with no promise. So a prefix is stored only after repeats
that missed have cost as much as storing it and leaving it unused would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.prices import Rates
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields, Json, encode
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S

HEAD_FIELDS = (
    "systemInstruction",
    "system_instruction",
    "tools",
    "toolConfig",
    "tool_config",
)
"""A request that names a cache may not have these, so a cache holds them all."""

_MAX_KEYS = 50_000
_GAPS_KEPT = 4
_RESULTS = {"functionResponse", "function_response"}


class Prefixes(NamedTuple):
    """Of one request: its head, and then each of its turns."""

    keys: Sequence[bytes]
    sizes_bytes: Sequence[int]
    may_end: Sequence[bool]
    """Google refuses a cache that ends on the model's turn or on a tool's result."""


class CacheProposal(NamedTuple):
    """A cache that is worth making."""

    key: bytes
    turns: int
    """How many of the request's turns it holds."""
    tokens: int
    ttl_s: int
    free_tokens: int
    """What the provider last read of it unasked, which is no saving of ours."""
    price_usd: float

    def saved_usd(self, billed: Usage, rates: Rates) -> float:
        """What the cache saved a request that read it."""
        return max(0, billed.read_tokens - self.free_tokens) * (rates.input - rates.read)


@dataclass(slots=True)
class _Repeats:
    used_s: float
    missed_usd: float = 0.0


def prefixes_of(body: Fields, scope: str) -> Prefixes:
    """Of a request in Gemini's own format."""
    turns = body["contents"]
    may_end = [True, *map(_is_plain_user_turn, turns)]
    return _prefixes([scope, *map(body.get, HEAD_FIELDS)], turns, may_end)


def chat_prefixes(body: Fields, scope: str) -> Prefixes:
    """Of a Chat Completions request. A marker needs some content to stand on."""
    turns = body["messages"]
    roles = [turn["role"].replace("developer", "system") for turn in turns]
    # Gemini has one system instruction, so a cache cannot hold only some system messages.
    may_end = [
        bool(turn.get("content")) and (role == "user" or role == "system" != following)
        for turn, role, following in zip(turns, roles, [*roles[1:], ""], strict=False)
    ]
    return _prefixes([scope, body.get("tools"), body.get("tool_choice")], turns, [False, *may_end])


def _prefixes(head: Json, turns: list[Json], may_end: list[bool]) -> Prefixes:
    parts = [encode(head), *map(encode, turns)]
    keys = accumulate(parts, lambda key, part: sha256(key + part).digest(), initial=b"")
    return Prefixes(list(keys)[1:], list(accumulate(map(len, parts))), may_end)


def _is_plain_user_turn(turn: Json) -> bool:
    if not isinstance(turn, dict):
        return False
    parts = turn.get("parts")
    parts = parts if isinstance(parts, list) else [parts]
    results = (each for each in parts if isinstance(each, dict) and _RESULTS & each.keys())
    return turn.get("role") in (None, "", "user") and not any(results)


def storage_usd(rates: Rates, tokens: int, seconds: float) -> float:
    return tokens * (rates.storage_hour or 0.0) * seconds / ONE_HOUR_S


class StoragePlanner:
    def __init__(self, fixed_ttl_s: int | None = None) -> None:
        """`fixed_ttl_s` is for a router, which makes the cache while it serves a request."""
        self._fixed_ttl_s = fixed_ttl_s
        self._seen: LRUCache[bytes, _Repeats] = LRUCache(_MAX_KEYS)

    def observe(
        self, prefixes: Prefixes, billed: Usage, rates: Rates, min_tokens: int, now_s: float
    ) -> CacheProposal | None:
        """Learn from an answered request."""
        keys, sizes, may_end = prefixes
        # A request must have one turn of its own.
        ends = (at for at in reversed(range(len(keys) - 1)) if may_end[at])
        shared = next((at for at in ends if keys[at] in self._seen), None)
        repeats, proposal = _Repeats(now_s), None
        if shared is not None:
            earlier = self._seen[keys[shared]]
            tokens = billed.prompt_tokens * sizes[shared] // sizes[-1]
            gap_s = max(0.0, now_s - earlier.used_s)
            ttl_s, price_usd = self._terms(tokens, rates, gap_s)
            gain_usd = max(0, tokens - billed.read_tokens) * (rates.input - rates.read)
            gain_usd -= storage_usd(rates, tokens, gap_s)
            if gap_s < (self._fixed_ttl_s or math.inf):
                repeats.missed_usd = max(0.0, earlier.missed_usd + gain_usd)
            if tokens >= min_tokens and repeats.missed_usd >= price_usd:
                repeats.missed_usd, free = 0.0, billed.read_tokens
                proposal = CacheProposal(keys[shared], shared, tokens, ttl_s, free, price_usd)
        self._seen.update(dict.fromkeys(keys[shared or 0 :], repeats))
        return proposal

    def _terms(self, tokens: int, rates: Rates, gap_s: float) -> tuple[int, float]:
        """The lifetime that a cache would get, and the price of making it."""
        if ttl_s := self._fixed_ttl_s:
            return ttl_s, tokens * rates.read + storage_usd(rates, tokens, ttl_s)
        # Past this, waiting for one more request costs more than that request can save.
        break_even_s = (rates.input - rates.read) / storage_usd(rates, 1, 1)
        ttl_s = max(60, int(min(break_even_s, max(FIVE_MINUTES_S, _GAPS_KEPT * gap_s))))
        return ttl_s, tokens * rates.input + storage_usd(rates, tokens, ttl_s)
