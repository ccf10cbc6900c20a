"""Only a provider's bill moves the gateway's money. The reference shares no code with it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import httpx2
import pytest

from support import gateway_traffic as costs
from support.gateway_harness import FIRST_EVENT, LAST_EVENT, open_gateway, wait_until
from support.gateway_traffic import Gateway, Sent, about, direct, media, request, words
from support.reference_provider import Provider
from tests.gateway.standins import JSON
from tests.gateway.test_never_dearer import MARK, bound_usd
from warmfront.gateway import Transport
from warmfront.ledger import read_savings

CHAT = "/v1/chat/completions"


class Slow(Provider):
    """Requests that are under way together cannot read each other's writes."""

    def __init__(self, seconds=0.2):
        super().__init__()
        self._seconds, self._lock, self.under_way, self.most_at_once = (
            seconds,
            threading.Lock(),
            0,
            0,
        )
        self.accounts = iter(lambda: "", None)

    def __call__(self, visit):
        visit.answer(200, json.dumps(self.bill(visit.target, visit.body)), JSON)

    def bill(self, path, raw):
        with self._lock:
            before = dict(self._claude.entries)
            answer = self.answer(path, next(self.accounts), raw)
            written, self._claude.entries = self._claude.entries, before
            self.under_way += 1
            self.most_at_once = max(self.most_at_once, self.under_way)
        time.sleep(self._seconds)
        with self._lock:
            self._claude.entries.update(written)
            self.under_way -= 1
        return answer


def at_once(send, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert {response.status_code for response in pool.map(send, bodies)} == {200}


def writes(provider, tokens=5000):
    return sum(short > tokens for _, _, short, _ in provider.bills)


def plain_usd(provider):
    return 3e-6 * sum(map(sum, provider.bills))


def share_of_saving(cost_usd, traffic, **marked):
    direct_usd = direct(traffic).cost_usd
    return (direct_usd - cost_usd) / (direct_usd - direct(traffic, **marked).cost_usd)


def chat_stream(number, **fields):
    messages = [{"role": "system", "content": words("manual", 10_000)}]
    messages.append({"role": "user", "content": f"{number}?"})
    return {"model": "claude-sonnet-4-6", "stream": True, "messages": messages, **fields}


def router(provider, accounts, always_bills=False):
    def script(visit):
        answer = provider.answer(visit.target, next(accounts), visit.body)
        if not always_bills and b"include_usage" not in visit.body:
            del answer["usage"]
        visit.answer(200, f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n")

    return script


def test_streams_with_no_usage_earn_nothing_and_risk_nothing(gateway, upstream, tmp_path, caplog):
    upstream.script = router(provider := Provider(), map(str, count()))
    for number in range(30):
        gateway.post(chat_stream(number), CHAT)
    gateway.recorded(30)
    gateway.pipeline.accounts.flush()

    assert provider.cost_usd == pytest.approx(plain_usd(provider))
    assert read_savings(tmp_path) is None
    assert caplog.text.count("include_usage") == 1


@pytest.mark.parametrize("asks", [True, False], ids=["asked for", "given unasked"])
def test_streams_with_usage_keep_their_saving(proxy, upstream, asks):
    upstream.script = router(provider := Provider(), iter(str, None), always_bills=not asks)
    for number in range(30):
        fields = {"stream_options": {"include_usage": True}} if asks else {}
        proxy.post(chat_stream(number, **fields), CHAT)
        proxy.recorded(min(number + 1, 2))

    assert provider.cost_usd < 0.18 * plain_usd(provider)


def test_an_upstream_that_drops_the_usage_costs_one_write(tmp_path):
    gateway = Gateway(tmp_path)
    gateway.drops_usage = True
    for sent in costs.questions(20):
        gateway.send(sent)
    gateway.stop()

    assert (writes(gateway.provider), gateway.provider.bills[-1][1]) == (1, 0)


def test_files_at_once_are_not_guessed_and_leave_the_allowance_to_others(upstream, proxy):
    upstream.script = provider = Slow()
    at_once(proxy.post, [about(media(number, 60_000), "Sum it up.") for number in range(30)])
    assert provider.cost_usd == pytest.approx(plain_usd(provider))

    upstream.script, chat = (provider := Slow(0)), list(costs.conversations(100))
    for sent in chat:
        proxy.post(sent.body, headers={"x-api-key": "another"})
    assert share_of_saving(provider.cost_usd, chat, cache_control=MARK) > 0.95


@pytest.mark.parametrize(("tokens", "size_bytes"), [(20_000, 5_000_000), (60_000, 0), (1200, 0)])
def test_a_file_is_sized_by_its_first_bill(tokens, size_bytes):
    traffic = list(costs.questions_on_a_file(40, tokens, size_bytes))
    marked = {
        "messages": about(media("report", tokens) | {"cache_control": MARK}, "1?")["messages"]
    }

    assert share_of_saving(costs.through_gateway(traffic).cost_usd, traffic, **marked) > 0.9


def test_a_burst_on_one_new_file_waits_for_its_size(upstream, proxy):
    upstream.script = provider = Slow()
    at_once(proxy.post, [about(media("report", 20_000), f"{number}?") for number in range(24)])

    assert (writes(provider), sum(bill[1] > 0 for bill in provider.bills)) == (1, 22)


def burst_on(tokens, size=24):
    return [request(f"{n}?", system=words("manual", tokens)) for n in range(size)]


@pytest.mark.parametrize("reads", [0, 3])
def test_a_burst_on_a_dropped_prefix_writes_once(upstream, gateway, reads):
    upstream.script = provider = Slow()
    for body in burst_on(20_000, 1 + reads):
        gateway.post(body)
    gateway.recorded(1 + reads)
    provider.forget()
    at_once(gateway.post, burst_on(20_000))

    assert writes(provider) == 2
    assert provider.cost_usd < 0.25 * plain_usd(provider)


def test_a_burst_on_a_warm_prefix_does_not_wait_once_the_savings_cover_it(upstream, proxy):
    upstream.script = provider = Slow(0)
    for body in burst_on(20_000, 12):
        proxy.post(body)
    proxy.recorded(12)
    arrived = threading.Barrier(24, timeout=8)
    upstream.script = lambda visit: (arrived.wait(), provider(visit))
    at_once(proxy.post, burst_on(20_000))

    assert all(bill[1] >= 20_000 for bill in provider.bills[1:])


def test_a_burst_through_a_router_that_rotates_accounts_stays_within_the_bound(upstream, proxy):
    upstream.script = provider = Slow()
    provider.accounts = map(str, count())
    at_once(proxy.post, burst_on(20_000))

    assert provider.cost_usd <= bound_usd(plain_usd(provider), 0)


def test_on_anthropics_own_api_a_cold_burst_waits_only_for_the_write(tmp_path):
    provider = Slow(0.5)

    def answer(request):
        body = json.dumps(provider.bill(request.url.path, request.read()))
        return httpx2.Response(200, stream=httpx2.ByteStream(body.encode()))

    transport = Transport(httpx2.MockTransport(answer), state_dir=tmp_path)
    with httpx2.Client(transport=transport, base_url="https://api.anthropic.com") as client:
        at_once(lambda body: client.post("/v1/messages", json=body), burst_on(40_000, 12))

    assert (writes(provider), provider.most_at_once > 6) == (1, True)


def test_a_streams_stake_comes_back_with_its_first_event(upstream, proxy):
    done = threading.Event()

    def script(visit):
        visit.begin_stream()
        visit.write(FIRST_EVENT)
        done.wait(30)
        visit.write(LAST_EVENT)
        visit.write(b"")

    def balance_usd():
        with proxy.pipeline.policy.allowance() as allowance:
            return allowance.balance_usd

    upstream.script = script
    with proxy.stream(burst_on(40_000)[0]) as response:
        next(chunks := response.iter_raw())
        # The event bills a write of 3,000 tokens.
        wait_until(lambda: balance_usd() == pytest.approx(0.05 - 3000 * 0.75e-6, abs=2e-4))
        done.set()
        list(chunks)


@pytest.mark.parametrize("together", [False, True])
def test_gateways_on_one_folder_stake_the_balance_once(upstream, tmp_path, together):
    upstream.script = provider = Slow()
    with ExitStack() as stack:
        gateways = [
            stack.enter_context(open_gateway("sync", upstream.url, tmp_path)) for _ in range(5)
        ]
        prompts = [(gateway, request(words(n, 45_000))) for n, gateway in enumerate(gateways)]
        for some in [prompts] if together else [[each] for each in prompts]:
            at_once(lambda each: each[0].post(each[1]), some)

    assert writes(provider) == 1


@pytest.mark.parametrize("status", [400, 529], ids=["resent by us", "retried by the client"])
def test_sending_a_refused_request_again_is_no_repeat(upstream, tmp_path, status):
    provider, tries = Provider(), count()

    def script(visit):
        if next(tries) % 2 == 0 or status == 400:
            return visit.answer(status, '{"error": {"message": "No."}}', JSON)
        return visit.answer(200, json.dumps(provider.answer(visit.target, "", visit.body)), JSON)

    upstream.script = script
    with open_gateway("sync", upstream.url, tmp_path) as gateway:
        for number in range(30):
            for _ in range(1 if status == 400 else 2):
                gateway.post(request(words(number, 1200)))

    assert b"cache_control" in upstream.visits[0].body
    assert not any(b"cache_control" in visit.body for visit in upstream.visits[-10:])


def test_an_outage_costs_none_of_the_allowance(tmp_path):
    def refuse(request):
        raise httpx2.ConnectError("refused")

    transport = Transport(httpx2.MockTransport(refuse), state_dir=tmp_path)
    with httpx2.Client(transport=transport) as client:
        for body in burst_on(20_000, 5):
            with pytest.raises(httpx2.ConnectError):
                client.post("http://127.0.0.1/v1/messages", json=body)

    gateway = Gateway(tmp_path)
    gateway.send(Sent(0, request(words("next", 45_000))))
    gateway.stop()
    assert writes(gateway.provider) == 1


def test_a_stream_that_fails_after_its_bill_saves_nothing(upstream, gateway, tmp_path):
    def script(visit):
        start = {"type": "message_start", "message": provider.answer(visit.target, "", visit.body)}
        error = {"type": "error", "error": {"type": "overloaded_error"}}
        visit.answer(200, "".join(f"data: {json.dumps(each)}\n\n" for each in (start, error)))

    upstream.script, provider = script, Provider()
    for body in burst_on(5000, 4):
        gateway.post(body)
    gateway.recorded(4)
    gateway.pipeline.accounts.flush()

    assert provider.bills[-1][1] == 5000
    assert read_savings(tmp_path).saved_usd == pytest.approx(-5000 * 0.75e-6, rel=0.01)
