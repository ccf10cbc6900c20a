import json
import logging
import queue
import sqlite3
import stat
import subprocess
import sys
import threading
import time
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest
from prometheus_client import generate_latest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from support.gateway_harness import wait_until
from tests.monitor.traffic import MODEL, RULES_TEXT, diagnosis, exchange, miss, request, stamped
from warmfront.errors import InputError
from warmfront.ledger import read_ledger
from warmfront.ledger.writer import Retention
from warmfront.monitor import Monitor, recorder, webhook
from warmfront.monitor.keys import read_workspace_names
from warmfront.monitor.privacy import public_path
from warmfront.web.runner import serving

CANARY = "canary7f3a"


def recorded(monitor):
    assert monitor.flush()
    return list(read_ledger(monitor.ledger))


def send_stamped(monitor, count):
    for n in range(count):
        monitor.observe(exchange(request(stamped(n)), time.time() - 99 + n, written=2600))


def run_script(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True)


def test_an_exchange_is_diagnosed_stored_and_logged(monitor, caplog):
    caplog.set_level(logging.INFO, "warmfront")
    send_stamped(monitor, 5)

    first, *later = recorded(monitor)
    assert first.miss is None
    assert {(each.miss.cause, each.miss.path, each.miss.before) for each in later} == {
        ("system_changed", "system.0.text", None)
    }
    assert caplog.messages[1].startswith(
        "request status=200 model=claude-sonnet-4-5 workspace=acme read=0 written=2600 "
        "uncached=12 output=4 first_token=200ms cause=system_changed path=system.0.text offset="
    )
    assert len([line for line in caplog.messages if line.startswith("ALERT reads_at_zero")]) == 1
    assert len(caplog.messages) == 6


def test_the_state_folder_is_private_and_its_secret_lasts(open_monitor):
    monitor = open_monitor()
    monitor.record(diagnosis())
    monitor.flush()

    # An open connection keeps SQLite's side files in place.
    with closing(sqlite3.connect(monitor.ledger)) as db:
        db.execute("SELECT * FROM alerts")
        modes = {p.name: stat.S_IMODE(p.stat().st_mode) for p in monitor.state_dir.iterdir()}
    assert modes == dict.fromkeys(
        ["ledger.sqlite", "ledger.sqlite-wal", "ledger.sqlite-shm", "secret"], 0o600
    )
    assert stat.S_IMODE(monitor.state_dir.stat().st_mode) == 0o700
    assert monitor.workspace_id("key") == open_monitor().workspace_id("key")
    assert monitor.workspace_id("key") != open_monitor("elsewhere").workspace_id("key")


def test_replicas_with_one_secret_name_workspaces_alike(open_monitor, monkeypatch):
    monkeypatch.setenv("WARMFRONT_SECRET", "0123456789abcdef")

    assert open_monitor("a").workspace_id("key") == open_monitor("b").workspace_id("key")


def canary_traffic(monitor):
    """Each pair of requests differs at a place that holds the canary."""

    def tool(text):
        properties = {CANARY: {"type": "string", "description": text}}
        return [{"name": CANARY, "input_schema": {"type": "object", "properties": properties}}]

    def turn(block):
        marked = {"type": "text", "text": RULES_TEXT, "cache_control": {"type": "ephemeral"}}
        return [
            {"role": "user", "content": "Go on."},
            {"role": "assistant", "content": [block]},
            {"role": "user", "content": [marked]},
        ]

    call = {"type": "tool_use", "id": "t", "name": CANARY}
    bad_marker = {"type": "ephemeral", CANARY: 1}
    bodies = [
        body
        for text in ("one", "two")
        for body in (
            request(f"{CANARY} {text} {RULES_TEXT}", CANARY),
            request(tools=tool(text)),
            request(messages=turn(call | {"input": {CANARY: text}})),
            request(messages=turn({"type": CANARY, CANARY: text})),
            request(output_config={CANARY: text}, messages=turn(call | {"input": {}})),
        )
    ]
    workspace, now_s = monitor.workspace_id(f"sk-{CANARY}"), time.time()
    for n, body in enumerate(bodies):
        own = {"workspace": f"{workspace}{n % 5}", "conversation": f"{CANARY}{n % 5}"}
        monitor.observe(exchange(body, now_s + n, written=2600, url=f"/?key={CANARY}", **own))
    for body in (request(model=CANARY), request(cache_control=bad_marker), request(system=7)):
        monitor.observe(exchange(body, now_s + 20, usage=None, status=400))
    return recorded(monitor)


def test_no_text_of_a_client_reaches_a_file_a_log_line_a_metric_or_a_peer(monitor, caplog):
    caplog.set_level(logging.DEBUG)
    shared = []
    monitor.share_rows(shared.append)

    found = canary_traffic(monitor)

    assert (len(found), sum(each.miss is not None for each in found)) == (13, 5)
    monitor.close()
    files = [path.read_bytes() for path in monitor.state_dir.iterdir()]
    for content in (
        *files,
        *shared,
        caplog.text.encode(),
        generate_latest(monitor.metrics.registry),
    ):
        assert CANARY.encode() not in content


def test_excerpts_go_to_the_ledger_alone(open_monitor, caplog):
    caplog.set_level(logging.DEBUG)
    monitor, shared = open_monitor(store_excerpts=True), []
    monitor.share_rows(shared.append)

    misses = [each.miss for each in canary_traffic(monitor) if each.miss]

    assert f"{CANARY} one" in misses[0].before
    assert misses[1].path == f"tools.0.input_schema.properties.{CANARY}.description"
    assert CANARY not in caplog.text
    assert CANARY.encode() not in b"".join(shared)


@pytest.mark.parametrize(
    ("path", "public"),
    [
        ("system.0.text", "system.0.text"),
        ("input.3.content.0.text", "input.3.content.0.text"),
        ("toolConfig.tools.1.toolSpec.description", "toolConfig.tools.1.toolSpec.description"),
        ("messages.*.content", "messages.*.content"),
        ("messages.1.content.0.input.078.05.1120", "messages.1.content.0.input.*"),
        ("tools.0.input_schema.properties.name", "tools.0.input_schema.properties.*"),
        ("messages.1.alice@example.com", "messages.1.*"),
        ("messages.4111111111111111", "messages.*"),
    ],
)
def test_a_path_stops_where_the_clients_own_keys_begin(path, public):
    assert public_path(path) == public_path(public) == public


def test_a_log_line_is_one_line_of_plain_text(monitor, caplog):
    caplog.set_level(logging.INFO, "warmfront")
    nasty = "a\nb\x1b[2J\u2028\u202e\ud800"
    for _ in range(3):
        fault = miss(path=nasty, fix=nasty)
        monitor.record(diagnosis(model=nasty, workspace=nasty, conversation=nasty, miss=fault))

    assert len(recorded(monitor)) == 3
    assert [line.isprintable() for line in caplog.messages] == [True] * 4


def test_a_locked_ledger_delays_rows_but_not_start_up(open_monitor, caplog):
    file = open_monitor().ledger
    with closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        monitor = open_monitor()
        monitor.record(diagnosis())
        assert monitor.flush()
        assert "locked" in monitor.problem
    monitor.record(diagnosis())

    assert len(recorded(monitor)) == 2
    assert monitor.problem is None
    assert caplog.text.count("Cannot write") == 1


def test_a_disk_that_fills_and_empties_loses_nothing(tmp_path):
    script = """
import resource, sys
from tests.monitor.traffic import diagnosis
from warmfront.monitor import Monitor
monitor = Monitor(sys.argv[1], "proxy")
for limit in (-1, 100_000, -1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    for _ in range(1000):
        monitor.record(diagnosis(cost=None))
    monitor.flush()
    print(monitor.problem is None)
"""
    assert run_script(script, tmp_path).stdout.split() == ["True", "False", "True"]
    assert len(list(read_ledger(tmp_path / "ledger.sqlite"))) == 3000


def test_a_script_that_ends_or_forks_loses_nothing(tmp_path):
    script = """
import os, sys
from tests.monitor.traffic import diagnosis
from warmfront.monitor import Monitor
monitor = Monitor(sys.argv[1], "transport")
child = os.fork()
monitor.record(diagnosis(cost=None))
if child:
    os.wait()
"""
    run_script(script, tmp_path)

    assert len(list(read_ledger(tmp_path / "ledger.sqlite"))) == 2


@pytest.mark.parametrize("blocker", ["state", "state/ledger.sqlite"])
def test_an_unusable_state_folder_stops_only_the_ledger(open_monitor, tmp_path, blocker):
    (tmp_path / blocker).parent.mkdir(exist_ok=True)
    (tmp_path / blocker).write_text("Something of the user's. " * 20)
    monitor = open_monitor()
    monitor.record(diagnosis(read=5))
    monitor.flush()

    assert monitor.problem.startswith("The ledger cannot be written")
    assert b"warmfront_ledger_up 0.0" in generate_latest(monitor.metrics.registry)
    assert (tmp_path / blocker).read_text() == "Something of the user's. " * 20


def test_a_ledger_deleted_while_in_use_is_begun_again(monitor):
    monitor.record(diagnosis(read=1))
    monitor.flush()
    monitor.ledger.unlink()
    monitor.record(diagnosis(read=2))

    assert [each.usage.read_tokens for each in recorded(monitor)] == [2]


def test_retention_applies_as_rows_arrive(open_monitor):
    monitor = open_monitor(retention=Retention(days=1))
    monitor.record(diagnosis(start_s=time.time() - 90_000))
    monitor.record(diagnosis(read=2))

    assert [each.usage.read_tokens for each in recorded(monitor)] == [2]


def test_retention_applies_without_traffic(open_monitor, monkeypatch):
    earlier = open_monitor()
    earlier.record(diagnosis(start_s=time.time() - 90_000))
    assert len(recorded(earlier)) == 1
    earlier.close()
    monkeypatch.setattr(recorder, "_IDLE_S", 0.01)

    monitor = open_monitor(retention=Retention(days=1))

    wait_until(lambda: not list(read_ledger(monitor.ledger)))


def test_overload_drops_bodies_before_figures_and_never_waits(open_monitor, monkeypatch):
    monkeypatch.setattr(recorder, "QUEUE_BYTES", 100_000)
    monitor, stuck, release = open_monitor(), threading.Event(), threading.Event()
    monitor.share_rows(lambda row: (stuck.set(), release.wait()))
    monitor.record(diagnosis())
    stuck.wait()
    for n in range(100):
        unread = exchange(request(), time.time() + n, read=2600, request=None)
        monitor.observe(unread, size_bytes=9000, read_request=request)
    release.set()

    found = recorded(monitor)[1:]
    assert [each.markers for each in found] == [1] * 7 + [None] * 29
    assert monitor.metrics.registry.get_sample_value("warmfront_ledger_dropped_total") == 64


def test_a_peers_row_is_stored_once_and_raises_nothing(open_monitor, caplog):
    first, second, shared = open_monitor("a"), open_monitor("b"), []
    first.share_rows(shared.append)
    send_stamped(first, 5)
    first.flush()
    caplog.clear()
    for message in [*shared, *shared, b"[1, []]"]:
        second.adopt_row(message)

    assert [each.miss for each in recorded(second)] == [each.miss for each in recorded(first)]
    assert len(list(read_ledger(first.ledger, second.ledger))) == 5
    assert ["failed with ValidationError" in line for line in caplog.messages] == [True]


def test_a_peers_backlog_is_stored_but_not_counted_again(open_monitor):
    first, second = open_monitor("a"), open_monitor("b")
    first.share_rows(second.adopt_row)
    first.record(diagnosis(start_s=time.time() - 60, read=1))
    first.record(diagnosis(read=20))
    first.flush()

    assert len(recorded(second)) == 2
    labels = {"model": MODEL, "origin": "peer", "kind": "read"}
    assert second.metrics.registry.get_sample_value("warmfront_tokens_total", labels) == 20


def test_the_webhook_gets_one_alert_though_its_first_answer_is_an_error(open_monitor, monkeypatch):
    monkeypatch.setattr(webhook, "_RETRY_DELAYS_S", (0, 0))
    posts, statuses = queue.Queue(), [200, 503]

    async def hook(incoming):
        posts.put(await incoming.body())
        return Response(status_code=statuses.pop())

    with serving(Starlette(routes=[Route("/hook", hook, methods=["POST"])])) as url:
        monitor = open_monitor(webhook_url=f"{url}/hook", store_excerpts=True)
        send_stamped(monitor, 30)
        refused, taken = posts.get(timeout=60), posts.get(timeout=60)
        monitor.close()

    alert = json.loads(taken)
    assert refused == taken
    assert posts.empty()
    assert [alert[name] for name in ("kind", "cause", "path", "pattern")] == [
        "reads_at_zero",
        "system_changed",
        "system.0.text",
        "timestamp",
    ]
    assert b"2026-03" not in taken


@pytest.mark.parametrize("url", ["hooks", "ftp://localhost/x", "http://", "http://localhost:x/"])
def test_a_webhook_that_is_no_http_url_is_refused_at_start(open_monitor, url):
    with pytest.raises(InputError, match="webhook must be"):
        open_monitor(webhook_url=url)


def test_workspaces_are_named_by_their_id_or_their_keys_hash(tmp_path):
    with closing(Monitor(tmp_path, "proxy")) as monitor:
        ids = [monitor.workspace_id(key) for key in "abc"]
    file = tmp_path / "names.txt"
    file.write_text(f"# Teams\n{ids[0]} Search EU\n\n{sha256(b'b').hexdigest()}\tbilling # Ann\n")

    with closing(Monitor(tmp_path, "proxy", workspace_names=read_workspace_names(file))) as monitor:
        assert [monitor.workspace_id(key) for key in "abc"] == ["Search EU", "billing", ids[2]]


@pytest.mark.parametrize(
    "line", ["sk-dummy-key search", "0" * 16, "0" * 16 + " <b>", "1" * 16 + " b"]
)
def test_a_bad_line_of_names_is_refused_and_not_quoted(tmp_path, line):
    (file := tmp_path / "names.txt").write_text(f"{'1' * 16} a\n{line}\n")

    with pytest.raises(InputError, match=r"names\.txt:2: ") as raised:
        read_workspace_names(file)
    assert line not in str(raised.value)
