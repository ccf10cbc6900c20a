"""A provider that follows the caching rules, for tests that a program's prompts cache. Offline."""

from warmfront.cache.rules import RuleBook
from warmfront.testing.checks import assert_hit, assert_miss, assert_nothing_lost
from warmfront.testing.provider import Call, Clock, FakeProvider

__all__ = [
    "Call",
    "Clock",
    "FakeProvider",
    "RuleBook",
    "assert_hit",
    "assert_miss",
    "assert_nothing_lost",
]
