import json

import pytest

from warmfront.cli import main
from warmfront.errors import InputError
from warmfront.simulation import estimate as module
from warmfront.simulation.estimate import Workload, estimate

SIZES = {"model": "claude-sonnet-4-6", "prefix_tokens": 10_000, "tail_tokens": 200}


def costs(*, replay=False, **fields):
    return estimate(Workload(**SIZES | fields), replay=replay).costs_usd


def test_the_command_prices_each_policy_and_gives_the_break_even(capsys):
    options = "--model claude-sonnet-4-6 --prefix 10k --tail 200 --requests 1,000 --every 10m"
    assert main(["estimate", *options.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    usd = {name: round(each["input_cost_usd"], 2) for name, each in result["policies"].items()}

    assert (usd["no_cache"], usd["ttl_5m"], usd["ttl_1h"]) == (30.60, 38.10, 3.66)
    assert usd["hindsight"] == 3.66 <= usd["warmfront"]
    assert [each["requests"] for each in result["break_even"].values()] == [2, 3]


@pytest.mark.parametrize(
    ("every_s", "writes"), [(0, 10**6), (0.001, 1000), (1, 1), (299, 1), (300, 10**6)]
)
def test_a_request_reads_between_the_first_answer_and_the_expiry(every_s, writes):
    usd = (writes * 3.75 + (10**6 - writes) * 0.30) / 100 + 200 * 3

    assert costs(requests=10**6, every_s=every_s)["ttl_5m"] == pytest.approx(usd)


def test_a_prefix_under_the_minimum_costs_the_same_under_each_policy():
    assert len(set(costs(prefix_tokens=500, requests=9, every_s=5).values())) == 1


def test_an_automatic_cache_reads_in_steps_with_no_marker():
    usd = costs(model="gpt-4.1", requests=2, every_s=60)

    assert usd["as_sent"] == usd["ttl_1h"] == pytest.approx((10_416 * 2 + 9984 * 0.5) / 1e6)


def test_the_first_requests_stand_for_a_longer_replay(monkeypatch):
    carried_on = costs(requests=300, every_s=600, replay=True)
    monkeypatch.setattr(module, "REPLAYED_REQUESTS", 300)

    assert carried_on == pytest.approx(costs(requests=300, every_s=600, replay=True), rel=0.02)


@pytest.mark.parametrize("fields", [{"model": "mine"}, {"requests": 0}, {"every_s": float("nan")}])
def test_a_workload_that_cannot_be_priced_is_refused(fields):
    with pytest.raises(InputError):
        costs(**{"requests": 5, "every_s": 5} | fields)
