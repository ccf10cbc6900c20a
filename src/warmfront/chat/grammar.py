"""Grammars, in llguidance's Lark notation, for forced calls and for JSON answers."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmfront.chat.syntax import CallSyntax
from warmfront.chat.vocabulary import Piece, Vocabulary
from warmfront.prompt.jsontext import Json, encode

Schema = dict[str, Any]

# Fixed spacing, as history will be written. It also leaves no whitespace to ramble in.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_CHECKED_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def answer_grammar(schema: Schema) -> str:
    return f"start: {_json_rule(schema)}"


def calls_grammar(
    vocabulary: Vocabulary, syntax: CallSyntax, inputs: Mapping[str, Schema], *, parallel: bool
) -> str:
    """Calls to the tools whose schemas are `inputs`."""
    opener, closer = (_literal(vocabulary.parse(tag)) for tag in (syntax.opener, syntax.closer))
    tools = (f"{_literal([syntax.start(name)])} input{at}" for at, name in enumerate(inputs))
    rules = [
        "start: call (/\\n\\n?|; ?/ call)*" if parallel else "start: call",
        f'call: {opener} ({" | ".join(tools)}) "}}" {closer}',
        *(f"input{at}: {_input_rule(schema)}" for at, schema in enumerate(inputs.values())),
    ]
    return "\n".join(rules)


def input_grammar(schema: Schema) -> str:
    """The rest of a call, from the colon before its input."""
    return f'start: " "? input "}}"\ninput: {_input_rule(schema)}'


def _input_rule(schema: Schema) -> str:
    return _json_rule(schema | {"type": "object"})


def _literal(pieces: Sequence[Piece]) -> str:
    words = (f"<[{each}]>" if isinstance(each, int) else encode(each).decode() for each in pieces)
    return " ".join(words)


def _json_rule(schema: Schema) -> str:
    narrowed = _narrow(schema, close_objects=not _intersects(schema))
    return f"%json {encode(narrowed | {'x-guidance': _SPACING}).decode()}"


def _narrow(schema: Json, *, close_objects: bool) -> Json:
    """A schema that allows nothing new, and no made-up keys to ramble in.

    Keywords that restrict nothing, and that llguidance would refuse, are left out.
    """
    if isinstance(schema, list):
        return [_narrow(each, close_objects=close_objects) for each in schema]
    if not isinstance(schema, dict):
        return schema
    narrowed = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMA_HOLDERS:
            narrowed[key] = _narrow(value, close_objects=close_objects)
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            children = _narrow(list(value.values()), close_objects=close_objects)
            narrowed[key] = dict(zip(value, children, strict=True))
        elif _restricts_nothing(key, value):
            del narrowed[key]
    if close_objects and _lists_its_keys(schema):
        narrowed.setdefault("additionalProperties", False)
    return narrowed


def _restricts_nothing(key: str, value: Json) -> bool:
    if key == "format":
        return str(value) not in _CHECKED_FORMATS
    return (key, value) in (("propertyNames", {"type": "string"}), ("uniqueItems", False))


def _lists_its_keys(schema: Schema) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list) or "minProperties" in schema:
        return False
    return all(str(name) in listed for name in required)


def _intersects(schema: Json) -> bool:
    """Whether an object's keys may be listed in several places, so that none can close it."""
    if isinstance(schema, list):
        return any(map(_intersects, schema))
    if not isinstance(schema, dict):
        return False
    mixed = "properties" in schema and schema.keys() & {"anyOf", "oneOf", "$ref"}
    return bool(mixed) or "allOf" in schema or any(map(_intersects, schema.values()))
