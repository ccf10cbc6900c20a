"""The key format is a contract: saved entries and ledgers outlive a release."""

import random
from hashlib import sha256

import pytest

from tests.diagnosis.traffic import MARKER, Chat, assistant, call, result, text, tools, user
from tests.diagnosis.wires import WIRES
from warmfront.apis.anthropic.request import parse_messages
from warmfront.apis.parts import Memo
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.prompt.keys import key_root, prefix_keys

BODY = {
    "model": "m",
    "tools": [{"name": "f", "input_schema": {"b": 1, "a": 2}}],
    "system": "é",
    "tool_choice": {"type": "any"},
    "messages": [user("Hi")],
}


def keys(body, workspace="", model=None, known=()):
    root = key_root("", workspace, model or body["model"])
    return prefix_keys(parse_messages(body), root, known)


def last_key(*messages, **fields):
    return keys({"model": "m", "messages": list(messages), **fields})[-1]


def test_pinned_keys():
    assert [key.hex() for key in keys(BODY, workspace="w")] == [
        "367bf9732305de4ce2efb6ed54a7959f3e39eb0618cfae73c304c1819d992d06",
        "76810efb027026f7e7ec49ef4a274938e6a818a8f61a48d8e039158ac6882a2e",
        "413206c639a827eb9ff7605309edef4a799af4dd1c0f87aa2c465b5073c13470",
    ]


def test_the_keys_are_the_chain_that_the_docs_describe():
    def chained(key, encoded):
        return sha256(key + sha256(encoded.encode()).digest()).digest()

    root = sha256(b'warmfront-prefix-v1["w","m"]').digest()
    tool = chained(root, '[0,"tools",{"input_schema":{"b":1,"a":2},"name":"f"}]')
    system = chained(tool, '[1,"system",{"text":"é","type":"text"}]')
    setting = chained(system, 'setting["tool_choice",{"type":"any"}]')
    message = chained(setting, '[2,"user",{"text":"Hi","type":"text"}]')

    assert keys(BODY, workspace="w") == [tool, system, message]


def test_the_order_of_a_requests_own_fields_does_not_count():
    assert keys(dict(reversed(BODY.items()))) == keys(BODY)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ([user("a")], [{"role": "user", "content": "a"}]),
        ([user("a")], [user(text("a", MARKER))]),
        ([user("a")], [user({"text": "a", "citations": None, "type": "text"})]),
        ([user("a", "b")], [user("a"), user("b")]),
        ([user(result("a", "x"))], [user(result("a", [text("x", MARKER)]) | {"is_error": False})]),
        ([assistant(call("a"))], [assistant(call("a") | {"caller": {"type": "direct"}})]),
    ],
)
def test_spellings_that_the_provider_treats_alike(one, other):
    assert last_key(*one) == last_key(*other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (user("a"), assistant("a")),
        (user("a"), user("a ")),
        (user("ab", "c"), user("a", "bc")),
        (user("\u00e9"), user("e\u0301")),
        (user("\ud83d"), user("\ud83e")),
        (user(result("a", "x")), user(result("a", "x") | {"is_error": True})),
        (
            assistant(call("a") | {"input": {"x": 1, "y": 2**70}}),
            assistant(call("a") | {"input": {"y": 2**70, "x": 1}}),
        ),
    ],
)
def test_differences_that_the_provider_sees(one, other):
    assert last_key(one) != last_key(other)


def test_workspace_and_model_cannot_be_confused():
    assert keys(BODY, workspace="a", model="bc") != keys(BODY, workspace="ab", model="c")


def test_the_attribution_block_is_left_out_only_where_it_is_first():
    header, rules = text("x-anthropic-billing-header: cch=1"), text("Rules.")
    bare = last_key(user("a"), system=[rules])

    assert last_key(user("a"), system=[header, rules]) == bare
    assert last_key(user("a"), system=[rules, header]) != bare


def test_deferred_tools_stay_out_of_the_prefix():
    loaded, deferred = tools(2)

    key = last_key(user("a"), tools=[deferred | {"defer_loading": True}, loaded])

    assert key == last_key(user("a"), tools=[loaded])


@pytest.mark.parametrize("known", range(4))
def test_known_keys_only_save_work(known):
    assert keys(BODY, known=keys(BODY)[:known]) == keys(BODY)


@pytest.mark.parametrize("wire", WIRES)
def test_a_memo_only_saves_work(wire):
    rng, chat, memo = random.Random(0), Chat("a", "Rules."), Memo(limit_bytes=60_000)

    for _ in range(30):
        chat.talk(3, 3) if rng.random() < 0.5 else chat.use_tools(2, 3)
        if rng.random() < 0.2:
            del chat.messages[:2]
        record = WIRES[wire]().record(chat.body())
        body, dialect = record["request"], detect_dialect(record["request"], record.get("url"))

        assert parse_prompt(body, dialect, memo) == parse_prompt(body, dialect)
