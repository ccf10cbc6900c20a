"""What a JSON schema says, and the form of it that llguidance can enforce."""

from typing import Any

from warmfront.prompt.jsontext import Json

Schema = dict[str, Any]

_CHECKED_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
)
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_STRING_LIMITS = {"pattern", "minLength", "maxLength", "$ref", "anyOf", "oneOf", "allOf", "not"}
_MINIMUMS = ("minItems", "minLength")


def property_of(schema: Schema, key: str, root: Schema | None = None) -> Schema:
    """The schema of one key of an object, with a reference followed."""
    listed = schema.get("properties")
    return _resolved(listed.get(key) if isinstance(listed, dict) else None, root or schema)


def admits(schema: Json, value: Json) -> bool:
    """Whether a schema allows values of this one's type, as far as it plainly says."""
    if not isinstance(schema, dict):
        return True
    if isinstance(kinds := schema.get("type"), str | list):
        return any(kind in _TYPES[type(value)] for kind in map(str, _as_list(kinds)))
    if choices := choices_of(schema):
        return any(type(each) is type(value) for each in choices)
    branches = _as_list(schema.get("anyOf") or schema.get("oneOf") or True)
    return any(admits(each, value) for each in branches)


def choices_of(schema: Schema) -> list[Json]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))


def is_text(schema: Schema) -> bool:
    """Whether it is any string or a choice of words, which a grammar can write without quotes."""
    if schema.keys() & _STRING_LIMITS or str(schema.get("format")) in _CHECKED_FORMATS:
        return False
    if choices := choices_of(schema):
        return all(isinstance(x, str) and x and not set(x) & set('"<\n') for x in choices)
    return schema.get("type") == "string"


def least_size(schema: Schema) -> int:
    """Roughly the characters in the shortest value."""
    sizes: dict[int, int] = {}

    def size_of(part: Schema) -> int:
        if id(part) not in sizes and part:
            sizes[id(part)] = 1  # What a part counts for within itself.
            items, length = (x if type(x := part.get(name)) is int else 0 for name in _MINIMUMS)
            size = 1 + length + items * (2 + size_of(_resolved(part.get("items"), schema)))
            for key in map(str, _as_list(part.get("required", []))):
                size += len(key) + 6 + size_of(property_of(part, key, schema))
            sizes[id(part)] = size
        return sizes[id(part)] if part else 1

    return size_of(schema)


def narrowed(schema: Json, root: Schema, *, without: tuple[str, ...] = ()) -> Json:
    """A schema, or a part of `root`, that allows no made-up keys to ramble in."""
    return _narrow(schema, not _intersects(root), without)


def _as_list(value: Json) -> list[Json]:
    return value if isinstance(value, list) else [value]


def _resolved(schema: Json, root: Schema) -> Schema:
    if isinstance(schema, dict) and isinstance(path := schema.get("$ref"), str):
        schema = root
        for name in path.split("/")[1:]:
            schema = schema.get(name) if isinstance(schema, dict) else None
    return schema if isinstance(schema, dict) else {}


def _narrow(schema: Json, close_objects: bool, without: tuple[str, ...]) -> Json:
    """Keywords that restrict nothing, and that llguidance would refuse, are left out."""
    if isinstance(schema, list):
        return [_narrow(each, close_objects, without) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMA_HOLDERS:
            kept[key] = _narrow(value, close_objects, without)
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            children = _narrow(list(value.values()), close_objects, without)
            kept[key] = dict(zip(value, children, strict=True))
        elif key in without or _restricts_nothing(key, value):
            del kept[key]
    if close_objects and _lists_its_keys(schema):
        kept.setdefault("additionalProperties", False)
    return kept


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
