"""JSON as prompts need it: key order kept, and no value refused that a provider would take."""

import json
from typing import Any

import orjson

Json = Any


def encode(value: Json) -> bytes:
    """Compact JSON, with keys in their given order."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        # Integers past 64 bits and lone surrogates are JSON too, and orjson refuses them.
        return json.dumps(value, separators=(",", ":")).encode()
