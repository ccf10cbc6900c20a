"""A table that cannot grow without bound, since a gateway's clients choose its keys."""

from collections import OrderedDict
from typing import TypeVar

_MOST_ITEMS = 20_000

Key = TypeVar("Key")
Value = TypeVar("Value")


class Latest(OrderedDict[Key, Value]):
    def put(self, key: Key, value: Value) -> Value:
        """Store a value, and forget the one that was stored longest ago if there are too many."""
        self[key] = value
        self.move_to_end(key)
        if len(self) > _MOST_ITEMS:
            self.popitem(last=False)
        return value
