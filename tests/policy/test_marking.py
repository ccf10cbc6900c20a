"""Whatever the request, only markers are added, and a valid request stays valid."""

import copy
import itertools
import json
import random

import pytest

from support.marker_judges import claude_would_take, only_markers_added
from tests.policy.traffic import HOUR, MARK, RULES, Wire, conversation, words
from warmfront.apis.anthropic.markers import lengthen
from warmfront.apis.api import Dialect
from warmfront.apis.table import detect_dialect, find_route, parse_prompt
from warmfront.cache.validation import rejections
from warmfront.policy.stabilize import Stabilizer
from warmfront.policy.staking import marked_body
from warmfront.prompt.keys import prefix_keys

POINT = {"cachePoint": {"type": "default"}}
LONG_POINT = {"cachePoint": {"type": "default", "ttl": "1h"}}


def prose(rng):
    return words(rng.randrange(6), rng.choice([5, 5, 700]))


def sometimes_marked(rng, block, field="cache_control", values=(MARK, MARK, HOUR, None)):
    return {**block, field: rng.choice(values)} if rng.random() < 0.04 else block


def claude_content(rng, role):
    if rng.random() < 0.3:
        return prose(rng)
    said = {"type": "text", "text": prose(rng)}
    kinds = [said, {"text": "", "type": "text"}, {"type": "novel", "n": 1e300, "big": 2**70}]
    if role == "assistant":
        call = {"type": "tool_use", "id": "t", "name": "f", "input": {"b": 1.0, "a": None}}
        kinds += [call, {"type": "thinking", "thinking": "hm", "signature": "s"}]
    else:
        inner = [sometimes_marked(rng, said)]
        kinds += [{"type": "tool_result", "tool_use_id": "t", "content": inner}]
    return [sometimes_marked(rng, rng.choice(kinds)) for _ in range(rng.choice([1, 2, 3, 12]))]


def claude_head(rng):
    tools = [{"name": n, "input_schema": {}, "defer_loading": n == "late"} for n in ("f", "late")]
    return {
        "model": rng.choice(["claude-sonnet-4-6", "claude-sonnet-4-5"]),
        "tools": [sometimes_marked(rng, tool) for tool in tools],
        "system": rng.choice([prose(rng), [sometimes_marked(rng, {"type": "text", "text": "S"})]]),
        **({"cache_control": rng.choice([MARK, HOUR])} if rng.random() < 0.2 else {}),
    }


def converse_content(rng, role):
    kinds = [{"text": prose(rng)}, {"document": {"name": "d"}}, {"toolResult": {"content": []}}]
    kinds += [{"reasoningContent": {"redactedContent": "x"}}] * (role == "assistant")
    content = []
    for _ in range(rng.choice([1, 2, 3, 12])):
        content += [rng.choice(kinds)] + [rng.choice([POINT, LONG_POINT])] * (rng.random() < 0.04)
    return content


def converse_head(rng):
    return {
        "toolConfig": {"tools": [{"toolSpec": {"name": "f"}}]},
        "system": [{"text": prose(rng)}],
    }


def openai_content(kind):
    def content(rng, role):
        if role == "assistant" or rng.random() < 0.5:
            return prose(rng)
        point = ({"mode": "explicit"}, {"mode": "explicit", "ttl": "12h"})
        parts = [{"type": kind, "text": prose(rng)} for _ in range(rng.randint(1, 4))]
        return [sometimes_marked(rng, part, "prompt_cache_breakpoint", point) for part in parts]

    return content


def openai_head(rng):
    options = rng.choice([{}, {"mode": "explicit"}, {"ttl": "12h"}])
    return {"model": "gpt-5.6", "prompt_cache_options": options}


@pytest.mark.parametrize(
    ("path", "field", "head", "content"),
    [
        ("/v1/messages", "messages", claude_head, claude_content),
        (
            "/model/anthropic.claude-sonnet-4-6/converse",
            "messages",
            converse_head,
            converse_content,
        ),
        ("/v1/chat/completions", "messages", openai_head, openai_content("text")),
        ("/v1/responses", "input", openai_head, openai_content("input_text")),
    ],
)
def test_generated_conversations(path, field, head, content):
    rng, changed = random.Random(4), 0
    model = "anthropic.claude-sonnet-4-6" if "converse" in path else None
    wire = Wire(path, model=model, keep_warm=True)
    for _ in range(80):
        body, turns = head(rng), []
        for _ in range(4):
            roles = ("assistant", "user")[not turns :]
            turns += [{"role": role, "content": content(rng, role)} for role in roles]
            body = {**body, field: list(turns), "unknown": [1.5, True]}
            original, dialect = copy.deepcopy(body), detect_dialect(body, wire.url)
            rules = RULES.rules_for(find_route(wire.url).provider, model or body["model"])
            before = parse_prompt(body, dialect)
            decision = wire.begin(body)
            sent = marked_body(body, decision, decision.added)
            wire.policy.answering(decision, wire.clock())
            wire.policy.bill(decision, decision.plan.usage)
            wire.policy.finish(decision, "end_turn")
            wire.clock.advance(rng.choice([10, 2000]))

            assert json.dumps(body) == json.dumps(original)
            assert only_markers_added(lengthen(body, decision.lengthened), sent)
            if rejections(before, rules):
                assert sent is body
                break
            after = parse_prompt(sent, dialect)
            assert rejections(after, rules) == []
            assert prefix_keys(after, ()) == prefix_keys(before, ())
            assert [m.block for m in after.markers] == [m.block for m in decision.prompt.markers]
            assert rules.automatic or claude_would_take(sent)
            changed += sent is not body

    assert changed > 100


@pytest.mark.parametrize(
    "after",
    [{"b": 2, "a": [1]}, {"a": [1.0], "b": 2}, {"a": [], "b": 2}, {"a": [1], "b": 2, "c": 0}],
)
def test_the_comparison_sees_other_changes(after):
    assert not only_markers_added({"a": [1], "b": 2}, after)


def tool(name, order="xy", required=("x", "y")):
    schema = {"properties": {key: {"type": "string"} for key in order}, "required": list(required)}
    return {"name": name, "input_schema": schema}


def test_the_first_order_of_tools_and_keys_is_restored_and_markers_stay_in_place():
    stabilizer = Stabilizer()
    first = {"tools": [tool("a"), {**tool("b"), "cache_control": MARK}], "n": 1}
    second = {"tools": [tool("b", "yx"), {**tool("a"), "cache_control": MARK}], "n": 1}
    unchanged = json.dumps(second)

    assert stabilizer.restore(first, Dialect.MESSAGES, "acme") is first
    for _ in range(2):
        assert json.dumps(stabilizer.restore(second, Dialect.MESSAGES, "acme")) == json.dumps(first)
        assert stabilizer.restore(first, Dialect.MESSAGES, "acme") is first
    assert json.dumps(second) == unchanged
    assert stabilizer.restore(second, Dialect.MESSAGES, "other") is second


@pytest.mark.parametrize(
    "tools",
    [
        [tool("b"), tool("a", required="yx")],
        [tool("b")],
        [tool("b"), tool("a"), tool("a")],
        [1],
        None,
    ],
)
def test_any_other_change_to_the_tools_is_passed_on(tools):
    stabilizer, body = Stabilizer(), {"tools": tools}
    stabilizer.restore({"tools": [tool("a"), tool("b")]}, Dialect.MESSAGES, "acme")

    assert stabilizer.restore(body, Dialect.MESSAGES, "acme") is body


def test_converse_tools_are_restored_around_their_cache_point():
    stabilizer = Stabilizer()
    first, second = (
        {"toolConfig": {"tools": [*({"toolSpec": tool(name)} for name in names), POINT]}}
        for names in ("ab", "ba")
    )
    stabilizer.restore(first, Dialect.CONVERSE, "acme")

    assert stabilizer.restore(second, Dialect.CONVERSE, "acme") == first


def test_remembered_keys_equal_those_worked_out_afresh():
    wire, root = Wire(), ("acme", "claude-sonnet-4-6")
    for turn, fields in itertools.product((15, 16, 17, 40), ({}, {"speed": "fast"})):
        arrival = wire.arrive(conversation("a", turn, **fields))

        assert arrival.keys == prefix_keys(arrival.prompt, root)
