"""Requests that create one of Gemini's explicit caches."""

from datetime import datetime

from warmfront.prompt.jsontext import Fields
from warmfront.prompt.model import ONE_HOUR_S


def creates_cache(body: Fields, url: str | None) -> bool:
    if url:
        return url.endswith("/cachedContents")
    return not {"ttl", "expireTime", "displayName"}.isdisjoint(body)


def stored_hours(body: Fields, start_s: float | None) -> float:
    """How long a new Gemini cache is to be kept."""
    try:
        if body.get("ttl") is not None:
            return max(0.0, float(str(body["ttl"]).removesuffix("s"))) / ONE_HOUR_S
        if body.get("expireTime") and start_s is not None:
            end_s = datetime.fromisoformat(str(body["expireTime"])).timestamp()
            return max(0.0, end_s - start_s) / ONE_HOUR_S
    except ValueError:
        pass
    return 1.0
