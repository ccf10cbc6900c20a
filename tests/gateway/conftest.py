import asyncio
from types import SimpleNamespace

import pytest

from support.gateway_harness import Upstream, open_gateway
from warmfront.testing import FakeProvider


@pytest.fixture(autouse=True)
def _quick_shutdowns(monkeypatch):
    """Uvicorn naps for a fifth of a second as it stops, and nearly every test here starts one."""
    hasty = {**vars(asyncio), "sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    monkeypatch.setattr("uvicorn.server.asyncio", SimpleNamespace(**hasty))


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture(params=["proxy", "sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def gateway(kind, upstream, tmp_path):
    with open_gateway(kind, upstream.url, tmp_path) as opened:
        yield opened


@pytest.fixture
def proxy(upstream, tmp_path):
    with open_gateway("proxy", upstream.url, tmp_path) as opened:
        yield opened


@pytest.fixture
def provider(upstream):
    """A provider that follows the caching rules answers at `upstream`."""
    fake = FakeProvider()
    upstream.script = lambda visit: visit.answer_as(fake)
    return fake
