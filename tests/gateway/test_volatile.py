import json

import pytest

from support.gateway_harness import open_gateway, unmarked
from support.gateway_traffic import Sent, conversation, direct, through_gateway, words

RULES = words("rules", 3000)


def stamped(**fields):
    for turn, body in enumerate(conversation("a", 8, first=200, **fields)):
        yield Sent(20, body | {"system": f"Since 2020-01-01.\nNow: 09:0{turn}\n{RULES}"})


@pytest.mark.parametrize("fields", [{}, {"cache_control": {"type": "ephemeral"}}])
def test_a_changing_line_goes_behind_the_last_marker_and_a_fixed_one_stays(fields):
    traffic = list(stamped(**fields))
    provider = through_gateway(traffic, move_volatile=True)

    body = provider.bodies[-1]
    *_, question, moved = body["messages"][-1]["content"]
    assert unmarked(body["system"]) == f"Since 2020-01-01.\n{RULES}"
    assert ("cache_control" in question, "cache_control" in body) == (True, False)
    assert moved == {"type": "text", "text": "Now: 09:07"}
    assert provider.cost_usd < 0.5 * direct(traffic).cost_usd


def test_nothing_moves_unless_asked():
    traffic = list(stamped())

    assert unmarked(through_gateway(traffic).bodies[-1]) == traffic[-1].body


def chat(system):
    result = {"role": "tool", "tool_call_id": "t", "content": "Why?"}
    return {"model": "gpt-4.1", "messages": [{"role": "system", "content": system}, result]}


def converse(system):
    blocks = [{"text": line} for line in system.split("\n")]
    return {"system": blocks, "messages": [{"role": "user", "content": [{"text": "Why?"}]}]}


def gemini(system):
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": [{"parts": [{"text": "Why?"}]}],
    }


@pytest.mark.parametrize(
    ("path", "make"),
    [
        ("/v1/chat/completions", chat),
        (
            "/v1/responses",
            lambda system: {"model": "gpt-4.1", "instructions": system, "input": "Why?"},
        ),
        ("/model/meta.llama/converse", converse),
        ("/v1beta/models/gemini-2.5-flash:generateContent", gemini),
    ],
)
def test_every_dialect(upstream, tmp_path, path, make):
    with open_gateway("sync", upstream.url, tmp_path, move_volatile=True) as gateway:
        for digit in "12":
            gateway.post(make(f"Request {digit * 8}-aaaa-bbbb-cccc\nBe brief."), path)

    first, second = (json.dumps(json.loads(visit.body)) for visit in upstream.visits)
    assert first.index("Request") < first.index("Be brief") < first.index("Why?")
    assert second.index("Be brief") < second.index("Why?") < second.rindex("Request")
    assert second.count("Request") == 1


@pytest.mark.parametrize(
    "spelling", ["January {}, 2027", "1/{}/2027", "{} Jan 2027", "2027-01-0{}", "{}.1.2027"]
)
def test_every_date_that_the_report_names_is_moved(spelling):
    body = next(conversation("a", 1, first=10))
    traffic = [
        Sent(20, body | {"system": f"Today is {spelling.format(n)}.\n{RULES}"}) for n in (3, 4)
    ]

    assert unmarked(through_gateway(traffic, move_volatile=True).bodies[-1]["system"]) == RULES
