"""Routing and the division of machines, without Ray."""

import random
import sys
from collections import Counter
from functools import partial

import pytest

from warmfront.cache.lookup import Prefix
from warmfront.cli import main
from warmfront.errors import InputError
from warmfront.server.ray.replica_choice import (
    BRANCHES_PER_COPY,
    LOAD_FACTOR,
    LOAD_SLACK,
    CachedPrefix,
    JobRoute,
    ReplicaChooser,
)
from warmfront.server.ray.resources import ReplicaResources, cpus_of, resources_per_replica


def route(*blocks):
    """A request of 1,000 tokens a block, marked on its first block and its last."""
    keys = ["/".join(map(str, blocks[: end + 1])).encode() for end in range(len(blocks))]
    reads = [Prefix(block, key, 1000 * (block + 1)) for block, key in enumerate(keys)]
    return JobRoute(
        reads[::-1], [CachedPrefix(key, 300) for key in dict.fromkeys([keys[0], keys[-1]])]
    )


def visit(chooser, *blocks, replicas="ab", now_s=0.0):
    """Place a request that ends before the next one comes."""
    request = route(*blocks)
    chosen = chooser.choose(request, replicas, now_s)
    request.finished = True
    return chosen


def test_new_conversations_take_turns_and_then_return_to_their_replica():
    chooser = ReplicaChooser()
    homes = []
    for name in range(6):
        homes.append(visit(chooser, name, replicas="abc"))
        visit(chooser, 0, *range(name + 1), replicas="abc")

    assert homes == list("abcabc")
    assert [visit(chooser, name, "next", replicas="cba") for name in range(6)] == homes


def test_the_longest_prefix_wins_over_a_shorter_one_on_an_idler_replica():
    chooser = ReplicaChooser()
    chooser.learn("a", [(b"system", 300)], 0)
    chooser.learn("b", [(b"system", 300), (b"system/mine", 300)], 0)
    chooser.choose(route("other"), "b", 0)

    assert visit(chooser, "system", "mine", "more") == "b"
    assert visit(chooser, "system", "theirs") == "a"


def test_a_prefix_draws_requests_only_while_it_lives():
    chooser = ReplicaChooser()
    homes = [visit(chooser, "system", now_s=now_s) for now_s in (0, 299, 598, 898)]

    assert homes == list("aaab")


def test_a_burst_stays_with_its_writer_until_the_prefix_is_hot():
    chooser = ReplicaChooser()
    homes = [chooser.choose(route("system", number), "abc", 0) for number in range(30)]

    assert homes[:12] == list("aaaabbbbcccc")
    assert Counter(homes) == dict.fromkeys("abc", 10)


def test_a_conversation_leaves_only_a_replica_that_is_far_busier():
    chooser = ReplicaChooser()
    for name in range(20):
        visit(chooser, name, replicas="a")
    requests = [route(name, "next") for name in range(20)]
    homes = [chooser.choose(request, "ab", 0) for request in requests]

    assert homes[: LOAD_SLACK + 1] == ["a"] * LOAD_SLACK + ["b"]
    assert {request.known_tokens for request in requests} == {1000}


def test_a_prefix_that_many_conversations_grow_from_spreads_without_any_load():
    chooser = ReplicaChooser()
    homes = [visit(chooser, "system", number) for number in range(200)]
    readers = [visit(chooser, "document") for _ in range(200)]

    assert homes.index("b") == BRANCHES_PER_COPY + 1
    assert Counter(homes[100:]) == {"a": 50, "b": 50}
    assert len(set(readers)) == 1


def test_a_lost_replica_hands_its_conversations_over_for_good():
    chooser = ReplicaChooser()
    assert visit(chooser, "system", 1) == "a"
    moved = route("system", 1, 2)

    assert chooser.choose(moved, "b", 0) == "b"
    assert moved.known_tokens == 2000
    assert visit(chooser, "system", 1, 2, 3, replicas="cb") == "b"


def test_placing_a_request_again_counts_it_once():
    chooser, request = ReplicaChooser(), route("system")

    assert {chooser.choose(request, "ab", 0) for _ in range(50)} == {"a"}


def test_the_least_recently_used_keys_are_forgotten():
    chooser = ReplicaChooser(max_keys=2)
    for name in ("first", "second", "first", "third"):
        visit(chooser, name)

    assert [chooser.holders(key, 0) for key in (b"first", b"second")] == [["a"], []]


@pytest.mark.parametrize("seed", range(5))
def test_no_traffic_passes_the_bound_on_load(seed):
    chance, chooser, running = random.Random(seed), ReplicaChooser(), {}
    for _ in range(1500):
        if running and chance.random() < 0.45:
            ended = chance.choice(list(running))
            ended.finished = True
            del running[ended]
            continue
        loads = Counter(running.values())
        request = route(*(int(chance.expovariate(2)) for _ in range(chance.randint(1, 5))))
        running[request] = chosen = chooser.choose(request, "abcd", 0)

        assert loads[chosen] < LOAD_FACTOR * min(loads[name] for name in "abcd") + LOAD_SLACK


@pytest.mark.parametrize(
    ("nodes", "replicas", "share"),
    [
        ([{"CPU": 8}], 2, ReplicaResources(2, 1, 0)),
        ([{"CPU": 2}], 3, ReplicaResources(3, 0.5, 0)),
        ([{"CPU": 1}], 3, ReplicaResources(3, 0.3333, 0)),
        ([{}, {"CPU": 8}, {"CPU": 8}], 3, ReplicaResources(2, 1, 0)),
        ([{"CPU": 8}, {"CPU": 8, "GPU": 4}], 2, ReplicaResources(2, 1, 2)),
        ([{"CPU": 8, "GPU": 2}], 3, ReplicaResources(3, 1, 0.5)),
    ],
)
def test_replicas_fit_the_nodes_evenly(nodes, replicas, share):
    assert resources_per_replica(nodes, replicas, use_gpus=True) == share
    assert resources_per_replica(nodes, replicas, use_gpus=False).gpus == 0


def test_a_full_cluster_is_refused():
    with pytest.raises(InputError, match="CPU free"):
        resources_per_replica([{"memory": 1}], 1, use_gpus=False)


def test_replicas_get_whole_cores_and_share_only_when_there_are_too_few():
    cores = [{0, 3}, {1, 4}, {2, 5}]

    assert [cpus_of(cores, rank, 2) for rank in (0, 1)] == [{0, 3}, {1, 4, 2, 5}]
    assert [cpus_of(cores, rank, 6) for rank in range(6)] == [c for c in cores for _ in "12"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--replicas", "2"], "[ray]"),
        (["--replicas", "101"], "at most 100"),
        (["--ray", "auto"], "needs --replicas"),
    ],
)
def test_what_cannot_run_is_refused_at_once(flags, advice, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)

    assert main(["serve", "--port", "0", "--state-dir", str(tmp_path), *flags]) == 2
    assert advice in capsys.readouterr().err


def test_each_torch_replica_gets_a_gpu_of_its_own():
    nodes = [{"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 3}]
    divide = partial(resources_per_replica, nodes, use_gpus=True, one_gpu_each=True)

    assert [divide(1), divide(4)] == [ReplicaResources(1, 1, 1), ReplicaResources(3, 1, 1)]
    with pytest.raises(InputError, match="each needs a GPU, and 4 are free"):
        divide(5)
