"""Puts `ReplicaChooser` behind Ray Serve's routing hook. It runs in the front process."""

import logging
import time
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from warmfront.server.ray.replica_choice import JobRoute, ReplicaChooser

logger = logging.getLogger(__name__)


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    """A call's first argument is a job's `JobRoute`, or the key of the entry that it concerns."""

    def initialize_state(self, **kwargs: Any) -> None:
        self._chooser = ReplicaChooser()
        self._known: set[str] = set()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        named = _by_name(replicas)
        for name in named.keys() - self._known:
            recovered = named[name].replica_metadata["recovered"]
            prefixes = ((bytes.fromhex(key), ttl_s) for key, ttl_s in recovered)
            self._chooser.learn(name, prefixes, time.monotonic())
        if self._known - named.keys():
            logger.warning("A replica is gone and will be replaced. Running: %d.", len(named))
        elif named.keys() != self._known:
            logger.info("Replicas running: %d.", len(named))
        self._known = set(named)

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest
    ) -> list[list[RunningReplica]]:
        """One replica only: given a second, Serve would take it whenever the first is slow."""
        pending_request.routing_context.should_backoff = True
        named, subject = _by_name(candidate_replicas), pending_request.args[0]
        if isinstance(subject, JobRoute):
            return [[named[self._chooser.choose(subject, list(named), time.monotonic())]]]
        holders = self._chooser.holders(subject, time.monotonic())
        return [[named[name] for name in holders if name in named][-1:] or candidate_replicas]


def _by_name(replicas: list[RunningReplica]) -> dict[str, RunningReplica]:
    return {replica.replica_id.unique_id: replica for replica in replicas}
