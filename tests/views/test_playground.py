"""Each preset teaches what it says it does, by the real rule engine."""

import json

import pytest
from msgspec.structs import replace

from warmfront.console.playground.outcome import play
from warmfront.console.playground.presets import presets
from warmfront.console.playground.scenario import MarkerEdit, read_scenario
from warmfront.errors import InputError

PRESETS = {preset.name: preset for preset in presets()}


def causes(outcome):
    return [send["cause"] for send in outcome["sends"]]


def reads(outcome):
    return [send["usage"]["cache_read_input_tokens"] for send in outcome["sends"]]


def blocks(outcome, field, request=1):
    return [block[field] for block in outcome["requests"][request]["blocks"]]


@pytest.mark.parametrize(
    ("name", "cause", "path", "pattern"),
    [
        ("timestamp", "system_changed", "system.0.text", "timestamp"),
        ("key_order", "tools_changed", "tools.0", "key_order"),
        ("long_turn", "out_of_lookback", "", None),
        ("expiry", "expired", "", None),
        ("cold_burst", "concurrent_write", "", None),
        ("fork", "tools_changed", "tools", None),
        ("lifetimes", "expired", "", None),
    ],
)
def test_the_mistake_loses_every_read_and_the_fix_none(name, cause, path, pattern):
    preset = PRESETS[name]
    mistake, fixed = play(preset.mistake), play(preset.fixed)
    repeats = preset.mistake.sends - 1

    assert causes(mistake) == [None, *[cause] * repeats]
    assert (mistake["miss"]["path"] or "").startswith(path)
    assert mistake["miss"]["pattern"] == pattern
    assert not any(reads(mistake))
    assert causes(fixed) == [None, *[None] * repeats]
    assert all(reads(fixed)[1:])
    assert mistake["input_cost_usd"]["as_sent"] > mistake["input_cost_usd"]["no_cache"]
    assert fixed["input_cost_usd"]["as_sent"] < fixed["input_cost_usd"]["no_cache"]


def test_the_long_turn_adds_25_blocks_to_a_prefix_that_its_marker_cannot_reach():
    outcome = play(PRESETS["long_turn"].mistake)

    assert outcome["shared_blocks"] == len(blocks(outcome, "path", request=0)) == 4
    assert blocks(outcome, "in_lookback") == [False] * 9 + [True] * 20


def test_reads_renew_an_entry_well_past_its_lifetime_but_never_across_a_gap_that_long():
    renewed = PRESETS["expiry"].fixed

    assert play(renewed)["sends"][-1]["start_s"] == 1200
    assert play(replace(renewed, gap_s=299))["miss"] is None
    assert play(replace(renewed, gap_s=300))["miss"]["cause"] == "expired"


def test_in_a_slow_burst_only_those_before_the_first_token_miss():
    outcome = play(replace(PRESETS["cold_burst"].mistake, gap_s=1, sends=4))

    assert causes(outcome) == [None, "concurrent_write", None, None]


@pytest.mark.parametrize(
    ("gap_s", "sends", "cheapest"),
    [(60, 6, "ttl_5m"), (600, 2, "no_cache"), (600, 3, "ttl_1h"), (3600, 6, "no_cache")],
)
def test_the_cheapest_lifetime_depends_on_the_gap_and_the_count(gap_s, sends, cheapest):
    costs = play(replace(PRESETS["lifetimes"].mistake, gap_s=gap_s, sends=sends))["input_cost_usd"]
    del costs["as_sent"]

    assert min(costs, key=costs.get) == cheapest


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("variant", ["mistake", "fixed"])
def test_the_blocks_shown_as_read_and_written_add_up_to_the_usage(name, variant):
    outcome = play(getattr(PRESETS[name], variant))

    for request, send in zip(outcome["requests"], outcome["sends"], strict=False):
        sizes = {"read": 0, "written": 0, "uncached": 0}
        for block in request["blocks"]:
            sizes[block["fate"]] += block["tokens"]
        assert sizes["read"] == send["usage"]["cache_read_input_tokens"]
        assert sizes["written"] == send["usage"]["cache_creation_input_tokens"]


def test_a_marker_cycles_through_both_lifetimes_and_changes_nothing_else():
    scenario = original = PRESETS["expiry"].fixed
    lifetimes = []
    for _ in range(3):
        outcome = play(replace(scenario, cycle_marker=MarkerEdit(request=1, block=1)))
        scenario = replace(scenario, requests=tuple(r["text"] for r in outcome["requests"]))
        lifetimes.append(blocks(outcome, "marker_ttl_s"))

    assert lifetimes == [[None, ttl_s, 300, None] for ttl_s in (300, 3600, None)]
    assert scenario.requests[0] == original.requests[0]
    assert play(scenario)["sends"] == play(original)["sends"]


def test_a_request_that_the_api_would_refuse_reads_writes_and_costs_nothing():
    scenario = PRESETS["expiry"].fixed
    body = json.loads(scenario.requests[1])
    body["messages"][0]["content"][0]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}

    outcome = play(replace(scenario, requests=(scenario.requests[0], json.dumps(body))))

    assert "must not come after" in outcome["requests"][1]["rejections"][0]
    assert [sum(send["usage"].values()) for send in outcome["sends"][1:]] == [0] * 5


def test_an_unknown_model_keeps_its_tokens_and_has_no_price():
    scenario = PRESETS["expiry"].fixed
    texts = tuple(json.dumps({**json.loads(t), "model": "home-made"}) for t in scenario.requests)

    outcome = play(replace(scenario, requests=texts))

    assert outcome["input_cost_usd"] is None
    assert all(reads(outcome)[1:])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"model": }', "Request B is not JSON.*line 2"),
        ("[]", "Request B must be a JSON object"),
        ('{"model": "m"}', "Request B: messages: Field required"),
        ('{"messages": [{"role": "user", "content": [7]}]}', "Request B: messages.0.content.0"),
        pytest.param("[" * 5000, "Request B is not JSON", id="deep"),
        pytest.param(
            json.dumps({"messages": [{"role": "user", "content": "hi"}] * 501}),
            "Request B has 501 blocks",
            id="long",
        ),
    ],
)
def test_a_bad_request_is_named_with_its_fault(text, message):
    scenario = PRESETS["expiry"].fixed

    with pytest.raises(InputError, match=message):
        play(replace(scenario, requests=(scenario.requests[0], text)))


@pytest.mark.parametrize("fields", [{"sends": 31}, {"gap_s": -1}, {"requests": ["{}"]}])
def test_a_scenario_past_its_limits_is_refused(fields):
    scenario = {"requests": ["{}", "{}"], "gap_s": 0, "sends": 30}

    assert read_scenario(json.dumps(scenario).encode()).sends == 30
    with pytest.raises(InputError, match=next(iter(fields))):
        read_scenario(json.dumps(scenario | fields).encode())
