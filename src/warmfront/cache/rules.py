"""What differs between providers and models, as data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from warmfront.cache.facts import FACTS
from warmfront.cache.names import family_name
from warmfront.cache.servers import SELF_HOSTED, SERVERS
from warmfront.errors import InputError
from warmfront.prompt.model import FIVE_MINUTES_S, ONE_HOUR_S


@dataclass(frozen=True)
class Rules:
    """The defaults are the Claude API's."""

    min_tokens: int = 1024
    """A shorter prefix is silently left uncached."""
    max_markers: int = 4
    lookback: int = 20
    """Positions that each marker checks, its own included."""
    collapses_tool_runs: bool = True
    """Whether consecutive tool calls, or consecutive tool results, are one position."""
    short_ttl_s: int = FIVE_MINUTES_S
    long_ttl_s: int = ONE_HOUR_S
    takes_markers: bool = True
    """Whether the model is known to accept explicit markers."""
    takes_long_ttl: bool = True
    """Whether it is known to accept the longer lifetime on them."""
    automatic: bool = False
    """Whether the provider caches the prompt unasked. It then ignores markers beyond the limit."""
    step_tokens: int = 0
    """If not 0, any shared prefix is read, marked or not, rounded down to a multiple of this."""
    unread_tail_tokens: int = 0
    """With steps, this many of a prompt's last tokens are computed even in an exact repeat."""
    ttl_known: bool = True
    """Whether the lifetime is published. If not, a miss is never blamed on it."""
    strips_thinking: bool = False
    """Whether a user turn that is no tool result removes all earlier thinking."""
    marks_text_only: bool = False
    """Whether only text may carry a marker."""
    settings_lose_all: bool = False
    """Whether a setting that elsewhere loses only the messages loses the whole prompt."""
    evicts: bool = False
    """Whether entries have no lifetime, and go when the server needs their room."""


class RuleBook:
    """Rules by provider and model. A model it does not know gets its provider's defaults."""

    def __init__(self, overrides: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """`overrides` maps model names or `*` patterns to fields of `Rules`. A later one wins."""
        self._overrides = [
            (pattern.lower(), _checked(pattern, values))
            for pattern, values in (overrides or {}).items()
        ]
        # Bounded, since a gateway's clients choose the model names.
        self._rules = lru_cache(maxsize=1024)(self._look_up)

    def rules_for(self, provider: str, model: str) -> Rules:
        return self._rules(provider, model)

    def _look_up(self, provider: str, model: str) -> Rules:
        rules, name = Rules(), family_name(model)
        # A server's rules hold for every model on it, whatever that is called.
        providers = (SELF_HOSTED, provider) if provider in SERVERS else (provider, "*")
        for fact in FACTS:
            if fact.provider in providers and re.fullmatch(fact.models, name):
                rules = replace(rules, **fact.values)
        for values in self.overrides_for(model):
            rules = replace(rules, **values)
        return rules

    def overrides_for(self, model: str) -> list[dict[str, Any]]:
        names = model.lower(), family_name(model)
        return [
            values
            for pattern, values in self._overrides
            if any(fnmatchcase(name, pattern) or name == pattern for name in names)
        ]


def _checked(pattern: str, values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {field.name: field.default for field in fields(Rules)}
    for name, value in values.items():
        if name not in defaults:
            raise InputError(f"{pattern}: no rule is called {name!r}. Use {', '.join(defaults)}.")
        least = 1 if name.endswith("ttl_s") else 0
        if isinstance(defaults[name], bool):
            if not isinstance(value, bool):
                raise InputError(f"{pattern}: {name} must be true or false, not {value!r}.")
        elif type(value) is not int or value < least:
            raise InputError(
                f"{pattern}: {name} must be a whole number from {least} up, not {value!r}."
            )
    return dict(values)
