"""What a server keeps of its requests, beside keys and values, stays within `--side-memory`."""

import asyncio
import gc
import logging
import sqlite3
import sys
from random import Random
from types import FrameType, FunctionType, ModuleType

import pytest

from support.server_harness import server
from tests.server.prompts import FIVE_MINUTES, user
from warmfront.server.http.answering import Answerer

BUDGET_BYTES = 160 * 2**10
_NOT_ITS_OWN = (
    *(type, ModuleType, FunctionType, FrameType),
    *(asyncio.AbstractEventLoop, logging.Logger, sqlite3.Connection),
)


def held_bytes(served):
    """The size of every object that the routes can reach, by Python's own count."""
    [routes] = [
        each
        for each in gc.get_objects()
        if type(each) is Answerer and each._service is served.service
    ]
    assert served.monitor.flush()

    def walk():
        seen, waiting = {}, [routes]
        while waiting:
            if id(each := waiting.pop()) not in seen and not isinstance(each, _NOT_ITS_OWN):
                seen[id(each)] = each
                waiting += gc.get_referents(each)
                if isinstance(each, dict):  # The collector skips keys that are strings.
                    waiting += list(each)
        return sum(map(sys.getsizeof, seen.values()))

    return served.on_worker(walk)


def request(number):
    """Each is unlike all before it."""
    rng = Random(number)
    system, question = rng.randbytes(rng.randrange(40, 120)).hex(), user(f"{number}?")
    marked = [{"type": "text", "text": system, "cache_control": FIVE_MINUTES}]
    fields = {f"field_{rng.random()}": {"type": "string"} for _ in range(8)}
    tools = [{"name": "find", "input_schema": {"type": "object", "properties": fields}}]
    turns = [question, {"role": "assistant", "content": "Yes."}, user("And?")]
    path, body = [
        ("messages", {"system": marked, "messages": [question], "diagnostics": {}}),
        ("messages", {"system": system, "messages": turns, "tools": tools}),
        ("chat/completions", {"messages": [{"role": "system", "content": system}, *turns]}),
        ("responses", {"instructions": system, "input": system, "max_output_tokens": 1}),
        ("completions", {"prompt": system}),
    ][number % 5]
    return f"/v1/{path}", body | {"model": "any", "max_tokens": 1, "temperature": 0}


@pytest.mark.parametrize("auto_cache", [False, True])
def test_what_the_server_holds_levels_off_within_the_budget(tiny, tmp_path, auto_cache):
    def held_after(numbers):
        for number in numbers:
            path, body = request(number)
            http.post(
                path, json=body, headers={"x-api-key": f"key-{number % 3}"}
            ).raise_for_status()
        return held_bytes(served)

    # So small a cache declines every write, which must leave nothing behind either.
    sizes = {"cache_memory_bytes": 1000, "side_memory_bytes": BUDGET_BYTES}
    with (
        server(tmp_path, tiny, min_tokens=64, auto_cache=auto_cache, **sizes) as served,
        served.http() as http,
    ):
        idle, full, later = map(held_after, [range(5), range(5, 250), range(250, 500)])
    assert later - full < BUDGET_BYTES / 8
    assert later - idle < BUDGET_BYTES
