import pytest

from tests.gateway.harness import Upstream, open_door
from warmfront.testing import FakeProvider


@pytest.fixture
def upstream():
    with Upstream() as server:
        yield server


@pytest.fixture(params=["proxy", "sync", "async"])
def kind(request):
    return request.param


@pytest.fixture
def door(kind, upstream, tmp_path):
    with open_door(kind, upstream.url, tmp_path) as opened:
        yield opened


@pytest.fixture
def proxy(upstream, tmp_path):
    with open_door("proxy", upstream.url, tmp_path) as opened:
        yield opened


@pytest.fixture
def provider(upstream):
    """A provider that follows the caching rules answers at `upstream`."""
    fake = FakeProvider()
    upstream.script = lambda visit: visit.answer_as(fake)
    return fake
