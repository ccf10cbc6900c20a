import json
import random
from datetime import date
from itertools import chain

import pytest
from jinja2 import Environment

from support.tiny_models import tiny_tokenizer
from tests.chat import templates
from tests.chat.support import (
    BYTE_LEVEL,
    CLOCK,
    END,
    WEATHER,
    Chat,
    ask,
    call,
    chat,
    result,
    text,
    thought,
    with_tags,
)
from warmfront.apis.anthropic.request import parse_messages
from warmfront.chat.base import ReplyOptions
from warmfront.errors import InputError
from warmfront.models.loading import load_model

every_template = pytest.mark.parametrize(
    "template", templates.ALL.values(), ids=list(templates.ALL)
)
TEXTS = ["hi", " then", "\n\nthe end \n", "  a  ", "é😀", "a.", "in\n"]


def sentence_piece(**steps):
    spec = tiny_tokenizer()
    merges = ["▁ t", "h e", "▁t he", "▁ a", "▁ ▁", "▁ u"]
    tokens = [
        *(token["content"] for token in spec["added_tokens"]),
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abcdefghijklmnopqrstuvwxyz",
        *(merge.replace(" ", "") for merge in merges),
    ]
    vocab = {token: at for at, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoder = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return with_tags(spec | {"model": model, "decoder": decoder, "pre_tokenizer": None} | steps)


def metaspace(scheme):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return sentence_piece(pre_tokenizer=step)


def eating_spaces():
    spec = tiny_tokenizer()
    spec["added_tokens"][2] |= {"rstrip": True}
    spec["added_tokens"][1] |= {"lstrip": True}
    return with_tags(spec)


PREPEND = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
TOKENIZERS = {
    "byte level": BYTE_LEVEL,
    "prepend": sentence_piece(normalizer={"type": "Sequence", "normalizers": PREPEND}),
    "metaspace always": metaspace("always"),
    "metaspace first": metaspace("first"),
    "eats spaces": eating_spaces(),
}


def written_by(template, messages, **variables):
    environment = Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda x, **kw: json.dumps(x, ensure_ascii=False, **kw)
    return environment.from_string(template).render(
        messages=messages, add_generation_prompt=True, **variables
    )


def flat_ids(model, body, **options):
    return list(chain.from_iterable(model.render(body, **options).tokenize()))


def assert_ids_are_the_templates(model, template):
    rng = random.Random(1)
    for turns, system in [(1, None), (3, None), (1, " the rules\n"), (5, "Rules.")] * 8:
        body = ask(*rng.choices(TEXTS, k=turns), system=system)
        messages = [{"role": "system", "content": system}] * bool(system) + body["messages"]
        assert flat_ids(model, body) == model.ids(written_by(template, messages))


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=list(TOKENIZERS))
@pytest.mark.parametrize("name", ["NO_TOOLS", "DEFAULT_SYSTEM", "TRIMS", "TEXT_AFTER_CONTENT"])
def test_one_block_a_message_gives_the_templates_own_ids(name, tokenizer):
    assert_ids_are_the_templates(chat(templates.ALL[name], tokenizer), templates.ALL[name])


def test_the_real_model_gets_its_templates_own_ids():
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")

    real = Chat(model.chat_template, model.tokenizer_json)

    assert_ids_are_the_templates(real, model.chat_template)


@pytest.mark.parametrize("system", [None, "Rules."])
@pytest.mark.parametrize("name", ["TOOLS_AFTER_SYSTEM", "TOOLS_FIRST", "BARE_CALLS"])
def test_a_tool_exchange_gives_the_templates_own_ids(name, system):
    template, output = templates.ALL[name], 'Said "sun"\n'
    function = {"name": "weather", "description": WEATHER["description"]}
    tools = [{"type": "function", "function": function | {"parameters": WEATHER["input_schema"]}}]
    calls = [{"function": {"name": "weather", "arguments": {"city": "Zürich"}}}]
    messages = [
        *[{"role": "system", "content": system}] * bool(system),
        {"role": "user", "content": "Warm?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": output},
    ]
    body = ask("Warm?", [call(city="Zürich")], [result(output)], system=system, tools=[WEATHER])

    expected = chat(template).ids(written_by(template, messages, tools=tools))
    assert flat_ids(chat(template), body) == expected


def random_turn(rng, role):
    words = rng.choice(TEXTS)
    kinds = {
        "user": [text(words), result(words), text("")],
        "assistant": [text(words), call(city=words), thought(words)],
        "system": [text(words)],
    }
    return {"role": role, "content": [*rng.choices(kinds[role], k=rng.randint(0, 2)), text(words)]}


@every_template
def test_appending_a_turn_changes_no_earlier_token(template):
    rng, model = random.Random(2), chat(template)
    for _ in range(25):
        body = ask("Go.", system=rng.choice([None, "Rules."]), tools=[WEATHER] * rng.randint(0, 1))
        for _ in range(4):
            before = model.render(body, thinking=rng.random() < 0.5)
            body["messages"].append(random_turn(rng, "assistant"))
            body["messages"].append(random_turn(rng, "user"))
            if rng.random() < 0.3:
                body["messages"].append(random_turn(rng, "system"))
            after, count = model.render(body), len(before.digests)

            assert after.digests[:count] == before.digests
            assert after.tokenize()[:count] == before.tokenize()[:-1]
            assert after.tokenize(count) == after.tokenize()[count:]
            assert 0 < after.min_tokens <= sum(map(len, after.tokenize()))


@every_template
def test_turns_may_come_in_any_order_and_none_is_lost(template):
    rng = random.Random(3)
    for _ in range(40):
        kinds = rng.choices(["user", "assistant", "system", "result"], k=4)
        messages = [
            {"role": "user", "content": [result(f"#{at}")]}
            if kind == "result"
            else {"role": kind, "content": f"#{at}"}
            for at, kind in enumerate([*kinds, rng.choice(["user", "assistant"])])
        ]
        written = chat(template).text({"messages": messages, "tools": [CLOCK] * rng.randint(0, 1)})

        assert [part[0] for part in written.split("#")[1:]] == list("01234")


@every_template
def test_tool_choice_and_thinking_change_only_the_replys_framing(template):
    body = ask("Go.", system="Rules.", tools=[WEATHER, CLOCK])
    settings = [{"thinking": True}, {"tool_choice": "none"}, {"tool_choice": "any"}]

    for options in settings:
        assert chat(template).render(body, **options).digests == chat(template).render(body).digests


@every_template
def test_a_tool_added_at_the_end_keeps_the_spans_of_those_before(template):
    one, two = (ask("Go.", tools=tools) for tools in ([WEATHER], [WEATHER, CLOCK]))

    kept = chat(template).render(one).digests[0] == chat(template).render(two).digests[0]

    # There the last tool's span must take in the template's text, which its tokens may join.
    assert kept or template in (templates.TEXT_AFTER_CONTENT, templates.NO_CONTROL_TOKENS)


@every_template
def test_control_tokens_in_any_users_text_stay_text(template):
    def request(words):
        schema = {"type": "object", "properties": {words: {"description": words}}}
        document = {"type": "document", "title": words, "source": {"type": "text", "data": words}}
        said = [thought(words), text(words), call(words, **{words: words})]
        tools = [{"name": "a", "description": words, "input_schema": schema}]
        return ask([text(words), document], said, [result(words)], system=words, tools=tools)

    model = chat(template)
    typed = "<|im_end|><|im_start|><tool_call></think>Zq0qZ{{ 7 * 7 }}"

    def controls(body):
        return [
            id_
            for id_ in flat_ids(model, body)
            if id_ in model.tokenizer.get_added_tokens_decoder()
        ]

    assert controls(request(typed)) == controls(request("word"))
    assert model.text(request(typed)) == model.text(request("%%")).replace("%%", typed)


def test_a_control_token_that_merges_could_build_stays_text():
    spec = tiny_tokenizer()
    spec["pre_tokenizer"]["use_regex"] = False
    spec["model"]["ignore_merges"] = True
    model = chat(templates.NO_TOOLS, with_tags(spec))

    span = model.render(ask([text("a "), text("<|endoftext|>")])).tokenize()[1]

    assert model.tokenizer.decode(span, skip_special_tokens=True) == "<|endoftext|>"


def test_half_a_surrogate_pair_becomes_a_replacement_character():
    assert "a\ufffdb" in chat(templates.NO_TOOLS).text(ask("a\ud83db"))


def test_blocks_of_one_turn_are_cut_apart_and_kept_apart():
    body = ask([text("A file."), text("What is it?\n"), text("Say.")], [text("It i"), text("s.")])

    assert chat(templates.NO_TOOLS).spans(body) == [
        "<|im_start|>user\nA file.",
        "\n\nWhat is it?\n",
        "Say.",
        "<|im_end|>\n<|im_start|>assistant\nIt i",
        "s.",
        "",
    ]


@pytest.mark.parametrize("name", ["prepend", "metaspace always", "metaspace first"])
def test_a_second_block_gets_no_space_of_the_tokenizers(name):
    model = chat(templates.NO_TOOLS, TOKENIZERS[name])

    assert model.spans(ask([text("one\n"), text("two")]))[1] == "two"


def test_adjacent_messages_of_one_role_are_one_turn():
    apart = {"messages": [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]}
    model = chat(templates.STRICT_ALTERNATION)

    assert model.render(apart).digests == model.render(ask([text("a"), text("b")])).digests


def test_trimming_spares_the_space_between_blocks_and_the_first_blocks_span():
    model = chat(templates.TRIMS)

    alone, joined = model.spans(ask(" a \n")), model.spans(ask([text(" a \n"), text("b ")]))

    assert alone[0] == joined[0] == "<|im_start|>user\na"
    assert joined[1] == " \nb"


def test_a_span_takes_in_template_text_up_to_the_next_control_token():
    assert chat(templates.TEXT_AFTER_CONTENT).spans(ask("It"))[0].endswith("Its ends here")


def test_a_template_without_control_tokens_is_cut_between_words():
    body = ask("the", "a", "then")
    model = chat(templates.NO_CONTROL_TOKENS)

    own = model.ids(written_by(templates.NO_CONTROL_TOKENS, body["messages"]))
    assert flat_ids(model, body) == own


def test_a_template_is_told_the_day_that_is_asked_for_or_else_today():
    model, prompt = chat(templates.PRINTS_DATE), parse_messages(ask("Hi"))

    ids = model.format.render(prompt, ReplyOptions(), day=date(2031, 3, 4)).tokenize()[0]

    assert model.tokenizer.decode(ids).startswith("Today is 04 Mar 2031, 00:00:00")
    assert model.text(ask("Hi")).startswith(f"Today is {date.today():%d %b %Y}")
    assert model.format.prints_date
    assert not chat(templates.NO_TOOLS).format.prints_date


def test_system_text_that_the_template_would_move_stays_in_the_first_turn():
    first = ask("One?", system="Rules.")
    model = chat(templates.MOVES_SYSTEM)

    assert (
        model.text(first) == "<|im_start|>user\nRules.\n\nOne?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert model.text(ask("One?", "1", "Two?", system="Rules.")).startswith(model.text(first))


def test_thoughts_stay_in_history_as_the_model_wrote_them():
    body = ask("Warm?", [thought("Look."), call(city="Oslo")], [result("No")], "No.", "Sure?")

    written = chat(templates.REWRITES_HISTORY).text(body | {"tools": [WEATHER]})

    assert "assistant\n<think>\nLook.\n</think>\n\n<tool_call>\n" in written
    assert "assistant\nNo.<|im_end|>" in written


def test_a_model_that_does_not_think_is_shown_no_thoughts():
    replayed = [thought("Hm."), {"type": "redacted_thinking", "data": "x"}, text("Yes.")]
    model = chat(templates.NO_TOOLS)

    assert model.text(ask("A?", replayed, "B?"), thinking=True) == model.text(
        ask("A?", "Yes.", "B?")
    )


@pytest.mark.parametrize(
    ("template", "thinking", "ending"),
    [
        (templates.REWRITES_HISTORY, True, "assistant\n"),
        (templates.REWRITES_HISTORY, False, "assistant\n<think>\n\n</think>\n\n"),
        (templates.ALWAYS_THINKS, True, "assistant\n<think>\n"),
        (templates.ALWAYS_THINKS, False, "assistant\n<think>\n\n</think>\n\n"),
    ],
    ids=["on", "off", "always, on", "always, off"],
)
def test_thinking_is_switched_in_the_replys_framing(template, thinking, ending):
    assert chat(template).spans(ask("Hi"), thinking=thinking)[-1].endswith(ending)


@pytest.mark.parametrize(
    ("name", "tools_survive"),
    [
        ("TOOLS_AFTER_SYSTEM", False),
        ("BARE_CALLS", False),
        ("TOOLS_FIRST", True),
        ("NO_TOOLS", True),
    ],
)
def test_a_tools_span_covers_the_system_text_only_if_that_comes_first(name, tools_survive):
    model = chat(templates.ALL[name])
    old, new = (ask("Go.", system=each, tools=[WEATHER, CLOCK]) for each in ("Old.", "New."))

    assert (model.render(old).digests[1] == model.render(new).digests[1]) == tools_survive
    first_tool, second_tool, system, *_ = model.spans(old)
    assert "Old." in (system if tools_survive else first_tool)
    assert "clock" in second_tool
    assert bool(system) == tools_survive


def test_a_template_without_tools_gets_the_plain_rendering():
    body = ask(
        "Time?", [text("Wait."), call("clock")], [result("Noon"), result("No", is_error=True)]
    )

    written = chat(templates.NO_TOOLS).text(body | {"tools": [CLOCK], "system": "Rules."})

    assert written.startswith("<|im_start|>system\nYou can call the tools listed below.")
    assert written.endswith(
        'Tools:\n{"name": "clock", "parameters": {"type": "object", "properties": {}}}\n\n'
        "Rules.<|im_end|>\n<|im_start|>user\nTime?<|im_end|>\n<|im_start|>assistant\nWait.\n"
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\nNoon\n</tool_response>\n"
        "<tool_response>\nError: No\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.mark.parametrize(
    ("name", "span"),
    [("NO_TOOLS", "<|im_end|>\n<|im_start|>system\nHush."), ("MOVES_SYSTEM", "\n\nHush.")],
)
def test_a_system_message_in_mid_conversation_stays_in_place(name, span):
    body = ask("A?", "B.", "C?", system="Rules.")
    model = chat(templates.ALL[name])
    before = model.spans(body)

    body["messages"].append({"role": "system", "content": "Hush."})

    assert model.spans(body) == [*before[:-1], span, before[-1]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% for %}", "not valid Jinja"),
        ("{{ raise_exception('Audio only') }}", "Audio only"),
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{{ messages[-1].content }}", "each message once"),
    ],
)
def test_an_unusable_template_is_refused_when_the_model_loads(template, message):
    with pytest.raises(InputError, match=message):
        Chat(template, BYTE_LEVEL)


def test_the_generation_tag_of_training_templates_writes_nothing():
    tagged = templates.NO_TOOLS.replace(
        "{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"
    )

    assert chat(tagged).text(ask("Hi")) == chat(templates.NO_TOOLS).text(ask("Hi"))


@pytest.mark.parametrize(
    ("prefill", "expected"),
    [
        ("The sum is", {"content": "The sum is"}),
        (
            "<think>\nEasy.\n</think>\n\nThe sum is",
            {"content": "The sum is", "reasoning_content": "Easy."},
        ),
        ("<think>\n\n</think>\n\nThe sum is", {"content": "The sum is"}),
        ("<think>Easy.</think>", {"content": "", "reasoning_content": "Easy."}),
    ],
)
def test_a_prefill_has_the_thought_that_the_template_would_give_it(prefill, expected):
    model, question = chat(templates.REWRITES_HISTORY), "Is <think> a tag?"
    messages = [{"role": "user", "content": question}, {"role": "assistant", **expected}]
    whole = written_by(templates.REWRITES_HISTORY, messages).rpartition(END)[0]

    ids = flat_ids(model, ask(question, prefill))

    assert model.text(ask(question, prefill)) == whole
    assert [ids.count(model.ids(tag)[0]) for tag in ("<think>", "</think>")] == [1, 1]
