import pytest

from tests.policy.traffic import MARK, Wire, conversation, request, text, words
from warmfront.apis.api import Dialect
from warmfront.cache.rules import RuleBook
from warmfront.cache.usage import Usage
from warmfront.policy import pings
from warmfront.policy.pauses import Stakes, best_pings
from warmfront.policy.pings import can_ping, ping_body
from warmfront.testing import Clock, FakeProvider

SHORT_LIVED = {"short_ttl_s": 60, "takes_long_ttl": False}


def started(**fields):
    wire = Wire(keep_warm=True)
    for turn in range(2):
        wire.send(conversation("a", turn, **fields))
    return wire


def test_a_ping_rescues_a_pause_and_the_account_balances():
    wire = started()
    assert wire.wait(500) == 1

    tokens = wire.send(conversation("a", 2)).read_tokens
    assert tokens > 2000
    account = wire.policy.ping_account
    assert account.spent_usd == pytest.approx((tokens * 0.3 + 3 * 3) / 1e6)
    assert account.saved_usd == wire.saved_usd == pytest.approx(tokens * (3.75 - 0.3) / 1e6)


def test_a_return_after_the_last_ping_is_still_credited():
    sent = started().wait(86_400)
    wire = started()

    assert wire.wait(285 * sent + 295) == sent < 5
    wire.send(conversation("a", 2))
    assert wire.saved_usd > 0


def test_no_pings_unless_asked_for():
    wire = Wire()
    for turn in range(2):
        wire.send(conversation("a", turn))

    assert wire.wait(86_400) == 0


@pytest.mark.parametrize("usage", [None, Usage(3, 0, 2100)])
def test_a_ping_that_misses_or_fails_is_the_last(usage):
    wire = started()
    wire.clock.advance(285)
    [ping] = wire.policy.due_pings(wire.clock())

    assert wire.policy.pinged(ping, usage, wire.clock()) <= ping.reserve_usd
    assert wire.wait(86_400) == 0
    assert wire.policy.ping_account.missed == 1


def test_an_entry_that_expired_while_the_machine_slept_is_not_pinged():
    wire = started()
    wire.clock.advance(301)

    assert wire.policy.due_pings(wire.clock()) == []


def test_a_prefix_that_its_conversation_has_left_is_not_pinged():
    wire = started()
    wire.send(conversation("a", 2, system="New rules"))

    assert wire.wait(290) == 0


def test_payloads_are_bounded(monkeypatch):
    monkeypatch.setattr(pings, "MAX_HELD_BYTES", 3000)
    wire = Wire(keep_warm=True)
    for name in range(5):
        for turn in range(2):
            wire.send(conversation(name, turn))

    assert wire.wait(290) == 3


def habit(gap_s, returns=lambda name: True, turns=8, **fields):
    """Conversations that pause once. Returns the pings in the last pause, and the last write."""
    wire = Wire(keep_warm=True)
    for name in range(12):
        for turn in range(turns):
            usage = wire.send(conversation(name, turn, **fields))
        sent = wire.wait(gap_s)
        if returns(name):
            for turn in (turns, turns + 1):
                wire.send(conversation(name, turn, **fields))
            wire.wait(86_400)
    return sent, usage


def test_the_number_of_pings_follows_the_gaps():
    assert habit(400)[0] == 1
    assert habit(1000)[0] == 3
    assert habit(86_400, returns=lambda name: False)[0] == 0


def test_long_gaps_get_the_long_lifetime_unless_reads_are_cheap():
    sent, usage = habit(3000)
    assert (sent, usage.short_write_tokens) == (0, 0)

    sent, usage = habit(3000, model="claude-fable-5-1")
    assert (sent, usage.long_write_tokens) == (10, 0)


def test_a_request_that_cannot_be_pinged_gets_the_long_lifetime():
    sent, usage = habit(400, thinking={"type": "enabled", "budget_tokens": 1024})

    assert (sent, usage.short_write_tokens) == (0, 0)


@pytest.mark.parametrize(("gap_s", "ttl"), [(3000, "1h"), (100, None)])
@pytest.mark.parametrize("nested", [False, True])
def test_the_clients_short_markers_are_lengthened_if_they_keep_expiring(gap_s, ttl, nested):
    wire = Wire(keep_warm=True)
    result = {"type": "tool_result", "tool_use_id": "t", "content": [text("s", 3000, MARK)]}
    for turn in range(10):
        later = [words(at, 50) for at in range(2 * turn)]
        wire.send(request([result if nested else text("s", 3000, MARK)], *later))
        wire.wait(gap_s)

    [block] = wire.sent["messages"][0]["content"]
    assert (block["content"][0] if nested else block)["cache_control"].get("ttl") == ttl


def test_pinging_goes_through_a_poor_stretch_to_reach_a_good_one():
    stakes = Stakes(ping=0.1, rescue=1.15)

    assert best_pings([0.0, 0.0, 0.9, 0.01], stakes).pings == 3
    assert best_pings([0.0, 0.0, 0.2, 0.01], stakes).pings == 0


def test_openai_responses_are_pinged_with_prewarm():
    wire = Wire("/v1/responses", keep_warm=True)
    for pause_s in (10, 2000, 2000, 2000, 2000, 0):
        usage = wire.send({"model": "gpt-5.6", "input": words("a", 2000)})
        wire.wait(pause_s)

    assert wire.provider.calls[-2].body["prompt_cache_options"] == {"prewarm": True}
    assert usage.written_tokens == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"tool_choice": {"type": "tool", "name": "f"}},
        {"output_config": {"format": {"type": "json_schema"}}},
        {"thread": {"id": "t"}},
        {"compaction": {}},
        {"fallbacks": "default"},
        {"fallback_credit_token": "t"},
        {"resumption": {"type": "enabled", "token": "t"}},
        {"context_management": {"edits": [{"type": "compact_20260112"}]}},
    ],
)
def test_what_cannot_be_pinged(fields):
    assert not can_ping(request("Hi", **fields), Dialect.MESSAGES)


def test_a_ping_keeps_the_settings_that_are_part_of_the_key():
    body = request("Hi", thinking={"type": "adaptive"}, output_config={"effort": "low"})

    assert can_ping({**body, "stream": True}, Dialect.MESSAGES)
    assert ping_body({**body, "stream": True}, Dialect.MESSAGES) == {**body, "max_tokens": 0}


def cost_of_rounds(gap_s, **options):
    """Of no caching, for more conversations than the bets that may be lost before one returns."""
    wire = Wire(**options)
    for turn in range(12):
        for name in range(16):
            wire.send(conversation(name, turn))
            wire.wait(1)
        wire.wait(gap_s)
    return wire.cost_usd / wire.no_cache_usd


def test_many_conversations_that_always_pause_are_still_written_and_kept_warm():
    assert cost_of_rounds(400, keep_warm=True) < 0.6


@pytest.mark.parametrize(("gap_s", "keep_warm"), [(400, False), (86_400, True)])
def test_writing_stops_where_no_pause_would_be_bridged(gap_s, keep_warm):
    assert cost_of_rounds(gap_s, keep_warm=keep_warm) < 1.02


def test_pauses_are_learned_where_the_lifetime_is_under_five_minutes(monkeypatch):
    monkeypatch.setattr("tests.policy.traffic.RULES", short := RuleBook({"*": SHORT_LIVED}))
    wire = Wire(provider=FakeProvider(clock=Clock(), rules=short), keep_warm=True)
    reads = []
    for turn in range(20):
        reads.append(wire.send(conversation("a", turn)).read_tokens)
        wire.wait(130)

    assert len(wire.policy.learned().pauses) == 20
    assert all(reads[-10:])
