"""Several proxies that share a real Valkey."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.gateway_harness import (
    KEY,
    MODEL,
    PATIENCE_S,
    ask,
    chat,
    ledger,
    open_gateway,
    proxy_process,
    wait_until,
)
from tests.gateway.valkey.server import ValkeyServer
from warmfront.cache.prices import PriceBook
from warmfront.cli import main
from warmfront.gateway.budget import BudgetError, new_charge
from warmfront.testing import FakeProvider

pytestmark = pytest.mark.extras

RATES = PriceBook().rates("anthropic", MODEL)
DUE_S = 290


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setenv("WARMFRONT_SECRET", "the same on every replica")
    monkeypatch.setattr("warmfront.gateway.valkey.budget.GRACE_S", 0)
    monkeypatch.setattr("warmfront.gateway.valkey.budget.SYNC_EVERY_S", 0)
    monkeypatch.setattr("warmfront.gateway.valkey.replicas._FOLLOW_MS", 20)
    monkeypatch.setattr("warmfront.gateway.valkey.replicas._RETRY_S", 0.05)


@pytest.fixture
def valkey(tmp_path):
    with ValkeyServer(tmp_path) as server:
        yield server


@pytest.fixture
def join(valkey, upstream, provider, tmp_path):
    """Opens one more proxy."""
    with ExitStack() as stack:

        def join(name, cap_usd=0.0, stack=stack):
            options = {"valkey_url": valkey.url, "keep_warm_usd_per_day": cap_usd}
            opened = open_gateway("proxy", upstream.url, tmp_path / name, **options)
            gateway = stack.enter_context(opened)
            gateway.pipeline.clock = provider.clock
            return gateway

        yield join


def spends(gateway, usd):
    """Whether the shared budget grants this, once it gives an answer."""

    def answer():
        with suppress(BudgetError):
            return [gateway.pipeline.replicas.budget.reserve(new_charge(usd, time.time()))]

    return wait_until(answer)[0]


def converse(gateway, name):
    """Two turns, after which a pause is worth a ping, in a workspace of their own."""
    for turn in (1, 2):
        assert gateway.post(chat(turn, name), headers={"x-api-key": name}).status_code == 200


def pause(provider, *gateways):
    provider.clock.advance(DUE_S)
    with ThreadPoolExecutor(len(gateways)) as pool:
        list(pool.map(lambda gateway: gateway.pipeline.pinger.send_due(), gateways))


def pings(upstream):
    return [visit for visit in upstream.visits if json.loads(visit.body)["max_tokens"] == 0]


def requests_by_origin(url):
    totals = {}
    for family in text_string_to_metric_families(httpx2.get(f"{url}/metrics").text):
        for sample in family.samples:
            if sample.name == "warmfront_requests_total":
                origin = sample.labels["origin"]
                totals[origin] = totals.get(origin, 0) + sample.value
    return totals


@pytest.mark.parametrize(("shared", "writers"), [(True, 1), (False, 3)])
def test_a_cold_burst_over_three_proxies_writes_once(valkey, upstream, tmp_path, shared, writers):
    provider, three_came = FakeProvider(clock=time.time, answer_delay_s=1), threading.Event()

    def slowly(visit):
        """The first answer takes a second, and nothing can be read before it."""
        if len(upstream.visits) >= 3:
            three_came.set()
        three_came.wait(0 if shared else PATIENCE_S)
        answer = provider.answer("POST", upstream.url + visit.target, visit.headers, visit.body)
        time.sleep(provider.answer_delay_s)
        visit.answer(answer.status, b"".join(answer.chunks), [("content-type", "application/json")])

    upstream.script = slowly
    flags = ["--valkey", valkey.url] if shared else []
    with ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        opened = (proxy_process(upstream.url, tmp_path / name, *flags) for name in "abc")
        urls = [proxy.url for proxy in pool.map(stack.enter_context, opened)]

        def post(number):
            url = f"{urls[number % 3]}/v1/messages"
            return httpx2.post(url, json=ask(f"{number}?"), headers=KEY, timeout=PATIENCE_S).json()

        usages = [reply["usage"] for reply in pool.map(post, range(12))]
    assert sum(usage["cache_read_input_tokens"] > 1000 for usage in usages) == 12 - writers
    assert sum(usage["cache_creation_input_tokens"] > 1000 for usage in usages) == writers


def test_a_leader_that_fails_lets_another_proxy_lead(join, valkey, upstream, provider):
    first, second = join("a"), join("b")
    upstream.script = lambda visit: visit.answer(529, "{}")
    assert first.post(ask()).status_code == 529
    upstream.script = lambda visit: visit.answer_as(provider)
    wait_until(lambda: not valkey.client().keys("*lead*"))

    assert second.post(ask()).json()["usage"]["cache_creation_input_tokens"] > 1000


def test_a_turn_at_one_proxy_ends_the_pause_at_another(join, upstream, provider):
    first, second = join("a", 1.0), join("b", 1.0)
    assert all(spends(gateway, 0) for gateway in (first, second))
    converse(first, "s")
    first.recorded(2)
    provider.clock.advance(1)
    second.post(chat(3, "s"), headers={"x-api-key": "s"})
    first.recorded(3)
    pause(provider, first, second)

    assert [len(json.loads(visit.body)["messages"]) for visit in pings(upstream)] == [5]


def test_three_proxies_together_stay_under_the_cap(join, upstream, provider):
    gateways = [join(name, cap_usd := 0.1) for name in "abc"]
    for number in range(12):
        converse(gateways[number % 3], f"s{number}")
    assert all(gateway.recorded(24) and spends(gateway, 0) for gateway in gateways)
    forgetful = FakeProvider(clock=provider.clock)
    upstream.script = lambda visit: visit.answer_as(forgetful)
    pause(provider, *gateways)

    write_usd = provider.calls[1].usage.prompt_tokens * RATES.short_write
    billed_usd = sum(RATES.input_usd(call.usage) for call in forgetful.calls)
    assert cap_usd - 1.2 * write_usd < billed_usd <= cap_usd < 12 * write_usd


@pytest.mark.parametrize("loss", ["restart", "old snapshot", "flush"])
def test_the_cap_outlives_valkey_and_the_replica_that_spent(join, valkey, loss):
    survivor = join("a", 1.0)
    assert spends(survivor, 0.2)
    if loss == "old snapshot":
        valkey.client().save()
    with ExitStack() as stack:
        assert spends(join("b", 1.0, stack), 0.5)
    wait_until(lambda: len(survivor.pipeline.replicas.budget._seen) >= 2)
    if loss == "flush":
        valkey.client().flushall()
    else:
        valkey.stop()
        valkey.start()

    assert not spends(survivor, 0.31)
    newcomer = join("c", 1.0)
    assert not spends(newcomer, 0.31)
    assert spends(newcomer, 0.29)


def test_a_new_valkey_grants_nothing_until_all_could_state_their_charges(join, valkey, monkeypatch):
    monkeypatch.setattr("warmfront.gateway.valkey.budget.GRACE_S", 3600)
    budget = join("a", 1.0).pipeline.replicas.budget
    wait_until(lambda: budget._epoch)

    with pytest.raises(BudgetError, match="just started"):
        budget.reserve(new_charge(0.01, time.time()))


@pytest.mark.parametrize("outage", ["stopped", "frozen", "full"])
def test_an_outage_fails_no_request_and_stops_pings(join, valkey, upstream, provider, outage):
    def limit_memory(size_bytes):
        return lambda: valkey.client().config_set("maxmemory", size_bytes)

    begin, end = {
        "stopped": (valkey.stop, valkey.start),
        "frozen": (valkey.freeze, valkey.thaw),
        "full": (limit_memory(1), limit_memory(0)),
    }[outage]
    gateways = [join(name, 1.0) for name in "ab"]
    converse(gateways[0], "before")
    assert all(gateway.recorded(2) and spends(gateway, 0) for gateway in gateways)

    begin()
    converse(gateways[0], "during")
    converse(gateways[1], "elsewhere")
    assert all(gateway.recorded(4) for gateway in gateways)
    pause(provider, *gateways)
    assert pings(upstream) == []
    assert all(call.usage.read_tokens > 1000 for call in provider.calls[1::2])

    end()
    converse(gateways[1], "after")
    assert all(gateway.recorded(8) and spends(gateway, 0) for gateway in gateways)
    assert [len(gateway.recorded(8)) for gateway in gateways] == [8, 8]
    pause(provider, gateways[1])
    assert any(b"after" in visit.body for visit in pings(upstream))


def test_a_proxy_starts_without_valkey_and_joins_later(join, valkey):
    valkey.stop()
    first = join("a")
    assert first.post(ask()).status_code == 200
    valkey.start()

    assert len(join("b").recorded(1)) == 1


def test_metrics_and_report_cover_every_replica_once(join, valkey, tmp_path, capsys):
    gateways = [join(name) for name in "abc"]
    for gateway in gateways:
        gateway.pipeline.clock = time.time
    for number in range(5):
        gateways[number % 3].post(ask(f"{number}?"))
    assert all(gateway.recorded(5) for gateway in gateways)
    # As when an answer was lost, and the sender tries again.
    client, stream = valkey.client(), "{warmfront}:v1:rows"
    for _, fields in client.xrange(stream):
        client.xadd(stream, fields)
    gateways[2].post(ask("5?"))
    assert all(gateway.recorded(6) for gateway in gateways)

    assert [requests_by_origin(gateway.url) for gateway in gateways] == [
        {"local": 2, "peer": 4}
    ] * 3
    assert len({row.workspace for row in ledger(tmp_path / "a")}) == 1
    for names in ("a", "abc"):
        capsys.readouterr()
        assert main(["report", "--json", *(str(tmp_path / name) for name in names)]) == 0
        assert json.loads(capsys.readouterr().out)["totals"]["requests"] == 6


def test_valkey_is_told_no_key_and_no_prompt(join, valkey, provider, tmp_path):
    valkey.stop()
    valkey.start("--appendonly", "yes", "--appendfsync", "always")
    gateway, peer = join("a", 1.0), join("b")
    assert spends(gateway, 0)
    key = {"x-api-key": "canary-key"}
    for turn, system in ((1, "canary"), (2, "canary"), (2, "canary-b"), (3, "canary-b")):
        tool = {"name": "canary", "input_schema": {"properties": {system: {"type": "string"}}}}
        gateway.post(chat(turn, system, tools=[tool], metadata={"user_id": "canary"}), headers=key)
    converse(gateway, "canary-2")
    gateway.recorded(6)
    pause(provider, gateway)
    rows = peer.recorded(7)

    assert any(row.miss for row in rows)
    assert any(row.ping for row in rows)
    told = b"".join(path.read_bytes() for path in tmp_path.rglob("*.aof"))
    assert all(word in told for word in (b"lead:", b"news", b"rows", b"budget", MODEL.encode()))
    assert b"canary" not in told


def test_a_password_comes_from_the_environment(upstream, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "warmfront")
    with ValkeyServer(tmp_path, "--requirepass", "right-canary") as valkey:
        for password, works in (("wrong-canary", False), ("right-canary", True)):
            monkeypatch.setenv("WARMFRONT_VALKEY_PASSWORD", password)
            with open_gateway("proxy", upstream.url, tmp_path, valkey_url=valkey.url) as gateway:
                assert gateway.post(ask()).status_code == 200
                assert gateway.pipeline.replicas.connected is works
    assert "invalid username-password" in caplog.text
    assert "canary" not in caplog.text


@pytest.mark.parametrize(
    "url", ["127.0.0.1:1", "valkey://:canary@127.0.0.1:port", "valkey://:canary@127.0.0.1:1?a=b"]
)
def test_a_bad_url_is_refused_without_being_quoted(url, upstream, tmp_path, capsys):
    flags = ["--port", "0", "--state-dir", str(tmp_path), "--valkey", url]
    assert main(["proxy", upstream.url, *flags]) == 2
    message = capsys.readouterr().err
    assert "valkey://HOST" in message
    assert "canary" not in message
