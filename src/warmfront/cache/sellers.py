"""Whose price list holds a model, in the data bundled with genai-prices."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

from warmfront.cache.names import listed_name
from warmfront.cache.servers import SERVERS

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_SAME_PRICE_AS = {"claude-mythos-5": "claude-fable-5", "claude-mythos-5-1": "claude-fable-5-1"}
_MAKERS_OWN = ("anthropic", "google", "openai")
"""Each maker's own list is the fullest for its models, whichever of these serves them."""
_VERSION = re.compile(r"(?<!\d)(\d{1,2})(?:[.-](\d{1,2}))?(?!\d)")
_BEDROCK_ID = re.compile(r"(?:^|\.)(?:anthropic|amazon)\.")


@lru_cache(maxsize=1024)
def find_listing(provider: str, model: str, platform: str, url: str) -> "ModelInfo | None":
    """The host's own price if it lists the model, and else the maker's."""
    if platform in SERVERS:
        return None
    name = listed_name(model).removesuffix("@default").replace("@", "-")
    name = _SAME_PRICE_AS.get(name, name)
    for seller in _sellers(provider, name, platform, url):
        # A reseller's names have the maker before a slash, and a client may put the reseller first.
        spellings = model.lower(), model.lower().removeprefix(f"{platform}/"), name
        for spelling in (name,) if seller.id in (*_MAKERS_OWN, "aws") else spellings:
            listed = seller.find_model(spelling)
            # A rule such as "starts with claude-opus-4-1" would also price claude-opus-4-10.
            if listed and not (
                listed.is_match(f"{spelling}0")
                and _version(name) not in (None, _version(listed.id))
            ):
                return listed
    return None


@lru_cache(maxsize=1024)
def is_sellers_url(url: str) -> bool:
    from genai_prices.data import providers

    return any(re.match(each.api_pattern, url) for each in providers)


def _sellers(provider: str, name: str, platform: str, url: str) -> Iterator["Provider"]:
    # Importing the price data takes longer than most reports.
    from genai_prices.data import providers

    by_id = {each.id: each for each in providers}
    if provider == "bedrock" or _BEDROCK_ID.search(name):
        yield by_id["aws"]
        return
    for each in providers:
        named = each.id == platform or (
            each.provider_match and each.provider_match.is_match(platform)
        )
        if (named or re.match(each.api_pattern, url)) and each.id not in _MAKERS_OWN:
            yield each
    if (provider == "gemini" or platform == "vertex") and "claude" not in name:
        yield by_id["google"]
    if name.startswith("glm-"):
        # Its maker has a second list, for China.
        yield by_id["zai"]
    yield from (each for each in providers if each.model_match and each.model_match.is_match(name))
    if provider == "openai":
        yield by_id["openai"]


def _version(name: str) -> tuple[int, int] | None:
    match = _VERSION.search(name)
    return (int(match[1]), int(match[2] or 0)) if match else None
