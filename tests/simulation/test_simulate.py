import itertools
import json
import random
from dataclasses import replace
from datetime import UTC, datetime

import pytest

import warmfront
from tests.policy.traffic import MARK, MODEL, conversation, request, text, words
from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.bill import Bill
from warmfront.cache.catalog import Catalog
from warmfront.cache.usage import Usage
from warmfront.cli import main
from warmfront.ledger.writer import Retention
from warmfront.monitor import Monitor
from warmfront.prompt.model import Marker
from warmfront.simulation.compare import simulate
from warmfront.simulation.hindsight import Hindsight
from warmfront.simulation.replays import SimulatedProvider
from warmfront.simulation.requests import Requests
from warmfront.testing import FakeProvider

START_S = 1_796_000_000
INPUT_USD = 3e-6


def billed(at_s, read=0, written=0, name="c", model=MODEL, **usage):
    return Exchange(
        provider=Provider.ANTHROPIC,
        model=model,
        start_s=START_S + at_s,
        conversation=name,
        bill=Bill(Usage(read_tokens=read, short_write_tokens=written, **usage)),
    )


def sent(at_s, body):
    start_s = START_S + at_s
    return Exchange(
        provider=Provider.ANTHROPIC,
        model=MODEL,
        start_s=start_s,
        first_token_s=start_s + 2,
        request=body,
    )


def growing(gaps_s, growth=lambda: 1000, **fields):
    """One conversation, billed as a 5-minute cache would."""
    at_s, size = fields.pop("at_s", 0), 20_000
    rows = [billed(at_s, 0, size, **fields)]
    for gap_s in gaps_s:
        read, size, at_s = (size if gap_s < 300 else 0), size + growth(), at_s + gap_s
        rows.append(billed(at_s, read, size - read, **fields))
    return rows


def costs(rows):
    """In tokens of plain input."""
    result = simulate([rows], Catalog())
    return {name: round(usd / INPUT_USD) for name, usd in result.costs_usd.items()}


def test_a_pause_under_each_policy():
    assert costs(growing([10, 400])) == {
        "as_sent": 25_000 + 2_000 + 1_250 + 27_500,
        "no_cache": 63_000,
        "ttl_5m": 25_000 + 2_000 + 1_250 + 27_500,
        "ttl_1h": 40_000 + 2_000 + 2_000 + 2_100 + 2_000,
        "warmfront": 25_000 + 2_000 + 1_250 + 2 * 2_100 + 1_250,
        "hindsight": 25_000 + 2_000 + 1_250 + 2 * 2_100 + 1_250,
    }


@pytest.mark.parametrize(
    ("second", "hour_cost"),
    [
        (billed(400, 0, 10_000), 1_000),
        (billed(400, 0, 9_000), 18_000),
        (billed(100, 0, 10_000), 20_000),
        (billed(100, 4_000, 6_000), 400 + 12_000),
        (billed(400, 0, 10_000, name="other"), 20_000),
    ],
    ids=["expired", "shorter", "changed", "partly changed", "another conversation"],
)
def test_what_usage_alone_shows_to_be_reusable(second, hour_cost):
    assert costs([billed(0, 0, 10_000), second])["ttl_1h"] == 20_000 + hour_cost


def test_a_read_of_what_was_cached_before_the_log_is_granted_to_every_policy():
    found = costs([billed(0, 10_000, 2_000)])

    assert found["ttl_5m"] == found["warmfront"] == found["as_sent"] == 1_000 + 2_500


def cheapest_by_trial(calls):
    """Every lifetime with every number of pings in every pause, run against the cache."""
    totals = [sum(call.prompt_tokens * call.rates.input for call in calls)]
    for ttl_s in (300, 3600):
        gaps_s = [after.start_s - before.start_s for before, after in itertools.pairwise(calls)]
        for plan in itertools.product(*(range(int(gap // (ttl_s - 15)) + 1) for gap in gaps_s)):
            replay = SimulatedProvider()
            for call, pings in zip(calls, (*plan, 0), strict=True):
                prompt = replace(call.prompt, markers=(Marker(len(call.keys) - 1, ttl_s, ()),))
                for ping in range(pings + 1):
                    replay.charge(call, prompt, call.start_s + ping * (ttl_s - 15))
            totals.append(replay.cost_usd)
    return min(totals)


@pytest.mark.parametrize("seed", range(25))
def test_hindsight_equals_the_best_of_all_plans(seed):
    rng = random.Random(seed)
    gaps_s = rng.choices([5, 5, 290, 299, 300, 584, 585, 900, 3400, 3700], k=3)
    model = rng.choice([MODEL, "claude-fable-5-1"])
    maker, hindsight = Requests(Catalog()), Hindsight()
    rows = growing(gaps_s, lambda: rng.choice([0, 500, 30_000]), model=model)
    calls = [maker.diagnose(row)[1] for row in rows]
    for call in calls:
        hindsight.feed(call)

    assert hindsight.cost_usd == pytest.approx(cheapest_by_trial(calls))


def pings(long_gaps_s, model=MODEL):
    rng, rows = random.Random(2), []
    for name in range(40):
        gaps_s = [rng.choice(long_gaps_s) if rng.random() < 0.1 else 20 for _ in range(15)]
        rows += growing(gaps_s, lambda: 4000, name=str(name), at_s=name * 900, model=model)
    result = simulate([sorted(rows, key=lambda row: row.start_s)], Catalog())
    assert result.costs_usd["warmfront"] < 1.01 * result.costs_usd["ttl_5m"]
    return result.pings.pings


def test_other_gaps_or_prices_get_another_number_of_pings():
    spread_s = [400, 700, 1500, 2500, 20_000]

    assert pings([20_000]) < pings([400]) < pings(spread_s, "claude-fable-5-1")
    assert pings(spread_s) < 0.7 * pings(spread_s, "claude-fable-5-1")


def tools(names):
    return [{"name": name, "description": words(name, 900), "input_schema": {}} for name in names]


LEVERS = {
    "markers": [sent(20 * turn, conversation("a", turn)) for turn in range(5)],
    "hold": [sent(n / 10, request([text("s", 2000, MARK)])) for n in range(5)],
    "keep_warm": [
        sent(at_s, conversation("a", turn, cache_control=MARK))
        for turn, at_s in enumerate([0, 9, 500])
    ],
    "stabilize": [
        sent(20 * turn, conversation("a", turn, tools=tools(order), cache_control=MARK))
        for turn, order in enumerate(["ab", "ab", "ba"])
    ],
}


@pytest.mark.parametrize("lever", LEVERS)
def test_each_saving_goes_to_its_own_lever(lever):
    result = simulate([LEVERS[lever]], Catalog())
    savings, cost = result.savings_usd, result.costs_usd

    assert savings[lever] > 0.2 * cost["as_sent"]
    assert sum(savings.values()) == pytest.approx(savings[lever])
    assert cost["as_sent"] - cost["warmfront"] == pytest.approx(
        savings[lever] - savings["stabilize"]
    )


def write_log(path, rows):
    lines = []
    for row in rows:
        line = {"time": datetime.fromtimestamp(row.start_s, UTC).isoformat()}
        lines.append(json.dumps({**line, "request": row.request}))
    path.write_text("\n".join(lines))
    return str(path)


def run(capsys, *arguments):
    assert main(["simulate", *arguments]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("lever", "flags"),
    [("markers", ""), ("keep_warm", " --keep-warm 1"), ("stabilize", " --stabilize")],
)
def test_the_command_names_the_flags_that_pay(tmp_path, capsys, lever, flags):
    log = write_log(tmp_path / "log.jsonl", LEVERS[lever])
    printed = json.loads(run(capsys, log, "--json"))

    assert list(printed["policies"]) == [
        "as_sent",
        "no_cache",
        "ttl_5m",
        "ttl_1h",
        "warmfront",
        "hindsight",
    ]
    assert printed["policies"]["warmfront"]["input_cost_usd"] > 0
    assert printed["command"] == f"warmfront proxy UPSTREAM{flags}"
    assert run(capsys, log).splitlines()[3] == f"Run        {printed['command']}"


def test_a_model_without_a_price_is_named_and_can_be_given_one(tmp_path, capsys):
    log = write_log(tmp_path / "log.jsonl", [sent(0, conversation("a", 0, model="own\x1b[2J"))])
    assert main(["simulate", log]) == 2
    assert "no price is known for own\\x1b[2J" in capsys.readouterr().err

    models = tmp_path / "models.toml"
    models.write_text('[prices."own*"]\ninput = 1\nread = 0.1\nwrite = 1.25\noutput = 5\n')
    assert json.loads(run(capsys, log, "--json", "--models", str(models)))["requests"] == 1


def record(state_dir, rows):
    monitor = Monitor(state_dir, "proxy", retention=Retention(days=36_500))
    for row in rows:
        monitor.observe(row)
    monitor.close()
    return str(state_dir)


def test_a_ledger_gives_the_same_costs_as_its_log(tmp_path, capsys):
    rows = growing([10, 400, 10])
    policies = json.loads(run(capsys, record(tmp_path, rows), "--json"))["policies"]

    assert {k: round(v["input_cost_usd"] / INPUT_USD) for k, v in policies.items()} == costs(rows)


def served(rows):
    provider = FakeProvider(answer_delay_s=2)
    for row in rows:
        provider.clock.now_s = row.start_s
        provider.answer("POST", "/v1/messages", {}, json.dumps(row.request).encode())
    return [call.exchange for call in provider.calls]


OBSERVED = {
    **LEVERS,
    "shared start": [sent(20 * n, request(f"{n}?", system=words("s", 2000))) for n in range(9)],
    "nothing repeats": [
        sent(20 * n, conversation("a", n, system=f"It is 09:0{n}.")) for n in range(5)
    ],
}


@pytest.mark.parametrize("traffic", OBSERVED)
def test_a_ledger_shows_most_of_what_the_bodies_would_and_never_more(tmp_path, capsys, traffic):
    rows = served(OBSERVED[traffic])
    whole = simulate([rows], Catalog())
    printed = json.loads(run(capsys, record(tmp_path, rows), "--json"))

    slack_usd = 0.01 * whole.costs_usd["as_sent"]
    for lever, usd in whole.savings_usd.items():
        saving_usd = printed["levers"][lever]["saving_usd"]
        assert min(usd, 0.7 * usd) - slack_usd < saving_usd < usd + slack_usd
    assert ("--observe" in printed["command"]) == (traffic == "nothing repeats")


def test_interleaved_bills_with_no_ids_continue_the_line_whose_size_they_read():
    rows = []
    for turn, name in itertools.product(range(3), range(4)):
        size = 10_000 * (name + 1) + 1000 * turn
        read = size - 1000 if turn else 0
        rows.append(billed(turn * 800 + name * 200, read, name=None, long_write_tokens=size - read))

    # Lines are 200 s apart, but each conversation pauses for 800 s.
    assert costs(rows)["ttl_5m"] == 1.25 * costs(rows)["no_cache"]
    assert costs(rows)["ttl_1h"] == costs(rows)["as_sent"]


def marked_request(*ttls):
    system = [text(n, 1500, MARK | {"ttl": ttl}) for n, ttl in enumerate(ttls)]
    return {"model": MODEL, "system": system, "messages": [{"role": "user", "content": "Hi"}]}


AN_HOUR_BILLED_WITH_NO_SPLIT = {
    "request": marked_request("1h"),
    "response": {"usage": {"input_tokens": 3, "cache_creation_input_tokens": 1500}},
}
A_GEMINI_CACHE = {
    "url": "https://gemini.test/v1beta/cachedContents",
    "request": {"model": "models/gemini-2.5-flash", "ttl": "7200s", "contents": []},
    "response": {"usageMetadata": {"totalTokenCount": 100_000}},
}
A_PRICE_THAT_CHANGES = {
    "response": {"modelVersion": "gemini-2.5-pro", "usageMetadata": {"promptTokenCount": 9000}}
}
REJECTED = {"request": marked_request("5m", "1h")}


@pytest.mark.parametrize("line", [A_GEMINI_CACHE, A_PRICE_THAT_CHANGES, REJECTED])
def test_the_log_as_sent_costs_what_the_report_says(line, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    log.write_text(f"{json.dumps(AN_HOUR_BILLED_WITH_NO_SPLIT)}\n{json.dumps(line)}\n")
    totals = warmfront.analyze(log).to_json()["totals"]

    assert main(["simulate", str(log), "--json"]) == 0

    policies = json.loads(capsys.readouterr().out)["policies"]
    assert [policies[name]["input_cost_usd"] for name in ("as_sent", "no_cache")] == pytest.approx(
        [totals["input_cost_usd"], totals["uncached_input_cost_usd"]]
    )


@pytest.mark.parametrize("line", [REJECTED, {"request": {"model": MODEL}}])
def test_a_log_with_nothing_to_replay_is_bad_input(line, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    log.write_text(json.dumps(line))

    assert main(["simulate", str(log)]) == 2
    assert "nothing to replay" in capsys.readouterr().err
