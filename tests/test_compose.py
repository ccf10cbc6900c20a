import copy

import anthropic
import pytest

from warmfront.compose import (
    Section,
    Stability,
    canonical_json,
    fork,
    layout,
    mark,
    prewarm,
    sort_tools,
)
from warmfront.errors import InputError
from warmfront.testing import Clock, FakeProvider, assert_hit, assert_miss

MANUAL = "Parcels leave the depot at noon.\n" * 300


@pytest.fixture
def provider():
    return FakeProvider(clock=Clock())


@pytest.fixture
def send(provider):
    http = provider.client()
    client = anthropic.Anthropic(api_key="test", base_url="http://127.0.0.1:9", http_client=http)
    return lambda request: client.messages.create(**request)


def ask(question="When?", **fields):
    messages = [{"role": "user", "content": question}]
    return {"model": "claude-sonnet-4-6", "max_tokens": 10, "messages": messages, **fields}


def test_equal_data_in_another_order_hits(provider, send):
    send(mark(ask(system=canonical_json({"manual": MANUAL, "zones": {"b", "a", 1}}))))
    send(mark(ask(system=canonical_json({"zones": {1, "a", "b"}, "manual": MANUAL}))))

    assert_hit(provider, at_least=0.99)
    assert canonical_json({"b": {"é", "a"}, "a": 1}) == '{"a":1,"b":["a","é"]}'
    with pytest.raises(TypeError, match="object has no JSON form"):
        canonical_json(object())


def test_sorted_tools_hit(provider, send):
    track = {"name": "track", "input_schema": {"type": "object", "properties": {}}}
    same = {"input_schema": {"properties": {}, "type": "object"}, "name": "track"}
    refund = {"name": "refund", "input_schema": {"type": "object"}}
    send(mark(ask(system=MANUAL, tools=sort_tools([track, refund]))))
    send(mark(ask(system=MANUAL, tools=sort_tools([refund, same]))))

    assert_hit(provider, at_least=0.99)


def test_a_layout_hits_whatever_the_clock_and_the_line_ends(provider, send):
    for time, manual in (("09:00", MANUAL), ("09:40", MANUAL.replace("\n", " \r\n"))):
        sections = [Section(f"It is {time}.", Stability.REQUEST), Section(manual, ttl="1h")]
        send(ask(system=layout(sections)))
        provider.clock.advance(2400)

    assert_hit(provider, at_least=0.99)


def test_a_layout_keeps_long_lifetimes_first_and_indentation():
    blocks = layout(
        [
            Section("chat", Stability.CONVERSATION),
            Section("profile", Stability.SLOW, "1h"),
            Section("\n  rules \n"),
            Section(" \n"),
            Section("examples"),
        ]
    )

    assert [(block["text"], block.get("cache_control")) for block in blocks] == [
        ("  rules", None),
        ("examples", {"type": "ephemeral", "ttl": "1h"}),
        ("profile", {"type": "ephemeral", "ttl": "1h"}),
        ("chat", {"type": "ephemeral"}),
    ]


def test_a_marked_conversation_hits_across_a_long_turn(provider, send):
    first = ask(MANUAL)
    before = copy.deepcopy(first)
    send(mark(first, ttl="1h"))
    provider.clock.advance(1000)
    notes = [{"type": "text", "text": f"Note {number}"} for number in range(40)]
    turns = [{"role": "assistant", "content": "OK"}, {"role": "user", "content": notes}]
    send(mark({**first, "messages": first["messages"] + turns}, ttl="1h"))

    assert_hit(provider, at_least=0.95)
    assert first == before


def test_the_sdks_own_blocks_may_stand_in_a_history(provider):
    client = anthropic.Anthropic(
        api_key="t", base_url="http://127.0.0.1:9", http_client=provider.client()
    )
    request = ask(MANUAL)
    with client.messages.stream(**mark(request)) as stream:
        reply = {"role": "assistant", "content": stream.get_final_message().content}
    request["messages"] = (*request["messages"], reply)
    client.messages.create(**fork(mark(request), "Go on."))

    said = provider.calls[-1].body["messages"][1]["content"]
    assert said == [{"type": "text", "text": "OK", "cache_control": {"type": "ephemeral"}}]
    assert_hit(provider, at_least=0.99)


@pytest.mark.parametrize("marked", [mark, lambda r: {**r, "cache_control": {"type": "ephemeral"}}])
def test_a_fork_reads_its_parent_and_writes_nothing(provider, send, marked):
    parent = marked(ask(MANUAL))
    written_tokens = send(parent).usage.cache_creation_input_tokens
    usage = send(fork(parent, "Give this a title.", max_tokens=5)).usage

    assert usage.cache_read_input_tokens == written_tokens > 0
    assert usage.cache_creation_input_tokens == 0


def test_the_first_request_after_prewarming_hits(provider, send):
    system = layout([Section(MANUAL)])
    assert send(prewarm(ask("warm", system=system, stream=True))).content == []
    assert_miss(provider)
    send(ask(system=system))

    assert_hit(provider, at_least=0.99)


def test_what_would_fail_or_do_nothing_is_refused():
    five = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}] * 5
    for attempt, message in (
        (lambda: prewarm(ask()), "no marker"),
        (lambda: prewarm(mark(ask(tool_choice={"type": "any"}))), "tool_choice"),
        (lambda: mark(ask(five)), "maximum of 4"),
        (lambda: mark(ask(), ttl="2h"), "'5m' or '1h'"),
        (lambda: layout([Section("a", ttl="2h")]), "'5m' or '1h'"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
