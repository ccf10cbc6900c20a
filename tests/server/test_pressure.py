"""Clients that leave, full queues and failing models, on a tiny model that never stops talking."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import psutil
import pytest

from support.engine_driver import TORCH
from support.server_harness import server, wait_until
from tests.server.on_torch import torch_server
from tests.server.prompts import FIVE_MINUTES, PASSAGE, body, greedy, split, total, user
from warmfront.web import runner


@pytest.fixture(params=["default", TORCH])
def small(request, tiny, tmp_path):
    start = torch_server if request.param == "torch" else server
    with start(tmp_path, tiny, min_tokens=64, max_queue=2, context_tokens=1000) as running:
        yield running


def send_only(served, request):
    connection = socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2])))
    content = json.dumps(request)
    head = f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}"
    connection.sendall(f"{head}\r\n\r\n{content}".encode())
    return closing(connection)


def hold_the_model(served, monkeypatch):
    """Each forward pass takes a permit. Returns the permits and the passes begun."""
    permits, begun, engine = threading.Semaphore(0), [], served.service.engine

    def run(feeds, run=engine.run):
        begun.append(feeds)
        permits.acquire(timeout=0.05 if begun[0] is None else 60)
        return run(feeds)

    monkeypatch.setattr(engine, "run", run)
    return permits, begun


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_the_work_and_frees_its_pages(small, monkeypatch, stream):
    permits, begun = hold_the_model(small, monkeypatch)
    with send_only(small, body(marker=None, max_tokens=200, temperature=0, stream=stream)):
        permits.release(3)
        wait_until(lambda: len(begun) == 4)
    begun[0] = None
    permits.release()
    wait_until(lambda: small.used_pages() == 0)
    assert len(begun) < 100


def test_a_full_queue_answers_529_and_disturbs_nobody(small, monkeypatch):
    permits, _ = hold_the_model(small, monkeypatch)
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(small.anthropic().messages.create, **body()) for _ in range(3)]
        wait_until(lambda: any(call.done() for call in calls))
        permits.release(100)
    [refused] = [call.exception() for call in calls if call.exception()]
    assert (refused.status_code, refused.body["error"]["type"]) == (529, "overloaded_error")


@pytest.mark.parametrize("stream", [False, True])
def test_a_model_that_fails_in_mid_reply_fails_that_request_alone(small, monkeypatch, stream):
    def run(feeds, run=small.service.engine.run):
        if feeds[0].decoding:
            raise RuntimeError("injected")
        return run(feeds)

    monkeypatch.setattr(small.service.engine, "run", run)
    with pytest.raises(anthropic.APIStatusError) as raised:
        list(greedy(small.anthropic(), **body(max_tokens=5), stream=stream))
    assert raised.value.body["error"]["type"] == "api_error"
    assert split(small.anthropic().messages.create(**body()))[0] > 0


@pytest.mark.parametrize(("stream", "kind"), [(False, "overloaded_error"), (True, "api_error")])
def test_a_request_that_outlasts_the_server_gets_the_apis_error(
    tiny, tmp_path, monkeypatch, stream, kind
):
    monkeypatch.setattr(runner, "_SHUTDOWN_GRACE_S", 0.01)
    with ThreadPoolExecutor(1) as pool, server(tmp_path, tiny) as served:
        permits, begun = hold_the_model(served, monkeypatch)
        request = body(max_tokens=200, stream=stream)
        call = pool.submit(lambda: list(greedy(served.anthropic(), **request)))
        call.add_done_callback(lambda _: permits.release(1000))
        permits.release(3)
        wait_until(lambda: len(begun) == 4)
    assert call.exception().body["error"]["type"] == kind


def test_max_tokens_is_clamped_to_the_context_that_is_left(small):
    reply = greedy(small.anthropic(), **body("x" * 300, max_tokens=9000), timeout=60)
    assert (reply.stop_reason, total(reply) + reply.usage.output_tokens) == ("max_tokens", 1000)


def test_a_declined_write_is_not_reported_and_its_miss_is_called_evicted(tiny, tmp_path):
    with server(tmp_path, tiny, min_tokens=64, cache_memory_bytes=1000) as served:
        create = served.anthropic().messages.with_raw_response.create
        first, second = create(**body()), create(**body())
    assert split(first.parse()) == split(second.parse()) == (0, 0)
    assert second.headers["warmfront-cache-miss"].startswith("evicted")


def test_auto_cache_marks_a_conversation_that_has_no_markers(tiny, tmp_path):
    with server(tmp_path, tiny, min_tokens=64, auto_cache=True) as served:
        turns, cached = [user("One?")], 0
        for _ in range(3):
            reply = served.anthropic().messages.create(**body(marker=None, messages=turns))
            assert split(reply)[0] == cached < sum(split(reply))
            cached = sum(split(reply))
            turns += [{"role": "assistant", "content": "Yes."}, user("And?")]


def test_auto_cache_blames_no_miss_on_its_own_marker_under_the_minimum(tiny, tmp_path):
    with server(tmp_path, tiny, min_tokens=700, auto_cache=True) as served, served.http() as http:
        for marker, blamed in ((None, False), (FIVE_MINUTES, True)):
            request = body(system=f"{marker} {PASSAGE[:600]}", marker=marker)
            *_, repeat = (http.post("/v1/messages", json=request) for _ in range(3))
            assert ("warmfront-cache-miss" in repeat.headers) == blamed


def test_a_soak_with_cancellations_ends_with_every_page_free_and_memory_flat(tiny, tmp_path):
    def visit(seed):
        rng = random.Random(seed)
        request = body(f"Q{seed}", f"{rng.randrange(12)}{PASSAGE}", max_tokens=rng.randrange(1, 6))
        request["cache_control"] = FIVE_MINUTES
        if rng.random() < 0.3:
            with send_only(served, request | {"stream": True, "max_tokens": 50}) as connection:
                connection.recv(rng.randrange(2))
        else:
            client.post("/v1/messages", json=request).raise_for_status()

    def soak(seeds):
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(visit, seeds))
        # A request whose client has left may still arrive and write, so time must keep passing.
        wait_until(lambda: served.clock.advance(301) or served.used_pages() == 0, 30)
        return psutil.Process().memory_info().rss

    # The first round fills the pool. A larger one would be touched as far as the spares of
    # cancelled requests happened to reach, and in huge pages, 32 MiB at a time.
    sizes = {
        "cache_memory_bytes": 10**6,
        "cache_disk_bytes": 4 * 10**6,
        "working_memory_bytes": 12 * 2**20,
        "side_memory_bytes": 4 * 2**20,
    }
    with server(tmp_path, tiny, min_tokens=64, **sizes) as served, served.http("") as client:
        warmed_bytes = soak(range(450))
        assert soak(range(450, 750)) - warmed_bytes < 30 * 2**20
    assert list(tmp_path.rglob("*.kv")) == []


def test_a_server_that_is_never_idle_still_saves_its_entries(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("warmfront.server.scheduling.worker._SETTLE_S", 3600)
    with server(tmp_path, tiny, min_tokens=64, cache_disk_bytes=10**9) as served:
        create = served.anthropic().messages.create
        wait_until(lambda: create(**body()) and any(tmp_path.rglob("*.entry")))
