"""Costs through the gateway, as billed by a reference that shares no code with it."""

import random
import sqlite3
from contextlib import closing

import pytest

from support import gateway_traffic as costs
from support.gateway_harness import unmarked
from support.gateway_traffic import RESTART, Gateway, Sent, direct, request, through_gateway, words
from support.reference_provider import Provider
from warmfront.gateway import Transport
from warmfront.ledger import read_savings

MARK = {"type": "ephemeral"}


def bound_usd(direct_usd, seconds):
    return 1.02 * direct_usd + 0.05 * max(1, seconds / 86_400)


def text(seed, tokens, control=None):
    block = {"type": "text", "text": words(seed, tokens)}
    return {**block, "cache_control": control} if control else block


def moves(rng, history, serial):
    """Some next requests: a new prompt, and an earlier one repeated, continued or forked."""
    size = rng.choice([300, 2000, 2000, 9000, 40_000])
    key, turns = rng.choice(history[-3:]) if history else ("k", [[text("first", 1500)]])
    new = [text(serial, size, MARK if rng.random() < 0.1 else None)]
    turns = [[unmarked(block) for block in turn] for turn in turns]
    yield f"k{rng.randrange(4)}", [new]
    yield key, turns
    yield key, [*turns[-9:], [text(-serial, 20)], new]
    yield key, [*turns[:-1], [*turns[-1][:1], *new]]


@pytest.mark.parametrize("seed", range(8))
def test_no_traffic_passes_the_bound_at_any_moment(tmp_path, seed):
    """The search repeats only what was not written, and walks away from what was."""
    rng, history, plain = random.Random(seed), [], Provider(density := (1.0, 1.25)[seed % 2])
    gateway, start_s = Gateway(tmp_path, Provider(density)), plain.now_s
    spite = (1.0, 0.95, 0.8, 0.5)[seed // 2]
    for serial in range(1, 70):
        if rng.random() < 0.05:
            gateway.send(RESTART)
        fresh, *repeats = moves(rng, history, serial)
        written = history and sum(gateway.provider.bills[-1][2:])
        key, turns = fresh if written and rng.random() < spite else rng.choice([fresh, *repeats])
        if written and key == fresh[0] and turns is fresh[1]:
            history.clear()
        history.append((key, turns))
        sent = Sent(rng.choice([1, 1, 20, 290, 400, 5000]), request(*turns), key)
        gateway.send(sent)
        direct([sent], plain)

        assert gateway.provider.cost_usd <= bound_usd(plain.cost_usd, plain.now_s - start_s)
    gateway.stop()
    saved_usd = plain.cost_usd - gateway.provider.cost_usd
    assert read_savings(tmp_path).saved_usd == pytest.approx(saved_usd, abs=0.005 * plain.cost_usd)


@pytest.mark.parametrize("seed", range(12))
def test_files_lost_bills_evictions_and_processes_pass_the_bound_by_one_write_at_most(
    tmp_path, seed
):
    """Only a provider that drops a prefix early can cause that write."""
    rng, history, plain, provider = random.Random(seed), [], Provider(), Provider()
    gateways, evicts, dropped_usd = [Gateway(tmp_path, provider) for _ in range(3)], seed % 2, 0.0
    for serial in range(1, 70):
        fresh, *repeats = moves(rng, history, serial)
        key, turns = fresh if rng.random() < 0.4 else rng.choice(repeats)
        if rng.random() < 0.4:
            kind, tokens = rng.choice([("image", 1500), ("document", 900), ("document", 90_000)])
            block = costs.media(serial, tokens, kind, size_bytes=rng.choice([0, 0, 400_000]))
            turns = [*turns[:-1], [*turns[-1], block]]
        history.append((key, turns))
        gateway, sent = (
            gateways[int(key[1:] or 0) % 3],
            Sent(rng.choice([1, 20]), request(*turns), key),
        )
        gateway.drops_usage = rng.random() < 0.15
        if evicted := evicts and rng.random() < 0.7:
            provider.forget()
            plain.forget()
        gateway.send(sent)
        direct([sent], plain)
        if evicted:
            dropped_usd = max(dropped_usd, provider.bills[-1][2] * 0.75e-6)

        assert provider.cost_usd <= bound_usd(plain.cost_usd, 0) + dropped_usd
    for gateway in gateways:
        gateway.stop()


def test_a_provider_that_bills_writes_and_never_reads_stays_within_the_bound(tmp_path):
    gateway, traffic = Gateway(tmp_path), list(costs.questions(60, 10_000))
    for sent in traffic:
        gateway.send(sent)
        gateway.provider.forget()
    gateway.stop()

    assert gateway.provider.cost_usd <= bound_usd(direct(traffic).cost_usd, 0)


@pytest.mark.parametrize("name", costs.UNREPEATED)
def test_traffic_that_does_not_repeat(name):
    traffic = list(costs.UNREPEATED[name](20 if "tool" in name else 60))

    assert through_gateway(traffic).cost_usd <= 1.03 * direct(traffic).cost_usd


@pytest.mark.parametrize("traffic", [costs.conversations(20), costs.questions(20)])
def test_traffic_that_repeats_keeps_its_saving(traffic):
    traffic = list(traffic)

    assert through_gateway(traffic).cost_usd < 0.3 * direct(traffic).cost_usd


def test_a_restart_gives_no_new_allowance():
    traffic = [s for n in range(8) for s in (Sent(1, request(words(n, 45_000))), RESTART)]

    assert through_gateway(traffic).cost_usd <= bound_usd(direct(traffic).cost_usd, 0)


def test_a_prompt_too_large_for_the_allowance_is_written_in_steps():
    manual = [text(n, 30_000) for n in range(8)]
    bills = through_gateway([Sent(9, request(f"{n}?", system=manual)) for n in range(5)]).bills

    assert 0 < bills[0][2] < 240_000 == bills[-1][1]


def slow(conversations, minutes=25, **fields):
    return list(costs.conversations(10 * conversations, 60 * minutes, 12, first=8000, **fields))


def test_the_cap_covers_the_long_lifetimes_premium():
    provider = through_gateway(slow(4), keep_warm_usd_per_day=0.05)
    pings_usd = sum(read * 0.3e-6 for _, read, *writes in provider.bills if not any(writes))

    assert 0 < sum(bill[3] for bill in provider.bills) * 2.25e-6 + pings_usd <= 0.05


@pytest.mark.parametrize("fields", [{}, {"cache_control": MARK}], ids=["unmarked", "marked"])
def test_keep_warm_matches_the_long_marker_at_once_after_a_restart(tmp_path, fields):
    gateway, traffic = Gateway(tmp_path, keep_warm_usd_per_day=10), slow(2, **fields)
    for sent in [*traffic[:12], RESTART]:
        gateway.send(sent)
    before_usd = gateway.provider.cost_usd
    for sent in traffic[12:]:
        gateway.send(sent)
    gateway.stop()

    hour = direct(traffic[12:], cache_control=MARK | {"ttl": "1h"})
    assert gateway.provider.cost_usd - before_usd <= 1.03 * hour.cost_usd
    assert read_savings(tmp_path).paid_usd == pytest.approx(gateway.provider.cost_usd)
    assert read_savings(tmp_path).direct_usd == pytest.approx(direct(traffic).cost_usd, rel=0.01)


@pytest.mark.parametrize("minutes", [7, 25])
def test_a_shared_start_that_is_seldom_used_is_kept_warm(minutes):
    traffic = [sent._replace(wait_s=60 * minutes) for sent in costs.questions(30, 8000)]
    hour = direct(traffic, system=[text("manual", 8000, MARK | {"ttl": "1h"})])

    # Its first two requests cannot know that it comes back.
    lesson_usd = 2 * 1.25 * 8100 * 3e-6
    assert through_gateway(traffic, keep_warm_usd_per_day=9).cost_usd < hour.cost_usd + lesson_usd


def test_a_clients_own_saving_is_not_counted_as_ours(tmp_path):
    gateway = Gateway(tmp_path)
    for sent in costs.conversations(10, cache_control=MARK):
        gateway.send(sent)
    gateway.stop()

    assert read_savings(tmp_path).saved_usd == pytest.approx(0)
    assert read_savings(tmp_path, model="another") is None
    assert read_savings(tmp_path, since_s=gateway.provider.now_s + 61) is None


@pytest.mark.parametrize(("options", "kept"), [({}, 1), ({"ledger_days": 30}, 0)])
def test_a_transport_prunes_a_named_folder_only_by_limits_that_it_is_given(tmp_path, options, kept):
    gateway = Gateway(tmp_path)
    gateway.provider.now_s = 1e9
    gateway.send(Sent(0, request("Hi")))
    gateway.stop()
    Transport(state_dir=tmp_path, **options).close()

    with closing(sqlite3.connect(tmp_path / "ledger.sqlite")) as ledger:
        assert ledger.execute("SELECT count(*) FROM exchanges").fetchone() == (kept,)
