"""A template's date is the real one, and stays fixed for the life of a cached prefix."""

from contextlib import contextmanager
from datetime import datetime

import pytest

from support.server_harness import server
from support.tiny_models import CHATML, write_tiny_model
from tests.stored.serving import REQUESTS, SpellingEngine, ask

MIDNIGHT_S = datetime(2031, 3, 10).timestamp()


@pytest.fixture
def serving(tmp_path, monkeypatch):
    model = write_tiny_model(tmp_path / "m", template="{{ strftime_now('%-d %B') }}\n" + CHATML)
    monkeypatch.setenv("WARMFRONT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("warmfront.server.service.load_engine", lambda *_: SpellingEngine(600))
    sizes = {"cache_memory_bytes": 30 * 10**6, "cache_disk_bytes": 10**9, "context_tokens": 2048}

    @contextmanager
    def start(now_s):
        clock = [MIDNIGHT_S + now_s]
        monkeypatch.setattr("support.server_harness.Clock", lambda: lambda: clock[0])
        with server(tmp_path / "state", model, min_tokens=64, **sizes) as running:

            def ask_at(now_s, request, key="dummy"):
                clock[0] = MIDNIGHT_S + now_s
                return ask(running, request, key)

            yield ask_at

    return start


@pytest.mark.parametrize(("name", "ttl_s"), [("marked", 3600), ("automatic", 300)])
def test_a_prefix_keeps_its_date_past_midnight_and_a_restart_until_it_expires(serving, name, ttl_s):
    request = REQUESTS[name]
    with serving(-10) as ask_at:
        _, yesterday = ask_at(-10, request)
        kept = [ask_at(now_s, request) for now_s in (10, ttl_s)]
        _, today = ask_at(ttl_s, request, key="newcomer")
    with serving(2 * ttl_s - 1) as ask_at:
        kept.append(ask_at(2 * ttl_s - 1, request))
        expired = ask_at(3 * ttl_s, request)

    assert yesterday != today
    assert [(read > 0, said) for read, said in kept] == [(True, yesterday)] * 3
    assert expired == [0, today]
