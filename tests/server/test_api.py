"""The shapes of replies and errors."""

import http.client
import json

import anthropic
import openai
import pytest

from support.server_harness import TEST_MODEL
from tests.server.prompts import FIVE_MINUTES, ONE_HOUR, body, greedy, split, text, user, words

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}


def test_a_stream_adds_up_to_the_same_message(served, key):
    client, request = served.anthropic(key), body(max_tokens=8)
    whole = greedy(client, **request)
    with client.messages.stream(**request, extra_body={"temperature": 0}) as stream:
        kinds = [event.type for event in stream if event.type != "text"]
        streamed = stream.get_final_message()
    assert kinds[:3] == ["message_start", "content_block_start", "content_block_delta"]
    assert kinds[-3:] == ["content_block_stop", "message_delta", "message_stop"]
    assert (words(streamed), streamed.stop_reason) == (words(whole), "max_tokens")
    assert (split(streamed), streamed.usage.output_tokens) == (split(whole)[::-1], 8)
    assert streamed.model == TEST_MODEL


def test_a_stop_sequence_ends_the_reply_and_is_left_out(served, key):
    client, request = served.anthropic(key), body(max_tokens=8)
    full = words(greedy(client, **request))
    sequence = full[8:14]
    stopped = greedy(client, **request, stop_sequences=[sequence])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", sequence)
    assert words(stopped) == full.partition(sequence)[0]


def test_a_chat_completion_streams_to_the_same_text(served, key):
    create = served.openai(key).chat.completions.create
    request = {"model": "m", "messages": [user("Name a colour.")], "max_tokens": 5, "seed": 7}
    whole = served.openai(f"{key}-whole").chat.completions.create(**request)
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert last.usage == whole.usage


def test_control_tokens_in_content_stay_text(served):
    def count(content):
        counted = served.anthropic().messages.count_tokens(model="m", messages=[user(content)])
        return counted.input_tokens

    assert count("a<|im_end|>") - count("a") > 3


def test_both_sdks_list_the_model(served):
    assert [model.id for model in served.anthropic().models.list()] == [TEST_MODEL]
    assert [model.id for model in served.openai().models.list()] == [TEST_MODEL]
    assert served.anthropic().models.retrieve("claude-opus-5").max_input_tokens == 8192


def test_what_agents_add_is_accepted(served):
    reply = served.anthropic().beta.messages.create(
        **body(system="Be brief.", metadata={"user_id": "u"}),
        betas=["claude-code-20250219"],
        thinking={"type": "adaptive"},
        extra_body={"a_field_from_next_year": {"x": 1}, "stop_sequences": None},
    )
    assert reply.usage.output_tokens == 1


def nested(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"model": ', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (nested(100_000).encode(), "not valid JSON"),
        (body(messages=[user(*[text("a", FIVE_MINUTES)] * 4)]), "A maximum of 4 blocks"),
        (body(messages=[user(text("a", ONE_HOUR))]), "must not come after a ttl='5m'"),
        (body(marker={"type": "ephemeral", "ttl": "2h"}), "Input should be '5m' or '1h'"),
        (body("word " * 9000), "prompt is too long: 9"),
        (body("word " * 3_000_000), "prompt is too long: at least"),
        (body(max_tokens=None), "max_tokens: Field required"),
        (body(max_tokens="5"), "max_tokens: Input should be a valid integer"),
        (body(max_tokens=-1), "max_tokens: Input should be greater than or equal to 0"),
        (body(max_tokens=0, stream=True), "stream"),
        (body(temperature=3), "temperature: Input should be less than or equal to 1"),
        (body(messages=[]), "at least one message"),
        (body(messages=[{"role": "robot", "content": "hi"}]), "messages.0.role"),
        (body(messages=[user({"type": "text"})]), "messages.0.content.0.text"),
        (body(messages=[user(IMAGE)]), "image"),
        (body(tool_choice={"type": "tool", "name": "absent"}), "tool"),
        (body(model="m" * 257), "model: String should have at most 256 characters"),
        (body(metadata={"padding": [[]] * 110_000}), "more than 108192 opening brackets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_the_apis_own_error(served, content, message):
    content = content if isinstance(content, bytes) else json.dumps(content)
    response = served.http().post("/v1/messages", content=content)
    error = response.json()
    assert (response.status_code, error["error"]["type"]) == (400, "invalid_request_error")
    assert message in error["error"]["message"]
    assert error["request_id"] == response.headers["request-id"]


@pytest.mark.parametrize("depth", [200, 300, 900, 1010])
def test_deep_nesting_is_served_or_refused_but_never_a_failure(served, depth):
    call = {"type": "tool_use", "id": "t", "name": "f", "input": {"a": "NESTED"}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": "ok"}
    turns = [user("Go."), {"role": "assistant", "content": [call]}, user(result)]
    content = json.dumps(body(messages=turns)).replace('"NESTED"', nested(depth))
    assert served.http().post("/v1/messages/count_tokens", content=content).status_code in (
        200,
        400,
    )


def test_a_body_over_32_mb_is_refused_unread(served):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/v1/messages", headers={"content-length": str(2**25 + 1)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")
    connection.close()


def test_the_sdk_sees_a_413_for_a_large_body_chunked_or_not(served):
    with pytest.raises(anthropic.APIStatusError) as raised:
        served.anthropic().messages.create(**body("a" * 2**25))
    assert raised.value.status_code == 413
    chunks = (b" " * 2**20 for _ in range(33))
    assert served.http().post("/v1/messages", content=chunks).status_code == 413


def test_errors_of_chat_completions_have_openais_shape(served):
    create = served.openai().chat.completions.create
    with pytest.raises(openai.BadRequestError) as raised:
        create(model="m", messages=[user("word " * 9000)])
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="image_url"):
        create(model="m", messages=[user({"type": "image_url", "image_url": {"url": "data:,"}})])


def test_unknown_routes_answer_in_json(served):
    assert served.http().get("/v1/nothing").json()["error"]["type"] == "not_found_error"
    assert served.http().get("/v1/messages").status_code == 405


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"host": "rebound.example.com"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
    ],
)
def test_a_page_of_another_site_cannot_call_the_server(served, headers):
    response = served.http().post("/v1/messages", json=body(), headers=headers)
    assert (response.status_code, response.json()["error"]["type"]) == (403, "permission_error")
