"""Traffic that misses as sent, through the real proxy to a provider that follows the rules."""

import json
import random

import pytest

from support.gateway_harness import MODEL, ask, chat, open_gateway, prose, unmarked
from warmfront.cache.prices import PriceBook
from warmfront.testing import FakeProvider, assert_nothing_lost

MARKER = {"cache_control": {"type": "ephemeral"}}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def no_markers(turn):
    return chat(turn)


def marker_after_the_question(turn):
    content = [text(prose("manual")), text(f"Question {turn}?", **MARKER)]
    return ask(content, "")


def turns_past_the_lookback(turn):
    body = chat(turn)
    for message in body["messages"][::2]:
        message["content"] = [text(prose(part, 20)) for part in range(30)]
    body["messages"][-1]["content"][-1] |= MARKER
    return body


def tools(names, keys):
    schema = {"type": "object", "properties": {key: {"type": "number"} for key in keys}}
    return [{"name": n, "description": prose(n, 600), "input_schema": schema} for n in names]


def reordered_tools(turn):
    return chat(turn, tools=tools("abcabc"[turn % 3 :][:3], "xy"))


def reordered_keys(turn):
    return chat(turn, tools=tools("abc", "xyzxyz"[turn % 3 :][:3]))


@pytest.mark.parametrize(
    ("traffic", "stabilize"),
    [
        (no_markers, False),
        (marker_after_the_question, False),
        (turns_past_the_lookback, False),
        (reordered_tools, True),
        (reordered_keys, True),
    ],
)
def test_nothing_is_lost_after_the_second_request(upstream, provider, tmp_path, traffic, stabilize):
    direct = FakeProvider()
    with open_gateway("proxy", upstream.url, tmp_path, stabilize=stabilize) as proxy:
        for turn in range(1, 7):
            direct.client().post("http://127.0.0.1/v1/messages", json=traffic(turn))
            assert proxy.post(traffic(turn)).status_code == 200

    assert_nothing_lost(provider, after=2)
    assert provider.calls[-1].usage.read_tokens > direct.calls[-1].usage.read_tokens + 500


def test_tools_keep_the_clients_order_unless_asked(proxy, provider):
    for turn in (1, 2):
        proxy.post(reordered_tools(turn))

    assert [tool["name"] for tool in provider.calls[1].body["tools"]] == ["c", "a", "b"]


def test_one_off_prompts_cost_at_most_2_percent_more(proxy, provider):
    for number in range(200):
        proxy.post(ask(prose(f"q{number}", 400), system=f"s{number}-"))

    rates = PriceBook().rates("anthropic", MODEL)
    paid = sum(rates.input_usd(call.usage) for call in provider.calls)
    assert paid <= 1.02 * sum(rates.no_cache_input_usd(call.usage) for call in provider.calls)


def test_a_new_key_starts_from_what_the_others_showed_and_then_goes_by_its_own(proxy, provider):
    for number in range(40):
        proxy.post(ask(system=f"s{number}-"))
    for turn in (1, 2):
        proxy.post(chat(turn, "last"), headers={"x-api-key": "another"})

    assert [call.usage.written_tokens > 0 for call in provider.calls[-2:]] == [False, True]


def test_converse_with_a_bearer_key_hits_for_each_model(proxy, provider):
    for model in ("sonnet-4-6", "opus-4-8"):
        for turn in (1, 2):
            turns = chat(turn)["messages"]
            messages = [{**each, "content": [{"text": each["content"]}]} for each in turns]
            body = {"system": [{"text": prose("rule")}], "messages": messages}
            path = f"/model/us.anthropic.claude-{model}-v1%3A0/converse"
            proxy.post(body, path, {"authorization": "Bearer test-key"})

    assert [call.usage.read_tokens > 0 for call in provider.calls] == [False, True] * 2


def test_a_profile_is_marked_once_the_user_says_that_it_takes_markers(upstream, tmp_path):
    (models := tmp_path / "models.toml").write_text('[rules."arn:*"]\ntakes_markers = true\n')
    path = "/model/arn%3Aaws%3Abedrock%3Aus-east-1%3A1%3Aapplication-inference-profile%2Fa/converse"
    body = {"messages": [{"role": "user", "content": [{"text": prose("rule")}]}]}
    for models_file in (None, models):
        with open_gateway(
            "sync", upstream.url, tmp_path / "state", models_file=models_file
        ) as gateway:
            gateway.post(body, path)

    assert [b"cachePoint" in visit.body for visit in upstream.visits] == [False, True]


def _random_block(rng, role):
    kinds = [text(prose(rng.randrange(3), rng.choice([5, 900]))), text("")]
    if role == "assistant":
        kinds += [{"type": "thinking", "thinking": "hm", "signature": "s"}]
        kinds += [{"type": "tool_use", "id": "t", "name": "a", "input": {"z": 1.5, "a": 2**70}}]
    else:
        kinds += [{"type": "tool_result", "tool_use_id": "t", "content": [text("é\n")]}]
    block = rng.choice(kinds)
    if block["type"] != "thinking" and block.get("text") != "" and rng.random() < 0.1:
        block["cache_control"] = {"type": "ephemeral", "ttl": rng.choice(["5m", "1h"])}
    return block


def _random_conversation(rng):
    body = ask(system=rng.randrange(3), messages=[], **rng.choice([{}, {}, MARKER]))
    body |= rng.choice([{}, {"tools": tools("ab", "yx")}, {"unknown": [None, {"b": 1, "a": 2}]}])
    for turn in range(7):
        role = ("user", "assistant")[turn % 2]
        blocks = [_random_block(rng, role) for _ in range(rng.choice([1, 2, 3, 25]))]
        body["messages"].append({"role": role, "content": rng.choice([blocks, f"Turn {turn}"])})
        if role == "user":
            yield json.dumps(body, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)


def test_generated_requests_change_only_in_markers_and_stay_as_valid(proxy, provider):
    rng, judge, changed = random.Random(4), FakeProvider(), 0
    for _ in range(40):
        for body in _random_conversation(rng):
            before = len(provider.calls)
            proxy.post(body.encode())

            # One call, so our change was never rejected and withdrawn.
            (call,) = provider.calls[before:]
            assert call.status == judge.answer("POST", "/v1/messages", {}, body.encode()).status
            assert json.dumps(unmarked(call.body)) == json.dumps(unmarked(json.loads(body)))
            changed += call.raw != body.encode()
    assert changed > 40


@pytest.mark.parametrize("question_words", [5, 3000])
@pytest.mark.parametrize("marker", [{}, MARKER])
def test_only_the_clients_own_marker_is_blamed_for_being_under_the_minimum(
    proxy, provider, marker, question_words
):
    for number in range(5):
        body = ask(prose(f"q{number}-", question_words))
        proxy.post(body | {"system": [text(prose("short", 150), **marker)]})

    causes = {row.miss.cause for row in proxy.recorded(5) if row.miss}
    assert causes == ({"below_minimum"} if marker else set())
