"""Drafts save passes and change no token."""

import zlib

import numpy as np
import pytest

from tests.server.fakes import Call, Rig
from tests.server.prompts import PASSAGE, body, user, words
from tests.server.test_spare import on_every_engine
from warmfront.apis.answer import Delta
from warmfront.server.scheduling.drafts import Drafts

FILE = Call(("file", 1000), tail=0).ids


def copier(slips_every):
    """A model that copies the file, but for slips that depend on every token in its pages."""

    def logits(ids):
        noise = zlib.crc32(np.int32(ids).tobytes())
        return [noise % 50_000 if noise % slips_every == 0 else FILE[(len(ids) - 1003) % 1000]]

    return logits


def rewrite(rig, slips_every, blocks=(("file", 1000),), copies=1, **options):
    rig.engine.logits = model = copier(slips_every)
    rig.engine.passes.clear()
    calls = [rig.submit(*blocks, max_tokens=300, **options) for _ in range(copies)]
    rig.finish()
    expected = list(calls[0].ids)
    for _ in range(300):
        expected += model(expected)
    for call in calls:
        assert [int(one.text) for one in call.updates if isinstance(one, Delta)] == expected[-300:]
    return sum(any(feed.decoding for feed in feeds) for feeds in rig.engine.passes)


@on_every_engine
@pytest.mark.parametrize(("slips_every", "most_passes"), [(10**9, 40), (60, 90), (4, 299)])
def test_a_copy_takes_few_passes_and_wrong_guesses_leave_no_trace(engine, slips_every, most_passes):
    rig = Rig(memory=0, working=80, **engine)
    assert rewrite(rig, slips_every) <= most_passes
    assert rig.used_pages == 0


@on_every_engine
def test_streams_draft_side_by_side(engine):
    assert rewrite(Rig(**engine), 60, copies=6) < 299


def test_nothing_is_guessed_where_nothing_repeats():
    rig = Rig()
    rig.ask(("prose", 100), max_tokens=100)
    assert {len(feeds[0].tokens) for feeds in rig.engine.passes[1:]} == {1}


@pytest.mark.parametrize("strict", [False, True])
def test_earlier_replies_serve_their_own_workspace_alone(strict):
    rig, prompts = Rig(strict=strict), [("a", "one"), ("b", "two"), ("a", "two")]
    passes = [rewrite(rig, 10**9, [(text, 1000)], workspace=name) for name, text in prompts]
    assert passes[:2] == [299, 299]
    assert passes[2] == 299 if strict else passes[2] < 60


def test_drafts_grow_with_their_success_and_shrink_with_their_cost():
    job, sizes = Call(("file", 1000), max_tokens=200).job, []
    drafts = Drafts(Rig().engine.info, enabled=True, size_bytes=10**6)
    drafter = drafts.begin(job, FILE[0])
    for at, token in enumerate(FILE[1:60], 2):
        drafter.add(token)
        draft = drafts.draft(job, drafter, 64, streams=1)
        assert draft == FILE[at : at + len(draft)]
        sizes.append(len(draft))
    for _ in range(9):
        drafts.time(job, 1, 0.01)
        drafts.time(job, 11, 0.06)

    assert 6 == sizes[0] < sizes[10] < sizes[-1]
    assert 0 < len(drafts.draft(job, drafter, 64, streams=1)) < sizes[-1]


def test_a_real_model_says_the_same_in_fewer_passes(served, key, monkeypatch):
    engine, passes = served.service.engine, []
    drafts = served.service.worker.scheduler._drafts

    def run(feeds, run=engine.run):
        passes.extend(feed for feed in feeds if feed.decoding)
        return run(feeds)

    def ask(enabled, **fields):
        monkeypatch.setattr(drafts, "_enabled", enabled)
        passes.clear()
        client = served.anthropic(f"{key}-{enabled}")
        reply = client.messages.create(**body(**fields), extra_body={"temperature": 0, **extra})
        return words(reply), len(passes)

    monkeypatch.setattr(engine, "run", run)
    name = "height_of_the_station_above_the_level_of_the_sea_in_metres"
    schema = {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}
    copy = [user("Repeat the text."), {"role": "assistant", "content": PASSAGE[:120].strip()}]
    for extra, fields in (({}, {"messages": copy}), ({"json_schema": schema}, {})):  # noqa: B007
        (said, few), (plain, many) = (ask(on, max_tokens=40, **fields) for on in (True, False))
        assert said == plain
        assert few < many / 2
