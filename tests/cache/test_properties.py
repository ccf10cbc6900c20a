"""The rules and the entries against naive references, on seeded random traffic."""

import copy
import random

import pytest

from tests.cache.engine import Cache
from tests.cache.reference import NaiveCache, flatten
from tests.diagnosis.traffic import HOUR_MARKER, MARKER, call, result, text, tools, words
from warmfront.cache.prompt_cache import Entry, PromptCache

PAUSES_S = [0, 0, 1, 2, 100, 150, 299, 300, 3599, 3600]


def grown(rng, messages):
    """Few distinct blocks, so that prefixes often recur."""
    messages = messages[: rng.choice([len(messages)] * 3 + [rng.randrange(len(messages) + 1)])]
    for _ in range(rng.randrange(1, 3)):
        role, make = rng.choice(
            [
                ("user", lambda n: text(words(3 + n, n))),
                ("assistant", lambda n: call(str(n))),
                ("user", lambda n: result(str(n), words(4, n))),
            ]
        )
        content = [make(rng.randrange(2)) for _ in range(rng.choice([1, 1, 2, 5]))]
        messages = [*messages, {"role": role, "content": content}]
    return messages[:12]


def marked_body(rng, messages):
    body = {
        "model": rng.choice("aaaaab"),
        "tools": tools(2, size=2),
        "system": [text(words(8, rng.choice("aaaab")))],
        "messages": copy.deepcopy(messages),
    }
    if rng.random() < 0.15:
        body["tool_choice"] = {"type": "any"}
    blocks = body["tools"] + body["system"] + [b for m in body["messages"] for b in m["content"]]
    places = sorted(rng.sample(range(len(blocks)), rng.randrange(4)))
    hours = rng.randrange(len(places) + 1)
    for order, place in enumerate(places):
        blocks[place]["cache_control"] = HOUR_MARKER if order < hours else MARKER
    if len(blocks) - 1 not in places and rng.random() < 0.7:
        body["cache_control"] = MARKER
    return body


@pytest.mark.parametrize("seed", range(20))
def test_usage_equals_the_naive_caches_and_sums_to_the_prompt(seed):
    rng = random.Random(seed)
    limits = {"min_tokens": rng.choice([1, 30, 50]), "lookback": rng.choice([1, 3, 20])}
    cache, naive, messages, now_s, reads = Cache(**limits), NaiveCache(**limits), [], 0, 0

    for _ in range(120):
        messages = grown(rng, messages)
        body = marked_body(rng, messages)
        now_s += rng.choice(PAUSES_S)
        visible_s = now_s + rng.choice([0, 2])
        if rng.random() < 0.3:
            cache.entries.expire(now_s)

        usage = cache.send(body, now_s, visible_s)

        assert usage[:4] == naive.send(body, now_s, visible_s)
        assert usage.prompt_tokens == sum(block[1] for block in flatten(body))
        reads += usage.read_tokens > 0
    assert reads


@pytest.mark.parametrize("seed", range(10))
def test_entries_expire_exactly_when_a_scan_of_all_says_so(seed):
    rng, entries, expiries_s = random.Random(seed), PromptCache(), {}

    for now_s in range(0, 4000, 7):
        key, roll = bytes([rng.randrange(20)]), rng.random()
        if roll < 0.4:
            ttl_s = rng.choice([30, 300])
            entries.put(key, Entry(ttl_s, now_s, now_s))
            expiries_s[key] = now_s + ttl_s
        elif roll < 0.7 and key in expiries_s:
            entries.renew(key, now_s)
            expiries_s[key] = now_s + entries.get(key).ttl_s
        elif roll < 0.8:
            entries.remove(key)
            expiries_s.pop(key, None)
        else:
            over = {key for key, expires_s in expiries_s.items() if expires_s <= now_s}
            assert sorted(entries.expire(now_s)) == sorted(over)
            expiries_s = {key: expiries_s[key] for key in expiries_s.keys() - over}
        assert set(entries) == expiries_s.keys()


def test_past_a_limit_the_next_to_expire_goes_first():
    entries = PromptCache()
    for key, ttl_s in ((b"renewed", 300), (b"hour", 3600), (b"idle", 300)):
        entries.put(key, Entry(ttl_s, 0, 0))
    entries.renew(b"renewed", 100)

    assert entries.expire(101, keep=1) == [b"idle", b"renewed"]
