import re

import pytest

from tests.chat.support import CLOCK, WEATHER, ask, call, chat, result, text
from tests.chat.templates import NO_TOOLS
from warmfront.chat.base import UnsupportedError
from warmfront.prompt.model import PromptError

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf"}}
SEARCH = {"type": "search_result", "title": "Tides", "source": "atlas", "content": [text("High.")]}


FOUND = result([{"type": "tool_reference", "tool_name": "weather"}])


def test_a_deferred_tool_is_shown_and_callable_once_a_result_refers_to_it():
    model, tools = chat(NO_TOOLS), [CLOCK, WEATHER | {"defer_loading": True}]
    before, after = ask("A", tools=tools), ask("A", [call("clock")], [FOUND], tools=tools)
    said = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>'

    assert WEATHER["description"] not in model.text(before)
    assert WEATHER["description"] in model.spans(after)[-2]
    assert model.say(before, said)[0] == [("text", said)]
    assert model.say(after, said)[0] == [("weather", {})]


def document(source, **fields):
    return {"type": "document", "source": source, **fields}


@pytest.mark.parametrize(
    ("block", "written"),
    [
        (
            document({"type": "text", "data": "Low."}, title="Tides", citations={"enabled": True}),
            "<document>\nTitle: Tides\nLow.\n</document>",
        ),
        (document({"type": "content", "content": [text("A"), text("B")]}), "<document>\nA\nB\n</"),
        (document({"type": "content", "content": "A"}), "<document>\nA\n</document>"),
        (SEARCH, "<search_result>\nTitle: Tides\nSource: atlas\nHigh.\n</search_result>"),
        (result([text("A"), SEARCH]), "<tool_response>\nA\n<search_result>"),
        (result(None), "<tool_response>\n\n</tool_response>"),
        (text("A") | {"citations": None, "added_next_year": 1}, "user\nA<|im_end|>"),
    ],
)
def test_whatever_is_text_is_accepted(block, written):
    assert written in chat(NO_TOOLS).text(ask([block]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ask([text("See"), IMAGE]), "messages.0.content.1: images are not supported"),
        (ask([PDF]), "messages.0.content.0: PDF"),
        (ask("A", [{"type": "server_tool_use"}]), "messages.1.content.0: `server_tool_use`"),
        (
            ask("A", tools=[{"type": "web_search_1", "name": "s"}]),
            "tools.0: the built-in tool 'web_s",
        ),
    ],
)
def test_what_a_text_model_cannot_do_is_refused_by_name(body, message):
    with pytest.raises(UnsupportedError, match="^" + re.escape(message)):
        chat(NO_TOOLS).render(body)


@pytest.mark.parametrize(("media", "name"), [(IMAGE, "images"), (PDF, "PDF and file documents")])
def test_media_in_a_result_or_an_earlier_message_become_a_notice(media, name):
    retried = {"messages": [*ask([media])["messages"], *ask("Never mind.")["messages"]]}

    for body in (
        ask([result([media])]),
        ask([result("A"), media]),
        ask([media], "A", "B"),
        retried,
    ):
        assert f"[Left out: this model cannot read {name}.]" in chat(NO_TOOLS).text(body)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (ask(system="Rules."), "messages: at least one message"),
        (ask([text("")]), "messages: at least one message"),
        (ask("A", tools=[{"name": "a"}]), "tools.0.custom.input_schema: Field required"),
        (ask("A", tools=[CLOCK | {"name": "a b"}]), "tools.0.custom.name: String should match"),
        (ask("A", tools=[CLOCK | {"name": "a\n"}]), "tools.0.custom.name: String should match"),
        (ask("A", tools=[CLOCK | {"description": 1}]), "tools.0.custom.description: Input should"),
        (ask("A", tools=[WEATHER, WEATHER]), "tools: Tool names must be unique."),
        (
            ask("A", tools=[CLOCK | {"input_schema": {"type": "array"}}]),
            "tools.0.custom.input_schema.type: Input should be 'object'",
        ),
        (
            ask("A", [call() | {"input": "{}"}]),
            "messages.1.content.0.tool_use.input: Input should be a valid dictionary",
        ),
        (ask([FOUND]), "messages.0.content.0.content.0: Tool reference 'weather' not found"),
        (ask([call()]), "messages.0.content.0: `tool_use` blocks can only be in `assistant`"),
        (ask("A", system=[result("B")]), "system.0: `tool_result` blocks can only be in `user`"),
        (ask([{"type": "tool_result"}]), "messages.0.content.0.tool_result.tool_use_id: Field req"),
        (ask([result([{"type": "text"}])]), "messages.0.content.0.content.0.text: Field required"),
        (
            ask("A", [{"type": "thinking"}]),
            "messages.1.content.0.thinking.thinking: Field required",
        ),
        (
            ask([SEARCH | {"content": [SEARCH]}]),
            "messages.0.content.0.content.0.type: Input should",
        ),
        (
            ask([document({"type": "text"})]),
            "messages.0.content.0.document.source.text.data: Field",
        ),
    ],
)
def test_a_wrong_shape_is_refused_with_its_path(body, message):
    with pytest.raises(PromptError, match="^" + re.escape(message)):
        chat(NO_TOOLS).render(body)
