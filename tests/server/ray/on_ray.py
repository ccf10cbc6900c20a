"""`warmfront serve --replicas` on a real Ray. test_ray.py runs these, cut off from the network."""

import ipaddress
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anthropic
import psutil
import pytest

from support.conversations import CONVERSATIONS, converse, turn
from support.isolation import is_isolated
from support.server_harness import command, server, wait_until
from support.tiny_models import write_tiny_model
from tests.server.prompts import PASSAGE, body, greedy, split, total, words
from warmfront.cli import main

pytestmark = pytest.mark.extras

KEYS = [f"canary-{number}" for number in range(20)]
FLAGS = ("--min-tokens", 64, "--cache-disk", "1GB", "--replicas", 2)
CONTEXT = 2**20


@pytest.fixture(scope="module", autouse=True)
def _isolated():
    if not is_isolated():
        pytest.exit("These tests start Ray. Run tests/server/ray/test_ray.py, which isolates them.")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def lone(tiny, tmp_path_factory):
    with server(tmp_path_factory.mktemp("lone"), tiny, min_tokens=64) as running:
        yield running


@pytest.fixture(scope="module")
def key_numbers():
    return itertools.count()


@pytest.fixture
def key(key_numbers):
    return KEYS[next(key_numbers)]


def replicas_of(parent):
    found = []
    for process in psutil.Process(parent.pid).children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if "ServeReplica" in " ".join(process.cmdline()) else []
    return found


def still_running(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, processes))


def ray_folder(served):
    arguments = (
        word for p in psutil.Process(served.process.pid).children() for word in p.cmdline()
    )
    return Path(next(w for w in arguments if w.startswith("--session_dir=")).partition("=")[2])


def full_strengths(served):
    return served.log.read_text().count("Replicas running: 2")


def overview(served, key):
    return served.http(key).get("/console/api/overview").raise_for_status().json()


def metric(served, name):
    lines = served.http("").get("/metrics").raise_for_status().text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


@contextmanager
def endless_stream(served, key, tokens=50_000, **fields):
    """A request that is running once this is entered."""
    request = body(max_tokens=tokens, stream=True, temperature=0, **fields)
    with served.http(key).stream("POST", "/v1/messages", json=request) as reply:
        lines = reply.iter_lines()
        started = json.loads(next(line for line in lines if line.startswith("data:"))[5:])
        yield started["message"]["usage"], lines


@pytest.fixture(scope="class")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("local") / "state"


@pytest.fixture(scope="class")
def served(tiny, state):
    keys = state.with_name("keys")
    keys.write_text("\n".join(KEYS))
    # Room for one request of the whole context, and not for two.
    memory = ("--cache-memory", "100MB", "--working-memory", "600MB")
    with command(
        state, *FLAGS, *memory, "--keys", keys, model=tiny, start_new_session=True
    ) as running:
        yield running


class TestOnALocalRay:
    def test_it_answers_as_a_lone_server_does(self, served, lone, key):
        tool = {"name": "look", "input_schema": {"type": "object", "properties": {}}}
        chat = {"model": "m", "max_tokens": 9, "temperature": 0}
        chat["messages"] = [{"role": "user", "content": PASSAGE}]

        def transcript(server):
            client, http = server.anthropic(key), server.http(key)
            replies = [greedy(client, **body(max_tokens=20)) for _ in "12"]
            with client.messages.stream(**body(max_tokens=20), extra_body={"temperature": 0}) as s:
                replies.append(s.get_final_message())
            # A new prefix goes to the other replica, which has not seen the old one.
            changed = http.post("/v1/messages", json=body(system=f"At 12:00. {PASSAGE}"))
            forced = greedy(
                client, **body(tools=[tool], tool_choice={"type": "any"}, max_tokens=90)
            )
            chats = [server.openai(key).chat.completions.create(**chat) for _ in "12"]
            refusals = [
                http.post("/v1/messages", json=body(max_tokens=-1)),
                http.post("/v1/messages", json=body(), headers={"origin": "http://localhost:1"}),
            ]
            return {
                "replies": [(split(reply), total(reply), words(reply)) for reply in replies],
                "forced": (forced.stop_reason, forced.content[-1].name),
                "chats": [(each.usage, each.choices[0].message.content) for each in chats],
                "count": http.post("/v1/messages/count_tokens", json=body()).json(),
                "miss": changed.headers["warmfront-cache-miss"],
                "refusals": [(each.status_code, each.json()["error"]) for each in refusals],
                "health": http.get("/health").json(),
            }

        found = transcript(served)
        assert found == transcript(lone)
        assert found["chats"][1][0].prompt_tokens_details.cached_tokens > 0
        with pytest.raises(anthropic.AuthenticationError):
            served.anthropic("canary-unknown").messages.create(**body())

    @pytest.mark.parametrize("shared", [False, True])
    def test_interleaved_conversations_read_what_one_replica_reads(self, served, lone, key, shared):
        before = metric(served, "warmfront_cache_entries")
        two, one = (converse(each.url, key, 6, shared=shared) for each in (served, lone))

        assert two.read + two.computed == one.read + one.computed
        assert 0.95 * one.read <= two.read <= one.read
        assert metric(served, "warmfront_cache_entries") - before > 6 * CONVERSATIONS
        wait_until(lambda: overview(served, key)["totals"]["requests"] == 6 * CONVERSATIONS)

    def test_a_hot_prefix_spreads(self, served, key):
        with ExitStack() as stack:
            streams = [stack.enter_context(endless_stream(served, key)) for _ in range(6)]
        wrote = [usage["cache_creation_input_tokens"] > 0 for usage, _ in streams]

        assert wrote == [True, False, False, False, True, False]
        wait_until(lambda: "cause=evicted" in served.log.read_text())

    def test_a_client_that_leaves_frees_its_replica(self, served, key):
        for reads in (False, True, True):
            with endless_stream(served, key, CONTEXT) as (usage, _):
                assert (usage["cache_read_input_tokens"] > 0) is reads

    def test_killing_a_replica_under_load_fails_no_later_request(self, served, key, state, capsys):
        killed, billed, failed, wrote_again = threading.Event(), [], [], []

        def talk(conversation):
            http, after_kill = served.http(key), 0
            for number in itertools.count():
                later = killed.is_set()
                request = turn(conversation, min(number, 5), shared=False) | {"max_tokens": 30}
                reply = http.post("/v1/messages", json=request)
                if reply.status_code == 200:
                    billed.append(conversation)
                    if number and not reply.json()["usage"]["cache_read_input_tokens"]:
                        wrote_again.append(reply.headers["warmfront-cache-miss"].split(";")[0])
                else:
                    failed.append((later, reply.status_code, reply.json()["error"]["type"]))
                if (after_kill := after_kill + later) == 5:
                    return

        starts = full_strengths(served)
        victim, survivor = replicas_of(served.process)
        with ThreadPoolExecutor(CONVERSATIONS) as pool:
            talks = pool.map(talk, range(CONVERSATIONS))
            wait_until(lambda: all(billed.count(each) > 2 for each in range(CONVERSATIONS)))
            victim.kill()
            killed.set()
            list(talks)

        assert set(failed) <= {(False, 500, "api_error")}
        assert len(failed) <= len(wrote_again) < CONVERSATIONS
        assert set(wrote_again) == {"evicted"}
        wait_until(lambda: full_strengths(served) > starts)
        assert survivor in replicas_of(served.process)
        sent = len(billed) + len(failed)
        wait_until(lambda: overview(served, key)["totals"]["requests"] == sent)
        assert main(["report", "--json", str(state)]) == 0
        reported = json.loads(capsys.readouterr().out)["totals"]["requests"]
        assert reported == metric(served, "warmfront_requests_total") > sent

    def test_with_every_replica_lost_a_stream_ends_in_an_error_and_requests_wait(self, served, key):
        starts = full_strengths(served)
        with endless_stream(served, key) as (_, lines):
            for replica in replicas_of(served.process):
                replica.kill()
            assert "event: error" in list(lines)
        assert served.http("").get("/health").status_code == 503

        assert words(greedy(served.anthropic(key), **body(max_tokens=5)))
        assert served.http("").get("/health").status_code == 200
        wait_until(lambda: full_strengths(served) > starts)

    def test_replicas_have_cores_of_their_own(self, served):
        first, second = (
            {cpu for thread in replica.threads() for cpu in os.sched_getaffinity(thread.id)}
            for replica in replicas_of(served.process)
        )
        if psutil.cpu_count(logical=False) > 1 and len(os.sched_getaffinity(0)) > 1:
            assert first.isdisjoint(second)

    def test_ray_listens_on_loopback_only_and_keeps_no_key_or_prompt(self, served, key):
        large = body(system="canary " * 3000, metadata={"user_id": "canary"})
        served.anthropic(key).messages.create(**large)
        listeners = [c.laddr.ip for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
        kept = [served.log, *filter(Path.is_file, ray_folder(served).rglob("*"))]

        assert len(listeners) > 5
        assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listeners)
        assert any("gcs_server" in path.name for path in kept)
        assert not [path for path in kept if b"canary" in path.read_bytes()]
        assert not [path for path in kept if path.name in ("dashboard.log", "usage_stats.json")]

    def test_it_stops_cleanly_and_conversations_find_their_disks_again(self, served, tiny, state):
        def reads(running):
            client = running.anthropic(KEYS[-1])
            order = [0, 1, 2, 3] if running is served else [0, 2, 1, 3]
            replies = {n: client.messages.create(**turn(n, 0, shared=False)) for n in order}
            return [split(replies[number]) for number in range(4)]

        def stop(running, send_signal):
            processes = psutil.Process(running.process.pid).children(recursive=True)
            folder = ray_folder(running)
            send_signal()
            assert running.process.wait(120) == 0
            assert still_running(processes) == []
            assert not folder.parent.exists()
            assert "Traceback" not in running.log.read_text()

        written = reads(served)
        stop(served, lambda: os.killpg(served.process.pid, signal.SIGTERM))
        assert all(any(state.glob(f"kv/{number}/*.entry")) for number in (0, 1))
        with command(state, *FLAGS, model=tiny, start_new_session=True) as again:
            assert reads(again) == [(tokens, 0) for _, tokens in written]
            # As a terminal sends Ctrl-C.
            stop(again, lambda: os.killpg(again.process.pid, signal.SIGINT))


@pytest.fixture(scope="class")
def head():
    ray = Path(sys.executable).with_name("ray")
    with tempfile.TemporaryDirectory(dir="/tmp") as temp, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", "a token for this test")
        flags = "--head --block --port 6390 --disable-usage-stats --include-dashboard false"
        flags += f" --num-cpus 2 --object-store-memory {80 * 2**20} --temp-dir {temp}"
        log = Path(temp, "output")
        with log.open("w") as output:
            process = subprocess.Popen([ray, "start", *flags.split()], stdout=output)
        try:
            wait_until(lambda: process.poll() is not None or "--block" in log.read_text())
            yield process
        finally:
            process.terminate()
            process.wait(60)


class TestOnAnExistingCluster:
    def test_it_serves_there_and_leaves_nothing(self, head, tiny, tmp_path):
        with command(tmp_path / "state", *FLAGS, "--ray", "127.0.0.1:6390", model=tiny) as served:
            first, second = (split(served.anthropic().messages.create(**body())) for _ in "12")
            replicas = replicas_of(head)

        assert first == second[::-1] != (0, 0)
        assert (len(replicas), served.process.returncode, head.poll()) == (2, 0, None)
        wait_until(lambda: not still_running(replicas))

    def test_a_replica_that_cannot_start_says_why(self, head, tiny, tmp_path):
        words = ["serve", tiny, "--port", 0, "--state-dir", tmp_path, "--replicas", 1]
        words += ["--ray", "127.0.0.1:6390", "--context", CONTEXT, "--working-memory", "1MB"]
        command = [sys.executable, "-m", "warmfront", *map(str, words)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)

        assert result.returncode == 2
        assert re.search("warmfront: a replica did not start: .* need --working", result.stderr)
        assert "Traceback" not in result.stderr
