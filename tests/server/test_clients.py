"""Real clients hold a conversation with the real model. It is too small to choose a tool, so the
calls are forced. Nothing here switches tracing on, and the session drops its variables."""

import json
from itertools import pairwise
from typing import Literal

import anthropic
import pytest
from pydantic import BaseModel

MODEL = "local"
RULES = "You report the weather in a few words. Use the tool to look it up. " * 5
LONG_RULES = RULES * 13  # Past the 1,024 tokens at which OpenAI's rules start to cache.
QUESTION = "What is the weather in Paris?"
MARKER = {"type": "ephemeral"}


class Place(BaseModel):
    city: Literal["Paris", "Oslo"]


@pytest.fixture
def looked_up():
    return []


@pytest.fixture
def weather(looked_up):
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        """Look up the weather in a city."""
        looked_up.append(city)
        return f"It is sunny in {city}."

    return weather


def assert_each_turn_reads_the_last(turns):
    """`turns` are (read, written) pairs."""
    assert len(turns) >= 3
    assert turns[0][0] == 0 < turns[0][1]
    for (read, written), (next_read, _) in pairwise(turns):
        assert next_read == read + written


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_the_anthropic_sdks_tool_loop(served, key, weather, looked_up, stream):
    runner = served.anthropic(key).beta.messages.tool_runner(
        model=MODEL,
        max_tokens=100,
        system=RULES,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(weather)],
        tool_choice={"type": "tool", "name": "weather"},
        cache_control=MARKER,
        max_iterations=3,
        stream=stream,
    )

    replies = [each.get_final_message() if stream else each for each in runner]

    assert [reply.stop_reason for reply in replies] == ["tool_use"] * 3
    assert looked_up[:2] == [reply.content[0].input["city"] for reply in replies[:2]]
    usages = [reply.usage for reply in replies]
    assert_each_turn_reads_the_last(
        [(each.cache_read_input_tokens, each.cache_creation_input_tokens) for each in usages]
    )


def test_the_anthropic_sdk_parses_a_structured_answer(served, key):
    reply = served.anthropic(key).messages.parse(
        model=MODEL,
        max_tokens=50,
        messages=[{"role": "user", "content": QUESTION}],
        output_format=Place,
    )

    assert isinstance(reply.parsed_output, Place)
    assert reply.stop_reason == "end_turn"


def test_the_openai_sdk(served, key, weather):
    function = {"name": "weather", "parameters": Place.model_json_schema()}
    messages = [{"role": "system", "content": LONG_RULES}, {"role": "user", "content": QUESTION}]
    completions = served.openai(key).chat.completions
    request = {
        "model": "gpt-5",
        "messages": messages,
        "tools": [{"type": "function", "function": function}],
        "parallel_tool_calls": False,
    }

    first = completions.create(**request, tool_choice="required")
    [call] = first.choices[0].message.tool_calls
    output = weather(**json.loads(call.function.arguments))
    messages += [
        first.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": output},
    ]
    with completions.stream(
        **request, tool_choice="required", stream_options={"include_usage": True}
    ) as stream:
        second = stream.get_final_completion()

    assert first.choices[0].finish_reason == second.choices[0].finish_reason == "tool_calls"
    Place.model_validate_json(second.choices[0].message.tool_calls[0].function.arguments)
    assert first.usage.prompt_tokens_details.cached_tokens == 0
    reused = second.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens <= reused < second.usage.prompt_tokens


def test_pydantic_ai(served, key):
    from pydantic_ai import Agent, ToolOutput
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    model = AnthropicModel(MODEL, provider=AnthropicProvider(base_url=served.url, api_key=key))
    settings = {"anthropic_cache": True, "max_tokens": 100, "parallel_tool_calls": False}
    agent = Agent(model, instructions=RULES, output_type=ToolOutput(Place), model_settings=settings)

    history = []
    for question in (QUESTION, "And in Oslo?", "Back to Paris."):
        result = agent.run_sync(question, message_history=history)
        history = result.all_messages()
        assert isinstance(result.output, Place)

    usages = [message.usage for message in history if message.kind == "response"]
    assert_each_turn_reads_the_last(
        [(each.cache_read_tokens, each.cache_write_tokens) for each in usages]
    )


def test_langchain(served, key, weather, looked_up):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool

    model = ChatAnthropic(model=MODEL, base_url=served.url, api_key=key, max_tokens=60)
    lookup = tool(weather)
    model = model.bind_tools([lookup], tool_choice="weather", cache_control=MARKER)

    messages, turns = [("system", RULES), ("user", QUESTION)], []
    for _ in range(3):
        reply = model.invoke(messages)
        messages += [reply, *map(lookup.invoke, reply.tool_calls)]
        usage = reply.response_metadata["usage"]
        turns.append((usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]))

    assert len(looked_up) == 3
    assert_each_turn_reads_the_last(turns)


def test_a_coding_agents_request_keeps_its_cache_through_its_extras(served, key):
    def turn(number, messages):
        body = {
            "model": MODEL,
            "max_tokens": 4,
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"},
                {"type": "text", "text": RULES, "cache_control": MARKER},
            ],
            "tools": [{"name": "mcp__maps__find", "input_schema": Place.model_json_schema()}],
            "messages": messages,
            "cache_control": MARKER,
            "thinking": {"type": "adaptive"},
            "metadata": {"user_id": "someone"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        }
        headers = {"anthropic-beta": "interleaved-thinking-2025-05-14"}
        with served.http(key) as http:
            response = http.post("/v1/messages?beta=true", json=body, headers=headers)
        usage = response.raise_for_status().json()["usage"]
        return usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]

    thought = {"type": "thinking", "thinking": "Look outside.", "signature": "from elsewhere"}
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [thought, {"type": "text", "text": "Sunny."}]},
        {"role": "user", "content": "And in Oslo?"},
        {"role": "system", "content": "From now on, answer in Norwegian."},
    ]

    assert_each_turn_reads_the_last([turn(count, messages[:count]) for count in (1, 3, 4)])
