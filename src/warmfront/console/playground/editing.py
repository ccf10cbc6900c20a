"""The playground's requests as their user types and marks them."""

import json
from collections.abc import Iterator
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from warmfront.apis.api import Dialect, Markers, Provider
from warmfront.apis.exchange import provider_of
from warmfront.apis.table import APIS, detect_dialect, parse_prompt
from warmfront.cache.catalog import Catalog
from warmfront.cache.effective import as_cached
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections
from warmfront.console.playground.formats import MODELS
from warmfront.errors import InputError
from warmfront.prompt.jsontext import Json, decode
from warmfront.prompt.model import JsonPath, Prompt, PromptError, Tier

MAX_BLOCKS = 500


class TypingError(InputError):
    def __init__(self, request: int, fault: str, line: int | None = None, column: int = 1) -> None:
        super().__init__(f"Request {'AB'[request]}{fault}")
        self.place = {"request": request, "line": line, "column": column}


class TypedRequest(NamedTuple):
    position: int
    text: str
    body: dict[str, Any]
    prompt: Prompt
    provider: Provider
    model: str
    rules: Rules

    @property
    def cached(self) -> Prompt:
        """The blocks that the cache sees, which are those that the page lists."""
        return as_cached(self.prompt, self.rules)

    @property
    def spelling(self) -> Markers | None:
        """How it writes a marker. None if its model takes none."""
        api = APIS[self.prompt.dialect]
        routed = api.routed_markers if "claude" in self.model else None
        return (routed or api.markers) if self.rules.takes_markers else None

    def refusals(self) -> Iterator[str]:
        # Bedrock and Google name the model in the URL.
        if self.provider in (Provider.ANTHROPIC, Provider.OPENAI) and not self.prompt.model:
            yield "model: Field required"
        if self.prompt.dialect == Dialect.MESSAGES and "max_tokens" not in self.body:
            yield "max_tokens: Field required"
        if not any(block.tier is Tier.MESSAGES for block in self.prompt.blocks):
            yield "At least one message with content is required."
        yield from rejections(self.prompt, self.rules)


def read_request(position: int, text: str, catalog: Catalog) -> TypedRequest:
    """Its format is told from its fields, and whose rules apply from its model."""
    try:
        body = decode(text)
    except json.JSONDecodeError as error:
        fault = f" is not JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        raise TypingError(position, fault, error.lineno, error.colno) from error
    except (ValueError, RecursionError) as error:
        fault = " is not JSON: nested too deeply, or a number too long."
        raise TypingError(position, fault) from error
    if not isinstance(body, dict):
        raise TypingError(position, " must be a JSON object: the body of a request.")
    dialect = detect_dialect(body)
    try:
        prompt = parse_prompt(body, dialect)
    except PromptError as error:
        raise TypingError(position, f": {error}") from error
    if len(prompt.blocks) > MAX_BLOCKS:
        raise TypingError(
            position,
            f" has {len(prompt.blocks):,} blocks, and the playground takes {MAX_BLOCKS}. "
            "Use `warmfront diff` for more.",
        )
    provider = Provider.BEDROCK if "anthropic_version" in body else APIS[dialect].provider
    if dialect is Dialect.MESSAGES and provider_of(prompt.model) is Provider.BEDROCK:
        provider = Provider.BEDROCK
    model = prompt.model or MODELS[provider]
    return TypedRequest(
        position, text, body, prompt, provider, model, catalog.rules(provider, model)
    )


def cycle_marker(request: TypedRequest, block: int, catalog: Catalog) -> TypedRequest:
    """Take a block's marker from none to the short lifetime, to the long one, and back to none."""
    shown, spelling = request.cached.blocks, request.spelling
    if spelling is None or block >= len(shown) or not shown[block].markable:
        raise TypingError(request.position, f" has no block {block} that can take a marker.")
    index = [each.path for each in request.prompt.blocks].index(shown[block].path)
    old = next((marker for marker in request.prompt.markers if marker.block == index), None)
    body, (short_s, long_s) = deepcopy(request.body), spelling.ttls_s
    if old is None:
        body = spelling.add(body, shown[block].path, short_s)
    else:
        _remove_marker(body, old.path)
        if old.ttl_s == short_s and request.rules.takes_long_ttl:
            body = spelling.add(body, shown[block].path, long_s)
    return read_request(request.position, json.dumps(body, indent=2, ensure_ascii=False), catalog)


def _remove_marker(body: Json, path: JsonPath) -> None:
    holder = reduce(getitem, path[:-1], body)
    if holder is body:
        del body[path[-1]]
        return
    _strip(holder, path[-1])
    if not holder:
        # A Converse marker is a block of its own.
        del reduce(getitem, path[:-2], body)[path[-2]]


def _strip(value: Json, field: str | int) -> None:
    """A tool result's or a document's marker may stand on one of the blocks within it."""
    if isinstance(value, dict):
        value.pop(field, None)
        value = [value.get("content"), value.get("source")]
    for inner in value if isinstance(value, list) else ():
        _strip(inner, field)
