"""Each preset teaches what it says it does, by the real rule engine."""

import json

import pytest
from msgspec.structs import replace

from warmfront.apis.api import Provider
from warmfront.console.playground.outcome import play
from warmfront.console.playground.presets import presets
from warmfront.console.playground.scenario import MarkerEdit, read_scenario
from warmfront.errors import InputError
from warmfront.simulation.estimate import Workload, estimate

PRESETS = {preset.name: preset for preset in presets()}


def cause_of(outcome):
    return outcome["miss"] and outcome["miss"]["cause"]


def read(outcome):
    return outcome["requests"][1]["usage"]["cache_read_input_tokens"]


def edited(scenario, change, request=1):
    texts = list(scenario.requests)
    change(body := json.loads(texts[request]))
    texts[request] = json.dumps(body)
    return replace(scenario, requests=tuple(texts), shows=None)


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

    assert cause_of(mistake) == cause
    assert (mistake["miss"]["path"] or "").startswith(path)
    assert mistake["miss"]["pattern"] == pattern
    assert not read(mistake)
    assert cause_of(fixed) is None
    assert read(fixed)
    assert mistake["costs"]["usd"]["as_sent"] > mistake["costs"]["usd"]["no_cache"]
    assert fixed["costs"]["usd"]["as_sent"] < fixed["costs"]["usd"]["no_cache"]


def test_the_long_turn_adds_25_blocks_to_a_prefix_that_its_marker_cannot_reach():
    outcome = play(PRESETS["long_turn"].mistake)

    assert outcome["shared_blocks"] == len(blocks(outcome, "path", request=0)) == 4
    assert blocks(outcome, "in_lookback") == [False] * 9 + [True] * 20


def test_reads_renew_an_entry_well_past_its_lifetime_but_never_across_a_gap_that_long():
    renewed = PRESETS["expiry"].fixed

    assert play(replace(renewed, gap_s=299))["miss"] is None
    assert play(replace(renewed, gap_s=300))["miss"]["cause"] == "expired"


def test_in_a_slow_burst_only_those_before_the_first_token_miss():
    outcome = play(replace(PRESETS["cold_burst"].mistake, gap_s=1, sends=4))

    # Two write at $3.75 a million tokens, two read at $0.30, and all four pay $3 for the rest.
    prefix, rest = outcome["shared_tokens"], outcome["requests"][1]["usage"]["input_tokens"]
    assert outcome["costs"]["usd"]["as_sent"] == pytest.approx((prefix * 8.1 + rest * 12) / 1e6)


@pytest.mark.parametrize(
    ("gap_s", "sends", "cheapest"),
    [(60, 6, "ttl_5m"), (600, 2, "no_cache"), (600, 3, "ttl_1h"), (3600, 6, "no_cache")],
)
def test_the_cheapest_lifetime_depends_on_the_gap_and_the_count(gap_s, sends, cheapest):
    costs = play(replace(PRESETS["lifetimes"].mistake, gap_s=gap_s, sends=sends))["costs"]["usd"]
    del costs["as_sent"]

    assert min(costs, key=costs.get) == cheapest


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("variant", ["mistake", "fixed"])
def test_the_blocks_shown_as_read_and_written_add_up_to_the_usage(name, variant):
    outcome = play(getattr(PRESETS[name], variant))

    for request in outcome["requests"]:
        sizes = {"read": 0, "written": 0, "uncached": 0}
        for block in request["blocks"]:
            sizes[block["fate"]] += block["tokens"]
        assert sizes["read"] == request["usage"]["cache_read_input_tokens"]
        assert sizes["written"] == request["usage"]["cache_creation_input_tokens"]


def test_a_marker_cycles_through_both_lifetimes_and_changes_nothing_else():
    scenario = original = PRESETS["expiry"].fixed
    lifetimes = []
    for _ in range(3):
        outcome = play(replace(scenario, cycle_marker=MarkerEdit(request=1, block=1)))
        scenario = replace(scenario, requests=tuple(r["text"] for r in outcome["requests"]))
        lifetimes.append(blocks(outcome, "marker_ttl_s"))

    assert lifetimes == [[None, ttl_s, 300, None] for ttl_s in (300, 3600, None)]
    assert scenario.requests[0] == original.requests[0]
    assert play(scenario)["costs"] == play(original)["costs"]


def test_a_request_that_the_api_would_refuse_reads_writes_and_costs_nothing():
    scenario = PRESETS["expiry"].fixed
    body = json.loads(scenario.requests[1])
    body["messages"][0]["content"][0]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}

    outcome = play(replace(scenario, requests=(scenario.requests[0], json.dumps(body))))

    assert "must not come after" in outcome["requests"][1]["rejections"][0]
    assert (sum(outcome["requests"][1]["usage"].values()), outcome["costs"]) == (0, None)


def test_an_unknown_model_keeps_its_tokens_and_has_no_price():
    scenario = PRESETS["expiry"].fixed
    texts = tuple(json.dumps({**json.loads(t), "model": "home-made"}) for t in scenario.requests)

    outcome = play(replace(scenario, requests=texts))

    assert outcome["costs"] is None
    assert read(outcome)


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


@pytest.mark.parametrize("fields", [{"sends": 1_000_001}, {"gap_s": -1}, {"requests": ["{}"]}])
def test_a_scenario_past_its_limits_is_refused(fields):
    scenario = {"requests": ["{}", "{}"], "gap_s": 0, "sends": 1_000_000}

    assert read_scenario(json.dumps(scenario).encode()).sends == 1_000_000
    with pytest.raises(InputError, match=next(iter(fields))):
        read_scenario(json.dumps(scenario | fields).encode())


@pytest.mark.parametrize("provider", Provider)
def test_every_lesson_holds_at_every_setting_or_says_why_not(provider):
    for preset in presets(provider):
        for gap_s, sends in [(0, 30), (1, 2), (30, 30), (300, 10**6), (1860, 2), (86_400, 30)]:
            mistake, fixed = (play(replace(s, gap_s=gap_s, sends=sends)) for s in preset[-2:])
            where = (preset.name, gap_s, sends)
            if mistake["caveat"] is None:
                usd = mistake["costs"]["usd"]
                assert cause_of(mistake) == preset.mistake.shows, where
                assert usd["as_sent"] >= usd["no_cache"] * 0.999, where
            if fixed["caveat"] is None:
                usd = fixed["costs"]["usd"]
                assert (cause_of(fixed), usd["as_sent"] < usd["no_cache"]) == (None, True), where
            assert "cached below" not in f"{mistake['caveat']} {fixed['caveat']}", where


@pytest.mark.parametrize(
    ("provider", "excused"),
    [
        ("anthropic", []),
        ("bedrock", []),
        ("openai", ["long_turn", "lifetimes"]),
        ("gemini", ["long_turn", "expiry", "lifetimes"]),
    ],
)
def test_only_lessons_about_a_rule_that_a_provider_lacks_are_excused(provider, excused):
    found = [p.name for p in presets(Provider(provider)) if any(play(s)["caveat"] for s in p[-2:])]

    assert found == excused


@pytest.mark.parametrize("gap_s", [0, 0.01, 299, 300, 4000])
def test_a_million_requests_cost_what_estimate_says(gap_s):
    outcome = play(replace(PRESETS["expiry"].fixed, gap_s=gap_s, sends=10**6))
    sizes = {
        "prefix_tokens": outcome["shared_tokens"],
        "tail_tokens": outcome["requests"][1]["usage"]["input_tokens"],
    }
    workload = Workload(
        model=outcome["model"], requests=10**6, every_s=gap_s, first_token_s=2, **sizes
    )
    costs = estimate(workload, replay=False).costs_usd

    assert outcome["costs"]["usd"] == pytest.approx(costs | {"as_sent": costs["ttl_5m"]})


@pytest.mark.parametrize(
    ("provider", "ttls_s"), [("bedrock", [300, 3600]), ("openai", [1800, 43_200])]
)
def test_markers_cycle_in_other_formats(provider, ttls_s):
    scenario = presets(Provider(provider))[0].fixed
    texts = tuple(text.replace("gpt-5", "gpt-5.6") for text in scenario.requests)
    seen = []
    for _ in range(3):
        outcome = play(replace(scenario, requests=texts, cycle_marker=MarkerEdit(1, 3)))
        texts = tuple(request["text"] for request in outcome["requests"])
        seen.append(blocks(outcome, "marker_ttl_s")[3])

    assert seen == [*ttls_s, None]
    assert texts[1] == scenario.requests[1].replace("gpt-5", "gpt-5.6")


def test_a_marker_within_a_tool_result_cycles():
    inner = [{"type": "text", "text": text} for text in ("In Hull.", "Due today.")]
    inner[-1]["cache_control"] = {"type": "ephemeral"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": inner}
    scenario = edited(PRESETS["expiry"].fixed, lambda b: b["messages"][0].update(content=[result]))
    block = blocks(play(scenario), "marker_ttl_s").index(300, 3)

    outcome = play(replace(scenario, cycle_marker=MarkerEdit(1, block)))

    assert blocks(outcome, "marker_ttl_s")[block] == 3600
    assert outcome["requests"][1]["text"].count("cache_control") == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda body: body.update(model="claude-opus-4-1"), "model_changed"),
        (lambda body: body["tools"][0].update(name="find"), "tools_changed"),
        (lambda body: body.pop("tools"), "tools_changed"),
    ],
)
def test_a_changed_model_or_tool_is_named(change, cause):
    assert cause_of(play(edited(PRESETS["expiry"].fixed, change))) == cause


@pytest.mark.parametrize("request_index", [0, 1])
@pytest.mark.parametrize(
    "change",
    [lambda b: b.pop("model"), lambda b: b.pop("max_tokens"), lambda b: b["messages"].clear()],
)
def test_a_request_that_lacks_a_required_part_is_refused(change, request_index):
    outcome = play(edited(PRESETS["expiry"].fixed, change, request_index))

    assert (len(outcome["requests"][request_index]["rejections"]), outcome["costs"]) == (1, None)
