import gzip
import json
import tracemalloc
from random import Random

import brotli
import pytest

from tests.logs.samples import aws_frames, invoke_chunks, message_events, response, sse
from warmfront.apis import frames
from warmfront.apis.codings import zstd
from warmfront.apis.reader import ResponseReader, read_response
from warmfront.cache.usage import Usage
from warmfront.errors import InputError
from warmfront.logs.formats.recorded import recorded_exchange

HOUR = {"cache_creation": {"ephemeral_5m_input_tokens": 10, "ephemeral_1h_input_tokens": 20}}
CLAUDE = {"input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 30}
CHAT = {
    "prompt_tokens": 135,
    "completion_tokens": 7,
    "prompt_tokens_details": {"cached_tokens": 100},
}
CONVERSE = {"inputTokens": 35, "cacheReadInputTokens": 100, "outputTokens": 7}
GEMINI = {"promptTokenCount": 135, "cachedContentTokenCount": 100, "candidatesTokenCount": 7}
RESPONSES = {
    "input_tokens": 135,
    "output_tokens": 7,
    "input_tokens_details": {"cached_tokens": 100},
}
EVENTS = message_events(uncached=35, read=100, output=7)


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (CLAUDE, (5, 100, 30, 0, 0)),
        (CLAUDE | HOUR, (5, 100, 10, 20, 0)),
        ({"input_tokens": 5, "cache_read_input_tokens": None, "iterations": []}, (5, 0, 0, 0, 0)),
        ({"input_tokens": "5", "output_tokens": 7.0}, (5, 0, 0, 0, 7)),
        (
            CLAUDE | {"iterations": [{"input_tokens": 900, "output_tokens": 80}, CLAUDE | HOUR]},
            (905, 100, 10, 20, 80),
        ),
        (
            CONVERSE
            | {"cacheWriteInputTokens": 30, "cacheDetails": [{"ttl": "1h", "inputTokens": 20}]},
            (35, 100, 10, 20, 7),
        ),
        ({"inputTokens": 5, "cacheWriteInputTokenCount": 30}, (5, 0, 30, 0, 0)),
        (CHAT, (35, 100, 0, 0, 7)),
        (CHAT | {"cache_creation_input_tokens": 30}, (5, 100, 30, 0, 7)),
        (CHAT | {"cache_creation_input_tokens": 900}, (35, 100, 900, 0, 7)),
        (
            {
                "input_tokens": 135,
                "input_tokens_details": {
                    "cached_tokens": 100,
                    "cache_write_tokens": 30,
                    "cache_write_tokens_details": {"ttl_30m_tokens": 10, "ttl_12h_tokens": 20},
                },
            },
            (5, 100, 10, 20, 0),
        ),
        (GEMINI | {"thoughtsTokenCount": 3, "toolUsePromptTokenCount": 2}, (37, 100, 0, 0, 10)),
        ({"prompt_token_count": 9, "total_token_count": 9}, (9, 0, 0, 0, 0)),
        ({"totalTokenCount": 4000}, (0, 0, 4000, 0, 0)),
        ({"total_input_tokens": 135, "total_cached_tokens": 100}, (35, 100, 0, 0, 0)),
    ],
)
def test_each_way_of_counting(usage, expected):
    assert read_response({"usage": usage}).usage == Usage(*expected)


@pytest.mark.parametrize("count", [-1, 1.5, "n/a", True, float("nan"), 10**30, [1]])
def test_what_is_no_count_is_refused(count):
    with pytest.raises(InputError, match=r"usage\.input_tokens is"):
        read_response({"usage": {"input_tokens": count}})


CHAT_CHUNKS = [
    {"model": "m", "choices": [{"delta": {"content": "a"}, "finish_reason": None}], "usage": None},
    {"model": "m", "choices": [{"delta": {}, "finish_reason": "stop"}], "usage": None},
    {"model": "m", "choices": [], "usage": CHAT},
]
GEMINI_CHUNKS = [
    {"candidates": [{"content": {}}], "usageMetadata": {"promptTokenCount": 135}},
    {"candidates": [{"finishReason": "STOP"}], "usageMetadata": GEMINI, "modelVersion": "m"},
]
RESPONSES_EVENTS = [
    {"type": "response.created", "response": {"status": "in_progress", "usage": None}},
    {"type": "response.completed", "response": {"status": "completed", "usage": RESPONSES}},
]
CONVERSE_EVENTS = [{"role": "assistant"}, {"stopReason": "tool_use"}, {"usage": CONVERSE}]
BODIES = {
    "json": (b"\n " + json.dumps(response(35, 0, 100, 7)).encode(), "end_turn"),
    "messages": (sse(EVENTS), "end_turn"),
    "crlf": (b": hello\r\n\r\n" + sse(EVENTS, "\r\n"), "end_turn"),
    "chat": (sse(CHAT_CHUNKS) + b"data: [DONE]\n\n", "stop"),
    "responses": (sse(RESPONSES_EVENTS).rstrip(), "completed"),
    "gemini": (sse(GEMINI_CHUNKS), "STOP"),
    "gemini array": (json.dumps(GEMINI_CHUNKS, indent=1).encode(), "STOP"),
    "converse": (aws_frames(CONVERSE_EVENTS), "tool_use"),
    "invoke": (aws_frames(invoke_chunks(EVENTS)), "end_turn"),
}


def watch(*chunks):
    tee = ResponseReader()
    for chunk in chunks:
        tee.feed(chunk)
    return tee.finish()


@pytest.mark.parametrize(("body", "stop_reason"), BODIES.values(), ids=BODIES)
def test_a_body_reads_the_same_wherever_it_is_cut(body, stop_reason):
    whole = read_response(body)
    assert (whole.usage, whole.stop_reason) == (Usage(35, 100, 0, 0, 7), stop_reason)
    assert watch(*(body[index : index + 1] for index in range(len(body)))) == whole
    for cut in range(len(body)):
        assert watch(body[:cut], body[cut:]) == whole


def test_a_stream_that_was_cut_off_keeps_its_input_counts():
    assert watch(sse(EVENTS)[:-150]).usage == Usage(35, 100, 0, 0, 1)


def test_generated_text_is_not_kept():
    body = response() | {"content": [{"type": "text", "text": "secret"}]}

    assert "secret" not in repr(watch(json.dumps(body).encode()))


def test_server_tools_keep_the_prompts_own_usage_beside_the_total():
    total = {"input_tokens": 900, "output_tokens": 7, "server_tool_use": {"web_search_requests": 1}}

    reply = read_response([EVENTS[0], {"type": "message_delta", "usage": total}])

    assert reply.usage == Usage(900, 100, 0, 0, 7)
    assert reply.bill.first_call.uncached_tokens == 35


def test_damaged_bodies_never_raise():
    random = Random(1)
    counted = 0
    for body, _ in list(BODIES.values()) * 150:
        damaged = bytearray(body)
        damaged[random.randrange(len(body))] = random.choice(b'\0\n"[{1-x')
        counted += watch(bytes(damaged)).usage is not None
    assert 0 < counted < len(BODIES) * 150


@pytest.mark.parametrize("start", [b"{", b"data: ", b"\0\0\0\0"])
def test_an_endless_body_takes_bounded_memory(start, monkeypatch):
    monkeypatch.setattr(frames, "MAX_PAYLOAD_BYTES", 100_000)
    tee = ResponseReader()
    tracemalloc.start()
    for chunk in [start, *[b"x" * 10_000] * 1000]:
        tee.feed(chunk)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert tee.finish().usage is None
    assert peak_bytes < 1_000_000


def test_a_gemini_answer_with_no_candidates_is_read():
    blocked = {"candidates": [], "usageMetadata": {"promptTokenCount": 9}}

    assert read_response(blocked).usage == read_response(sse([blocked])).usage == Usage(9)


@pytest.mark.parametrize(
    "event",
    [
        b'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error"}}\n\n',
        b'event: error\r\ndata: {"message": "busy"}\r\n\r\n',
        b'data: {"error": {"message": "busy"}}\n\n',
        b'data: {"type": "response.created"}\n\ndata: {"type": "error", "code": "busy"}\n\n',
    ],
)
def test_a_stream_that_opens_with_an_error_is_no_answer_wherever_it_is_cut(event):
    for cut in range(len(event)):
        reader = ResponseReader()
        reader.feed(event[:cut])
        reader.feed(event[cut:])

        assert (reader.opens_with_error, reader.is_answering) == (True, False)
        assert reader.finish().failed


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstd.compress)],
)
def test_the_gateway_and_a_recording_undo_the_same_codings(coding, compress):
    body, reader = compress(sse(EVENTS)), ResponseReader(coding)
    reader.feed(body)

    recorded = recorded_exchange({}, b'{"messages": []}', body, coding)

    assert reader.finish().usage == recorded.usage == Usage(35, 100, 0, 0, 7)
