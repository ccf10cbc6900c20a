"""The official SDKs, through the proxy and the transports, over loopback."""

import asyncio

import anthropic
import httpx2
import openai
import pytest

from support.gateway_harness import chat, ledger, prose
from warmfront.gateway import AsyncTransport, Transport
from warmfront.testing import assert_hit, assert_nothing_lost

GPT = "gpt-5.6"


def messages(url, http, turn, stream):
    sdk = anthropic.AsyncAnthropic if isinstance(http, httpx2.AsyncClient) else anthropic.Anthropic
    client = sdk(base_url=url, api_key="test-key", http_client=http, max_retries=0)
    return client.messages.create(**chat(turn), stream=stream)


def _openai(url, http):
    sdk = openai.AsyncOpenAI if isinstance(http, httpx2.AsyncClient) else openai.OpenAI
    return sdk(base_url=f"{url}/v1", api_key="test-key", http_client=http, max_retries=0)


def _question(turn):
    return [
        {"role": "developer", "content": prose("rule")},
        {"role": "user", "content": f"{turn}?"},
    ]


def completions(url, http, turn, stream):
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    create = _openai(url, http).chat.completions.create
    return create(model=GPT, messages=_question(turn), stream=stream, **usage)


def responses(url, http, turn, stream):
    return _openai(url, http).responses.create(model=GPT, input=_question(turn), stream=stream)


apis = pytest.mark.parametrize("api", [messages, completions, responses])
streams = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def converse(api, url, http, stream):
    said = []
    for turn in (1, 2, 3):
        answer = api(url, http, turn, stream)
        said.append(repr(list(answer) if stream else answer))
    return said


def check(said, provider, rows):
    assert ["OK" in answer for answer in said] == [True] * 3
    assert provider.calls[2].usage.read_tokens > 0.9 * provider.calls[2].usage.prompt_tokens
    assert [row.billed for row in rows] == [call.usage for call in provider.calls]


@apis
@streams
def test_through_the_proxy(proxy, provider, api, stream):
    said = converse(api, proxy.url, proxy.client, stream)

    check(said, provider, proxy.recorded(3))


@apis
@streams
def test_through_the_transport(upstream, provider, tmp_path, api, stream):
    with httpx2.Client(transport=Transport(state_dir=tmp_path)) as http:
        said = converse(api, upstream.url, http, stream)

    check(said, provider, ledger(tmp_path))


@apis
@streams
def test_through_the_async_transport(upstream, provider, tmp_path, api, stream):
    async def main():
        said = []
        async with httpx2.AsyncClient(transport=AsyncTransport(state_dir=tmp_path)) as http:
            for turn in (1, 2, 3):
                answer = await api(upstream.url, http, turn, stream)
                said.append(repr([event async for event in answer] if stream else answer))
        return said

    check(asyncio.run(main()), provider, ledger(tmp_path))


def test_the_sdk_raises_its_own_error_for_an_overloaded_upstream(gateway, upstream):
    upstream.script = lambda visit: visit.answer(529, '{"error": {"type": "overloaded_error"}}')

    with pytest.raises(anthropic.APIStatusError) as raised:
        messages(gateway.url, gateway.client, 1, False)

    assert raised.value.status_code == 529


def test_the_tool_runner_does_without_threads_and_is_marked(proxy, provider):
    client = anthropic.Anthropic(base_url=proxy.url, api_key="test-key", http_client=proxy.client)
    for turn in (1, 2):
        client.beta.messages.tool_runner(**chat(turn), tools=[]).until_done()

    assert "thread" in provider.calls[0].body
    assert_hit(provider, at_least=0.9)
    assert_nothing_lost(provider)


def test_a_transport_can_wrap_another(provider, tmp_path):
    with httpx2.Client(transport=Transport(provider.transport, state_dir=tmp_path)) as http:
        said = converse(messages, "http://127.0.0.1", http, False)

    check(said, provider, ledger(tmp_path))
