"""Templates whose models write framing around an answer, or spell values in ways of their own."""

import pytest

from support.tiny_models import tiny_tokenizer
from tests.chat import templates
from tests.chat.support import CLOCK, END, ask, call, chat, result, text, thought, with_tags
from tests.chat.test_rendering import written_by
from tests.chat.test_reply import noise
from tests.chat.test_syntaxes import BODY, VALUES

_EACH = "{% for k, v in c.arguments.items() %}"
_TYPE = (
    "{{ 'string' if v is string else 'boolean' if v is boolean else 'number' if v is number "
    "else 'null' if v is none else 'object' if v is mapping else 'array' }}"
)
# Every part opens and closes with the same three tokens, and each value names its type.
PARTS = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}{% for m in messages %}"
    "<|open|>{{ m.role }}<|sep|>{% if m.role == 'assistant' %}"
    "<|open|>think<|sep|>{{ m.reasoning_content }}<|close|>think<|sep|>"
    "<|open|>say<|sep|>{{ m.content }}<|close|>say<|sep|>{% for x in m.tool_calls %}"
    "{% set c = x.function %}<|open|>call to={{ c.name }} n={{ loop.index }}<|sep|>"
    + _EACH
    + "<|open|>arg {{ k }} is="
    + _TYPE
    + "<|sep|>{{ v if v is string else v | tojson }}"
    "<|close|>arg<|sep|>{% endfor %}<|close|>call<|sep|>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}<|close|>turn<|sep|><|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant<|sep|><|open|>think<|sep|>{% endif %}"
)
PRINTED = templates._calling(
    "<f={{ c.name }}>" + _EACH + "<p={{ k }}>{{ '<![CDATA[' + v + ']]>' if v is string and "
    "('<' in v or '\\n' in v) else v }}</p>{% endfor %}</f>"
)
COMPACT = templates._calling(
    "<tool_call>{{ c.name }}{{ c.arguments | tojson(separators=(',', ':')) }}</tool_call>"
)
ID_FIRST = templates._calling(
    "<tool_call>{{ m.tool_calls[loop.index0].id }}:{{ c.name }}<args>"
    "{{ c.arguments | tojson }}</tool_call>"
)


def parts():
    return chat(
        PARTS, with_tags(tiny_tokenizer(), ["<|open|>", "<|close|>", "<|sep|>"], special=True)
    )


def assistant(template, *calls, **fields):
    """The template's own text for a turn, from the end of the question."""
    made = [{"id": "abcdefghi", "function": {"name": n, "arguments": a}} for n, a in calls]
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": made, **fields},
    ]
    return written_by(template, messages).split(END)[1]


def test_framing_around_an_answer_is_no_part_of_it():
    turn = assistant(PARTS, content="Fine.", reasoning_content="Hm.")

    thinking = parts().say(ask("Go."), turn.partition("think<|sep|>")[2], thinking=True)[0]
    plain = parts().say(ask("Go."), turn.partition("<|close|>think<|sep|>")[2])[0]

    assert (thinking, plain) == ([("thinking", "Hm."), ("text", "Fine.")], [("text", "Fine.")])


def test_values_that_name_their_types_and_numbered_calls_go_both_ways():
    calls = [("clock", {}), ("act", VALUES), ("clock", {})]
    turn = assistant(PARTS, *calls, content="So.", reasoning_content="Hm.")
    blocks = [thought("Hm."), text("So."), *(call(name, **values) for name, values in calls)]

    said = parts().say(BODY, turn.partition("think<|sep|>")[2], 900, thinking=True)[0]

    assert said == [("thinking", "Hm."), ("text", "So."), *calls]
    assert turn in parts().text(ask("Go.", blocks, [result("Done.")], tools=BODY["tools"]))


def test_python_lists_and_cdata_are_read_as_the_values_that_they_spell():
    turn = assistant(PRINTED, ("act", VALUES)).partition("assistant\n")[2]
    history = ask("Go.", [call("act", **VALUES)], [result("Done.")], tools=BODY["tools"])

    assert chat(PRINTED).say(BODY, turn)[0] == [("act", VALUES)]
    assert turn in chat(PRINTED).text(history)


def test_a_syntax_that_would_be_misread_gives_way_to_the_generic_one():
    assert "You can call the tools listed below" in chat(COMPACT).text(BODY)


def test_a_call_may_begin_with_an_id_of_the_models_own():
    written = "<tool_call>x7Kq00001:clock<args>{}</tool_call>"
    assert chat(ID_FIRST).say(BODY, written)[0] == [("clock", {})]


@pytest.mark.parametrize("max_tokens", [1, 30])
def test_a_forced_call_that_is_cut_short_ends_after_one_call(max_tokens):
    call_text = (
        '<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}</tool_call>'
    )
    model = chat(templates._calling(call_text, around="{}\n\n"))

    blocks = model.answer(
        ask("Go.", tools=[CLOCK]),
        noise(model, 0),
        max_tokens,
        tool_choice="any",
    )[0]

    assert blocks == [("clock", {})]
