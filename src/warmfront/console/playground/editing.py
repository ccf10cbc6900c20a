"""The playground's requests as their user types and marks them."""

import json
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.api import Provider
from warmfront.apis.table import add_markers
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.rules import Rules
from warmfront.errors import InputError
from warmfront.prompt.jsontext import decode
from warmfront.prompt.model import Marker, Prompt, PromptError

MAX_BLOCKS = 500


class TypedRequest(NamedTuple):
    name: str
    text: str
    body: dict[str, Any]
    prompt: Prompt
    rules: Rules

    @property
    def cached(self) -> Prompt:
        """The blocks that the cache sees, which are those that the page lists."""
        return as_cached(self.prompt, self.rules)


def read_request(name: str, text: str) -> TypedRequest:
    try:
        body = decode(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not JSON: {error.msg}, at {where}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: nested too deeply, or a number too long.") from error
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
    return TypedRequest(name, text, body, prompt, Catalog().rules(Provider.ANTHROPIC, prompt.model))


def cycle_marker(request: TypedRequest, block: int) -> TypedRequest:
    """Take a block's marker from none to the short lifetime, to the long one, and back to none."""
    shown, rules = request.cached.blocks, request.rules
    if block >= len(shown) or not shown[block].markable:
        raise InputError(f"{request.name} has no block {block} that can take a marker.")
    index = [each.path for each in request.prompt.blocks].index(shown[block].path)
    old = next((marker for marker in request.prompt.markers if marker.block == index), None)
    body = deepcopy(request.body)
    if old is not None:
        holder: Any = reduce(getitem, old.path[:-1], body)  # type: ignore[arg-type]
        del holder[old.path[-1]]
    if old is None or old.ttl_s == rules.short_ttl_s:
        ttl_s = rules.short_ttl_s if old is None else rules.long_ttl_s
        marker = Marker(index, ttl_s, (*shown[block].path, "cache_control"))
        body = add_markers(body, request.prompt, [marker])
    return read_request(request.name, json.dumps(body, indent=2, ensure_ascii=False))
