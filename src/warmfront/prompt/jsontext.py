"""JSON as clients write it: key order kept, and no value refused that a provider would take.

msgspec does the work. The standard library takes only what msgspec refuses: half a surrogate pair,
NaN, a byte-order mark. Its errors also give a line and a column.
"""

import json
from typing import Any

import msgspec

Json = Any
Fields = dict[str, Any]


def encode(value: Json, *, sort_keys: bool = False) -> bytes:
    """Compact JSON, with keys in their given order unless they are to be sorted."""
    try:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
    except UnicodeEncodeError:
        return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys).encode()


def decode(text: bytes | str) -> Json:
    """Raises `ValueError`, or `RecursionError` for a value that is nested too deeply."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        return json.loads(text if isinstance(text, str) else text.decode("utf-8-sig"))
