"""Lineage by reference: a request names a Gemini cache or an earlier OpenAI response."""

from typing import NamedTuple

from cachetools import LRUCache

from warmfront.apis.exchange import Exchange
from warmfront.apis.gemini.request import cached_content

_MAX_NAMES = 20_000


class Storage(NamedTuple):
    """An explicit cache, and the time up to which its storage has been counted."""

    model: str
    tokens: int
    paid_until_s: float


class References:
    def __init__(self) -> None:
        self.storage: LRUCache[tuple[str, str], Storage] = LRUCache(_MAX_NAMES)
        """By workspace and the cache's id."""
        self._cache_tokens: LRUCache[tuple[str, str], int] = LRUCache(_MAX_NAMES)
        self._conversations: LRUCache[tuple[str, str], str] = LRUCache(_MAX_NAMES)

    def created(self, exchange: Exchange, tokens: int, expires_s: float) -> None:
        """Logs often lack the new cache's name, so it is also kept as the model's latest."""
        key = exchange.workspace, _tail(exchange.response_id or exchange.model)
        self._cache_tokens[key] = tokens
        self.storage[key] = Storage(exchange.model, tokens, expires_s)

    def cache_tokens(self, exchange: Exchange) -> int | None:
        """The size of the explicit cache that a request names. Its bill is noted for the next."""
        name = cached_content(exchange.request or {})
        if name is None:
            return None
        key, unnamed = ((exchange.workspace, _tail(each)) for each in (name, exchange.model))
        tokens = self._cache_tokens.get(key) or self._cache_tokens.pop(unnamed, None) or 0
        self._cache_tokens[key] = exchange.usage.read_tokens if exchange.usage else tokens
        return tokens

    def conversation(self, exchange: Exchange) -> str | None:
        """The conversation of the response that a request goes on from."""
        body = exchange.request or {}
        if named := body.get("conversation"):
            return str(named.get("id") if isinstance(named, dict) else named)
        return self._conversations.get((exchange.workspace, str(body.get("previous_response_id"))))

    def answered(self, exchange: Exchange, conversation: str) -> None:
        if exchange.response_id:
            self._conversations[exchange.workspace, exchange.response_id] = conversation


def _tail(name: str) -> str:
    return name.rpartition("/")[2]
