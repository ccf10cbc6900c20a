import gzip
import io
import json
import os
import sys
import tracemalloc
from random import Random

import pytest

from tests.logs.samples import (
    at,
    jsonl,
    message_events,
    read_caches,
    read_clean,
    request,
    response,
    sse,
    write,
)
from warmfront.errors import InputError
from warmfront.logs import scanning
from warmfront.logs.reader import read_exchanges

RECORDS = [
    {"time": at(0), "request": request(question="Olá"), "response": response(written=3000)},
    {"time": at(9), "request": request(), "response": response(read=3000)},
]
CLEAN = jsonl(RECORDS).encode()


def line(number, seconds=None):
    """A line known by its output count."""
    return {"response": response(output=number)} | (
        {} if seconds is None else {"time": at(seconds)}
    )


def numbers(caches):
    return [[exchange.usage.output_tokens for exchange in cache] for cache in caches]


def essence(path):
    return [(e.start_s, e.provider, e.model, e.request, e.usage) for e in read_clean(path)]


SAVED = {
    "crlf": CLEAN.replace(b"\n", b"\r\n"),
    "bom": b"\xef\xbb\xbf" + CLEAN,
    "blank lines": b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "no last line end": CLEAN.rstrip(),
    "gzip": gzip.compress(CLEAN),
    "joined gzip": b"".join(map(gzip.compress, CLEAN.splitlines(keepends=True))),
    "array": json.dumps(RECORDS).encode(),
    "pretty array": json.dumps(RECORDS, indent=2).encode(),
    "jq": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "time last": jsonl(dict(reversed(record.items())) for record in RECORDS).encode(),
    "newest first": jsonl(reversed(RECORDS)).encode(),
    "bodies as text": jsonl(
        record | {name: json.dumps(record[name]) for name in ("request", "response")}
        for record in RECORDS
    ).encode(),
    "nan": CLEAN.replace(b'"request"', b'"latency": NaN, "request"'),
    "lone surrogate": CLEAN.replace(b'"request"', b'"note": "\\ud83d", "request"'),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "saved").write_bytes(data)

    assert essence(tmp_path / "saved") == essence(write(tmp_path / "clean.jsonl", RECORDS))


@pytest.mark.parametrize(
    "time",
    [
        "2026-06-01T10:00:00Z",
        "2026-06-01 10:00:00",
        "2026-06-01t10:00:00z",
        "2026-06-01 10:00:00 UTC",
        "2026-06-01T15:30:00.000000000+0530",
        "Mon, 01 Jun 2026 10:00:00 GMT",
        1780308000,
        1780308000000,
    ],
)
def test_spellings_of_a_time(tmp_path, time):
    [exchange] = read_clean(write(tmp_path / "log", [{"time": time, "response": response()}]))

    assert exchange.start_s == 1780308000


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CLEAN))))

    assert [(e.file, e.line) for e in read_clean("-")] == [("-", 1), ("-", 2)]


def test_timed_files_share_a_cache_and_others_stand_alone(tmp_path):
    write(tmp_path / "log.jsonl", [line(4, 40), line(2, 20), line(3)])
    write(tmp_path / "old" / "log.jsonl.1", [line(1, 10), line(5, 50)])
    write(tmp_path / "untimed.jsonl", [line(7), line(6)])

    assert numbers(read_caches(tmp_path)[0]) == [[1, 2, 3, 4, 5], [7, 6]]
    assert numbers(read_caches(tmp_path, separate=True)[0]) == [[2, 3, 4], [7, 6], [1, 5]]


def test_a_file_named_twice_counts_once(tmp_path):
    path = write(tmp_path / "log.jsonl", [line(1, 0)])

    assert len(read_clean(path, tmp_path, path)) == 1


def test_many_shuffled_files_come_out_in_order_with_few_open(tmp_path):
    seconds = Random(2).sample(range(1500), 1500)
    for index in range(500):
        data = jsonl(line(second, second) for second in seconds[index::500]).encode()
        (tmp_path / f"{index}.jsonl").write_bytes(data if index % 3 else gzip.compress(data))
    open_before = len(os.listdir("/dev/fd"))

    [cache] = read_exchanges([tmp_path], on_problem=pytest.fail)
    found = [next(cache).usage.output_tokens for _ in range(1500)]

    assert found == list(range(1500))
    assert len(os.listdir("/dev/fd")) - open_before < 100


def test_sorting_holds_no_bodies(tmp_path):
    body = request("x" * 200_000)
    path = write(tmp_path / "log", ({"time": at(-n % 150), "request": body} for n in range(150)))
    tracemalloc.start()
    count = sum(1 for cache in read_exchanges([path], on_problem=pytest.fail) for _ in cache)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert count == 150
    assert peak_bytes < path.stat().st_size / 4


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (CLEAN[:300], "cut off"),
        (b"\0\0\0\0", "not valid JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"level": "info"}', "neither `request` nor `response`"),
        (b'{"time": "2026-06-01T10:00:00Z"}', "neither `request` nor `response`"),
        (b'{"messages": []}', "a bare request"),
        (b'{"request": 3}', "not a JSON object"),
        (b'{"response": {"text": "m"}}', "no usage"),
        (b'{"response": {"usage": {"input_tokens": -1}}}', "no count of tokens"),
        (b'{"time": "01/02/2026", "request": {}}', "not ISO 8601"),
        (b'{"request": {"system": "caf\xe9"}}', "not UTF-8"),
        (b'{"request": ' + b"[" * 5000 + b"]" * 5000 + b"}", "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("place", [1, 2])
def test_a_bad_line_is_reported_and_the_rest_is_read(tmp_path, bad, cause, place):
    lines = CLEAN.splitlines()
    lines.insert(place - 1, bad)
    (tmp_path / "log").write_bytes(b"\n".join(lines))

    [cache], [problem] = read_caches(tmp_path / "log")

    assert len(cache) == 2
    assert str(problem).startswith(f"{tmp_path / 'log'}:{place}: ")
    assert cause in problem.message


def test_a_torn_gzip_gives_what_came_before_the_tear(tmp_path):
    data = gzip.compress(jsonl(line(n, n) for n in range(3000)).encode())
    (tmp_path / "log.gz").write_bytes(data[: len(data) // 2])

    caches, problems = read_caches(tmp_path / "log.gz")

    [found] = numbers(caches)
    assert found == list(range(len(found)))
    assert len(found) > 1000
    assert "cut off" in problems[0].message


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"time,tokens\n", "no JSON"),
        (CLEAN.decode().encode("utf-16"), "UTF-16"),
        (CLEAN.replace(b"\n", b"\r"), "carriage return"),
        (b"\x1f\x8b" + bytes(30), "gzip data is damaged"),
        (CLEAN[:300], "cut off"),
        (b'{"log": {"entries": []}}', "no call to a model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_useless_file_is_refused_if_named_and_skipped_in_a_folder(tmp_path, data, cause):
    good = write(tmp_path / "good.jsonl", RECORDS)
    (tmp_path / "bad").write_bytes(data)

    with pytest.raises(InputError, match=f"bad.*{cause}"):
        read_caches(good, tmp_path / "bad")
    _, [problem] = read_caches(tmp_path)
    assert problem.skipped_file
    good.unlink()
    with pytest.raises(InputError, match=cause):
        read_caches(tmp_path)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_LINE_BYTES", 1000)

    with pytest.raises(InputError, match="log:1: the line is longer than"):
        read_caches(write(tmp_path / "log", RECORDS))


@pytest.mark.parametrize(
    ("record", "provider", "model"),
    [
        ({"request": request()}, "anthropic", "claude-sonnet-4-6"),
        ({"response": sse(message_events()).decode()}, "anthropic", "claude-sonnet-4-6"),
        ({"request": {"model": "gpt-5", "input": "Hi"}}, "openai", "gpt-5"),
        ({"response": {"model": "m", "usage": {"prompt_tokens": 1}}}, "openai", "m"),
        ({"provider": "Bedrock", "request": request(model="m")}, "bedrock", "m"),
        (
            {"url": "https://x/model/us.a.b-v1%3A0/invoke", "response": response()},
            "bedrock",
            "us.a.b-v1:0",
        ),
        (
            {"url": "https://x/model/arn%3Aprofile%2Fk2v9/invoke", "response": response()},
            "bedrock",
            "claude-sonnet-4-6",
        ),
        (
            {
                "url": "https://x/models/gemini-4:generateContent?key=k3y",
                "request": {"contents": []},
            },
            "gemini",
            "gemini-4",
        ),
    ],
)
def test_provider_and_model_are_told_from_what_the_line_has(tmp_path, record, provider, model):
    [exchange] = read_clean(write(tmp_path / "log", [record]))

    assert (exchange.provider, exchange.model) == (provider, model)
    assert "k3y" not in repr(exchange)


def test_only_the_beta_header_is_kept_and_token_counts_are_left_out(tmp_path):
    headers = {"X-Api-Key": "k3y", "Anthropic-Beta": "b, a"}
    counting = {"url": "/v1/messages/count_tokens", "request": request(), "response": {}}

    [exchange] = read_clean(write(tmp_path / "log", [counting, RECORDS[0] | {"headers": headers}]))

    assert exchange.betas == ("a", "b")
    assert "k3y" not in repr(exchange)
