"""The playground's requests as their user types and marks them."""

import json
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

import orjson

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.exchange import Provider
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.rules import Rules
from warmfront.errors import InputError
from warmfront.policy.marking import add_markers
from warmfront.prompt.model import Marker, Prompt, PromptError

MAX_BLOCKS = 500


class Draft(NamedTuple):
    name: str
    text: str
    body: dict[str, Any]
    prompt: Prompt
    rules: Rules

    @property
    def cached(self) -> Prompt:
        """The blocks that the cache sees, which are those that the page lists."""
        return as_cached(self.prompt, self.rules)


def read_draft(name: str, text: str) -> Draft:
    try:
        body = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not JSON: {error.msg}, at {where}.") from error
    if not isinstance(body, dict):
        raise InputError(f"{name} must be a JSON object: the body of a Messages request.")
    try:
        prompt = parse_messages(body)
    except PromptError as error:
        raise InputError(f"{name}: {error}") from error
    if len(prompt.blocks) > MAX_BLOCKS:
        raise InputError(
            f"{name} has {len(prompt.blocks):,} blocks, and the playground takes {MAX_BLOCKS}. "
            "Use `warmfront diff` for more."
        )
    return Draft(name, text, body, prompt, Catalog().rules(Provider.ANTHROPIC, prompt.model))


def cycle_marker(draft: Draft, block: int) -> Draft:
    """Take a block's marker from none to the short lifetime, to the long one, and back to none."""
    shown, rules = draft.cached.blocks, draft.rules
    if block >= len(shown) or not shown[block].markable:
        raise InputError(f"{draft.name} has no block {block} that can take a marker.")
    index = [each.path for each in draft.prompt.blocks].index(shown[block].path)
    old = next((marker for marker in draft.prompt.markers if marker.block == index), None)
    body = deepcopy(draft.body)
    if old is not None:
        holder: Any = reduce(getitem, old.path[:-1], body)  # type: ignore[arg-type]
        del holder[old.path[-1]]
    if old is None or old.ttl_s == rules.short_ttl_s:
        ttl_s = rules.short_ttl_s if old is None else rules.long_ttl_s
        marker = Marker(index, ttl_s, (*shown[block].path, "cache_control"))
        body = add_markers(body, draft.prompt, [marker])
    return read_draft(draft.name, json.dumps(body, indent=2, ensure_ascii=False))
