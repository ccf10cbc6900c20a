import copy
import random

import pytest

from tests.diagnosis.traffic import HOUR_MARKER, MARKER, Chat, assistant, text, user
from tests.diagnosis.wires import WIRES
from warmfront.apis.api import Dialect
from warmfront.apis.fields import RecordError
from warmfront.apis.table import detect_dialect, parse_prompt
from warmfront.cache.effective import as_cached
from warmfront.cache.rules import RuleBook
from warmfront.cache.validation import rejections
from warmfront.diagnosis.analyser import Analyser
from warmfront.logs.formats.native import exchange_from_record
from warmfront.prompt.model import Feature, PromptError, Tier, dotted

POINT = {"mode": "explicit"}
DIALECTS = {
    "anthropic": Dialect.MESSAGES,
    "invoke": Dialect.MESSAGES,
    "converse": Dialect.CONVERSE,
    "chat": Dialect.OPENAI_CHAT,
    "responses": Dialect.OPENAI_RESPONSES,
    "gemini": Dialect.GEMINI,
}


def parse(body):
    return parse_prompt(body, detect_dialect(body))


def digests(body):
    return [block.digest for block in parse(body).blocks]


def sample(wire):
    return WIRES[wire]().record(Chat("a", "Rules.", HOUR_MARKER).use_tools(1, 3).body())


@pytest.mark.parametrize(
    ("wire", "system_path", "marked"),
    [
        ("anthropic", "system.0", [3, 6]),
        ("invoke", "system.0", [3, 6]),
        ("converse", "system.0", [3, 6]),
        ("chat", "messages.0.content", []),
        ("responses", "input.0.content.0", [3]),
        ("gemini", "systemInstruction.parts.0", []),
    ],
)
def test_every_dialect_gives_the_same_outline(wire, system_path, marked):
    prompt = parse(sample(wire)["request"])

    assert prompt.dialect is DIALECTS[wire]
    assert [(block.tier, block.role, block.kind) for block in prompt.blocks] == [
        *[(Tier.TOOLS, "tools", "tool")] * 3,
        (Tier.SYSTEM, "system", "text"),
        (Tier.MESSAGES, "user", "text"),
        (Tier.MESSAGES, "assistant", "tool_use"),
        (Tier.MESSAGES, "user", "tool_result"),
    ]
    assert dotted(prompt.blocks[3].path) == system_path
    assert [marker.block for marker in prompt.markers] == marked


def test_the_url_decides_where_the_body_cannot():
    body = {"model": "llama", "messages": [user("Hi")]}

    assert detect_dialect(body) is Dialect.MESSAGES
    assert detect_dialect(body, "http://localhost/v1/chat/completions/?a=1") is Dialect.OPENAI_CHAT


def test_the_top_level_marker_steps_back_past_blocks_that_take_none():
    reply = assistant("a", {"type": "thinking", "thinking": "Hm."}, "")

    prompt = parse({"messages": [user("Hi"), reply], "cache_control": MARKER})

    assert [marker.block for marker in prompt.markers] == [1]


def test_a_transient_system_message_is_gone_after_the_next_user_turn():
    note = {"role": "system", "content": "Once.", "clear_at": "next_user_message"}
    later = [assistant("b"), user("c")]

    assert len(digests({"messages": [user("a"), note]})) == 2
    assert digests({"messages": [user("a"), note, *later]}) == digests(
        {"messages": [user("a"), *later]}
    )


def test_an_image_is_not_sized_by_its_bytes():
    image = {"type": "image", "source": {"type": "base64", "data": "A" * 1_000_000}}
    shot = {"type": "tool_result", "tool_use_id": "a", "content": [image]}

    prompt = parse({"messages": [user(image, shot)]})

    assert [block.tokens for block in prompt.blocks] == pytest.approx([1500, 1500], abs=50)


def test_a_cache_point_marks_the_block_before_it_even_in_another_message():
    point = {"cachePoint": {"type": "default", "ttl": "1h"}}
    messages = [{"role": "user", "content": [point, {"text": "Hi"}]}]

    prompt = parse({"system": [{"text": "Rules."}], "messages": messages})

    assert [marker[:2] for marker in prompt.markers] == [(0, 3600)]
    assert "nothing before it" in parse({"messages": messages}).faults[0]


def test_only_leading_system_messages_are_openais_system_prompt():
    note = {"role": "developer", "content": "Rules."}

    prompt = parse({"model": "gpt-4.1", "messages": [note, user("Hi"), note]})

    assert [block.tier for block in prompt.blocks] == [Tier.SYSTEM, Tier.MESSAGES, Tier.MESSAGES]


@pytest.mark.parametrize(
    ("options", "points", "expected"),
    [
        ({}, 0, [(5, 1800)]),
        ({}, 5, [(2, 1800), (3, 1800), (4, 1800), (5, 1800)]),
        ({"mode": "explicit"}, 0, []),
        ({"mode": "explicit"}, 5, [(1, 1800), (2, 1800), (3, 1800), (4, 1800)]),
        ({"ttl": "12h"}, 0, [(5, 43_200)]),
    ],
)
def test_openai_keeps_the_last_breakpoints_and_adds_its_own(options, points, expected):
    parts = [
        text(str(n)) | {"prompt_cache_breakpoint": POINT if n < points else None} for n in range(6)
    ]
    prompt = parse({"input": [user(*parts)], "prompt_cache_options": options})
    rules = RuleBook().rules_for("openai", "gpt-5.6-sol")

    assert [marker[:2] for marker in as_cached(prompt, rules).markers] == expected
    assert rejections(prompt, rules) == []


@pytest.mark.parametrize(
    ("body", "markable"),
    [
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": "x"}]}, True),
        ({"input": [{"type": "apply_patch_call_output", "call_id": "a", "output": "x"}]}, False),
        ({"input": [user({"type": "output_text", "text": "x"})]}, False),
        ({"model": "gpt-4.1", "messages": [{"role": "tool", "content": "x"}]}, True),
        ({"model": "gpt-4.1", "messages": [{"role": "function", "content": "x"}]}, False),
        ({"model": "gpt-4.1", "messages": [assistant("x")]}, False),
    ],
)
def test_what_may_carry_a_breakpoint(body, markable):
    assert [block.markable for block in parse(body).blocks] == [markable]


def test_gemini_takes_snake_case_and_a_lone_item():
    camel = {
        "systemInstruction": {"parts": [{"text": "a"}]},
        "contents": [{"parts": [{"text": "b"}]}],
    }

    assert digests({"system_instruction": "a", "contents": {"parts": {"text": "b"}}}) == digests(
        camel
    )


@pytest.mark.parametrize(
    "body",
    [
        {"input": "Hi", "previous_response_id": "r"},
        {"contents": "Hi", "cachedContent": "cachedContents/a"},
        {"messages": [user("Hi")], "thread": {"id": "t"}},
    ],
)
def test_history_that_the_provider_holds_is_noted(body):
    assert Feature.HELD_HISTORY in parse(body).features


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "messages: Field required"),
        ({"messages": "Hi"}, "messages: Input should be a valid list"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role: "),
        ({"messages": [user({"type": "text", "text": 1})]}, "messages.0.content.0.text: "),
        ({"input": [7]}, "input.0: Input should be a valid dictionary"),
        ({"contents": [{"parts": [7]}]}, "contents.0.parts.0: "),
    ],
)
def test_a_wrong_shape_is_named_by_its_path(body, message):
    with pytest.raises(PromptError, match=f"^{message}"):
        parse(body)


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("wire", WIRES)
def test_any_value_anywhere_is_diagnosed_or_refused(wire):
    rng, analyser, record, diagnosed = random.Random(0), Analyser(), sample(wire), 0

    for _ in range(300):
        damaged = copy.deepcopy(record)
        holder, key = rng.choice(list(places(damaged)))
        holder[key] = rng.choice([None, 7, 2**70, True, "", "\ud83d", [], [[]], {}, {"type": []}])
        try:
            exchange = exchange_from_record(damaged)
        except RecordError:
            continue
        diagnosed += analyser.observe(exchange).predicted is not None

    assert 100 < diagnosed < 300
