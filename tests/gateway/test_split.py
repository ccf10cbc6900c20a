"""`--split`, billed by a reference that shares no code with the gateway."""

import json
import random

import pytest

from support.gateway_harness import open_gateway, prose, unmarked
from support.gateway_traffic import Gateway, Sent, direct, request, through_gateway, words
from support.marker_judges import claude_would_take
from warmfront.ledger import read_savings

MARK = {"type": "ephemeral"}
RULES = "\n".join(prose(f"rule{n}-", 12) for n in range(200)) + "\n"


def texts(content):
    return (
        [content]
        if isinstance(content, str)
        else [part["text"] for part in content if "text" in part]
    )


def asked(number, fixed=RULES):
    return f"{fixed}Question: {words(number, 60)}"


@pytest.mark.parametrize("fixed", [RULES, prose("one-long-line-"), "規則" * 4000])
def test_fixed_text_and_a_question_in_one_string_are_read(fixed):
    traffic = [Sent(10, request(asked(n, fixed))) for n in range(30)]
    provider = through_gateway(traffic, split=True)

    first, second = provider.bodies[-1]["messages"][0]["content"]
    assert first["text"] + second["text"] == asked(29, fixed)
    assert (first["cache_control"], abs(len(first["text"]) - len(fixed)) <= 256) == (MARK, True)
    assert provider.cost_usd < 0.3 * direct(traffic).cost_usd


def test_nothing_is_split_unless_asked():
    traffic = [Sent(10, request(asked(n))) for n in range(3)]

    assert unmarked(through_gateway(traffic).bodies[-1]) == traffic[-1].body


def test_a_conversation_is_cut_the_same_way_in_every_turn():
    turns = [[asked(name), "Well.", "And?", "So.", "Then?"] for name in range(4)]
    traffic = [Sent(5, request(*said[:length])) for length in (1, 3, 5) for said in turns]
    bills = through_gateway(traffic, split=True).bills

    assert all(read >= len(asked(0)) // 4 - 2 for _, read, _, _ in bills[4:])


@pytest.mark.parametrize(
    "option", ["split", "move_volatile"], ids=["a question after", "a time before"]
)
def test_the_saving_is_counted_against_the_clients_own_request(tmp_path, option):
    def system(n):
        text = asked(n) if option == "split" else f"Now: 09:{n:02}\n{RULES}"
        return [{"type": "text", "text": text, "cache_control": MARK}]

    traffic = [Sent(10, request("Why?", system=system(n))) for n in range(20)]
    gateway = Gateway(tmp_path, **{option: True})
    for sent in traffic:
        gateway.send(sent)
    gateway.stop()

    direct_usd = direct(traffic).cost_usd
    assert gateway.provider.cost_usd < 0.3 * direct_usd
    assert read_savings(tmp_path).direct_usd == pytest.approx(direct_usd, rel=0.02)


def responses(text):
    return {"model": "gpt-5.6", "input": [{"role": "user", "content": text}]}


def converse(text):
    return {"messages": [{"role": "user", "content": [{"text": text}]}]}


@pytest.mark.parametrize(
    ("path", "make", "cuts"),
    [
        ("/v1/chat/completions", lambda text: request(text) | {"model": "gpt-5.6"}, True),
        ("/v1/chat/completions", lambda text: request(text) | {"model": "gpt-4.1"}, False),
        ("/v1/responses", responses, True),
        ("/v1/responses", lambda text: responses("Hi") | {"instructions": text}, False),
        ("/model/anthropic.claude-sonnet-4-6/converse", converse, True),
    ],
)
def test_only_what_can_take_a_marker_is_cut(upstream, tmp_path, path, make, cuts):
    with open_gateway("sync", upstream.url, tmp_path, split=True) as gateway:
        for number in range(2):
            gateway.post(make(asked(number)), path)

    assert (json.dumps(RULES).encode() in upstream.visits[1].body) == cuts


@pytest.mark.parametrize("seed", range(4))
def test_no_character_changes_and_no_block_is_blank(upstream, tmp_path, seed):
    rng = random.Random(seed)
    pieces = [RULES[:1500], " " * 1200, "\n" * 1100, "é\r\n" * 500, words("x", 400), "?", "\u2028"]
    wholes = [
        "".join(rng.choices(pieces[: 2 + n % 6], k=rng.randint(1, 5))) + "." * (n % 2)
        for n in range(60)
    ]
    with open_gateway("sync", upstream.url, tmp_path, split=True) as gateway:
        for text in wholes:
            gateway.post(request(text))

    bodies = [json.loads(visit.body) for visit in upstream.visits]
    sent = [texts(body["messages"][0]["content"]) for body in bodies]
    assert list(map("".join, sent)) == wholes
    assert {all(map(str.strip, parts)) for parts in sent if len(parts) > 1} == {True}
    assert all(map(claude_would_take, bodies))
