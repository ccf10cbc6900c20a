"""Fields of a JSON object that may hold anything."""

from warmfront.errors import InputError
from warmfront.prompt.jsontext import Fields

MAX_TOKENS = 10**12


class RecordError(InputError):
    """One line or entry cannot be used. The rest of its file still can."""


def object_at(fields: Fields, name: str) -> Fields:
    """The object under a name, or an empty one where there is anything else."""
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def objects_at(fields: Fields, name: str) -> list[Fields]:
    value = fields.get(name)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def text_at(fields: Fields, name: str) -> str:
    """The string under a name. Ids are often numbers."""
    value = fields.get(name)
    if type(value) is str:
        return value
    return str(value) if value is not None and isinstance(value, (str, int, float)) else ""


def first_count(fields: Fields, *names: str) -> int | None:
    """The largest of a count's spellings, since writers leave zeros beside it. None if none is."""
    found = None
    for name in names:
        if fields.get(name) is not None:
            found = max(token_count(fields, name), found or 0)
    return found


def token_count(fields: Fields, name: str) -> int:
    value = fields.get(name)
    if type(value) is int and 0 <= value <= MAX_TOKENS:
        return value
    if value is None:
        return 0
    # Exports from databases and data frames write 12.0 or "12".
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) <= 12:
        return int(value)
    if isinstance(value, float) and value.is_integer() and 0 <= value <= MAX_TOKENS:
        return int(value)
    raise RecordError(f"usage.{name} is {value!r:.40}, which is no count of tokens")
