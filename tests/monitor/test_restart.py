"""What a monitor still knows after a restart, and what it stores when diagnosis stalls."""

import os
import signal
import time
from contextlib import closing

import pytest
from prometheus_client import generate_latest

from tests.diagnosis.traffic import Chat, Log, request, user, words
from tests.ledger.test_ledger import downgrade, sql
from tests.monitor.traffic import diagnosis, exchange, miss
from tests.monitor.traffic import request as ask
from warmfront import analyze
from warmfront.cache.catalog import Catalog
from warmfront.console.sources import ConsoleQuery, LedgerConsole
from warmfront.errors import InputError
from warmfront.ledger import read_ledger
from warmfront.logs.formats.native import exchange_from_record
from warmfront.monitor import Monitor, analyst, recorder
from warmfront.monitor.keys import read_workspace_names

SECRET = "The vault opens with the word marmalade, which nobody may store. "


def each_in_a_process(state, log):
    for record in log.records:
        with closing(Monitor(state, "proxy")) as monitor:
            monitor.observe(exchange_from_record(record))
    return analyze(state).diagnoses


@pytest.fixture
def log():
    log = Log()
    log.now_s = time.time() - 3000
    return log


@pytest.mark.parametrize(
    ("change", "after_s", "cause"),
    [
        (lambda chat: None, 10, None),
        (lambda chat: None, 400, "expired"),
        (lambda chat: chat.fields.update(model="claude-opus-5"), 10, "model_changed"),
        (lambda chat: chat.fields["tools"].reverse(), 10, "tools_changed"),
        (lambda chat: chat.fields["tools"][1].update(name="other"), 10, "tools_changed"),
        (lambda chat: chat.fields.update(tool_choice={"type": "any"}), 10, "settings_changed"),
        (lambda chat: chat.system[0].update(text=words(2000, "new")), 10, "system_changed"),
    ],
)
def test_a_conversation_is_judged_across_restarts(tmp_path, log, change, after_s, cause):
    chat = Chat("a")
    log.send(chat.talk())
    change(chat)
    expected = log.send(chat.talk(), after_s)

    first, second = each_in_a_process(tmp_path, log)

    assert (second.verdict, second.miss and second.miss.cause) == (expected.verdict, cause)
    assert second.conversation == first.conversation
    assert not cause or second.miss.lost_tokens == expected.miss.lost_tokens


def test_a_timestamp_is_named_across_restarts_and_no_text_is_kept(tmp_path, log):
    for n in range(3):
        system = f"{SECRET * 3}\nThe time is 2027-01-02T09:00:0{n}Z.\n{words(2000, 'rules')}"
        log.send(request(system, user(SECRET + words(20, n))))

    misses = [each.miss for each in each_in_a_process(tmp_path, log)[1:]]

    assert [(each.cause, each.pattern) for each in misses] == [("system_changed", "timestamp")] * 2
    assert not any(b"marmalade" in file.read_bytes() for file in tmp_path.iterdir())


def test_damaged_digests_cost_only_the_memory(tmp_path, log):
    log.send(Chat("a"))
    (tmp_path / "digests-v1.sqlite").write_bytes(b"not a database" * 100)

    assert [each.verdict for each in each_in_a_process(tmp_path, log)] == ["new"]


def test_a_lasting_alert_keeps_its_start_and_adds_up_its_cost(tmp_path):
    start_s = time.time() - 100
    for process in range(2):
        with closing(Monitor(tmp_path, "proxy")) as monitor:
            for n in range(4 * process, 4 * process + 4):
                monitor.record(diagnosis(start_s=start_s + n, written=2000, miss=miss()))

    shown = LedgerConsole(monitor.ledger).overview(ConsoleQuery())

    (alert,) = shown["alerts"]
    assert (alert["time_s"], alert["misses"], alert["active"]) == (start_s + 2, 8, True)
    assert (alert["lost_usd"], alert["finding"]) == (
        pytest.approx(8 * 0.0069),
        shown["findings"][0]["id"],
    )


def test_the_third_version_gives_verdicts_and_takes_predictions_out_of_the_sums(tmp_path):
    with closing(Monitor(tmp_path, "proxy")) as monitor:
        for each in (
            diagnosis(written=2000),
            diagnosis(read=2000),
            diagnosis(written=2000, miss=miss()),
            diagnosis(read=2000, stop_reason=None),
            diagnosis(read=2000, conversation="no usage"),
            diagnosis(billed=None, predicted=None, cost=None, status=529),
        ):
            monitor.record(each)
    downgrade(monitor.ledger, 2)
    sql(monitor.ledger, "UPDATE exchanges SET billed = 0, output_usd = 0 WHERE id = 5")
    sql(
        monitor.ledger,
        """UPDATE totals SET cost_usd = cost_usd - 0.0015, output_tokens = output_tokens - 100,
        uncached_cost_usd = uncached_cost_usd - 0.0015""",
    )
    sql(monitor.ledger, "UPDATE exchanges SET output_tokens = 0 WHERE id = 5")

    Monitor(tmp_path, "proxy").close()

    expected = ["new", "hit", "miss", "unjudged", "unjudged", "failed"]
    assert [
        verdict for (verdict,) in sql(monitor.ledger, "SELECT verdict FROM exchanges")
    ] == expected
    report = analyze(tmp_path)
    assert [each.verdict for each in report.diagnoses] == expected
    assert report.diagnoses[4].predicted.read_tokens == 2000
    rows = report.to_json()["totals"]
    sums = LedgerConsole(monitor.ledger).overview(ConsoleQuery())["totals"]
    assert (sums.pop("verdicts"), rows["cache_read_input_tokens"]) == (rows["verdicts"], 4000)
    common = sums.keys() & rows.keys()
    assert {name: sums[name] for name in common} == pytest.approx({n: rows[n] for n in common})


@pytest.fixture
def stalled(tmp_path, monkeypatch):
    """A monitor that has diagnosed one exchange, and whose diagnosis process then stops."""
    monkeypatch.setattr(recorder, "_DIAGNOSIS_AT_CLOSE_S", 0.3)
    with closing(Monitor(tmp_path, "proxy", load_catalog=Catalog)) as monitor:
        monitor.observe(exchange(ask(), time.time(), written=3000))
        assert monitor.flush(60)
        os.kill(monitor._apart._child.pid, signal.SIGSTOP)
        yield monitor


def twenty_hits(monitor):
    for _ in range(20):
        monitor.observe(exchange(ask(), time.time(), read=3000))


def test_a_stalled_diagnosis_holds_up_neither_the_metrics_nor_a_stop(stalled, monkeypatch):
    monkeypatch.setattr(analyst, "STALL_S", 3600)
    assert b"warmfront_cache_entries" in generate_latest(stalled.metrics.registry)
    twenty_hits(stalled)
    assert b"warmfront_cache_entries" in generate_latest(stalled.metrics.registry)

    stalled.close()

    rows = list(read_ledger(stalled.ledger))
    assert [each.verdict for each in rows] == ["new"] + ["unjudged"] * 20
    assert all(each.billed.read_tokens == 3000 and each.cost for each in rows[1:])


def test_rows_are_stored_while_diagnosis_is_stalled_and_it_comes_back(stalled, monkeypatch):
    monkeypatch.setattr(analyst, "STALL_S", 0.3)
    twenty_hits(stalled)

    assert stalled.flush(60)
    assert len(list(read_ledger(stalled.ledger))) == 21

    monkeypatch.setattr(analyst, "STALL_S", 60)
    stalled._apart._rest_until_s = 0
    stalled.observe(exchange(ask(), time.time(), read=3000))
    assert stalled.flush(60)
    assert list(read_ledger(stalled.ledger))[-1].verdict == "hit"


def test_names_that_differ_after_a_hash_sign_stay_apart(tmp_path):
    file, ids = tmp_path / "names", ["a" * 16, "b" * 16, "c" * 16]
    file.write_text(f"# Teams\n{ids[0]} Squad #1\n{ids[1]} Squad #2  # new\n{ids[2]} C#\n")
    assert list(read_workspace_names(file).values()) == ["Squad #1", "Squad #2", "C#"]

    file.write_text(f"{ids[0]} Squad # 1\n{ids[1]} Squad # 2\n")
    with pytest.raises(InputError, match="starts a comment"):
        read_workspace_names(file)
