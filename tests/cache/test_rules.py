"""Each rule as a story that checks both sides of its edge. A word is a token."""

import pytest

from tests.cache.engine import Cache
from tests.diagnosis.traffic import (
    HOUR_MARKER,
    MARKER,
    assistant,
    call,
    request,
    result,
    text,
    tools,
    user,
    words,
)
from warmfront.cache.usage import Usage

SYSTEM = words(1100, "system")
ASK = user(words(20, "ask"))
IMAGE = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}


def test_a_conversation_reads_what_it_read_and_wrote_before():
    cache, messages, figures = Cache(min_tokens=512), [], []

    for turn, (question, reply) in enumerate(((20, 150), (30, 200), (15, 0))):
        messages.append(user(words(question, turn)))
        usage = cache.send(request([text(words(1000, 0))], *messages, cache_control=MARKER))
        messages.append(assistant(words(reply, turn)))
        figures.append((usage.read_tokens, usage.written_tokens))

    assert figures == [(0, 1020), (1020, 180), (1200, 215)]


def test_a_write_and_then_equal_reads():
    cache = Cache()

    usages = [cache.send(request(SYSTEM, user(words(n, n)))) for n in (21, 17, 20)]

    assert usages == [Usage(21, 0, 1100), Usage(17, 1100), Usage(20, 1100)]


def test_without_a_marker_nothing_is_written_and_nothing_is_read():
    cache, unmarked = Cache(), request([text(SYSTEM)], ASK)

    assert cache.send(unmarked) == Usage(1120)
    assert cache.read(request(SYSTEM, ASK)) == 0
    assert cache.send(unmarked) == Usage(1120)


def test_an_unchanged_prefix_that_nobody_marked_cannot_be_read():
    cache = Cache()
    cache.send(request([text(SYSTEM)], user(text("one", MARKER))))

    assert cache.read(request([text(SYSTEM)], user(text("two", MARKER)))) == 0


@pytest.mark.parametrize(("size", "written"), [(1023, 0), (1024, 1024)])
def test_the_minimum_counts_from_the_start(size, written):
    body = request([text(words(1000, 0)), text(words(size - 1000, 1), MARKER)], ASK)

    assert Cache().send(body) == Usage(size + 20 - written, 0, written)


@pytest.mark.parametrize(("advance", "read"), [(19, 1120), (20, 1100)])
def test_a_marker_checks_twenty_positions_with_its_own(advance, read):
    cache = Cache()
    cache.send(request(SYSTEM, ASK, cache_control=MARKER))

    turn = assistant(*(f"step{n}" for n in range(advance)))

    assert cache.read(request(SYSTEM, ASK, turn, cache_control=MARKER)) == read


def test_a_marker_inside_the_window_saves_a_long_turn():
    cache = Cache()
    cache.send(request(SYSTEM, ASK, cache_control=MARKER))

    turn = assistant(*(text(f"step{n}", MARKER if n == 12 else None) for n in range(25)))

    assert cache.send(request(SYSTEM, ASK, turn, cache_control=MARKER)) == Usage(0, 1120, 25)


@pytest.mark.parametrize(("collapses", "read"), [(True, 1120), (False, 1100)])
def test_a_run_of_tool_calls_is_one_position(collapses, read):
    cache = Cache(collapses_tool_runs=collapses)
    cache.send(request(SYSTEM, ASK, cache_control=MARKER))

    turn = assistant(*map(call, "abcdefghij")), user(*(result(n, "x") for n in "abcdefghij"))

    assert cache.read(request(SYSTEM, ASK, *turn, cache_control=MARKER)) == read


@pytest.mark.parametrize(("marker", "ttl_s"), [(MARKER, 300), (HOUR_MARKER, 3600)])
def test_a_read_renews_the_lifetime(marker, ttl_s):
    cache, body = Cache(), request([text(SYSTEM, marker)], ASK)
    cache.send(body, 0)

    assert cache.read(body, ttl_s - 1) == 1100
    assert cache.read(body, 2 * ttl_s - 2) == 1100
    assert cache.read(body, 3 * ttl_s - 2) == 0


def test_a_read_through_the_lookback_renews_too():
    cache, first = Cache(), request([text(SYSTEM)], ASK, cache_control=MARKER)
    cache.send(first, 0)
    cache.send(request([text(SYSTEM)], ASK, assistant("Yes."), cache_control=MARKER), 200)

    assert cache.read(first, 400) == 1120


def test_the_clock_runs_from_the_start_and_the_entry_shows_from_the_first_token():
    cache, body = Cache(), request(SYSTEM, ASK)
    cache.send(body, 0, visible_s=60)

    reads = [cache.plan(body, at_s).usage.read_tokens for at_s in (59, 60, 299, 300)]

    assert reads == [0, 1100, 1100, 0]


def test_mixed_lifetimes_bill_each_stretch_at_its_own_marker():
    cache = Cache()
    system = [text(SYSTEM, HOUR_MARKER), text(words(200, 1), HOUR_MARKER)]
    body = request(system, user(text(words(50, 2), MARKER), words(7, 3)))
    cache.send(request(system[:1], ASK), 0)

    assert cache.send(body, 10) == Usage(7, 1100, 50, 200)
    assert cache.send(body, 1000) == Usage(7, 1300, 50, 0)


def test_an_hour_marker_on_a_live_short_entry_is_a_read_that_buys_no_hour():
    cache, hour = Cache(), request([text(SYSTEM, HOUR_MARKER)], ASK)
    cache.send(request(SYSTEM, ASK), 0)

    assert cache.send(hour, 10) == Usage(20, 1100)
    assert cache.read(hour, 310) == 0


def tiers(**changes):
    marked_tools = [tools(1, size=1090)[0] | {"cache_control": MARKER}]
    body = request(words(100, 0), ASK, tools=marked_tools, cache_control=MARKER)
    return body | changes


@pytest.mark.parametrize(
    ("changes", "read"),
    [
        ({"model": "claude-opus-5"}, 0),
        ({"tools": [tools(1, "other", 1090)[0] | {"cache_control": MARKER}]}, 0),
        ({"system": words(100, 1)}, 1100),
        ({"speed": "fast"}, 1100),
        ({"tool_choice": {"type": "any"}}, 1200),
        ({"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, 1200),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, 1200),
        ({"output_config": {"effort": "low"}}, 1200),
        ({"messages": [ASK, user(IMAGE)]}, 1200),
        ({"messages": [user(words(20, "other"))]}, 1200),
        ({"tool_choice": {"type": "auto"}, "output_config": {"effort": "high"}}, 1220),
        ({"temperature": 0, "max_tokens": 9, "stream": True, "metadata": {"user_id": "a"}}, 1220),
    ],
)
def test_a_change_loses_its_own_tier_and_all_after_it(changes, read):
    cache = Cache()
    cache.send(tiers())

    assert cache.read(tiers(**changes)) == read


def test_on_nova_a_setting_loses_everything():
    cache = Cache(settings_lose_all=True)
    cache.send(tiers())

    assert cache.read(tiers(tool_choice={"type": "any"})) == 0


def test_workspaces_share_nothing():
    cache, body = Cache(), request(SYSTEM, ASK)
    cache.send(body, workspace="a")

    assert [cache.read(body, workspace=name) for name in "ba"] == [0, 1100]


@pytest.mark.parametrize(("strips", "read"), [(False, 1151), (True, 1100)])
def test_older_models_strip_thinking_at_the_next_user_turn(strips, read):
    cache, thinking = Cache(strips_thinking=strips), {"type": "thinking", "thinking": "Hm."}
    loop = [ASK, assistant(thinking, call("a")), user(result("a", "x"))]
    cache.send(request(SYSTEM, *loop, cache_control=MARKER))

    body = request(SYSTEM, *loop, assistant("Done."), user("Thanks."), cache_control=MARKER)

    assert cache.read(body) == read


def test_a_compaction_block_stands_for_all_before_it():
    cache = Cache()
    summary = assistant({"type": "compaction", "content": "So far.", "cache_control": MARKER})
    cache.send(request(SYSTEM, ASK, summary))

    assert cache.read(request(SYSTEM, summary, user("Go on."))) == 1112


def test_looking_up_changes_nothing():
    cache, body = Cache(), request(SYSTEM, ASK)
    cache.send(body, 0)

    cache.plan(body, 299)

    assert cache.read(body, 300) == 0
