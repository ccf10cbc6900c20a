"""The front process's job runner: it sends each job to a replica and relays the updates."""

import asyncio
import logging
from dataclasses import dataclass, fields
from itertools import count
from typing import Any, cast

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from warmfront.apis.answer import Admitted, Failed, Started
from warmfront.monitor import CacheView
from warmfront.server.jobs import Job, JobEvent, Tokens, is_last
from warmfront.server.planning.planner import Planner
from warmfront.server.planning.request import CheckedRequest
from warmfront.server.ray.replica import pack
from warmfront.server.ray.replica_choice import CachedPrefix, JobRoute
from warmfront.server.service import Backend

logger = logging.getLogger(__name__)

# A request that itself brings replicas down must not take all of them in turn, again and again.
_ATTEMPTS = 3
_BROADCAST_TIMEOUT_S = 3.0


@dataclass(eq=False, kw_only=True)
class _PackedJob(Job):
    packed: bytes


class PackingPlanner(Planner):
    def _job(self, checked: CheckedRequest, *planned: Any, **named: Any) -> Job:
        job = super()._job(checked, *planned, **named)
        parts = {field.name: getattr(job, field.name) for field in fields(job)}
        return _PackedJob(**parts, packed=pack(job, checked))


class RemoteJobs:
    """Call it on the server's event loop."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._run = handle.options(method_name="run", stream=True)
        self._next_turn = handle.options(method_name="next_turn")
        self._relays: dict[Job, asyncio.Task[None]] = {}

    def submit(self, job: Job) -> None:
        assert isinstance(job, _PackedJob)
        self._relays[job] = relay = asyncio.create_task(self._relay(job))
        relay.add_done_callback(lambda _: self._relays.pop(job))

    def cancel(self, job: Job) -> None:
        if relay := self._relays.get(job):
            relay.cancel()

    def next_turn(self, job: Job, tokens: Tokens) -> None:
        if job.writes:  # Only an entry tells which replica the next turn will go to.
            self._next_turn.remote(job.writes[-1].prefix.key, job.scope, tokens)

    async def _relay(self, job: _PackedJob) -> None:
        """Until its prompt is done, nobody has heard of a job, and another replica can take it."""
        started, unfinished = False, 1 + len(job.siblings)
        for attempt in count(1):
            route = _route_of(job)
            stream = self._run.remote(route, job.packed)
            try:
                async for updates in stream:
                    started |= any(isinstance(update, Started) for update in updates)
                    unfinished -= sum(map(is_last, updates))
                    route.finished = unfinished <= 0
                    job.notify([_as_routed(update, route) for update in updates])
                return
            except asyncio.CancelledError:
                stream.cancel()
                raise
            except Exception as error:
                if route.finished:
                    return
                if started or attempt == _ATTEMPTS or not isinstance(error, RayActorError):
                    logger.warning("A replica failed a request: %s.", type(error).__name__)
                    job.notify([Failed()])
                    return
            finally:
                route.finished = True


def _as_routed(update: JobEvent, route: JobRoute) -> JobEvent:
    """A prefix that only another replica holds counts as evicted."""
    if isinstance(update, Admitted):
        return Admitted(cast(Started, _as_routed(update.expected, route)))
    if isinstance(update, Started) and update.usage.read_tokens < route.known_tokens:
        return update._replace(evicted=True)
    return update


def _route_of(job: Job) -> JobRoute:
    writes = [CachedPrefix(write.prefix.key, write.ttl_s) for write in job.writes]
    aliases = [CachedPrefix(key, writes[-1].ttl_s) for key in job.aliases]
    return JobRoute(job.candidates, aliases + writes)


@dataclass(frozen=True)
class Front(Backend):
    handle: DeploymentHandle

    def cache_view(self) -> CacheView:
        """The entries of every replica that answers. A prefix on two replicas counts twice."""
        views = [view for view in self._broadcast("cache_view") if isinstance(view, CacheView)]
        on_disk = [view.disk_bytes for view in views if view.disk_bytes is not None]
        return CacheView(
            [entry for view in views for entry in view.entries],
            sum(view.memory_bytes or 0 for view in views),
            sum(on_disk) if on_disk else None,
            [prefill for view in views for prefill in view.prefills],
        )

    async def is_ready(self) -> bool:
        answers = await asyncio.to_thread(self._broadcast, "describe")
        return any(not isinstance(answer, Exception) for answer in answers)

    def _broadcast(self, method: str) -> list[object]:
        try:
            calls = self.handle.broadcast(method)
            return list(calls.results(timeout_s=_BROADCAST_TIMEOUT_S, return_exceptions=True))
        except Exception as error:
            return [error]
