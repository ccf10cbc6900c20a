import asyncio
import json

import anthropic
import httpx2
import openai
import pytest

from tests.policy.traffic import conversation
from warmfront.apis.reader import read_response
from warmfront.testing import Clock, FakeProvider, assert_hit, assert_miss, assert_nothing_lost

URL = "http://127.0.0.1:9"
MANUAL = "Parcels leave the depot at noon. " * 300
MARK = {"type": "ephemeral"}
HOUR = {"type": "ephemeral", "ttl": "1h"}


def text(words, control=None):
    return {"type": "text", "text": words, **({"cache_control": control} if control else {})}


def request(question="When?", system=MANUAL, control=MARK):
    return {
        "model": "claude-sonnet-4-6",
        "max_tokens": 10,
        "system": [text(system, control)],
        "messages": [{"role": "user", "content": question}],
    }


def claude(provider, key="test"):
    return anthropic.Anthropic(api_key=key, base_url=URL, http_client=provider.client())


def test_the_anthropic_sdk_writes_then_reads_streamed_or_not():
    provider = FakeProvider(reply="At noon.")
    first = claude(provider).messages.create(**request())
    with claude(provider).messages.stream(**request("Where?")) as stream:
        second = stream.get_final_message()

    assert first.content[0].text == second.content[0].text == "At noon."
    assert first.usage.cache_read_input_tokens == second.usage.cache_creation_input_tokens == 0
    assert second.usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 2000
    assert_hit(provider, at_least=0.99)
    assert_nothing_lost(provider)


def test_async_sdks_use_the_same_transport():
    provider = FakeProvider()
    options = {"api_key": "test", "base_url": URL, "http_client": provider.async_client()}

    async def talk():
        await anthropic.AsyncAnthropic(**options).messages.create(**request())
        async with anthropic.AsyncAnthropic(**options).messages.stream(**request()) as stream:
            message = await stream.get_final_message()
        response = await openai.AsyncOpenAI(**options).responses.create(model="gpt-5.6", input="Hi")
        return message.usage.cache_read_input_tokens, response.output_text

    assert asyncio.run(talk()) == (provider.calls[0].usage.written_tokens, "OK")


@pytest.mark.parametrize(("model", "writes"), [("gpt-5.6", True), ("gpt-4o", False)])
def test_the_openai_sdk_over_loopback(model, writes):
    provider = FakeProvider()
    turns = [{"role": "user", "content": MANUAL}]
    with provider.serve() as url, httpx2.Client(trust_env=False) as http:
        client = openai.OpenAI(api_key="test", base_url=f"{url}/v1", http_client=http)
        first = client.chat.completions.create(model=model, messages=turns)
        turns += [{"role": "assistant", "content": "OK"}, {"role": "user", "content": "More"}]
        *_, last = client.chat.completions.create(
            model=model, messages=turns, stream=True, stream_options={"include_usage": True}
        )
        with client.responses.stream(model=model, input=turns) as stream:
            response = stream.get_final_response()

    assert bool(first.usage.prompt_tokens_details.cache_write_tokens) is writes
    read_tokens = last.usage.prompt_tokens_details.cached_tokens
    assert read_tokens > 2000
    assert writes or read_tokens % 128 == 0
    assert response.output_text == "OK"


@pytest.mark.parametrize("route", ["converse", "converse-stream"])
def test_converse(route):
    provider = FakeProvider()
    body = {
        "system": [{"text": MANUAL}, {"cachePoint": {"type": "default"}}],
        "messages": [{"role": "user", "content": [{"text": "When?"}]}],
    }
    url = f"{URL}/model/us.anthropic.claude-sonnet-4-6%3A0/{route}"
    first, second = (read_response(provider.client().post(url, json=body).content) for _ in "ab")

    assert second.usage.read_tokens == first.usage.written_tokens > 2000


@pytest.mark.parametrize(("control", "ttl_s"), [(MARK, 300), (HOUR, 3600)])
def test_a_read_renews_an_entry_and_idleness_ends_it(control, ttl_s):
    clock = Clock()
    provider = FakeProvider(clock=clock)
    for pause_s, check in ((0, assert_miss), *[(ttl_s - 1, assert_hit)] * 2, (ttl_s, assert_miss)):
        clock.advance(pause_s)
        claude(provider).messages.create(**request(control=control))
        check(provider)


def test_keys_share_nothing_and_counting_leaves_no_entry():
    provider = FakeProvider()
    asked = {name: value for name, value in request().items() if name != "max_tokens"}
    counted = claude(provider).messages.count_tokens(**asked)
    for key in ("test", "other"):
        claude(provider, key).messages.create(**request())
        assert_miss(provider)

    assert counted.input_tokens == provider.calls[-1].usage.prompt_tokens


def test_an_entry_is_unreadable_until_its_writer_answers():
    clock = Clock()
    provider = FakeProvider(clock=clock, answer_delay_s=2)
    for check in (assert_miss, assert_miss, assert_hit):
        claude(provider).messages.create(**request())
        check(provider)
        clock.advance(1)


def test_a_failed_assertion_names_the_cause_and_the_place():
    provider = FakeProvider()
    with pytest.raises(AssertionError, match="No request"):
        assert_nothing_lost(provider)
    for time in ("09:00:01", "09:00:07"):
        claude(provider).messages.create(**request(system=f"It is 2026-12-01T{time}. {MANUAL}"))

    with pytest.raises(AssertionError, match=r"read 0 of .* system_changed at system\.0"):
        assert_hit(provider)
    with pytest.raises(AssertionError, match="Call 2: system_changed"):
        assert_nothing_lost(provider)
    assert_nothing_lost(provider, after=2)


def user(*blocks, **top):
    body = {"messages": [{"role": "user", "content": list(blocks)}], **top}
    return {"model": "claude-sonnet-4-6", "max_tokens": 10, **body}


def result(*children, **fields):
    return {"type": "tool_result", "tool_use_id": "t", "content": list(children), **fields}


ORDER = (
    ".ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block. "
    "Note that blocks are processed in the following order: `tools`, `system`, `messages`."
)
NESTED = (
    "messages.0.content.0.content.0.cache_control: cache_control may not be specified within "
    "`tool_result.content`. Instead, place it directly on `tool_result`"
)
TOO_MANY = "A maximum of 4 blocks with cache_control may be provided. Found 5."
FIRST = "messages.0.content.0"
SEEN_FROM_THE_API = [
    (user(*[text("a", MARK)] * 5), TOO_MANY),
    (user(*[text("a", MARK)] * 4, cache_control=MARK), TOO_MANY),
    (user(*[text("a", MARK)] * 4, text("b", HOUR)), TOO_MANY),
    (user(text("a", MARK), text("b", HOUR)), f"messages.0.content.1.cache_control{ORDER}"),
    (user(text("a", MARK), text("b"), cache_control=HOUR), f"cache_control{ORDER}"),
    (
        user(text("a", MARK), cache_control=HOUR),
        "Top-level cache_control has ttl='1h' but the target block already has cache_control "
        "with ttl='5m'. When both are specified on the same block, they must have matching TTLs.",
    ),
    (user(text("", MARK)), f"{FIRST}.text: cache_control cannot be set for empty text blocks"),
    (user(result(text("a", MARK), text("b"))), NESTED),
    (user(result(text("a", MARK), cache_control=MARK)), NESTED),
    *(
        (
            user(text("a", {**MARK, "ttl": ttl})),
            f"{FIRST}.cache_control.ephemeral.ttl: Input should be '5m' or '1h'",
        )
        for ttl in ("10m", None)
    ),
    (user(text("a", {"ttl": "5m"})), f"{FIRST}.cache_control.type: Field required"),
    (
        user(text("a", {**MARK, "scope": "x"})),
        f"{FIRST}.cache_control.ephemeral.scope: Extra inputs are not permitted",
    ),
]


@pytest.mark.parametrize("route", ["messages", "messages/count_tokens"])
@pytest.mark.parametrize(("body", "message"), SEEN_FROM_THE_API)
def test_errors_are_word_for_word_those_seen_from_the_api(body, message, route):
    response = FakeProvider().client().post(f"{URL}/v1/{route}", json=body)

    assert response.status_code == 400
    assert response.json()["error"] == {"type": "invalid_request_error", "message": message}


@pytest.mark.parametrize(
    "body",
    [
        user({**text("a"), "cache_control": None}),
        user(text("a", MARK), cache_control=MARK),
        user(result(text("a"), text("b", MARK))),
        user(text("a", HOUR), text("b", MARK)),
        user(text("a", MARK), max_tokens=0, thinking={"type": "adaptive"}),
    ],
)
def test_what_the_api_accepts(body):
    assert FakeProvider().client().post(f"{URL}/v1/messages", json=body).status_code == 200


@pytest.mark.parametrize(
    "setting",
    [
        {"stream": True},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        {"tool_choice": {"type": "any"}},
        {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
    ],
)
def test_prewarming_is_refused_with(setting):
    with pytest.raises(anthropic.BadRequestError, match="max_tokens: 0"):
        claude(FakeProvider()).messages.create(**{**request(), "max_tokens": 0, **setting})


def test_bad_bodies_and_unknown_routes():
    http = FakeProvider().client()

    assert http.post(f"{URL}/v1/messages", content=b"[").status_code == 400
    assert http.post(f"{URL}/v1/messages", json={"messages": []}).status_code == 400
    assert http.get(f"{URL}/v1/models").status_code == 404


def test_keys_that_start_alike_share_no_entries():
    provider, body = FakeProvider(), conversation("a", 0, cache_control={"type": "ephemeral"})
    for key in ("team/a", "team/b", "team/a"):
        provider.answer("POST", "/v1/messages", {"x-api-key": key}, json.dumps(body).encode())

    assert [call.usage.read_tokens > 0 for call in provider.calls] == [False, False, True]
