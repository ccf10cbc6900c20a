"""Logs on which `report` and `simulate` must agree with each other, and with the rules."""

import json
from datetime import UTC, datetime

import pytest

import warmfront
from tests.policy.traffic import HOUR, MARK, MODEL, request, words
from warmfront.cli import main

START_S = 1_796_000_000
MARKED = request(words("a", 6000), cache_control=MARK)


@pytest.fixture
def run(tmp_path, capsys):
    """Gives the report's JSON, and each policy's cost."""

    def run(lines, *options, gap_s=10):
        log = tmp_path / "log.jsonl"
        times = (datetime.fromtimestamp(START_S + at * gap_s, UTC) for at in range(len(lines)))
        dated = (
            {"time": time.isoformat(), **line} for time, line in zip(times, lines, strict=True)
        )
        log.write_text("\n".join(map(json.dumps, dated)))
        printed = []
        for command in ("report", "simulate"):
            assert main([command, str(log), "--json", *options]) == 0
            printed.append(json.loads(capsys.readouterr().out))
        report, costs = printed[0], printed[1]["policies"]
        costs = {name: policy["input_cost_usd"] for name, policy in costs.items()}
        totals = report["totals"]
        assert costs["as_sent"] == pytest.approx(
            totals["input_cost_usd"] + totals["unbilled_input_estimate_usd"]
        )
        return report["requests"], costs

    return run


def reads(requests):
    return [each["predicted"]["cache_read_input_tokens"] for each in requests]


def test_a_model_that_caches_unasked_is_read_without_any_response(run):
    requests, costs = run([{"request": request(words("a", 6000), model="gpt-4.1")}] * 5)

    assert reads(requests) == [0, *[5888] * 4]
    assert costs["as_sent"] == pytest.approx(0.025, abs=0.0005)


@pytest.mark.parametrize(
    "other",
    [
        {"provider": "bedrock"},
        {"provider": "vertex"},
        {"provider": "foundry"},
        {
            "url": f"https://aiplatform.googleapis.com/v1/publishers/anthropic/models/{MODEL}:rawPredict"
        },
    ],
)
def test_two_providers_never_share_a_cache(run, other):
    requests, costs = run(
        [{"provider": "anthropic", "request": MARKED}, {**other, "request": MARKED}]
    )

    assert reads(requests) == [0, 0]
    assert costs["ttl_5m"] > costs["no_cache"] == pytest.approx(costs["hindsight"])


@pytest.mark.parametrize(
    ("alias", "snapshot"),
    [
        ("claude-sonnet-4-0", "claude-sonnet-4-20250514"),
        ("claude-sonnet-4-5", "claude-sonnet-4-5-20250929"),
    ],
)
def test_an_alias_and_its_snapshot_are_one_model(run, alias, snapshot):
    body = {**MARKED, "model": alias}
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 6000}

    requests, _ = run(
        [{"request": body, "response": {"model": snapshot, "usage": usage}}, {"request": body}]
    )

    assert reads(requests) == [0, 6000]
    assert requests[1]["miss"] is None


@pytest.mark.parametrize(
    ("rule", "marker", "policy"),
    [("short_ttl_s = 900", MARK, "ttl_5m"), ("long_ttl_s = 7200", HOUR, "ttl_1h")],
)
def test_a_users_lifetime_holds_for_markers(run, tmp_path, rule, marker, policy):
    (models := tmp_path / "models.toml").write_text(f'[rules."claude-*"]\n{rule}')
    lines, gap_s = [{"request": {**MARKED, "cache_control": marker}}] * 2, int(rule[-4:]) * 2 // 3

    requests, costs = run(lines, "--models", str(models), gap_s=gap_s)

    assert reads(requests)[1] >= 6000
    assert costs[policy] == pytest.approx(costs["as_sent"])


@pytest.mark.parametrize("command", ["report", "simulate"])
@pytest.mark.parametrize("rule", ["short_ttl_s", "long_ttl_s"])
def test_a_lifetime_of_zero_is_refused_by_name(tmp_path, capsys, command, rule):
    (models := tmp_path / "models.toml").write_text(f'[rules."*"]\n{rule} = 0')

    assert main([command, "-", "--models", str(models)]) == 2
    assert f"{rule} must be a whole number from 1 up" in capsys.readouterr().err


def test_schemas_that_differ_past_64_bits_are_different_tools(run):
    tools = ([{"name": "t", "input_schema": {"maximum": 2**64 + n}}] for n in range(2))

    requests, _ = run([{"request": {**MARKED, "tools": each}} for each in tools])

    assert reads(requests) == [0, 0]
    assert requests[1]["miss"]["cause"] == "tools_changed"


def test_usage_alone_shows_that_the_hour_long_part_outlives_the_rest(run):
    def line(read, short, long):
        split = {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long}
        usage = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation": split}
        return {"conversation": "c", "response": {"model": MODEL, "usage": usage}}

    requests, _ = run([line(0, 3000, 5000), *[line(5000, 3000, 0)] * 2], gap_s=900)

    assert reads(requests) == [0, 5000, 5000]
    assert (requests[1]["miss"]["cause"], requests[1]["miss"]["lost_tokens"]) == ("expired", 3000)


def test_different_requests_with_one_scrubbed_id_count_apart_and_a_copy_does_not(tmp_path):
    response = {"id": "msg_REDACTED_0000000001", "model": MODEL, "usage": {"input_tokens": 9}}
    for name, question in (("a", "One?"), ("b", "Two?"), ("copy-of-b", "Two?")):
        line = {"request": request(question), "response": response}
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(line))

    assert warmfront.analyze(tmp_path).summary.totals.requests == 2
