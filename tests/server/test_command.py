"""`warmfront serve` and `warmfront demo` as processes: keys, logs, kills and restarts."""

import json
import os
import re
import resource

import anthropic
import pytest

from support.server_harness import command, server, wait_until
from support.tiny_models import write_tiny_model
from tests.server.prompts import PASSAGE, body, greedy, split, words
from warmfront.cli import main
from warmfront.errors import InputError
from warmfront.server.http.workspaces import Workspaces, read_keys

REQUEST = body(system=PASSAGE * 8, max_tokens=12)
DISK = ("--cache-disk", "1GB")


def ask(served):
    reply = greedy(served.anthropic(), **REQUEST)
    return split(reply)[0] > 0, words(reply)


def ask_once(state, model):
    with server(state, model, cache_disk_bytes=10**9) as served:
        return ask(served)


def test_keys_are_grouped_logged_by_workspace_and_never_stored(tiny, tmp_path):
    keys = tmp_path / "keys.txt"
    keys.write_text("canary-a team\ncanary-b team\ncanary-c\n")
    request = body(system=f"canary {PASSAGE * 2}")
    with command(tmp_path / "state", "--keys", keys, *DISK, model=tiny) as served:
        splits = [split(served.anthropic(f"canary-{k}").messages.create(**request)) for k in "abc"]
        with pytest.raises(anthropic.AuthenticationError):
            served.anthropic("canary-d").messages.create(**request)
        assert served.http("").get("/health").status_code == 200
    size = splits[0][1]
    assert splits == [(0, size), (size, 0), (0, size)]
    assert served.process.returncode == 0
    line = rf"workspace=team read={size} written=0 uncached=\d+ output=1 first_token=\d+ms"
    assert len(re.findall(line, served.log.read_text())) == 1
    assert len(list(tmp_path.rglob("*.entry"))) == 2
    stored = [served.log, *filter(os.path.isfile, (tmp_path / "state").rglob("*"))]
    assert not [path for path in stored if b"canary" in path.read_bytes()]


def test_a_kill_during_a_write_or_after_it_never_changes_an_answer(tiny, tmp_path):
    state = tmp_path / "state"
    with command(state, *DISK, model=tiny) as served:
        _, cold = ask(served)
        while not any(state.rglob("*.kv")):
            pass
        served.process.kill()
    with command(state, *DISK, model=tiny) as served:
        assert ask(served)[1] == cold
        wait_until(lambda: any(state.rglob("*.entry")))
        served.process.kill()
    assert ask_once(state, tiny) == (True, cold)


@pytest.mark.parametrize("keep", [0.5, 1])
def test_corrupt_or_truncated_state_gives_the_cold_answer(tiny, tmp_path, keep):
    _, cold = ask_once(tmp_path, tiny)
    victim = max(tmp_path.rglob("*.kv"), key=os.path.getsize)
    data = victim.read_bytes()
    victim.write_bytes((data[:5000] + data[5000:][::-1])[: int(len(data) * keep)])
    assert ask_once(tmp_path, tiny) == (False, cold)
    assert ask_once(tmp_path, tiny) == (True, cold)


def test_swapped_weights_never_read_the_old_state(tmp_path):
    model = write_tiny_model(tmp_path / "model", seed=1)
    _, old = ask_once(tmp_path / "state", model)
    write_tiny_model(model, seed=2)
    _, new = ask_once(tmp_path / "fresh", model)
    assert old != new
    assert ask_once(tmp_path / "state", model) == (False, new)


def test_a_disk_that_takes_no_more_fails_no_request(tiny, tmp_path):
    with command(tmp_path / "state", *DISK, "--cache-memory", "1KB", model=tiny) as served:
        resource.prlimit(served.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
        first, second = (greedy(served.anthropic(), **REQUEST) for _ in "12")
    assert split(first) == split(second) == (0, 0)
    assert words(first) == words(second) == ask_once(tmp_path / "other", tiny)[1]
    assert "the disk tier cannot be written" in served.log.read_text()


def test_a_start_without_the_disk_tier_neither_reads_nor_writes_nor_deletes_it(tiny, tmp_path):
    with server(tmp_path, tiny) as served:
        ask(served)
    assert not (tmp_path / "kv").exists()
    _, cold = ask_once(tmp_path, tiny)
    with server(tmp_path, tiny) as served:
        assert ask(served)[0] is False
    assert ask_once(tmp_path, tiny) == (True, cold)


def test_price_as_puts_dollars_on_the_traffic(tiny, tmp_path, capsys):
    with command(tmp_path / "state", "--price-as", "claude-haiku-4-5", model=tiny) as served:
        usage = served.anthropic().messages.create(**body(marker=None)).usage
    assert main(["report", str(tmp_path / "state"), "--json"]) == 0
    cost_usd = json.loads(capsys.readouterr().out)["totals"]["cost_usd"]
    assert cost_usd == pytest.approx((usage.input_tokens * 1 + usage.output_tokens * 5) / 1e6)
    assert main(["serve", "--price-as", "no-such-model"]) == 2


def test_another_address_needs_keys(capsys):
    assert main(["serve", "--host", "0.0.0.0"]) == 2
    assert "--keys" in capsys.readouterr().err


def test_a_keys_file_reads_the_same_however_it_was_saved(tmp_path):
    path = tmp_path / "keys"
    path.write_bytes(b"\xef\xbb\xbfone\tteam\r\n\r\n# Staff\r\n  two  team # Second\r\nthree")
    workspaces = Workspaces(read_keys(path), own_workspace=str.upper)
    found = [workspaces.of(key) for key in ("one", "two", "three", "four", "")]
    assert found == ["team", "team", "THREE", None, None]


@pytest.mark.parametrize(
    "content", [b"", b'{"secret": "team"}', b"secret,team", b"secret a\nsecret b", b"\xff\xfes\0"]
)
def test_a_bad_keys_file_is_refused_without_quoting_a_key(tmp_path, content):
    (tmp_path / "keys").write_bytes(content)
    with pytest.raises(InputError) as raised:
        read_keys(tmp_path / "keys")
    assert "secret" not in str(raised.value).removeprefix(str(tmp_path))


def test_the_demo_shows_a_write_two_reads_and_a_miss(tmp_path, capsys):
    model = write_tiny_model(tmp_path / "model", max_position_embeddings=16384)
    assert main(["demo", str(model)]) == 0
    output = capsys.readouterr().out
    rows = re.findall(r"^ +[\d,]+ +([\d,]+) +([\d,]+) +[\d,]+ ms", output, re.MULTILINE)
    size = rows[1][0]
    assert rows[:4] == [("0", "0"), (size, "0"), ("0", size), ("0", size)]
    assert rows[4][1] == "0"
    assert "--strict-cache" in output
    assert "system_changed" in output
