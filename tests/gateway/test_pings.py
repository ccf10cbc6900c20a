import json
import threading

import httpx2
import msgspec
import pytest

from support.gateway_harness import (
    KEY,
    MODEL,
    PATIENCE_S,
    chat,
    ledger,
    open_gateway,
    proxy_process,
    wait_until,
)
from warmfront.cache.prices import PriceBook
from warmfront.gateway.budget import FileBudget
from warmfront.policy.planner import Learned
from warmfront.testing import FakeProvider

RATES = PriceBook().rates("anthropic", MODEL)
DUE_S = 290


def converse(gateway, conversations=1, **fields):
    """Two turns each, after which a pause is worth a ping."""
    before = len(gateway.recorded(0))
    for number in range(conversations):
        for turn in (1, 2):
            gateway.post(
                chat(turn, f"s{number}-", **fields), headers=KEY | {"idempotency-key": "1"}
            )
    gateway.recorded(before + 2 * conversations)


def pause(gateway, provider, seconds=DUE_S):
    provider.clock.advance(seconds)
    gateway.pipeline.pinger.send_due()


def pings(upstream):
    return [visit for visit in upstream.visits if json.loads(visit.body)["max_tokens"] == 0]


def charged_usd(state_dir, provider):
    return sum(c.micro_usd for c in FileBudget(state_dir, 0).charges(provider.clock())) / 1e6


def write_usd(provider):
    return provider.calls[1].usage.prompt_tokens * RATES.short_write


@pytest.fixture
def opened(upstream, provider, tmp_path, monkeypatch):
    monkeypatch.setattr("warmfront.gateway.pinger._POLL_S", 0.02)

    def open_with(usd, kind="proxy"):
        options = {"keep_warm_usd_per_day": usd, "clock": provider.clock}
        return open_gateway(kind, upstream.url, tmp_path, **options)

    return open_with


def test_a_ping_carries_a_conversation_over_a_pause(kind, opened, upstream, provider, tmp_path):
    with opened(1.0, kind) as gateway:
        converse(gateway, stream=True)
        provider.clock.advance(DUE_S)
        gateway.recorded(3)
        provider.clock.advance(200)
        gateway.post(chat(3, "s0-"))
        rows = gateway.recorded(4)

    second, ping, third = provider.calls[1:]
    assert ping.body == {k: v for k, v in second.body.items() if k != "stream"} | {"max_tokens": 0}
    assert (ping.headers["x-api-key"], ping.headers.get("idempotency-key")) == ("test-key", None)
    assert third.usage.read_tokens == ping.usage.read_tokens > 1000
    assert [row.ping for row in rows] == [False, False, True, False]
    assert rows[3].ping_saved_usd > 0
    assert charged_usd(tmp_path, provider) == pytest.approx(RATES.input_usd(ping.usage), abs=1e-6)


def test_there_are_no_pings_unless_asked(opened):
    with opened(0.0) as gateway:
        converse(gateway)

        assert gateway.pipeline.pinger is None
        assert gateway.pipeline.policy.next_ping_s is None


def test_a_request_that_forbids_an_empty_reply_is_not_pinged(opened, upstream, provider):
    with opened(1.0) as gateway:
        converse(gateway, thinking={"type": "enabled", "budget_tokens": 1024})
        pause(gateway, provider)

    assert pings(upstream) == []


def test_a_prefix_gets_no_ping_after_one_has_missed(opened, upstream, provider):
    with opened(1.0) as gateway:
        converse(gateway)
        forgetful = FakeProvider(clock=provider.clock)
        upstream.script = lambda visit: visit.answer_as(forgetful)
        for _ in range(3):
            pause(gateway, provider)

    assert [call.usage.read_tokens for call in forgetful.calls] == [0]


def test_the_cap_holds_when_many_pings_miss_at_once(opened, upstream, provider, tmp_path):
    with opened(cap_usd := 0.1) as gateway:
        converse(gateway, conversations=12)
        forgetful = FakeProvider(clock=provider.clock)
        upstream.script = lambda visit: visit.answer_as(forgetful)
        pause(gateway, provider)

    billed_usd = sum(RATES.input_usd(call.usage) for call in forgetful.calls)
    assert cap_usd - 1.2 * write_usd(provider) < billed_usd <= cap_usd < 12 * write_usd(provider)


def test_a_ping_is_paid_for_on_disk_before_it_is_sent(opened, upstream, provider, tmp_path):
    looked = threading.Event()
    with opened(1.0) as gateway:
        converse(gateway)
        upstream.script = lambda visit: (looked.wait(PATIENCE_S), visit.reset())
        provider.clock.advance(DUE_S)
        wait_until(lambda: pings(upstream))

        assert charged_usd(tmp_path, provider) == pytest.approx(write_usd(provider), abs=1e-6)
        looked.set()
        gateway.recorded(3)
    assert charged_usd(tmp_path, provider) == pytest.approx(write_usd(provider), abs=1e-6)

    upstream.script = lambda visit: visit.answer_as(provider)
    with opened(1.5 * write_usd(provider)) as restarted:
        converse(restarted)
        pause(restarted, provider)
    assert len(pings(upstream)) == 1


# Pings fall due at once, rather than after 285 seconds.
HASTE = """
from warmfront.gateway import pinger
from warmfront.policy import pings
pinger._POLL_S, pings.ping_interval_s = 0.02, lambda ttl_s: 0
"""


def test_the_cap_and_the_ledger_survive_a_kill_in_mid_ping(upstream, provider, tmp_path):
    upstream.script = lambda v: v.hang() if v in pings(upstream) else v.answer_as(provider)
    flags = ("--keep-warm", "0.02")

    def talk(process):
        for turn in (1, 2):
            httpx2.post(f"{process.url}/v1/messages", json=chat(turn), headers=KEY)

    with proxy_process(upstream.url, tmp_path, *flags, prelude=HASTE) as process:
        talk(process)
        wait_until(lambda: pings(upstream) and len(ledger(tmp_path / "state")) == 2)
        process.kill()
    with proxy_process(upstream.url, tmp_path, *flags, prelude=HASTE) as process:
        talk(process)
        wait_until(lambda: "could pass the daily cap" in process.log.read_text())

    assert write_usd(provider) < 0.02 < 2 * write_usd(provider)
    assert len(pings(upstream)) == 1
    assert len(ledger(tmp_path / "state")) == 4


def test_a_slow_ping_does_not_make_the_next_one_late(opened, upstream, provider):
    with opened(1.0) as gateway:
        converse(gateway)
        provider.clock.advance(100)
        for turn in (1, 2):
            gateway.post(chat(turn, "later"))
        gateway.recorded(4)
        upstream.script = lambda visit: visit.hang()
        for count, seconds in ((1, DUE_S - 100), (2, 100)):
            provider.clock.advance(seconds)
            wait_until(lambda count=count: len(pings(upstream)) == count)

        assert not any(visit.abandoned for visit in pings(upstream))


def test_a_refused_ping_costs_nothing(opened, upstream, provider, tmp_path):
    with opened(1.0) as gateway:
        converse(gateway)
        upstream.script = lambda visit: visit.answer(429, "{}")
        pause(gateway, provider)

    assert (len(pings(upstream)), charged_usd(tmp_path, provider)) == (1, 0)


def test_an_entry_that_expired_while_the_machine_slept_is_not_pinged(opened, upstream, provider):
    with opened(1.0) as gateway:
        converse(gateway)
        pause(gateway, provider, 301)

    assert pings(upstream) == []


CALL = {"type": "function_call", "call_id": "c", "name": "time", "arguments": "{}"}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("item", "kind"), [(CALL, "TOOL_CALL"), ({"type": "message"}, "END_OF_TURN")]
)
def test_a_responses_tool_call_is_no_end_of_a_turn(upstream, tmp_path, streamed, item, kind):
    usage = {"input_tokens": 3000, "input_tokens_details": {"cached_tokens": 2900}}
    whole = {"model": "gpt-5.6", "status": "completed", "usage": usage, "output": [item]}
    events = [{"type": "response.output_item.added", "item": item}]
    events.append({"type": "response.completed", "response": whole | {"output": []}})
    stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
    upstream.script = lambda visit: visit.answer(200, stream if streamed else json.dumps(whole))
    with open_gateway("sync", upstream.url, tmp_path, keep_warm_usd_per_day=1) as gateway:
        for turns in (1, 2):
            gateway.post(
                {"model": "gpt-5.6", "input": chat(turns + 40)["messages"]}, "/v1/responses"
            )
        lessons = msgspec.msgpack.decode(gateway.pipeline.policy.learned(), type=Learned)

    assert [pause.kind.name for pause in lessons.pauses] == [kind]
