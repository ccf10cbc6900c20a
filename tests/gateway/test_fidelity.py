"""Only markers change on the way up, and nothing on the way down."""

import gzip
import json
import sys
import threading
import zlib

import brotli
import pytest

from support.gateway_harness import (
    FIRST_EVENT,
    KEY,
    LAST_EVENT,
    MESSAGE,
    PATIENCE_S,
    ask,
    chat,
    open_gateway,
    prose,
    unmarked,
)
from warmfront.apis.reader import ResponseReader
from warmfront.testing import FakeProvider

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MARKER = b',"cache_control":{"type":"ephemeral"}'
ODD = (
    b'{ "zeta": [1.10, 1e3, -0.0, 123456789012345678901234567890, {"k": 1, "k": 2}],\r\n'
    b'"messages":[{"content":[{"text":"\\u00e9\\/\xc3\xa9 %s", "type":"text"}], "role":"user"}],'
    b' "model" : "claude-sonnet-4-6", "max_tokens": 9}\n'
) % prose("w").encode()
SIGNATURE = "AWS4-HMAC-SHA256 Credential=AKIDEXAMPLE/20261231/us-east-1/bedrock/aws4_request, S=1"


def test_every_byte_but_the_marker_arrives_as_sent(gateway, upstream):
    gateway.post(ODD)

    (visit,) = upstream.visits
    assert visit.body.count(MARKER) == 1
    assert visit.body.replace(MARKER, b"") == ODD


def test_headers_query_and_encoded_path_arrive_as_sent(gateway, upstream):
    headers = [("x-api-key", "k"), ("x-twice", "1"), ("x-name", "é".encode()), ("x-twice", "2")]
    target = "/pre%2Ffix/a%3Ab%20/v1/messages?beta=true&q=a%2Bb+c&q=%7e&empty"
    gateway.client.headers.clear()

    gateway.post(ask(), target, headers)

    (visit,) = upstream.visits
    assert visit.target == target
    assert [(name.lower(), value) for name, value in visit.headers.items()] == [
        ("host", upstream.url.removeprefix("http://")),
        *((name, value if isinstance(value, str) else "Ã©") for name, value in headers),
        ("content-length", str(len(visit.body))),
    ]


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (ODD, {"authorization": SIGNATURE}),
        (ODD, {"content-digest": "sha-256=:abc=:"}),
        (gzip.compress(ODD), {"content-encoding": "gzip"}),
        (ODD.replace(b'"max_tokens": 9', b'"max_tokens": 9, "max_tokens": 10'), {}),
        (ODD.replace(b"\\u00e9", b"\\ud83d"), {}),
        (ODD[:-9], {}),
        (b"\xef\xbb\xbf" + ODD, {}),
        (b'{"messages":' + b"[" * 100_000 + b"]" * 100_000 + b"}", {}),
        (b'{"messages": 7}', {}),
        (b"[]", {}),
        (b"", {}),
    ],
    ids=lambda value: next(iter(value), "") if isinstance(value, dict) else len(value),
)
def test_a_body_that_is_sealed_or_unreadable_goes_untouched(proxy, upstream, caplog, body, headers):
    assert proxy.post(body, headers=headers).text == MESSAGE

    assert [visit.body for visit in upstream.visits] == [body]
    assert proxy.recorded(1)[0].billed.written_tokens == 3000
    assert "failed" not in caplog.text


NOVA = {
    "system": [{"text": prose("w")}],
    "messages": [{"role": "user", "content": [{"text": "?"}]}],
}


@pytest.mark.parametrize(
    ("path", "body", "marked"),
    [
        ("/model/us.amazon.nova-pro-v1:0/converse", NOVA, True),
        ("/model/us.amazon.nova-pro-v1:0/invoke", NOVA, False),
        ("/model/meta.llama3-3-70b-instruct-v1:0/converse", NOVA, False),
        ("/model/us.amazon.nova-pro-v1:0/converse?X-Amz-Signature=1", NOVA, False),
        ("/v1beta/models/gemini-2.5-pro:generateContent", {"contents": [{"parts": []}]}, False),
        ("/v1/messages?beta=true", ask(), True),
        ("/v1/messages?beta=true", ask(thread={"type": "create"}), False),
        ("/v1/messages", ask(thread={"type": "continue", "previous_message_id": "m"}), False),
        ("/v1/threads/t/messages", {"role": "user", "content": prose("w")}, False),
    ],
)
def test_what_takes_markers_and_what_is_only_observed(proxy, upstream, path, body, marked):
    proxy.post(body, path)

    assert [visit.body != json.dumps(body).encode() for visit in upstream.visits] == [marked]


@pytest.mark.parametrize("said", [[], [{"role": "assistant", "content": "Well"}]])
def test_a_retry_with_a_fallback_credit_matches_the_refused_request(proxy, upstream, said):
    upstream.script = lambda visit: visit.answer(200, MESSAGE.replace("end_turn", "refusal"))
    first = chat(3)
    proxy.post(first)
    proxy.recorded(1)
    retry = {**first, "model": "claude-opus-5", "fallback_credit_token": "t"}
    proxy.post({**retry, "messages": first["messages"] + said})
    proxy.post(unknown := chat(2, "other", fallback_credit_token="t"))

    refused, retried, other = (json.loads(visit.body) for visit in upstream.visits)
    assert refused != first
    assert retried == retry | {"system": refused["system"], "messages": refused["messages"] + said}
    assert other == unknown


def test_observing_changes_nothing_and_still_records(kind, upstream, tmp_path):
    with open_gateway(kind, upstream.url, tmp_path, observe=True) as gateway:
        gateway.post(ODD)

        assert upstream.visits[0].body == ODD
        assert gateway.recorded(1)[0].markers == 0


@pytest.mark.parametrize("path", ["/v1/messages/count_tokens", "/v1/messages/batches", "/v1/files"])
def test_other_routes_pass_through(gateway, upstream, path):
    gateway.post(ODD, path)

    assert (upstream.visits[0].target, upstream.visits[0].body) == (path, ODD)


def test_a_body_sent_in_chunks_is_marked_too(gateway, upstream):
    gateway.client.post("/v1/messages", content=iter([ODD[:50], ODD[50:]]), headers=KEY)

    assert upstream.visits[0].body.replace(MARKER, b"") == ODD != upstream.visits[0].body


def test_a_chunk_is_relayed_before_the_next_exists(gateway, upstream):
    seen = threading.Event()

    def script(visit):
        visit.begin_stream()
        visit.write(FIRST_EVENT)
        seen.wait(PATIENCE_S)
        visit.write(LAST_EVENT)
        visit.write(b"")

    upstream.script = script
    with gateway.stream(ask(stream=True)) as response:
        chunks = response.iter_raw()
        assert next(chunks) == FIRST_EVENT
        seen.set()
        assert b"".join(chunks) == LAST_EVENT
    assert json.dumps(unmarked(json.loads(upstream.visits[0].body))) == json.dumps(ask(stream=True))


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("br", brotli.compress),
        ("zstd", zstd.compress),
    ],
)
def test_a_compressed_stream_is_relayed_as_it_is_and_still_read(proxy, upstream, coding, compress):
    packed = compress(FIRST_EVENT + LAST_EVENT)

    def script(visit):
        visit.begin_stream([("content-encoding", coding)])
        for start in range(0, len(packed) + 7, 7):
            visit.write(packed[start : start + 7])

    upstream.script = script
    with proxy.stream(ask(stream=True)) as response:
        assert b"".join(response.iter_raw()) == packed
    assert proxy.recorded(1)[0].billed.written_tokens == 3000


def test_a_stream_cut_at_any_byte_gives_the_same_bill():
    provider = FakeProvider()
    answer = provider.answer("POST", "/v1/messages", {}, json.dumps(ask(stream=True)).encode())
    stream = b"".join(answer.chunks)
    for cut in range(len(stream)):
        reader = ResponseReader()
        reader.feed(stream[:cut])
        reader.feed(stream[cut:])
        reply = reader.finish()

        assert (reply.usage, reply.stop_reason) == (provider.calls[0].usage, "end_turn")


@pytest.mark.parametrize("coding", ["gzip", "unheard-of"])
def test_a_response_that_cannot_be_decompressed_is_relayed_anyway(gateway, upstream, coding):
    upstream.script = lambda visit: visit.answer(200, b"junk", [("content-encoding", coding)])

    with gateway.stream(ask()) as response:
        assert b"".join(response.iter_raw()) == b"junk"
    assert gateway.recorded(1)[0].billed is None
