"""Thoughts and parallel calls over the wire. The engine runs, and a script replaces its logits."""

import json
import time

import numpy as np
import pytest

from support.server_harness import server
from support.tiny_models import write_tiny_model
from tests.chat import templates
from tests.chat.support import BYTE_LEVEL, CLOCK, END, WEATHER, chat, result
from tests.server.prompts import FIVE_MINUTES, split, user
from warmfront.engine.sampling import ArrayRows
from warmfront.server.http import answering

CALLS = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
)
REPLY = f"<think>\nI need both.\n</think>\n\nOne moment.\n{CALLS}"
FUNCTIONS = [
    {"type": "function", "function": {"name": tool["name"], "parameters": tool["input_schema"]}}
    for tool in (WEATHER, CLOCK)
]


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("thinker")
    model = write_tiny_model(folder / "model", template=templates.REWRITES_HISTORY)
    (model / "tokenizer.json").write_text(BYTE_LEVEL)
    with server(folder, model, min_tokens=64) as running:
        yield running


@pytest.fixture
def say(thinker, monkeypatch):
    """Make every reply this text, as far as a grammar allows."""
    engine, run = thinker.service.engine, thinker.service.engine.run

    def script(text, pause_s=0.0):
        ids, prompt_tokens = chat(templates.REWRITES_HISTORY).ids(text + END), 0

        def scripted(feeds):
            nonlocal prompt_tokens
            [feed], logits = feeds, run(feeds).array()
            if not feed.want_logits:
                return ArrayRows(logits)
            prompt_tokens = prompt_tokens if feed.decoding else feed.state.length
            positions = feed.state.length - prompt_tokens - np.arange(feed.logit_rows)[::-1]
            time.sleep(pause_s * feed.logit_rows)
            wanted = np.take(ids, positions, mode="clip")[:, None]
            return ArrayRows(np.float32(50) * (np.arange(logits.shape[-1]) == wanted))

        monkeypatch.setattr(engine, "run", scripted)

    return script


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_thought_and_parallel_calls_go_out_and_come_back_as_a_hit(thinker, say, key, stream):
    say(REPLY)
    messages = [user("Weather and time in Oslo?")]
    api = thinker.anthropic(key).messages
    request = {
        "model": "m",
        "max_tokens": 400,
        "tools": [WEATHER, CLOCK],
        "thinking": {"type": "adaptive"},
        "cache_control": FIVE_MINUTES,
    }
    if stream:
        with api.stream(**request, messages=messages) as events:
            first = events.get_final_message()
    else:
        first = api.create(**request, messages=messages)

    thought, text, *calls = first.content
    assert (thought.thinking, text.text) == ("I need both.", "One moment.")
    assert thought.signature
    assert [(call.name, call.input) for call in calls] == [
        ("weather", {"city": "Oslo"}),
        ("clock", {}),
    ]
    assert first.stop_reason == "tool_use"

    results = [result("done", tool_use_id=call.id) for call in calls]
    messages += [{"role": "assistant", "content": first.content}, user(*results)]
    assert split(api.create(**request, messages=messages))[0] == split(first)[1] > 0


def test_a_streamed_chat_completion_numbers_its_calls(thinker, say):
    say(REPLY)
    with thinker.openai().chat.completions.stream(
        model="m", messages=[user("Oslo?")], tools=FUNCTIONS, reasoning_effort="low"
    ) as events:
        [choice] = events.get_final_completion().choices

    calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
    assert calls == [("weather", '{"city": "Oslo"}'), ("clock", "{}")]
    assert (choice.message.content, choice.finish_reason) == ("One moment.", "tool_calls")
    assert choice.message.reasoning_content == "I need both."


def test_a_strict_function_is_held_to_its_schema(thinker, say):
    say('<tool_call>\n{"name": "pick", "arguments": {"n": 7}}\n</tool_call>')
    schema = {"type": "object", "properties": {"n": {"const": 3}}, "required": ["n"]}
    function = {"name": "pick", "parameters": schema, "strict": True}
    completion = thinker.openai().chat.completions.create(
        model="m", messages=[user("Pick.")], tools=[{"type": "function", "function": function}]
    )

    [call] = completion.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"n": 3}


def test_a_chat_completion_of_system_text_alone_is_answered(thinker, say):
    say("Hello.")
    completion = thinker.openai().chat.completions.create(
        model="m", messages=[{"role": "system", "content": "Greet."}]
    )

    assert completion.choices[0].message.content == "Hello."


@pytest.mark.parametrize(
    ("route", "tools", "ping"),
    [("messages", [WEATHER, CLOCK], "event: ping"), ("chat/completions", FUNCTIONS, ": ping")],
)
def test_a_stream_is_pinged_while_a_call_is_held(thinker, say, monkeypatch, route, tools, ping):
    monkeypatch.setattr(answering, "PING_S", 0.01)
    say(CALLS, pause_s=0.002)
    request = {"model": "m", "max_tokens": 400, "messages": [user("Oslo?")], "tools": tools}
    with thinker.http() as http:
        lines = http.post(f"/v1/{route}", json=request | {"stream": True}).text.splitlines()

    assert ping in lines
    assert "Oslo" in "".join(lines[lines.index(ping) :])
