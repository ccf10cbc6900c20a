"""When one of Gemini's explicit caches pays. Digests only.

Gemini also caches unasked, for free and with no promise. So a prefix is stored only after repeats
that missed have cost as much as storing it and leaving it unused would.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from typing import NamedTuple

from cachetools import LRUCache

from warmfront.cache.prices import Rates
from warmfront.cache.usage import Usage
from warmfront.prompt.jsontext import Fields, encode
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


class Prefixes(NamedTuple):
    """Of one request: its head, and then each of its contents."""

    keys: Sequence[bytes]
    sizes_bytes: Sequence[int]


class Wish(NamedTuple):
    """A cache that is worth making."""

    key: bytes
    contents: int
    """How many of the request's contents it holds."""
    tokens: int
    ttl_s: int
    free_tokens: int
    """What the provider last read of it unasked, which is no saving of ours."""


@dataclass(slots=True)
class _Repeats:
    used_s: float
    missed_usd: float = 0.0


def prefixes_of(body: Fields, scope: str) -> Prefixes:
    parts = [encode([scope, *map(body.get, HEAD_FIELDS)]), *map(encode, body["contents"])]
    keys = accumulate(parts, lambda key, part: sha256(key + part).digest(), initial=b"")
    return Prefixes(list(keys)[1:], list(accumulate(map(len, parts))))


def storage_usd(rates: Rates, tokens: int, seconds: float) -> float:
    return tokens * (rates.storage_hour or 0.0) * seconds / ONE_HOUR_S


class StoragePlanner:
    def __init__(self) -> None:
        self._seen: LRUCache[bytes, _Repeats] = LRUCache(_MAX_KEYS)

    def observe(
        self, prefixes: Prefixes, billed: Usage, rates: Rates, min_tokens: int, now_s: float
    ) -> Wish | None:
        """Learn from an answered request."""
        keys, sizes = prefixes
        # A request must have one content of its own.
        shared = next((at for at in reversed(range(len(keys) - 1)) if keys[at] in self._seen), None)
        repeats, wish = _Repeats(now_s), None
        if shared is not None:
            earlier = self._seen[keys[shared]]
            tokens = billed.prompt_tokens * sizes[shared] // sizes[-1]
            gap_s, discount = max(0.0, now_s - earlier.used_s), rates.input - rates.read
            gain_usd = max(0, tokens - billed.read_tokens) * discount
            gain_usd -= storage_usd(rates, tokens, gap_s)
            repeats.missed_usd = max(0.0, earlier.missed_usd + gain_usd)
            # Past this, waiting for one more request costs more than that request can save.
            break_even_s = discount / storage_usd(rates, 1, 1)
            ttl_s = max(60, int(min(break_even_s, max(FIVE_MINUTES_S, _GAPS_KEPT * gap_s))))
            price_usd = tokens * rates.input + storage_usd(rates, tokens, ttl_s)
            if tokens >= min_tokens and repeats.missed_usd >= price_usd:
                repeats.missed_usd = 0.0
                wish = Wish(keys[shared], shared, tokens, ttl_s, billed.read_tokens)
        self._seen.update(dict.fromkeys(keys[shared or 0 :], repeats))
        return wish
