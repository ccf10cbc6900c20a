"""Build Messages requests that cache, for programs that assemble their own prompts.

Each function returns something new and leaves its arguments alone.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal

from warmfront.apis.anthropic.markers import TTLS_S, pin_top_level
from warmfront.apis.anthropic.prewarm import prewarm_clash
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.api import Dialect, Provider
from warmfront.apis.table import add_markers
from warmfront.cache.catalog import Catalog
from warmfront.cache.validation import rejections
from warmfront.errors import InputError
from warmfront.policy.markers import with_lifetimes
from warmfront.policy.pings import ping_body
from warmfront.policy.planner import Policy
from warmfront.prompt.model import Prompt

__all__ = [
    "Section",
    "Stability",
    "canonical_json",
    "fork",
    "layout",
    "mark",
    "prewarm",
    "sort_tools",
]

Request = dict[str, Any]
Ttl = Literal["5m", "1h"]

_CATALOG = Catalog()


class Stability(IntEnum):
    """How often a section's text changes."""

    FIXED = 0
    """With a release: instructions, examples."""
    SLOW = 1
    """Over hours or days: a knowledge base, a customer's profile."""
    CONVERSATION = 2
    """From one conversation to the next."""
    REQUEST = 3
    """Every time: the clock, a request's id."""


@dataclass(frozen=True)
class Section:
    text: str
    stability: Stability = Stability.FIXED
    ttl: Ttl = "5m"
    """Has no effect on a section that changes with every request, which is never marked."""


def canonical_json(value: object) -> str:
    """The same text for equal data, whatever the order of its keys and sets."""
    return json.dumps(
        value, sort_keys=True, ensure_ascii=False, separators=(",", ":"), default=_sorted_set
    )


def sort_tools(tools: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Tools by name, with every key inside them sorted. The model reads them in that order."""
    ordered: list[dict[str, Any]] = json.loads(canonical_json([dict(tool) for tool in tools]))
    return sorted(ordered, key=lambda tool: (str(tool.get("name")), canonical_json(tool)))


def layout(sections: Iterable[Section]) -> list[dict[str, Any]]:
    """Text blocks from the most to the least stable, with a marker where each stability ends.

    That takes three slots at most, and leaves one for the conversation. A marker keeps all before
    it too, so it gets the longest lifetime asked for by its own sections or by any later one.
    """
    kept = [section for section in sections if section.text.strip()]
    if unknown := {section.ttl for section in kept} - TTLS_S.keys():
        raise InputError(f"A section's ttl is '5m' or '1h', not {unknown.pop()!r}.")
    kept.sort(key=lambda section: section.stability)
    cached = [section for section in kept if section.stability < Stability.REQUEST]
    blocks: list[dict[str, Any]] = [{"type": "text", "text": _tidy(each.text)} for each in kept]
    ends = {section.stability: index for index, section in enumerate(cached)}
    for stability, index in ends.items():
        long = any(each.ttl == "1h" for each in cached if each.stability >= stability)
        blocks[index]["cache_control"] = {"type": "ephemeral", **({"ttl": "1h"} if long else {})}
    return blocks


def mark(request: Mapping[str, Any], *, ttl: Ttl = "5m") -> Request:
    """Fill the free marker slots as the gateway would for a request that it has not seen.

    That is the newest block first, then the previous turn if it is far back, then the places
    where other requests are likely to part from this one. Existing markers stay, and one that
    lasts five minutes holds all after it to the same.
    """
    if ttl not in TTLS_S:
        raise InputError(f"ttl is '5m' or '1h', not {ttl!r}.")
    body = _plain(request)
    prompt, policy = _checked(body), Policy()
    rules = _CATALOG.rules(Provider.ANTHROPIC, prompt.model)
    arrival = policy.arrive(prompt, workspace="", rules=rules, rates=None, now_s=0.0)
    chosen = [marker.block for marker in policy.decide(arrival, 0.0).added]
    return add_markers(body, prompt, with_lifetimes(prompt, rules, chosen, TTLS_S[ttl]))


def fork(
    parent: Mapping[str, Any],
    content: str | Sequence[Mapping[str, Any]],
    *,
    max_tokens: int | None = None,
) -> Request:
    """A side request, such as a summary or a title, that reads the entry its parent wrote.

    It keeps the parent's model, tools, system prompt, settings and markers, since changing any of
    them loses the prefix, and adds one user message that is not written to the cache.
    """
    request: Request = _plain(parent)
    prompt = _checked(request)
    # A top-level marker would move to the new end, and pay for a write that nobody reads.
    request = pin_top_level(request, prompt)
    message = {"role": "user", "content": _plain(content)}
    request["messages"] = [*request["messages"], message]
    return request if max_tokens is None else {**request, "max_tokens": max_tokens}


def prewarm(request: Mapping[str, Any]) -> Request:
    """A request that writes the marked prefixes and generates nothing."""
    warming = ping_body(_plain(request), Dialect.MESSAGES)
    if clash := prewarm_clash(warming):
        raise InputError(
            f"This request's {clash} cannot go with max_tokens: 0. "
            "Send one real request first instead."
        )
    if not _checked(warming).markers:
        raise InputError("The request has no marker, so nothing would be cached. Use mark().")
    return warming


def _plain(value: Any) -> Any:
    """A copy in dicts and lists. Programs put the SDK's own objects back into their histories."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        private = getattr(value, "__api_exclude__", None)
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=private)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _checked(request: Mapping[str, Any]) -> Prompt:
    prompt = parse_messages(request)
    if refused := rejections(prompt, _CATALOG.rules(Provider.ANTHROPIC, prompt.model)):
        raise InputError(refused[0])
    return prompt


def _tidy(text: str) -> str:
    """Line ends, trailing spaces and outer blank lines go. Indentation stays: it can be meant."""
    lines = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return "\n".join(line.rstrip() for line in lines).strip("\n")


def _sorted_set(value: object) -> list[object]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=canonical_json)
    raise TypeError(f"{type(value).__name__} has no JSON form; convert it first")
