import pytest

from tests.diagnosis.traffic import HOUR_MARKER, MARKER, request, result, text, tools, user
from warmfront.apis.anthropic.prewarm import prewarm_clash
from warmfront.apis.anthropic.request import parse_messages
from warmfront.cache.rules import Rules
from warmfront.cache.validation import rejections


def refused(*blocks, **fields):
    return rejections(parse_messages(request([], user(*blocks), **fields)), Rules())


def test_four_markers_pass_and_the_top_level_one_counts_as_a_fifth():
    four = [text(name, MARKER) for name in "abcd"]

    assert refused(*four) == []
    assert refused(*four, cache_control=MARKER) == [
        "A maximum of 4 blocks with cache_control may be provided. Found 5."
    ]


def test_an_hour_may_come_before_five_minutes_but_not_after():
    assert refused(text("a", HOUR_MARKER), text("b", MARKER)) == []
    (reason,) = refused(text("a", MARKER), text("b", HOUR_MARKER))
    assert reason.startswith("messages.0.content.1.cache_control.ttl: a ttl='1h'")


def test_the_top_level_marker_against_those_in_the_prompt():
    assert refused(text("a", MARKER), cache_control=MARKER) == []
    (clash,) = refused(text("a", MARKER), cache_control=HOUR_MARKER)
    (order,) = refused(text("a", MARKER), "b", cache_control=HOUR_MARKER)
    assert clash.startswith("Top-level cache_control has ttl='1h' but the target block")
    assert order.startswith("cache_control.ttl: a ttl='1h'")


@pytest.mark.parametrize(
    ("control", "reason"),
    [
        ({"ttl": "5m"}, ".type: Field required"),
        ({"type": "forever"}, ".type: Input should be 'ephemeral'"),
        ({"type": "ephemeral", "ttl": "2h"}, ".ephemeral.ttl: Input should be '5m' or '1h'"),
        ({"type": "ephemeral", "ttl": None}, ".ephemeral.ttl: Input should be '5m' or '1h'"),
        ({"type": "ephemeral", "ttl": []}, ".ephemeral.ttl: Input should be '5m' or '1h'"),
        ({"type": "ephemeral", "scope": "x"}, ".ephemeral.scope: Extra inputs are not permitted"),
        (True, ": Input should be a valid dictionary"),
    ],
)
def test_a_malformed_marker(control, reason):
    assert refused(text("a", control)) == [f"messages.0.content.0.cache_control{reason}"]


def test_a_null_marker_is_none():
    assert refused(text("a") | {"cache_control": None}, cache_control=None) == []


def test_only_the_last_child_of_a_result_may_be_marked():
    assert refused(result("a", [text("x"), text("y", MARKER)])) == []
    (reason,) = refused(result("a", [text("x", MARKER), text("y")]))
    assert reason.startswith("messages.0.content.0.content.0.cache_control: cache_control may not")


def test_a_deferred_tool_may_not_be_marked():
    tool = tools(1)[0] | {"defer_loading": True, "cache_control": MARKER}

    assert refused("a", tools=[tool]) == [
        "tools.0: cache_control cannot be set for tools with defer_loading"
    ]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"stream": True}, "stream"),
        ({"thinking": {"type": "enabled"}}, "thinking"),
        ({"thinking": {"type": "adaptive"}}, None),
        ({"output_config": {"format": {}}}, "output_config.format"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tool_choice": {"type": "auto"}}, None),
    ],
)
def test_what_cannot_go_with_a_prewarm(body, field):
    assert prewarm_clash(body) == field
