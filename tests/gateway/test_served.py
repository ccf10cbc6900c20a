"""The proxy in front of the real model, and its state folder in the other commands."""

import json
from itertools import pairwise

import anthropic
import pytest

from support.gateway_harness import MODEL, chat, open_gateway, prose
from warmfront.cache.prices import PriceBook
from warmfront.cli import main


def test_an_unmarked_conversation_reads_from_its_second_turn_on(served, key, tmp_path):
    turns, usages = [], []
    with open_gateway("proxy", served.url, tmp_path) as proxy:
        client = anthropic.Anthropic(base_url=proxy.url, api_key=key, max_retries=0)
        for question in ("Hello.", "Name a fruit.", "Name another."):
            turns.append({"role": "user", "content": question})
            asked = {
                "model": MODEL,
                "max_tokens": 3,
                "system": prose("rule", 30),
                "messages": turns,
            }
            with client.messages.stream(**asked) as stream:
                usages.append(stream.get_final_message().usage)
            turns.append({"role": "assistant", "content": "Very well."})

    for before, after in pairwise(usages):
        cached = before.cache_read_input_tokens + before.cache_creation_input_tokens
        assert after.cache_read_input_tokens == cached > 64


def test_report_and_simulate_read_the_state_folder(proxy, provider, tmp_path, capsys):
    for turn in (1, 2, 3):
        proxy.post(chat(turn, system="rule" if turn < 3 else "other"))
    proxy.recorded(3)

    assert main(["report", str(tmp_path), "--json"]) == 0
    totals = json.loads(capsys.readouterr().out)["totals"]
    assert main(["simulate", str(tmp_path), "--json"]) == 0
    policies = json.loads(capsys.readouterr().out)["policies"]

    rates = PriceBook().rates("anthropic", MODEL)
    assert totals["requests"] == 3
    assert totals["cache_read_input_tokens"] == provider.calls[1].usage.read_tokens > 0
    billed_usd = sum(rates.input_usd(call.usage) for call in provider.calls)
    assert policies["as_sent"]["input_cost_usd"] == pytest.approx(billed_usd)
