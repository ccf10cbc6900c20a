"""An upgrade keeps the disk tier: its format, its workspaces and its prefix keys."""

import json

import pytest

from tests.stored.serving import BY_ALIAS, REQUESTS, WRITTEN_S, ask, serving


@pytest.fixture
def hits(stored):
    """What each request read from the old server's cache, and the answer it got."""
    return json.loads((stored / "hits.json").read_text())


def test_every_entry_is_read_and_gives_the_answer_of_a_cold_run(stored, hits):
    files = set((stored / "state/kv/0").iterdir())
    requests = REQUESTS | {"by alias": BY_ALIAS}

    with serving(stored, WRITTEN_S + 299) as running:
        assert set((stored / "state/kv/0").iterdir()) == files
        warm = {name: ask(running, request) for name, request in requests.items()}
        cold = {name: ask(running, request, key=name) for name, request in requests.items()}

    assert warm == hits
    assert all(read_tokens > 0 for read_tokens, _ in warm.values())
    assert cold == {name: [0, answer] for name, (_, answer) in hits.items()}


def test_entries_keep_their_lifetimes(stored, hits):
    with serving(stored, WRITTEN_S + 301) as running:
        reads = {name: ask(running, request)[0] for name, request in REQUESTS.items()}

    assert reads["marked"] == hits["marked"][0]
    assert 0 < reads["marked, with tools"] < hits["marked, with tools"][0]
    assert reads["automatic"] == reads["automatic, with a cache key"] == 0
