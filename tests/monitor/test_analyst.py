import pickle

from warmfront.apis.exchange import make_exchange
from warmfront.cache.catalog import Catalog
from warmfront.gateway.wire import Request
from warmfront.ledger import read_ledger
from warmfront.monitor import Monitor


def asked(hour):
    system = f"It is {hour}:00. " + "Parcels leave at noon. " * 400
    messages = [{"role": "user", "content": "When?"}]
    body = {"model": "claude-sonnet-4-6", "system": system, "messages": messages}
    return make_exchange(body | {"cache_control": {"type": "ephemeral"}})


def test_diagnosis_in_another_process_finds_misses_and_outlives_that_process(tmp_path):
    monitor = Monitor(tmp_path, "proxy", load_catalog=Catalog)
    monitor._apart._child.kill()
    monitor._apart._child.wait()
    for hour in (10, 11):
        monitor.observe(asked(hour))
    monitor.close()

    first, second = read_ledger(monitor.ledger)
    assert (first.miss, second.miss.cause) == (None, "system_changed")
    assert monitor._apart._child.poll() is not None


def test_that_process_is_given_no_key():
    request = Request("http://127.0.0.1", "/?key=hush", [(b"x-api-key", b"hush")], [b"{", b"}"])

    assert b"hush" not in pickle.dumps(request)
    assert pickle.loads(pickle.dumps(request)).body == b"{}"
