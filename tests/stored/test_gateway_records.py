"""An upgrade keeps the keep-warm file, and understands replicas that still run the old code."""

import msgspec

from tests.stored.serving import WRITTEN_S
from warmfront.gateway.budget import Charge, FileBudget
from warmfront.policy.history import AnsweredRequest


def test_the_keep_warm_file_still_counts_against_the_cap(stored):
    budget, now_s = FileBudget(stored / "state", usd_per_day=1.0), WRITTEN_S + 1000

    assert sorted(budget.charges(now_s)) == [
        ("reserved", WRITTEN_S + 600.5, 400_000),
        ("settled", WRITTEN_S, 250_000),
    ]
    assert not budget.reserve(Charge("too much", now_s, 350_001))
    assert budget.reserve(Charge("the rest", now_s, 350_000))


def test_a_valkey_news_record_decodes_and_is_written_alike(stored):
    data = (stored / "news.msgpack").read_bytes()
    first, second = b"\1" * 32, b"\2" * 32

    answered = msgspec.msgpack.decode(data, type=AnsweredRequest)

    assert (answered.workspace, answered.conversation, answered.ttl_s) == ("acme", b"\3" * 16, 300)
    assert (answered.start_s, answered.answered_s) == (WRITTEN_S, WRITTEN_S + 1.5)
    assert (answered.keys, answered.tokens) == ((first, second), (1200, 1500))
    assert (answered.hit.block, answered.hit.key, answered.hit.tokens) == (0, first, 1200)
    assert [(write.prefix, write.ttl_s) for write in answered.writes] == [((1, second, 1500), 3600)]
    assert msgspec.msgpack.encode(answered) == data
