import gzip
import json
from base64 import b64encode

import pytest
import yaml

from tests.logs.samples import (
    MODEL,
    URL,
    at,
    aws_frames,
    jsonl,
    message_events,
    read_caches,
    read_clean,
    request,
    response,
    sse,
    write,
)
from warmfront.cache.usage import Usage
from warmfront.errors import InputError

START_S = 1780308000
BILLED = Usage(5, 3000, 0, 0, 10)
SENT, ANSWERED = json.dumps(request()), json.dumps(response(read=3000))
DATE = "Mon, 01 Jun 2026 10:00:00 GMT"


def user(uuid, parent, seconds, **fields):
    links = {"sessionId": "s", "uuid": uuid, "parentUuid": parent}
    return {"type": "user", "timestamp": at(seconds)} | links | fields


def assistant(uuid, parent, seconds, message_id, output=1, **fields):
    message = response(read=3000, output=output) | {"id": message_id}
    return user(uuid, parent, seconds, type="assistant", message=message, **fields)


def test_a_message_over_several_lines_counts_once_with_its_final_usage(tmp_path):
    synthetic = assistant("f", "e", 30, "x") | {"message": response(0, 0, 0, 0, "<synthetic>")}
    lines = [
        {"type": "file-history-snapshot", "messageId": "a"},
        user("a", None, 0),
        assistant("b", "a", 3, "m1"),
        user("c", "b", 4),
        assistant("d", "c", 5, "m1", output=200),
        user("e", "d", 20),
        {"type": "a-kind-from-a-later-release"},
        synthetic,
        assistant("g", "f", 40, "m2", output=7),
    ]

    exchanges = read_clean(write(tmp_path / "s.jsonl", lines))

    assert [(e.line, e.start_s - START_S, e.usage.output_tokens) for e in exchanges] == [
        (3, 0, 200),
        (9, 20, 7),
    ]
    assert exchanges[0].first_token_s == START_S + 3
    assert {e.conversation for e in exchanges} == {"s"}


def test_subagents_rewinds_and_compactions_are_conversations_of_their_own(tmp_path):
    lines = [
        user("a", None, 0),
        assistant("b", "a", 1, "m1"),
        user("c", None, 2, isSidechain=True),
        user("d", None, 3, isSidechain=True),
        assistant("e", "c", 4, "m2", isSidechain=True),
        assistant("f", "d", 5, "m3", isSidechain=True),
        assistant("g", None, 6, "m4", isSidechain=True, agentId="7"),
        user("h", "b", 7),
        assistant("i", "h", 8, "m5"),
        user("j", "b", 9),
        assistant("k", "j", 10, "m6"),
        user("l", None, 11, type="system", subtype="compact_boundary"),
        assistant("m", "l", 12, "m7"),
    ]

    conversations = [e.conversation for e in read_clean(write(tmp_path / "s.jsonl", lines))]

    assert conversations == ["s", "s/subagent", "s/subagent#2", "s/7", "s", "s#2", "s#3"]


def test_history_that_a_resumed_session_copied_counts_once(tmp_path):
    write(tmp_path / "a.jsonl", [assistant("a", None, 0, "m1", output=1)])
    write(
        tmp_path / "b.jsonl", [assistant("a", None, 0, "m1", 50), assistant("b", "a", 9, "m2", 8)]
    )
    write(tmp_path / "c.jsonl", [assistant("a", None, 0, "m1", output=50)])

    assert [e.usage.output_tokens for e in read_clean(tmp_path)] == [50, 8]


def har_entry(content, url=URL, method="POST", sent=SENT):
    return {
        "startedDateTime": "2026-06-01T12:00:00.000+02:00",
        "request": {
            "method": method,
            "url": url,
            "headers": [{"name": "anthropic-beta", "value": "b"}],
            "postData": {"text": sent},
        },
        "response": {"status": 200, "content": content},
        "timings": {"dns": -1, "connect": 500, "ssl": 300, "wait": 1500, "receive": 900},
    }


def base64(data):
    return b64encode(data).decode()


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "content",
    [
        {"text": ANSWERED},
        {"text": sse(message_events(read=3000)).decode()},
        {"text": base64(gzip.compress(ANSWERED.encode())), "encoding": "base64"},
        {"text": json.dumps([base64(b"{"), base64(ANSWERED[1:].encode())]), "encoding": "base64"},
    ],
)
def test_har(tmp_path, content, indent):
    entries = [
        har_entry({"text": "<html>"}, "https://example.com/"),
        har_entry({}, method="OPTIONS"),
        har_entry({"text": '{"input_tokens": 9}'}, f"{URL}/count_tokens"),
        har_entry({"text": "{}"}, "https://example.com/chat/messages", sent="to=me"),
        har_entry(content),
    ]
    path = tmp_path / "traffic.har"
    path.write_text(json.dumps({"log": {"entries": entries}}, indent=indent), "utf-8-sig")

    [exchange] = read_clean(path)

    assert (exchange.line, exchange.request, exchange.usage) == (5, request(), BILLED)
    assert (exchange.start_s, exchange.first_token_s) == (START_S, START_S + 2)
    assert exchange.betas == ("b",)


def test_a_torn_har_names_the_line(tmp_path):
    path = tmp_path / "traffic.har"
    path.write_text(json.dumps({"log": {"entries": [har_entry({})]}}, indent=1)[:400])

    with pytest.raises(InputError, match=r"traffic\.har:\d+: JSON that is cut off"):
        read_caches(path)


def vcrpy(answer, sent=None):
    asked = {"method": "POST", "uri": URL} | (sent or {"body": SENT})
    answered = {"status": {"code": 200}, "headers": {"Date": [DATE]}} | answer
    return {"interactions": [{"request": asked, "response": answered}], "version": 1}


def ruby(body):
    asked = {"method": "post", "uri": URL, "body": {"encoding": "UTF-8", "string": SENT}}
    answered = {"status": {"code": 200}, "body": body}
    return {"http_interactions": [{"request": asked, "response": answered, "recorded_at": DATE}]}


CASSETTES = {
    "vcrpy": yaml.dump(vcrpy({"body": {"string": ANSWERED}})),
    "gzipped body": yaml.dump(vcrpy({"body": {"string": gzip.compress(ANSWERED.encode())}})),
    "stream": yaml.dump(vcrpy({"body": {"string": sse(message_events(read=3000))}})),
    "httpx": yaml.dump(vcrpy({"status": None, "status_code": 200, "content": ANSWERED})),
    "go": yaml.dump(vcrpy({"status": "200 OK", "body": ANSWERED})),
    "parsed": yaml.dump(vcrpy({"parsed_body": response(read=3000)}, {"parsed_body": request()})),
    "tags": yaml.dump(vcrpy({"body": {"string": ANSWERED}, "raw": (1, 2), "call": print})),
    "vcrpy json": json.dumps(vcrpy({"body": {"string": ANSWERED}}), indent=4),
    "ruby": "---\n" + yaml.dump(ruby({"string": ANSWERED})),
    "ruby binary": yaml.dump(ruby({"string": ANSWERED.encode()})).replace("!!binary", "!binary"),
    "ruby base64": json.dumps(ruby({"base64_string": base64(ANSWERED.encode())})),
}


@pytest.mark.parametrize("text", CASSETTES.values(), ids=CASSETTES)
def test_cassettes(tmp_path, text):
    (tmp_path / "cassette").write_text(text)

    [exchange] = read_clean(tmp_path / "cassette")

    assert (exchange.request, exchange.usage) == (request(), BILLED)
    assert (exchange.start_s, exchange.status) == (START_S, 200)


def test_a_cassette_of_a_converse_stream(tmp_path):
    usage = {"inputTokens": 5, "cacheReadInputTokens": 3000, "outputTokens": 10}
    sent = {"uri": "https://x/model/amazon.nova-pro-v1%3A0/converse-stream", "body": SENT}
    cassette = vcrpy({"body": {"string": aws_frames([{"usage": usage}])}}, sent)
    (tmp_path / "cassette").write_text(yaml.dump(cassette))

    [exchange] = read_clean(tmp_path / "cassette")

    assert (exchange.provider, exchange.model) == ("bedrock", "amazon.nova-pro-v1:0")
    assert exchange.usage == BILLED


ALIASES = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("interactions: " + "[" * 100_000, "nested more than 200 deep|nesting depth"),
        (f"interactions: &a0 text\n{ALIASES}", "aliases"),
        ("interactions: &a [*a]", "aliases"),
        ("interactions:\n- a: 1\n\tb: 2", "not valid YAML on line 3"),
    ],
    ids=["deep", "aliases", "cycle", "tab"],
)
def test_a_cassette_that_cannot_be_loaded_is_refused(tmp_path, text, cause):
    (tmp_path / "cassette").write_text(text)

    with pytest.raises(InputError, match=cause):
        read_caches(tmp_path / "cassette")


def invocation(sent=None, answered=None, **fields):
    counts = {"inputTokenCount": 5, "cacheReadInputTokenCount": 3000}
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": at(0),
        "accountId": "123456789012",
        "region": "eu-west-1",
        "operation": "InvokeModel",
        "modelId": f"eu.anthropic.{MODEL}",
        "input": counts | (sent or {}),
        "output": {"outputTokenCount": 10} | (answered or {}),
    } | fields


@pytest.mark.parametrize(
    "answered",
    [
        {"outputBodyJson": response(read=3000)},
        {"outputBodyJson": ANSWERED},
        {"outputBodyJson": message_events(read=3000)},
        {"outputBodyJson": {"usage": {"inputTokens": 5, "outputTokens": 10}}},
        {"outputBodyS3Path": "s3://bucket/data/1_output.json.gz"},
    ],
)
def test_a_bedrock_invocation(tmp_path, answered):
    embedding = invocation({"inputBodyJson": {"inputText": "a"}}, modelId="amazon.titan-embed-v1")
    path = write(tmp_path / "log", [embedding, invocation({"inputBodyJson": request()}, answered)])

    [exchange] = read_clean(path)

    assert (exchange.provider, exchange.model) == ("bedrock", f"eu.anthropic.{MODEL}")
    assert (exchange.request, exchange.usage, exchange.start_s) == (request(), BILLED, START_S)
    assert exchange.workspace == "123456789012/eu-west-1"


def test_a_body_moved_to_s3_is_read_only_from_a_folder_that_was_named(tmp_path):
    log = write(tmp_path / "log", [invocation({"inputBodyS3Path": "s3://b/data/1_input.json.gz"})])
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "1_input.json.gz").write_bytes(gzip.compress(SENT.encode()))

    assert [e.request for e in read_clean(tmp_path)] == [request()]
    assert [e.request for e in read_clean(log)] == [None]


def test_a_throttled_invocation_is_not_billed(tmp_path):
    record = invocation({"inputBodyJson": request()}, errorCode="ThrottlingException")

    [exchange] = read_clean(write(tmp_path / "log", [record]))

    assert (exchange.status, exchange.usage) == (429, None)


@pytest.mark.parametrize(
    "text",
    [
        f"2026-06-01T10:00:09.000Z {jsonl([invocation()])}",
        json.dumps({"events": [{"message": json.dumps(invocation())}]}, indent=4),
        json.dumps({"logEvents": [{"message": "A test."}, {"message": json.dumps(invocation())}]}),
    ],
)
def test_invocations_from_cloudwatch(tmp_path, text):
    (tmp_path / "export").write_text(text)

    assert [(e.start_s, e.usage) for e in read_clean(tmp_path)] == [(START_S, BILLED)]
