import pytest

from warmfront.monitor import Monitor


@pytest.fixture(autouse=True)
def _no_keys_from_the_environment(monkeypatch):
    for name in ("WARMFRONT_ADMIN_KEY", "WARMFRONT_SECRET", "WARMFRONT_ALERT_WEBHOOK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def open_monitor(tmp_path):
    opened = []

    def open_one(folder="state", **options):
        opened.append(Monitor(tmp_path / folder, "proxy", **options))
        return opened[-1]

    yield open_one
    for each in opened:
        each.close()


@pytest.fixture
def monitor(open_monitor):
    return open_monitor()
