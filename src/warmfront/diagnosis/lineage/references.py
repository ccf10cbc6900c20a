"""Lineage by reference: a request names a Gemini cache or an earlier OpenAI response."""

from typing import NamedTuple

from cachetools import LRUCache

from warmfront.diagnosis.facts import Facts


class Storage(NamedTuple):
    """An explicit cache, and the time up to which its storage has been counted."""

    model: str
    tokens: int
    paid_until_s: float


class References:
    def __init__(self, most_names: int) -> None:
        self.storage: LRUCache[tuple[str, str], Storage] = LRUCache(most_names)
        """By workspace and the cache's id."""
        self._cache_tokens: LRUCache[tuple[str, str], int] = LRUCache(most_names)
        self._conversations: LRUCache[tuple[str, str], str] = LRUCache(most_names)

    def created(self, facts: Facts, name: str, tokens: int, expires_s: float) -> None:
        """Logs often lack the new cache's name. It is then kept under its model's."""
        key = facts.scope[1], _tail(name)
        self._cache_tokens[key] = tokens
        self.storage[key] = Storage(facts.model, tokens, expires_s)

    def cache_tokens(self, facts: Facts) -> int | None:
        """The size of the explicit cache that a request names. Its bill is noted for the next."""
        if facts.cache_name is None:
            return None
        key, unnamed = ((facts.scope[1], _tail(each)) for each in (facts.cache_name, facts.model))
        tokens = self._cache_tokens.get(key) or self._cache_tokens.pop(unnamed, None) or 0
        self._cache_tokens[key] = facts.bill.usage.read_tokens if facts.bill else tokens
        return tokens

    def conversation(self, facts: Facts) -> str | None:
        """The conversation of the response that a request goes on from."""
        previous = facts.scope[1], facts.previous_response
        return facts.named_conversation or self._conversations.get(previous)

    def answered(self, facts: Facts, conversation: str) -> None:
        if facts.response_id:
            self._conversations[facts.scope[1], facts.response_id] = conversation


def _tail(name: str) -> str:
    return name.rpartition("/")[2]
