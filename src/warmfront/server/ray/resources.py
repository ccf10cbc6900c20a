"""How replicas divide the machines that they run on."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from warmfront.engine.cores import physical_cores
from warmfront.errors import InputError


class ReplicaResources(NamedTuple):
    per_node: int
    """The most replicas on one node."""
    cpus: float
    gpus: float
    """What each replica reserves in Ray."""


def resources_per_replica(
    nodes: Sequence[Mapping[str, float]],
    replicas: int,
    *,
    use_gpus: bool,
    one_gpu_each: bool = False,
) -> ReplicaResources:
    """Spread replicas evenly over nodes with these free resources: those with GPUs, if any."""
    usable = [node for node in nodes if node.get("CPU")]
    if not usable:
        raise InputError("no node of the Ray cluster has a CPU free.")
    with_gpus = [node for node in usable if use_gpus and node.get("GPU", 0) >= 1]
    usable = with_gpus or usable
    per_node = math.ceil(replicas / len(usable))
    if with_gpus and one_gpu_each:
        counts = [int(node["GPU"]) for node in with_gpus]
        if sum(counts) < replicas:
            raise InputError(f"--replicas: each needs a GPU, and {sum(counts)} are free.")
        while sum(min(count, per_node) for count in counts) < replicas:
            per_node += 1
        return ReplicaResources(
            per_node, min(1, _divide(min(n["CPU"] for n in usable), per_node)), 1
        )
    cpus = min(1, _divide(min(node["CPU"] for node in usable), per_node))
    gpus = _divide(min(int(node["GPU"]) for node in with_gpus), per_node) if with_gpus else 0
    return ReplicaResources(per_node, cpus, gpus)


def _divide(total: float, replicas: int) -> float:
    """Ray takes whole numbers, or a fraction of one device to four places."""
    if total >= replicas:
        return total // replicas
    return math.floor(min(total, 1) / math.ceil(replicas / max(int(total), 1)) * 1e4) / 1e4


def cpus_of(cores: Sequence[set[int]], rank: int, per_node: int) -> set[int]:
    """The CPUs of one replica: whole cores, which no other has unless there are too few."""
    rank %= per_node
    start, stop = (len(cores) * edge // per_node for edge in (rank, rank + 1))
    return set().union(*cores[start : max(stop, start + 1)])


def pin_to_cores(rank: int, per_node: int) -> None:
    """Pin this process to its own cores. Both engines start a thread for each core they find."""
    if not hasattr(os, "sched_setaffinity"):
        return
    own = cpus_of(physical_cores(), rank, per_node)
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), own)
