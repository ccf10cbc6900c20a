"""Requests that create, extend or delete one of Gemini's explicit caches."""

import re
from contextlib import suppress
from datetime import UTC, datetime

from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import ONE_HOUR_S

CHANGES = ("PATCH", "DELETE")

_CACHE_URL = re.compile(r"/cachedContents/([^/?]+)(?:\?|$)")
_LONGEST_S = 100 * 365 * 86_400


def creates_cache(body: Fields, url: str | None) -> bool:
    if url:
        return url.endswith("/cachedContents")
    return not {"ttl", "expireTime", "displayName"}.isdisjoint(body)


def changed_cache(method: str, url: str | None) -> str | None:
    """The id of the cache that a call extends or deletes."""
    match = _CACHE_URL.search(url) if url and method in CHANGES else None
    return match[1] if match else None


def stored_hours(body: Fields, start_s: float | None) -> float:
    """How long a Gemini cache is to be kept, counted from the request."""
    seconds = float(ONE_HOUR_S)
    with suppress(ValueError):
        if body.get("ttl") is not None:
            seconds = float(str(body["ttl"]).removesuffix("s"))
        elif (end := body.get("expireTime") or body.get("expire_time")) and start_s is not None:
            moment = datetime.fromisoformat(str(end))
            seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() - start_s
    return min(max(0.0, seconds), _LONGEST_S) / ONE_HOUR_S
