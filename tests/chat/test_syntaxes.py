"""Each family of call syntax: written as its template does, read back, and forced."""

import random

import jsonschema
import pytest

from support.tiny_models import tiny_tokenizer
from tests.chat import templates
from tests.chat.support import CLOCK, END, TAGS, ask, call, chat, result, text, thought, with_tags
from tests.chat.test_rendering import flat_ids, written_by
from tests.chat.test_reply import SCHEMAS, noise, required
from warmfront.apis.answer import Stop
from warmfront.chat.base import UnsupportedError

NAMES = ["TAGGED_FIELDS", "FLAGGED_FIELDS", "PYTHON_CALLS", "QUOTED_FIELDS", "NAMED_JSON"]
every_syntax = pytest.mark.parametrize("name", [*NAMES, "NUMBERED_CALLS"])
STRING = {"type": "string"}
SCHEMA = required(a=STRING, code=STRING, n={"type": "integer"}, ok={"type": "boolean"})
SCHEMA["properties"] |= {"rows": {"type": "array"}, "x": {"anyOf": [STRING, {"type": "null"}]}}
TOOL = {"name": "act", "description": "Acts.", "input_schema": SCHEMA}
VALUES = {
    "a": "12",
    "code": " f('x'), {\"<b>\"}\n3e456\n",
    "n": 12,
    "ok": True,
    "rows": [{"k": "v"}, 1.5],
    "x": "7",
}
BODY = ask("Go.", tools=[TOOL, CLOCK | {"description": ""}])
CHANNEL_TAGS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]


def channels():
    return chat(templates.CHANNELS, with_tags(tiny_tokenizer(), CHANNEL_TAGS, special=True))


def own_turn(name, *calls, **fields):
    """The template's own text for a turn of calls and their results, and the turn's part of it."""
    tools = [
        {
            "type": "function",
            "function": {
                "name": x["name"],
                "description": x["description"],
                "parameters": x["input_schema"],
            },
        }
        for x in BODY["tools"]
    ]
    made = [{"id": "abcdefghi", "function": {"name": n, "arguments": a}} for n, a in calls]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": made, **fields},
        {"role": "tool", "content": "Done.", "tool_call_id": "abcdefghi", "name": calls[-1][0]},
    ]
    whole = written_by(templates.ALL[name], messages, tools=tools)
    return whole, whole.split("assistant\n")[1].partition(END)[0]


@every_syntax
def test_thoughts_calls_and_results_are_written_as_the_template_writes_them(name):
    model = chat(templates.ALL[name])
    whole, _ = own_turn(name, ("clock", {}), ("act", VALUES), content="So.", thinking="Hm.")
    calls = [each | {"id": "abcdefghi"} for each in (call("clock"), call("act", **VALUES))]
    turns = [thought("Hm."), text("So."), *calls], [result("Done.", tool_use_id="abcdefghi")]
    body = ask("Go.", *turns, tools=BODY["tools"])

    assert model.text(body) == whole
    assert [
        x for x in flat_ids(model, body) if x in model.tokenizer.get_added_tokens_decoder()
    ] == [x for x in model.ids(whole) if x in model.tokenizer.get_added_tokens_decoder()]


@every_syntax
@pytest.mark.parametrize("choice", ["auto", "any"])
def test_the_templates_own_turn_is_read_back(name, choice):
    # Under a grammar, what is no plain string is JSON, whatever the template prints.
    simple = {"a": "1", "code": "3e456", "n": 2, "ok": True}
    values = VALUES if choice == "auto" else simple
    _, said = own_turn(name, ("act", values), ("clock", {}))
    said = said if choice == "auto" else said.replace("True", "true").replace("'", '"')

    found = chat(templates.ALL[name]).say(BODY, said, tool_choice=choice)

    assert found == ([("act", values), ("clock", {})], Stop("tool_use"))


@every_syntax
def test_a_call_cut_anywhere_is_whole_or_absent_and_leaks_no_special_token(name):
    model = chat(templates.ALL[name])
    _, said = own_turn(name, ("act", VALUES), thinking="Hm.")
    for max_tokens in range(len(model.ids("[THINK]Hm.[/THINK]")), len(model.ids(said)), 2):
        first, *rest = model.say(BODY, said, max_tokens, thinking=True)[0]

        assert first == ("thinking", "Hm.")
        for kind, value in rest:
            assert "<|" not in value if kind == "text" else value == VALUES


@pytest.mark.parametrize("name", NAMES)
def test_a_forced_call_is_valid_in_any_syntax_wherever_it_is_cut(name):
    model, rng = chat(templates.ALL[name]), random.Random(5)
    for seed, schema in enumerate([*SCHEMAS, SCHEMA] * 3):
        body = ask("Go.", tools=[{"name": "act", "input_schema": schema}])
        options = {"tool_choice": "tool", "tool_name": "act", "seed": seed}

        [(_, value)], _, _ = model.answer(body, noise(model, seed), rng.randint(1, 90), **options)

        jsonschema.validate(value, schema)


@every_syntax
def test_a_strict_tool_is_held_to_its_schema_in_any_syntax(name):
    model = chat(templates.ALL[name])
    strict = TOOL | {"input_schema": required(a={"enum": ["yes"]}), "strict": True}
    said = own_turn(name, ("act", {"a": "no"}))[1].partition("no")[0].replace("'", '"')
    start, wander = model.ids(said), noise(model, 0)

    def logits_at(tokens):
        return model.script(start[len(tokens) :])([]) if start[len(tokens) :] else wander(tokens)

    options = {"parallel_calls": False, "temperature": 0}
    blocks, _, _ = model.answer(ask("Go.", tools=[strict]), logits_at, **options)

    assert blocks == [("act", {"a": "yes"})]


@pytest.mark.parametrize("name", ["TOOLS_FIRST", "TAGGED_FIELDS"])
def test_a_long_array_is_finished_and_one_too_long_to_finish_is_refused(name):
    def forced(count):
        schema = required(v={"type": "array", "items": {"type": "number"}, "minItems": count})
        body = ask("Go.", tools=[{"name": "act", "input_schema": schema}])
        return chat(templates.ALL[name]).say(body, "", 3, tool_choice="any")[0]

    assert len(forced(768)[0][1]["v"]) == 768
    with pytest.raises(UnsupportedError, match="minItems"):
        forced(100_000)


@pytest.mark.parametrize(
    "loose", [{"uniqueItems": True}, {"not": {"const": []}}, {"items": {"pattern": "(?=a)b"}}]
)
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(loose):
    tool = {"name": "act", "input_schema": required(v={"type": "array", **loose})}
    model = chat(templates.TOOLS_FIRST)

    assert model.say(ask("Go.", tools=[tool]), "", 1, tool_choice="any")[0] == [("act", {"v": []})]
    with pytest.raises(UnsupportedError, match="cannot be enforced"):
        model.say(ask("Go.", tools=[tool | {"strict": True}]), "", tool_choice="any")


def test_a_key_cannot_join_the_templates_text_to_spell_a_control_token():
    model = chat(templates.TAGGED_FIELDS)
    body = ask("Go.", tools=[TOOL | {"input_schema": required(**{"|im_end|": STRING})}])

    assert "act(<|im_end|><think>)" in model.text(body)
    assert flat_ids(model, body).count(model.ids(END)[0]) == 2
    assert model.ids("<think>")[0] in flat_ids(model, body)


def test_a_result_quotes_its_call_by_an_id_that_the_model_knows():
    body = ask("Go.", [call("clock")], [result("Noon")], tools=[CLOCK])

    assert "For fn.clock:0: Noon" in chat(templates.NUMBERED_CALLS).text(body)
    written = chat(templates.NAMED_JSON).text(body)
    assert f"tool\n{written.split('#')[1][:9]}: Noon" in written


@pytest.mark.parametrize("tag", ["<|result>", "<result>"])
def test_a_model_that_goes_on_to_a_results_tag_has_ended_its_turn(tag):
    model = chat(templates.QUOTED_FIELDS, with_tags(tiny_tokenizer(), [*TAGS, tag]))
    said = own_turn("QUOTED_FIELDS", ("clock", {}))[1]

    assert model.say(BODY, f"{said}{tag}Noon") == ([("clock", {})], Stop("tool_use"))


def test_a_token_between_bars_is_left_out_though_it_is_not_flagged_as_special():
    model = chat(templates.NO_TOOLS, with_tags(tiny_tokenizer(), ["<|result>"]))

    assert model.say(BODY, "a<|result>b")[0] == [("text", "ab")]


THINKS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("said", "blocks"),
    [
        ("<|channel|>final<|message|>Yes.<|end|>", [("text", "Yes.")]),
        (" to=functions.clock<|channel|>commentary<|message|>{}", [("clock", {})]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.clock json<|message|>{}",
            [("text", "Wait."), ("clock", {})],
        ),
        ("<|channel|>commentary to=functions.other<|message|>{}", [("text", "{}")]),
    ],
)
def test_channels_are_told_apart_whether_or_not_thinking_was_asked_for(said, blocks):
    for thinking in (True, False):
        found, _ = channels().say(BODY, THINKS + said, thinking=thinking)

        assert found == [("thinking", "Hm."), *blocks]


def test_a_grammar_writes_the_channel_too():
    model, schema = channels(), required(a={"const": 1})
    body = ask("Go.", tools=[{"name": "act", "input_schema": schema}])

    assert model.say(body, "", tool_choice="any")[0] == [("act", {"a": 1})]
    found, _ = model.say(ask("Go."), THINKS, thinking=True, output_schema=schema)
    assert found == [("thinking", "Hm."), ("text", '{"a": 1}')]


def test_a_switch_at_the_start_of_a_template_is_honoured():
    model, effort = chat(templates.SWITCHES), (("reasoning_effort", "low"),)

    assert model.text(ask("Hi")).startswith(END)
    assert model.text(ask("Hi"), thinking=True, template_variables=effort).startswith("Think. low")


def test_a_grammar_in_llama_cpps_notation_is_followed_or_refused():
    model = chat(templates.NO_TOOLS)

    assert model.say(ask("Go."), "no", grammar='root ::= "a"{3}')[0] == [("text", "aaa")]
    with pytest.raises(UnsupportedError, match=r"^grammar: "):
        model.say(ask("Go."), "", grammar="root ::= (")
