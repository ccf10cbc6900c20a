"""The savings file's version 1, as its release wrote it after two slow conversations."""

import gzip
from pathlib import Path

import pytest

from support.gateway_traffic import Gateway, Sent, request, words
from warmfront.ledger import read_savings


def test_its_savings_balance_and_pauses_are_all_kept(tmp_path, caplog):
    stored = Path(__file__).parent / "stored/savings-v1.sqlite.gz"
    (tmp_path / "savings.sqlite").write_bytes(gzip.decompress(stored.read_bytes()))
    assert read_savings(tmp_path) == pytest.approx((0.794016, 0.267366))

    gateway = Gateway(tmp_path, keep_warm_usd_per_day=10)
    with gateway.pipeline.policy.allowance() as allowance:
        assert allowance.balance_usd == pytest.approx(0.654167288)
    gateway.send(Sent(40_000, request(words("new", 8000))))
    gateway.stop()

    # Only the stored pauses can have told it to choose the long lifetime.
    assert gateway.provider.bills == [(3, 0, 0, 8000)]
    assert caplog.text == ""
