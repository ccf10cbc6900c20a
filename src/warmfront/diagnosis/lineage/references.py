"""Content that the provider holds and a request only names: Gemini caches, OpenAI responses."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from warmfront.apis.exchange import Exchange, Provider
from warmfront.apis.gemini.request import cached_content
from warmfront.diagnosis.latest import Latest
from warmfront.prompt.model import ONE_HOUR_S


class Held:
    def __init__(self) -> None:
        self._cache_tokens: Latest[tuple[str, str], int] = Latest()
        self._conversations: Latest[tuple[str, str], str] = Latest()

    def created(self, exchange: Exchange, tokens: int) -> None:
        """Logs often lack the new cache's name, so it is also kept as the model's latest."""
        response = exchange.response or {}
        name = response.get("name") or response.get("id") or exchange.model
        self._cache_tokens.put((exchange.workspace, _tail(str(name))), tokens)

    def cache_tokens(self, exchange: Exchange) -> int | None:
        """The size of the explicit cache that a request names. Its bill is noted for the next."""
        name = cached_content(exchange.request or {})
        if name is None:
            return None
        key, unnamed = ((exchange.workspace, _tail(each)) for each in (name, exchange.model))
        tokens = self._cache_tokens.get(key) or self._cache_tokens.pop(unnamed, 0)
        self._cache_tokens.put(key, exchange.usage.read_tokens if exchange.usage else tokens)
        return tokens

    def conversation(self, exchange: Exchange) -> str | None:
        """The conversation of the response that a request goes on from."""
        body = exchange.request or {}
        if named := body.get("conversation"):
            return str(named.get("id") if isinstance(named, dict) else named)
        return self._conversations.get((exchange.workspace, str(body.get("previous_response_id"))))

    def answered(self, exchange: Exchange, conversation: str) -> None:
        if response_id := (exchange.response or {}).get("id"):
            self._conversations.put((exchange.workspace, str(response_id)), conversation)


def creates_cache(exchange: Exchange) -> bool:
    if exchange.provider is not Provider.GEMINI:
        return False
    if exchange.url:
        return exchange.url.partition("?")[0].endswith("/cachedContents")
    return not {"ttl", "expireTime", "displayName"}.isdisjoint(exchange.request or ())


def stored_hours(exchange: Exchange) -> float:
    """How long a new Gemini cache is to be kept."""
    body: Mapping[str, Any] = exchange.request or {}
    try:
        if body.get("ttl") is not None:
            return max(0.0, float(str(body["ttl"]).removesuffix("s"))) / ONE_HOUR_S
        if body.get("expireTime") and exchange.start_s is not None:
            end_s = datetime.fromisoformat(str(body["expireTime"])).timestamp()
            return max(0.0, end_s - exchange.start_s) / ONE_HOUR_S
    except ValueError:
        pass
    return 1.0


def _tail(name: str) -> str:
    return name.rpartition("/")[2]
