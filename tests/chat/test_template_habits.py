"""Templates that number or merge results, escape text, or mark thoughts and turns in other ways."""

import json

import pytest
from jinja2 import Environment

from support.tiny_models import tiny_tokenizer
from tests.chat import templates
from tests.chat.support import CLOCK, WEATHER, ask, call, chat, result, text, thought, with_tags
from tests.chat.test_reply import noise
from warmfront.chat.syntax import PLAIN_TOOLS_INTRO
from warmfront.errors import InputError

TOOL = WEATHER | {"description": "Météo 🌦"}
BODY = ask("Go.", tools=[TOOL])
_JSON_CALL = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
_TAGGED_CALL = f"<tool_call>{_JSON_CALL}</tool_call>"
_IDS = (
    "{% set ids = messages | map(attribute='tool_calls') | select | sum(start=[])"
    " | map(attribute='id') | list %}"
)
NUMBER_FIRST = _IDS + templates._calling(
    "({{ ids.index(m.tool_calls[loop.index0].id) }}) {{ c.name }} {{ c.arguments | tojson }};",
    between="\\n",
    around="<tool_call>{}</tool_call>",
    result="Part 0 of ({{ ids.index(m.tool_call_id) }}): {{ m.content }}",
)
NUMBER_AFTER_NAME = _IDS + templates._calling(
    "<tool_call>{{ c.name }}:{{ ids.index(m.tool_calls[loop.index0].id) }}<think>"
    "{{ c.arguments | tojson }}</tool_call>",
    result="{{ ids.index(m.tool_call_id) }}: {{ m.content }}",
)
NUMBER_IN_TURN = templates._calling(
    "<tool_call>{{ loop.index }}. {{ c.name }} {{ c.arguments | tojson }}</tool_call>"
)
MERGES_RESULTS = templates._calling(
    _TAGGED_CALL,
    result="{{ 'More' if m.tool_call_id == loop.previtem.tool_call_id else 'New' }}: "
    "{{ m.content }}",
)
ESCAPES = templates._calling(_TAGGED_CALL, result="{{ m.content | tojson }}").replace(
    "tojson", "tojson(ensure_ascii=true)"
)
ESCAPES_FIELDS = templates.TAGGED_FIELDS.replace("tojson", "tojson(ensure_ascii=true)")


def rounds(template):
    """Three rounds of calls, as a request and as the template itself writes them."""
    turns, messages = ["Go."], [{"role": "user", "content": "Go."}]
    arguments = {"city": "Orléans", "near": ["Besançon"]}
    for ids in ("a", "bcd", "ef"):
        turns.append([call(**arguments) | {"id": each} for each in ids])
        turns.append([result(f"Été {each}", tool_use_id=each) for each in ids])
        calls = [{"id": x, "function": {"name": "weather", "arguments": arguments}} for x in ids]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": x, "content": f"Été {x}"} for x in ids]
    function = {key: TOOL[key] for key in ("name", "description")}
    tools = [{"type": "function", "function": function | {"parameters": TOOL["input_schema"]}}]
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, **{"ensure_ascii": False} | kw)
    written = environment.from_string(template).render(
        messages=messages, tools=tools, add_generation_prompt=True
    )
    return ask(*turns, tools=[TOOL]), written


@pytest.mark.parametrize(
    "name",
    [
        "NUMBER_FIRST",
        "NUMBER_AFTER_NAME",
        "NUMBER_IN_TURN",
        "MERGES_RESULTS",
        "ESCAPES",
        "ESCAPES_FIELDS",
    ],
)
def test_rounds_of_calls_are_written_as_the_template_does_and_read_back(name):
    model = chat(globals()[name])
    body, written = rounds(globals()[name])
    three_calls = written.split("assistant\n")[2].partition("<|im_end|>")[0]

    assert model.text(body) == written
    assert model.say(BODY, three_calls, 900)[0] == [
        (block["name"], block["input"]) for block in body["messages"][3]["content"]
    ]
    forced = model.answer(BODY, noise(model, 0), 60, tool_choice="any")[0]
    assert forced[0][0] == "weather"


def test_results_that_are_numbered_where_calls_are_not_get_the_generic_format():
    template = _IDS + templates._calling(
        _TAGGED_CALL, result="{{ ids.index(m.tool_call_id) }}: {{ m.content }}"
    )
    assert PLAIN_TOOLS_INTRO in chat(template).text(BODY)


@pytest.mark.parametrize(("part", "generic"), [("<|im_end|>", True), ("<|endoftext|>", False)])
def test_a_call_that_begins_with_a_stop_token_gives_way_to_the_generic_format(part, generic):
    model = chat(templates._calling(f"{part}call\n{_JSON_CALL}"))
    written = '{"name": "clock", "arguments": {}}'
    written = f"<tool_call>\n{written}\n</tool_call>" if generic else f"{part}call\n{written}"
    body = ask("Go.", tools=[CLOCK])

    assert (PLAIN_TOOLS_INTRO in model.text(body)) == generic
    assert model.say(body, written)[0] == [("clock", {})]
    assert model.answer(body, noise(model, 0), 1, tool_choice="any")[0] == [("clock", {})]


def test_the_blank_line_that_ends_a_turn_is_no_part_of_the_answer():
    model = chat(templates._turns("{{ m.role }}: {{ m.content }}{{ '\n\n' }}") + "assistant:")
    assert model.say(ask("Go."), " One.\n\nTwo.\n\n")[0] == [("text", "One.\n\nTwo.")]


def thinking_in(opener, closer):
    shown = "{% if m.reasoning_content %}" + opener + "{{ m.reasoning_content }}" + closer
    return templates.NO_TOOLS.replace("{{ m.content }}", shown + "{% endif %}{{ m.content }}")


def test_a_thoughts_tags_are_learnt_from_the_template():
    model = chat(thinking_in("<muse>", "</muse> "))
    history = ask("Go.", [thought("Hm."), text("Fine.")], "More.")

    said = model.say(ask("Go."), "<muse>Hm.</muse> Fine.", thinking=True)[0]

    assert said == [("thinking", "Hm."), ("text", "Fine.")]
    assert "assistant\n<muse>Hm.</muse> Fine.<|im_end|>" in model.text(history)


@pytest.mark.parametrize(("tags", "lacking"), [(("", "<so>"), "start"), (("<hm>", " "), "end")])
def test_a_template_that_marks_one_end_of_a_thought_is_refused(tags, lacking):
    with pytest.raises(InputError, match=f"marks no {lacking} of a thought"):
        chat(thinking_in(*tags))


def test_a_model_may_open_its_own_message_before_its_thought():
    template = templates._turns(
        "{% if m.reasoning_content %}<|own|><think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ '<|own|>' if m.role == 'assistant' else '<|im_start|>' }}<|say|>{{ m.content }}"
        "<|im_end|>"
    )
    tags = ["<|own|>", "<|say|>", "<think>", "</think>"]
    model = chat(template, with_tags(tiny_tokenizer(), tags, special=True))
    schema = {"type": "integer"}

    said = model.say(ask("Go."), "<|own|><think>Hm.</think><|own|><|say|>7", thinking=True)
    held = model.say(
        ask("Go."), "<|own|><think>Hm.</think><|own|><|say|>7", thinking=True, output_schema=schema
    )

    assert said[0] == held[0] == [("thinking", "Hm."), ("text", "7")]
    assert model.say(ask("Go."), "<|own|><|say|>7")[0] == [("text", "7")]
