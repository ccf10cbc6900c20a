"""How providers, routers and clouds spell one model's name."""

import re
from functools import lru_cache
from urllib.parse import unquote

_DATE = re.compile(r"[-@](?:20\d{6}|20\d\d-\d\d-\d\d|latest|(?<=@)default)(?!\d)")
_MAKERS_NAME = re.compile(r"claude|nova|gemini|gpt-")
_VERSION_FIRST = (re.compile(r"claude-([4-9](?:[.-]\d\d?)?)-([a-z]+)"), r"claude-\2-\1")
"""Routers put a Claude's version before its family, as Anthropic did up to 3.7."""
_ALIASES = (
    _VERSION_FIRST,
    (re.compile(r"(claude-[a-z]+-\d+)[-.]0(?![\d.])"), r"\1"),
    (re.compile(r"(gpt-5\.6)-sol$"), r"\1"),
)


def undated(model: str) -> str:
    return _DATE.sub("", model)


@lru_cache(maxsize=1024)
def identity(model: str) -> str:
    """One name for an alias and its snapshot, since they share a cache."""
    name = undated(model)
    for alias, spelling in _ALIASES:
        name = alias.sub(spelling, name)
    return name


def listed_name(model: str) -> str:
    """An ARN, a router's `vendor/` and Gemini's `models/` all end in the name itself."""
    name = unquote(model).lower().rpartition("/")[2].removesuffix("[1m]")
    return _VERSION_FIRST[0].sub(_VERSION_FIRST[1], name)


def family_name(model: str) -> str:
    """The maker's own name inside a router's, a region's or an ARN's: `claude-sonnet-4-5`."""
    name = undated(listed_name(model))
    if start := _MAKERS_NAME.search(name):
        name = re.sub(r"(-fast)?(-v\d+)?(:\w+)*$", "", name[start.start() :])
    return name.replace(".", "-")
