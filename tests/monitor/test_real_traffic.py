"""Which traffic raises an alert, once the gateway has marked it and a provider has billed it."""

import json
import time

import httpx2
import pytest

from tests.monitor.traffic import MARKER, MODEL, RULES_TEXT, request, stamped
from warmfront.gateway import Transport
from warmfront.testing import Clock, FakeProvider


def unmarked(system, *turns):
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": turn} for n, turn in enumerate(turns)]
    return {"model": MODEL, "max_tokens": 4, "system": system, "messages": messages}


def agent_loop(task, steps=12, system=RULES_TEXT):
    turns = [f"Do task {task}."]
    for step in range(steps):
        yield unmarked(system, *turns)
        call = {"type": "tool_use", "id": f"t{task}x{step}", "name": "read", "input": {"n": step}}
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": f"{step} ok " * 150}
        turns += [[call], [result]]


def one_off(n):
    return " ".join(f"w{(n + 1) * word % 9973}" for word in range(1, 1500))


def every(gap_s, bodies):
    return [(gap_s, body) for body in bodies]


def with_pauses(bodies):
    return [(1200 if n % 4 == 3 else 10, body) for n, body in enumerate(bodies)]


def agents(**options):
    return [agent_loop(task, **options) for task in range(3)]


CASES = {
    "agent loops in turn": (lambda: every(20, (b for each in agents() for b in each)), []),
    "agent loops at once": (
        lambda: every(20, (b for step in zip(*agents(), strict=True) for b in step)),
        [],
    ),
    "agent loops that begin short": (
        lambda: every(
            20,
            (
                body | {"cache_control": MARKER}
                for step in zip(*agents(system=RULES_TEXT[:900]), strict=True)
                for body in step
            ),
        ),
        [],
    ),
    "idle gaps": (lambda: with_pauses(b for each in agents() for b in each), []),
    "one-off prompts": (lambda: every(30, (unmarked(one_off(n), "?") for n in range(45))), []),
    "short prompts": (lambda: every(30, (unmarked("Be brief.", f"{n}?") for n in range(45))), []),
    "short marked prompts": (lambda: every(30, (request("Hi.", f"{n}?") for n in range(45))), []),
    "one question an hour": (
        lambda: every(3700, (unmarked(RULES_TEXT, f"{n}?") for n in range(45))),
        [],
    ),
    "a timestamp": (
        lambda: every(30, (request(stamped(n)) for n in range(45))),
        ["reads_at_zero"],
    ),
    "a marked prefix that is too short": (
        lambda: every(30, (request(RULES_TEXT[:2000], f"{n}?") for n in range(45))),
        ["markers_do_nothing"],
    ),
    "marked one-off prompts": (
        lambda: every(30, (request(one_off(n)) for n in range(45))),
        ["writes_not_paying_off"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_alerts(name, tmp_path, caplog):
    traffic, expected = CASES[name]
    clock = Clock(time.time())
    transport = Transport(FakeProvider(clock=clock).transport, state_dir=tmp_path)
    transport.pipeline.clock = clock
    with httpx2.Client(transport=transport, headers={"x-api-key": "dummy"}) as client:
        for gap_s, body in traffic():
            clock.advance(gap_s)
            answer = client.post("http://localhost/v1/messages", content=json.dumps(body))
            assert answer.status_code == 200

    alerts = [line for line in caplog.messages if line.startswith("ALERT")]
    assert [line.split()[1] for line in alerts] == expected, alerts
