"""What a client sees of spares, long prefills and the queue, on a tiny model."""

import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from support.server_harness import server, wait_until
from support.tiny_models import write_tiny_hybrid
from tests.server.prompts import PASSAGE, body, greedy, split, total, user, words
from tests.server.test_pressure import hold_the_model
from warmfront.chat.vocabulary import Vocabulary
from warmfront.server.http import answering, request_queue
from warmfront.server.scheduling import worker

REUSED, MISS = "warmfront-reused-tokens", "warmfront-cache-miss"


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    with server(tmp_path_factory.mktemp("state"), tiny, min_tokens=64, max_queue=4) as running:
        yield running


def ask(running, key, **fields):
    response = running.anthropic(key).messages.with_raw_response.create(**body(**fields))
    return response.parse(), response.headers


def chat(running, key, question="Why?", **fields):
    messages = [{"role": "system", "content": PASSAGE}, {"role": "user", "content": question}]
    create = running.openai(key).chat.completions.with_raw_response.create
    response = create(model="m", messages=messages, max_tokens=1, **fields)
    return response.parse().usage, response.headers


def test_after_expiry_usage_shows_the_miss_and_the_header_shows_the_reuse(small, key, caplog):
    caplog.set_level(logging.INFO)
    first, cold = ask(small, key)
    small.clock.advance(301)
    again, headers = ask(small, key)

    assert split(again) == split(first)
    assert (cold[REUSED], headers[REUSED]) == ("0", str(total(first) - 1))
    assert headers[MISS].startswith("expired")
    assert ask(small, f"{key}-other")[1][REUSED] == "0"
    wait_until(lambda: f"reused={headers[REUSED]}" in caplog.text)
    registry = small.monitor.metrics.registry
    assert registry.get_sample_value("warmfront_reused_tokens_total") >= int(headers[REUSED])


@pytest.mark.parametrize(("retention", "reads"), [("24h", True), ("in_memory", False)])
def test_a_long_retention_outlasts_a_pause(tiny, tmp_path, retention, reads):
    with server(tmp_path, tiny, min_tokens=64, strict_cache=True) as running:
        chat(running, "k", prompt_cache_retention=retention)
        chat(running, "k", "And a question that is long enough to make an entry of its own? " * 3)
        running.clock.advance(23 * 3600)
        usage, headers = chat(running, "k", "How?", prompt_cache_retention=retention)
        assert (usage.prompt_tokens_details.cached_tokens > 0) == reads
        running.clock.advance(25 * 3600)
        usage, headers = chat(running, "k", "How?", prompt_cache_retention=retention)
        assert (usage.prompt_tokens_details.cached_tokens, headers[REUSED]) == (0, "0")


def test_a_chat_completion_reports_its_reuse_and_tokenises_only_its_tail(small, key, monkeypatch):
    chat(small, key)
    tokenised = []

    def encode(self, *arguments, encode=Vocabulary.encode, **options):
        tokenised.extend(ids := encode(self, *arguments, **options))
        return ids

    monkeypatch.setattr(Vocabulary, "encode", encode)
    usage, headers = chat(small, key, "How?")

    details = usage.prompt_tokens_details
    assert usage.prompt_tokens - 40 < details.cached_tokens == int(headers[REUSED])
    assert 0 < len(tokenised) < usage.prompt_tokens / 4


def test_an_unmarked_chat_with_a_hybrid_model_computes_only_its_new_turns(tmp_path):
    model, history = write_tiny_hybrid(tmp_path / "model"), []
    with server(tmp_path, model, engine="openvino") as running:
        for turn in range(3):
            history.append(user(f"Question {turn}"))
            fields = {"marker": None, "messages": history, "max_tokens": 20}
            reply, headers = ask(running, "k", **fields, extra_body={"temperature": 0})
            assert words(reply) == words(
                greedy(running.anthropic(f"cold-{turn}"), **body(**fields))
            )
            assert (total(reply) - int(headers[REUSED]) < 100) == (turn > 0)
            history.append({"role": "assistant", "content": words(reply)})
            wait_until(lambda: not running.on_worker(running.service.worker.scheduler.idle))


def test_a_slow_prefill_sends_its_headers_early_and_may_be_resumed(small, key, monkeypatch, caplog):
    monkeypatch.setattr(answering, "PING_S", 0.05)
    monkeypatch.setattr(worker, "PROGRESS_S", 0)
    caplog.set_level(logging.INFO)
    ask(small, key, system=f"A{PASSAGE * 3}")
    permits, begun = hold_the_model(small, monkeypatch)
    request = body(system=f"B{PASSAGE * 3}")

    with small.anthropic(key).messages.stream(**request) as stream:
        assert stream.response.headers[MISS].startswith("system_changed")
        assert int(stream.response.headers[REUSED]) == 0
        permits.release(2)
        wait_until(lambda: len(begun) == 3)
        [prefill] = small.service.cache_view().prefills
    wait_until(lambda: not small.service.worker._calls.empty())
    permits.release(100)
    reply, headers = ask(small, key, system=f"B{PASSAGE * 3}")

    assert (split(reply)[0], int(headers[REUSED])) == (0, 3 * 512)
    assert headers[MISS].startswith("system_changed")
    assert prefill[1:] == (1024, total(reply))
    assert f"computed=1024 of={total(reply)}" in caplog.text


def test_stalled_uploads_keep_nobody_out_and_time_out(small, monkeypatch):
    monkeypatch.setattr(request_queue, "STALL_S", 0.5)
    address = "127.0.0.1", int(small.url.rpartition(":")[2])
    head = b"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\nx-api-key: k\r\n"
    head += b"content-length: 99\r\n\r\n{"
    with ExitStack() as stack:
        stalled = [
            stack.enter_context(closing(socket.create_connection(address, 30))) for _ in range(8)
        ]
        for connection in stalled:
            connection.sendall(head)
        assert ask(small, "k")[0].stop_reason
        assert {connection.recv(12) for connection in stalled} == {b"HTTP/1.1 408"}


def test_a_key_that_fills_the_queue_makes_way_for_another(small, key, monkeypatch):
    permits, _ = hold_the_model(small, monkeypatch)
    with ThreadPoolExecutor(6) as pool:
        flood = [pool.submit(ask, small, f"{key}-flood") for _ in range(5)]
        wait_until(lambda: sum(call.done() for call in flood) == 1)
        other = pool.submit(ask, small, key)
        wait_until(lambda: sum(call.done() for call in flood) == 2)
        permits.release(1000)

    assert other.result()[0].stop_reason
    assert [call.exception().status_code for call in flood if call.exception()] == [529, 529]
