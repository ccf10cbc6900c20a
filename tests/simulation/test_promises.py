"""`simulate` against the real gateway in front of the independent reference."""

import json
from datetime import UTC, datetime
from tempfile import TemporaryDirectory

import pytest

from support.gateway_traffic import Gateway, Sent, through_gateway, words
from support.reference_cache import TARGETS, body_of
from support.reference_provider import Provider
from warmfront.cli import main

ROUTED = TARGETS[2]._replace(model="anthropic/claude-sonnet-4.6")


def conversations(target, gap_s, ttl=None):
    for name in range(3):
        said = [("system", words("rules", 2000), None), ("user", words(name, 1500), None)]
        for turn in range(8):
            prompt = [*said[:-1], (*said[-1][:2], ttl)]
            yield Sent(gap_s, body_of(target, prompt), path=target.path)
            said += [
                ("assistant", words((name, turn), 90), None),
                ("user", words((turn, name, 1), 400), None),
            ]


def instructions():
    fields = {"model": "gpt-5.6", "instructions": words("rules", 9000)}
    return (Sent(20, fields | {"input": words(n, 50)}, path="/v1/responses") for n in range(12))


TRAFFIC = {
    **{
        f"{target.dialect} {target.model} {gap_s}": conversations(target, gap_s)
        for target in (*TARGETS[:4], ROUTED)
        for gap_s in (20, 2400)
    },
    "own markers": conversations(TARGETS[0], 2400, "short"),
    "instructions": instructions(),
}


def simulated(capsys, path):
    """The gateway's cost, as a share of the log's."""
    assert main(["simulate", str(path), "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    costs = {name: each["input_cost_usd"] for name, each in printed["policies"].items()}
    return costs["warmfront"] / costs["as_sent"], printed["command"]


@pytest.mark.parametrize("name", TRAFFIC)
def test_simulate_promises_what_the_gateway_delivers(tmp_path, capsys, name):
    traffic, plain = list(TRAFFIC[name]), Provider()
    with (tmp_path / "log.jsonl").open("w") as log:
        for sent in traffic:
            plain.now_s += sent.wait_s
            line = {"time": datetime.fromtimestamp(plain.now_s, UTC).isoformat()}
            line |= {"url": f"http://127.0.0.1{sent.path}", "request": sent.body}
            line["response"] = plain.answer(sent.path, "", json.dumps(sent.body))
            print(json.dumps(line), file=log)
    promised, command = simulated(capsys, log.name)

    delivered = through_gateway(traffic, keep_warm_usd_per_day=100).cost_usd / plain.cost_usd
    assert promised == pytest.approx(delivered, rel=0.02)
    assert ("--aws-profile" in command) == name.startswith("converse")
    assert name != "own markers" or promised < 0.5


def test_a_ledger_promises_nothing_on_text_that_takes_no_marker(capsys):
    with TemporaryDirectory() as state_dir:
        gateway = Gateway(state_dir, observe=True)
        for sent in instructions():
            gateway.send(sent)
        gateway.stop()

        assert simulated(capsys, state_dir)[0] == pytest.approx(1, abs=0.02)
