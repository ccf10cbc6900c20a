import json

import jsonschema
import numpy as np
import pytest

from tests.chat import templates
from tests.chat.support import CLOCK, WEATHER, ask, call, chat, text, thought
from tests.chat.test_rendering import TOKENIZERS
from warmfront.apis.answer import Stop
from warmfront.chat.base import UnsupportedError
from warmfront.prompt.model import PromptError

QWEN, LLAMA = chat(templates.REWRITES_HISTORY), chat(templates.BARE_CALLS)
PLAIN = chat(templates.NO_TOOLS)
BODY = ask("Warm?", tools=[WEATHER, CLOCK])
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
OSLO_CALL = ("weather", {"city": "Oslo"})
both_syntaxes = pytest.mark.parametrize("model", [QWEN, LLAMA], ids=["qwen", "llama"])


def required(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}}}
SCHEMAS = [
    WEATHER["input_schema"],
    CLOCK["input_schema"],
    required(
        n={"type": "integer", "exclusiveMinimum": 7}, x={"type": "number"}, b={"enum": [1, "a"]}
    ),
    required(n={"type": ["number", "null"]}, anything={}),
    required(s={"type": "string", "minLength": 9}, p={"type": "string", "pattern": "^[a-z]+=\\d$"}),
    required(
        at={"type": "string", "format": "date-time"}, to={"type": "string", "format": "email"}
    ),
    required(path={"type": "string", "format": "path"}, format={"const": {"type": "integer"}}),
    required(rows={"type": "array", "minItems": 2, "items": required(ok={"type": "boolean"})}),
    required(tree={"$ref": "#/$defs/t"}) | {"$defs": {"t": TREE}},
    {"allOf": [required(a={"type": "null"}), required(b={"type": "string"})], "type": "object"},
    {"type": "object", "properties": {}, "required": ["unlisted"]},
    required(env={"type": "object", "propertyNames": {"type": "string"}}),
]


def noise(model, seed):
    rng = np.random.default_rng(seed)
    return lambda tokens: rng.normal(size=model.size).astype(np.float32)


@pytest.mark.parametrize("tokenizer", ["byte level", "metaspace first"])
def test_characters_split_across_tokens_arrive_whole(tokenizer):
    model = chat(templates.NO_TOOLS, TOKENIZERS[tokenizer])

    assert model.say(BODY, "Zürich 😀 ") == ([("text", "Zürich 😀 ")], Stop("end_turn"))


def test_a_character_cut_by_max_tokens_is_left_out():
    assert PLAIN.say(BODY, "a😀", max_tokens=3) == ([("text", "a")], Stop("max_tokens"))


def test_a_prefill_is_continued_with_its_space():
    model = chat(templates.NO_TOOLS, TOKENIZERS["metaspace first"])

    assert model.say(ask("Warm?", "It is"), "the sun")[0] == [("text", " the sun")]


def test_a_stop_sequence_ends_the_reply_at_once():
    script = PLAIN.script(PLAIN.ids("1, 2, 3, 4"))

    blocks, stop, tokens = PLAIN.answer(BODY, script, temperature=0, stop_sequences=(", 3",))

    assert (blocks, stop) == ([("text", "1, 2")], Stop("stop_sequence", ", 3"))
    assert tokens == PLAIN.ids("1, 2, 3")


def test_special_tokens_and_padding_never_reach_the_text():
    assert PLAIN.say(BODY, "a<|im_start|>b")[0] == [("text", "ab")]
    assert PLAIN.answer(BODY, PLAIN.script([PLAIN.size - 1]), 1)[2] != [PLAIN.size - 1]


@pytest.mark.parametrize(
    ("model", "said"),
    [
        (QWEN, f"{OSLO}\n{OSLO}"),
        (PLAIN, f"{OSLO}\n{OSLO}"),
        (LLAMA, "\n".join(['{"name": "weather", "parameters": {"city": "Oslo"}}'] * 2)),
    ],
    ids=["qwen", "plain", "llama"],
)
@pytest.mark.parametrize("choice", ["auto", "any"])
def test_parallel_calls_are_made_unless_disabled(model, said, choice):
    parallel = model.say(BODY, said, tool_choice=choice)
    single = model.say(BODY, said, tool_choice=choice, parallel_calls=False)

    assert parallel == ([OSLO_CALL] * 2, Stop("tool_use"))
    assert single == ([OSLO_CALL], Stop("tool_use"))


def test_tool_choice_none_never_gives_a_call():
    spelt_out = [id_ for letter in OSLO for id_ in QWEN.ids(letter)]
    blocks, stop, _ = QWEN.answer(BODY, QWEN.script(spelt_out), tool_choice="none")
    _, _, tokens = QWEN.answer(BODY, QWEN.script(QWEN.ids(OSLO)), 1, tool_choice="none")

    assert (blocks, stop) == ([("text", OSLO)], Stop("end_turn"))
    assert tokens != QWEN.ids("<tool_call>")


def test_an_unforced_call_cut_by_max_tokens_is_text():
    assert QWEN.say(BODY, OSLO, max_tokens=5) == (
        [("text", '<tool_call>\n{"n')],
        Stop("max_tokens"),
    )


@both_syntaxes
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_a_forced_call_is_valid_whatever_the_model_wants_and_wherever_it_is_cut(model, schema):
    body = ask("Go.", tools=[CLOCK, {"name": "act", "input_schema": schema}])
    for seed, max_tokens in enumerate([1, 2, *range(25, 75, 3), 200]):
        options = {"tool_choice": "tool", "tool_name": "act", "seed": seed}

        [(name, value)], stop, _ = model.answer(body, noise(model, seed), max_tokens, **options)

        assert name == "act"
        assert stop.reason in ("tool_use", "max_tokens")
        jsonschema.validate(value, schema)


@pytest.mark.parametrize("schema", [*SCHEMAS, {"type": "integer"}], ids=range(len(SCHEMAS) + 1))
def test_an_answer_matches_its_schema_wherever_it_is_cut(schema):
    for seed, max_tokens in enumerate([*range(1, 40, 3), 200]):
        options = {"output_schema": schema, "seed": seed, "stop_sequences": ('"',)}

        [(_, answer)], _, _ = PLAIN.answer(ask("Go."), noise(PLAIN, seed), max_tokens, **options)

        jsonschema.validate(json.loads(answer), schema)


def test_a_string_cut_short_is_closed_and_the_stop_reason_says_so():
    rambling = OSLO.replace("Oslo", "o" * 500)

    [(_, value)], stop = QWEN.say(BODY, rambling, max_tokens=80, tool_choice="any")

    assert set(value["city"]) == {"o"}
    assert stop == Stop("max_tokens")


@pytest.mark.parametrize("afterwards", ["\n<tool_response>", "\nSo it is warm."])
def test_prose_after_a_forced_call_is_not_bent_into_another_call(afterwards):
    assert PLAIN.say(BODY, OSLO + afterwards, tool_choice="any") == ([OSLO_CALL], Stop("tool_use"))


def test_a_second_call_cut_short_is_dropped():
    found = QWEN.say(BODY, f"{OSLO}\n{OSLO}", len(QWEN.ids(OSLO)) + 20, tool_choice="any")

    assert found == ([OSLO_CALL], Stop("max_tokens"))


@pytest.mark.parametrize("favourites", [" ", "\n", "9", "9.", "9e"])
def test_a_model_cannot_ramble_in_whitespace_or_digits(favourites):
    schema = required(a={"type": "integer"}, b={"type": "number"}, c={"type": ["number", "null"]})

    def logits_at(tokens):
        logits = np.zeros(PLAIN.size, np.float32)
        for rank, letter in enumerate(["1", ",", "}", *favourites], 1):
            logits[PLAIN.ids(letter)] = rank
        return logits

    [(_, answer)], stop, _ = PLAIN.answer(
        ask("Go."), logits_at, temperature=0, output_schema=schema
    )

    assert stop == Stop("end_turn")
    json.dumps(json.loads(answer), allow_nan=False)


def test_an_answer_with_a_schema_may_still_call_a_tool():
    schema = required(warm={"type": "boolean"})

    assert QWEN.say(BODY, OSLO, output_schema=schema) == ([OSLO_CALL], Stop("tool_use"))
    assert LLAMA.say(BODY, '{"warm": true}', output_schema=schema)[0] == [
        ("text", '{"warm": true}')
    ]


def test_a_strict_tool_is_held_to_its_schema_when_called_unforced():
    schema = required(city={"enum": ["Oslo"]})
    body = ask("Warm?", tools=[WEATHER | {"input_schema": schema, "strict": True}])
    start = QWEN.ids('<tool_call>\n{"name": "weather", "arguments":')

    def logits_at(tokens):
        closed = QWEN.tokenizer.decode(tokens).endswith("}}")
        wanted = start[len(tokens) :] or QWEN.ids("<|im_end|>" if closed else "7")
        return QWEN.script(wanted)([])

    assert QWEN.answer(body, logits_at)[:2] == ([OSLO_CALL], Stop("tool_use"))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (required(a={"type": "array", "uniqueItems": True}), "uniqueItems"),
        (required(a={"$ref": "#/$defs/absent"}), "absent"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_name(schema, message):
    with pytest.raises(UnsupportedError, match=message):
        PLAIN.say(ask("Go."), "", output_schema=schema)


@pytest.mark.parametrize(
    "options", [{"tool_choice": "any"}, {"tool_choice": "tool", "tool_name": "x"}]
)
def test_forcing_a_tool_that_is_not_there_is_refused(options):
    with pytest.raises(PromptError, match=r"^tool_choice"):
        PLAIN.say(ask("Go."), "", **options)


def test_a_model_that_thinks_gives_a_thinking_block():
    expected = ([("thinking", "Hm."), ("text", "Yes.")], Stop("end_turn"))

    assert QWEN.say(BODY, "<think>\nHm.\n</think>\n\nYes.", thinking=True) == expected
    assert (
        chat(templates.ALWAYS_THINKS).say(BODY, "Hm.\n</think>\n\nYes.", thinking=True) == expected
    )


def test_a_model_that_does_not_think_just_answers():
    assert PLAIN.say(BODY, "Yes.", thinking=True)[0] == [("text", "Yes.")]


def test_a_thought_is_closed_when_its_budget_is_spent():
    blocks, _ = QWEN.say(BODY, "<think>123456", thinking=True, thinking_budget_tokens=4)

    assert blocks == [("thinking", "1234"), ("text", "56")]


def test_an_answer_with_a_schema_may_follow_a_thought():
    said = '<think>Hm.</think>{"warm": true}'

    found = QWEN.say(ask("Go."), said, thinking=True, output_schema=required(warm={}))

    assert found == ([("thinking", "Hm."), ("text", '{"warm": true}')], Stop("end_turn"))


def test_no_thought_is_forced_on_a_model_that_starts_with_its_answer():
    found = QWEN.say(ask("Go."), '{"warm": 1}', thinking=True, output_schema=required(warm={}))

    assert found == ([("text", '{"warm": 1}')], Stop("end_turn"))


def test_a_reply_sent_back_is_written_as_the_model_wrote_it_and_stays_so():
    said = f"<think>\nHm.\n</think>\n\nLet me see.\n{OSLO}\n{OSLO}"
    blocks, _ = QWEN.say(BODY, said, thinking=True)
    content = [thought(blocks[0][1]), text(blocks[1][1]), *(call(n, **v) for n, v in blocks[2:])]
    replied, continued = (
        ask("Warm?", content, *more, tools=BODY["tools"]) for more in ([], ["So?"])
    )

    assert QWEN.text(replied) == QWEN.text(BODY, thinking=True) + said
    assert QWEN.render(continued).digests[:-1] == QWEN.render(replied).digests
