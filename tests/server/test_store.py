"""Room, fairness and the disk tier. A document here takes 32 pages."""

import errno
import os
import shutil
import stat

import pytest

from tests.server.fakes import PAGE_BYTES, Rig
from warmfront.server.store.disk import delete_expired

WROTE, READ, DECLINED = (0, 1024), (1024, 0), (0, 0)


def doc(name, marker="*"):
    return (f"{name}{marker}", 1024)


def test_a_full_cache_declines_a_write_and_keeps_its_promises():
    rig = Rig(memory=64)
    assert [rig.ask(doc(name)).split for name in "abc"] == [WROTE, WROTE, DECLINED]
    again = [rig.ask(doc(name)) for name in "abc"]
    assert [call.split for call in again] == [READ, READ, DECLINED]
    assert [call.started.evicted for call in again] == [False, False, True]


def test_expired_entries_make_room():
    rig = Rig(memory=64)
    rig.ask(doc("a"))
    rig.ask(doc("b", "**"))
    rig.now_s = 300
    assert [rig.ask(doc(name)).split for name in "cb"] == [WROTE, READ]


def test_an_entry_may_expire_under_a_running_reader():
    rig = Rig(memory=32)
    rig.ask(doc("a"))
    reader = rig.submit(doc("a"), max_tokens=20)
    rig.scheduler.step()
    rig.now_s = 400
    assert rig.ask(doc("b")).split == WROTE
    assert reader.is_right


@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_workspace_gets_its_fair_share_and_no_more(tier, tmp_path):
    rig = Rig(memory=132) if tier == "memory" else Rig(memory=0, disk=132, folder=tmp_path)
    assert [rig.ask(doc(i), workspace="hog").split for i in range(5)] == [WROTE] * 4 + [DECLINED]
    assert [rig.ask(doc(i), workspace="new").split for i in range(3)] == [WROTE] * 2 + [DECLINED]
    assert [rig.ask(doc(i), workspace="hog").split for i in range(4)] == [DECLINED] * 2 + [READ] * 2
    assert [rig.ask(doc(i), workspace="new").split for i in range(2)] == [READ] * 2


def test_ten_times_more_prefixes_than_fit_in_memory_all_hit(tmp_path):
    rig = Rig(memory=64, disk=1000, folder=tmp_path)
    assert [rig.ask(doc(i)).split for i in range(20)] == [WROTE] * 20
    before = rig.engine.prefilled
    assert [rig.ask(doc(i)).split for i in range(20)] == [READ] * 20
    assert rig.engine.prefilled - before == 20 * 3


def test_a_burst_on_a_disk_entry_restores_it_once(tmp_path):
    rig = Rig(memory=200, working=2000, disk=1000, folder=tmp_path)
    rig.ask(("big*", 6000))
    rig.ask(("other*", 6000))
    calls = [rig.submit(("big*", 6000), (f"q{i}", 5), max_tokens=9) for i in range(4)]
    while not all(call.started for call in calls):
        rig.scheduler.step()
    assert [call.split for call in calls] == [(6000, 0)] * 4
    assert rig.used_pages < 200


def test_a_conversation_shares_its_segments_on_disk(tmp_path):
    rig, history = Rig(disk=5000, folder=tmp_path), []
    for turn in range(10):
        rig.ask(*history, (f"t{turn}*", 1024))
        history.append((f"t{turn}", 1024))
    rig.rest()
    assert len(list(tmp_path.rglob("*.kv"))) == 20


def test_entries_survive_a_kill_with_the_lifetime_they_had_left(tmp_path):
    rig = Rig(disk=1000, folder=tmp_path)
    for name in "abc":
        rig.ask(doc(name))
    rig.now_s = 200
    rig.ask(doc("b"))
    rig.ask(doc("c"))
    rig.rest()
    rig.kill()

    rig = Rig(disk=1000, folder=tmp_path, now_s=499)
    assert len(list(tmp_path.rglob("*.entry"))) == 2
    assert [rig.ask(doc(name)).split for name in "ab"] == [WROTE, READ]
    rig.now_s = 500
    assert rig.ask(doc("c")).split == WROTE


@pytest.mark.parametrize("files_written", range(4))
def test_a_kill_at_any_point_of_a_write_leaves_a_hit_or_a_miss(tmp_path, files_written):
    rig = Rig(disk=1000, folder=tmp_path)
    rig.ask(doc("a"))
    for _ in range(files_written):
        rig.store.save_some()
    rig.kill()
    rig = Rig(disk=1000, folder=tmp_path)
    assert len(list(tmp_path.rglob("*.kv"))) == (2 if files_written == 3 else 0)
    assert rig.ask(doc("a")).split == (READ if files_written == 3 else WROTE)


def flip_a_bit(paths):
    data = bytearray(paths[0].read_bytes())
    data[-5] ^= 1
    paths[0].write_bytes(data)


def swap(paths):
    first, second = (path.read_bytes() for path in paths[:2])
    paths[0].write_bytes(second)
    paths[1].write_bytes(first)


@pytest.mark.parametrize("pattern", ["*.kv", "*.entry"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, swap, lambda paths: os.truncate(paths[0], 20), lambda paths: paths[0].unlink()],
)
def test_damaged_state_is_a_miss(tmp_path, pattern, damage):
    rig = Rig(disk=1000, folder=tmp_path)
    rig.ask(doc("a"))
    rig.ask(doc("b"))
    rig.rest()
    rig.kill()
    damage(sorted(tmp_path.rglob(pattern)))
    rig = Rig(disk=1000, folder=tmp_path)
    assert WROTE in [rig.ask(doc(name)).split for name in "ab"]
    assert [rig.ask(doc(name)).split for name in "ab"] == [READ, READ]


def run_once(folder, *blocks, **settings):
    rig = Rig(disk=1000, folder=folder, **settings)
    splits = [rig.ask(block).split for block in blocks]
    rig.rest()
    rig.kill()
    return splits


def test_models_that_take_turns_each_keep_their_own_entries(tmp_path):
    splits = [run_once(tmp_path, doc("a"), fingerprint=model) for model in "xyyx"]
    assert splits == [[WROTE], [WROTE], [READ], [READ]]


def test_a_start_deletes_the_expired_entries_of_any_model_and_no_live_one(tmp_path):
    run_once(tmp_path, doc("a"), doc("b", "**"))
    counts = []
    for now_s in (299, 300, 3599, 3600):
        delete_expired(tmp_path, now_s)
        counts.append(len(list(tmp_path.glob("0/*"))))
    assert counts == [6, 3, 3, 0]


def test_files_that_others_made_are_never_deleted(tmp_path):
    run_once(tmp_path, doc("a"))
    shutil.copytree(tmp_path / "0", tmp_path / "0.backup")
    theirs = [tmp_path / name for name in ("0/my.kv", "0/a.entry", "1/notes", "2026-tax/a", "2")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    assert run_once(tmp_path, doc("a")) == [READ]
    assert run_once(tmp_path, doc("a"), fingerprint="other") == [WROTE]
    delete_expired(tmp_path, float("inf"))

    left = {path for path in tmp_path.glob("*/*") if path.parent.name != "0.backup"}
    assert left == set(theirs[:-1])
    assert len(list(tmp_path.glob("0.backup/*"))) == 3


def test_a_full_disk_declines_writes_until_it_has_room_again(tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig = Rig(memory=32, disk=1000, folder=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", no_space)
        assert [rig.ask(doc(name)).split for name in "aba"] == [WROTE, DECLINED, READ]
        rig.rest()
        assert rig.store.disk.used_bytes == 0
    assert [rig.ask(doc(name)).split for name in "bab"] == [WROTE, READ, READ]


def test_the_disk_budget_holds(tmp_path):
    rig = Rig(memory=32, disk=70, folder=tmp_path)
    assert [rig.ask(doc(i)).split for i in range(4)] == [WROTE] * 3 + [DECLINED]
    assert rig.store.disk.used_bytes <= 70 * PAGE_BYTES
    assert [rig.ask(doc(i)).split for i in range(3)] == [READ] * 3


def test_stored_state_is_private_and_servers_do_not_share_a_folder(tmp_path):
    first, second = (Rig(disk=1000, folder=tmp_path / "kv") for _ in range(2))
    for rig in (first, second):
        rig.ask(doc("a"))
        rig.rest()
    assert len(list(tmp_path.rglob("*.entry"))) == 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}

    second.kill()
    delete_expired(tmp_path / "kv", now_s=float("inf"))
    assert [path.parent.name for path in tmp_path.rglob("*.entry")] == ["0"]


@pytest.mark.parametrize("pieces_written", [1, 3, 6])
@pytest.mark.parametrize("event", ["pressure", "expiry", "kill"])
def test_a_file_that_is_half_written_disturbs_nothing(tmp_path, monkeypatch, pieces_written, event):
    monkeypatch.setattr("warmfront.server.store.disk._PIECE_BYTES", 512)  # Four to a segment.
    rig = Rig(memory=32, disk=1000, folder=tmp_path)
    rig.ask(doc("a"))
    for _ in range(pieces_written):
        rig.store.save_some()
    assert (tmp_path / "0" / "writing").exists()

    if event == "kill":
        rig.kill()
        rig = Rig(memory=32, disk=1000, folder=tmp_path)
    elif event == "expiry":
        rig.now_s = 300
        rig.rest()
    if event != "pressure":
        assert list((tmp_path / "0").iterdir()) == []

    first = READ if event == "pressure" else WROTE
    assert [rig.ask(doc(name)).split for name in "baba"] == [WROTE, first, READ, READ]
