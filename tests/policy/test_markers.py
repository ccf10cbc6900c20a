import random
from itertools import pairwise

import pytest

from tests.policy.traffic import HOUR, MARK, Wire, conversation, request, text, words
from warmfront.policy import planner
from warmfront.policy.bursts import HOLD_DEADLINE_S
from warmfront.testing import assert_nothing_lost

SYSTEM = words("system", 2000)
SHARED = pytest.approx(2000, abs=3)


def test_an_unmarked_conversation_reads_from_its_second_turn_on():
    wire = Wire()
    usages = [wire.send(conversation("a", turn)) for turn in range(30)]

    for before, after in pairwise(usages):
        assert after.read_tokens == before.read_tokens + before.written_tokens >= 2000


def test_eight_unrelated_conversations_that_start_at_once_all_read():
    wire = Wire()
    reads = [
        wire.send(conversation(name, turn)).read_tokens for turn in (0, 1) for name in range(8)
    ]

    assert reads[8:] == [SHARED] * 8


@pytest.mark.parametrize(("gap_s", "keep_warm"), [(0, False), (20, True), (600, True)])
@pytest.mark.parametrize("shape", ["plain", "own system", "short system", "history", "dated"])
def test_one_off_prompts_cost_at_most_two_percent_more(shape, gap_s, keep_warm):
    wire, sizes = Wire(keep_warm=keep_warm), random.Random(1)
    for number in range(200):
        long = words(number, sizes.randint(1100, 3000))
        wire.send(
            {
                "plain": request(long),
                "own system": request("Go on", system=long),
                "short system": request(long, system=f"You are helper {number % 20}."),
                "history": request(long, "OK", "Go on"),
                "dated": conversation(number // 5, number % 5, system=f"It is {number}."),
            }[shape]
        )
        wire.wait(gap_s)

    assert wire.no_cache_usd < wire.cost_usd <= 1.02 * wire.no_cache_usd


def test_short_chats_do_not_vouch_for_long_one_off_documents():
    wire = Wire()
    for number in range(20):
        for turn in (0, 1):
            chat = wire.send(conversation(number, turn))
        document = wire.send(request(words(f"d{number}", 20_000)))

    assert (chat.read_tokens, document.written_tokens) == (SHARED, 0)


def test_conversations_recover_after_many_one_offs():
    wire = Wire()
    for number in range(200):
        wire.send(request(words(number, 1200)))
    reads = [
        [wire.send(conversation(f"c{name}", turn)).read_tokens > 0 for turn in range(3)]
        for name in range(20)
    ]

    assert reads[0] == [False, False, True]
    assert reads[-1] == [False, True, True]


def test_a_prompt_that_repeats_only_after_it_has_expired_stops_being_written():
    wire = Wire()
    for _ in range(20):
        usage = wire.send(request("Report", system=SYSTEM))
        wire.wait(1000)

    assert usage.written_tokens == 0


QUESTIONS = {
    "after a system prompt": lambda n: request(words(n, 30), system=SYSTEM),
    "marked by the client": lambda n: request([text(n, 30, MARK)], system=SYSTEM),
    "after a document": lambda n: request([text("document", 2000), text(n, 30)]),
    "after a dated system block": lambda n: request("Hi", system=[text("s", 2000), text(n, 10)]),
}


@pytest.mark.parametrize("shape", QUESTIONS)
def test_a_shared_start_is_read_from_the_second_request_on(shape):
    wire = Wire()

    assert [wire.send(QUESTIONS[shape](n)).read_tokens for n in range(30)] == [0] + [SHARED] * 29


def test_long_questions_after_a_shared_start_stop_being_written():
    wire = Wire()
    usages = [wire.send(request(words(n, 1500), system=SYSTEM)) for n in range(40)]

    assert (usages[-1].read_tokens, usages[-1].written_tokens) == (SHARED, 0)


def test_an_unforeseen_place_to_part_is_marked_once_it_has_repeated():
    wire = Wire()
    for n in range(4):
        wire.send(request([text("document", 2000), *(text(f"{n}-{at}") for at in range(30))]))

    assert_nothing_lost(wire.provider, after=2)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("blocks", [9, 18, 19, 20, 60])
def test_a_long_turn_is_bridged(blocks, restart):
    wire = Wire()
    wire.send(request([text("a", 2000, MARK)]))
    wire = Wire(provider=wire.provider) if restart else wire
    turn = [*map(text, range(blocks)), text("last", 50, MARK)]

    assert wire.send(request([text("a", 2000)], "OK", turn)).read_tokens == SHARED


def test_one_free_slot_goes_to_the_bridge_and_takes_the_lifetime_that_is_allowed():
    wire = Wire()
    wire.send(request([text("a", 2000)]))
    turn = [*map(text, range(30)), *(text(f"m{n}", 50, HOUR) for n in range(3)), text("last")]

    assert wire.send(request([text("a", 2000)], "OK", turn)).read_tokens == SHARED
    assert wire.sent["messages"][0]["content"][0]["cache_control"] == HOUR


def test_converse_reads_and_a_wide_tool_run_is_bridged():
    wire = Wire("/model/us.anthropic.claude-sonnet-4-6/converse", model="claude-sonnet-4-6")
    first = {"role": "user", "content": [{"text": SYSTEM}]}
    calls = [{"toolUse": {"toolUseId": f"t{n}", "name": "f", "input": {}}} for n in range(13)]
    results = [{"toolResult": {"toolUseId": f"t{n}", "content": []}} for n in range(13)]
    written_tokens = wire.send({"messages": [first]}).written_tokens
    turns = [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]

    assert wire.send({"messages": [first, *turns]}).read_tokens == written_tokens > 1900


@pytest.mark.parametrize(
    ("path", "field"), [("/v1/chat/completions", "messages"), ("/v1/responses", "input")]
)
def test_openai_gets_a_breakpoint_where_requests_part(path, field):
    wire = Wire(path)
    for n in range(2):
        turns = [{"role": "developer", "content": SYSTEM}, {"role": "user", "content": f"Q{n}"}]
        usage = wire.send({"model": "gpt-5.6", field: turns})

    assert usage.read_tokens == SHARED


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"model": "gpt-4o"}),
        ("/v1/chat/completions", {"model": "amazon/nova-pro-v1"}),
        (
            "/v1/chat/completions",
            {"model": "gpt-5.6", "prompt_cache_options": {"mode": "explicit"}},
        ),
        ("/v1/messages", {"thread": {"id": "t"}}),
        ("/v1/messages", {"cache_control": {"type": "forever"}}),
        ("/v1/messages", {"messages": []}),
    ],
)
def test_what_is_left_alone(path, fields):
    assert Wire(path).begin({**conversation("a", 1), **fields}).added == ()


def test_refused_markers_pause_for_that_workspace_and_model():
    wire, body = Wire(), conversation("a", 0)
    wire.policy.markers_refused(wire.begin(body), wire.clock())

    assert not wire.begin(body).added
    assert wire.begin(body, "other").added
    assert wire.begin({**body, "model": "claude-opus-5"}).added
    wire.wait(600)
    assert wire.begin(body).added


def test_a_cold_burst_has_one_leader_and_a_new_one_if_it_fails():
    wire = Wire()
    first, second, third = (wire.begin(request(f"Q{n}", system=SYSTEM)) for n in range(3))
    assert (first.leader, second.leader, third.leader) == (None, first, first)

    wire.policy.withdraw(first)
    second = wire.policy.decide(second.arrival, wire.clock())
    wire.policy.send(second, wire.clock())
    assert (second.leader, wire.policy.decide(third.arrival, wire.clock()).leader) == (None, second)

    wire.policy.answering(second, wire.clock())
    third = wire.policy.decide(third.arrival, wire.clock())
    assert (third.leader, third.cold, third.plan.usage.read_tokens) == (None, (), SHARED)


def test_nobody_waits_past_the_deadline_or_for_nothing():
    wire = Wire()
    for n in range(2):
        assert wire.begin(request(f"Q{n}", system=words("short", 900))).leader is None
        assert wire.begin(request(f"Q{n}", system=SYSTEM), workspace=f"w{n}").leader is None
    held = wire.begin(request("Q", system=SYSTEM), workspace="w0").arrival

    assert wire.policy.decide(held, wire.clock() + HOLD_DEADLINE_S - 1).leader
    assert wire.policy.decide(held, wire.clock() + HOLD_DEADLINE_S).leader is None


def test_a_replica_learns_what_is_warm_and_ends_its_pings():
    here = Wire(keep_warm=True)
    there = Wire(provider=here.provider, keep_warm=True)
    for turn in range(2):
        here.send(conversation("a", turn))
        there.policy.learn(here.answered)
    assert there.policy.decide(there.arrive(conversation("a", 2)), there.clock()).cold == ()

    there.send(conversation("a", 2))
    here.policy.learn(there.answered)
    assert here.wait(290) == 0
    assert there.wait(0) == 1


def test_state_is_bounded(monkeypatch):
    monkeypatch.setattr(planner, "MAX_WORKSPACES", 3)
    wire = Wire()
    for workspace in "abcd":
        wire.send(conversation("a", 0), workspace)

    assert wire.arrive(conversation("a", 1), "d").seen.continues
    assert not wire.arrive(conversation("a", 1), "a").seen.continues
