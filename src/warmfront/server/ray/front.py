"""The front process's job runner: it sends each job to a replica and relays the updates."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import count

from ray.exceptions import RayActorError
from ray.serve.handle import DeploymentHandle

from warmfront.apis.answer import Failed, Finished, Started, Update
from warmfront.monitor import CacheView
from warmfront.server.http.ask import Ask
from warmfront.server.ray.placement import CachedPrefix, JobRoute
from warmfront.server.ray.replica import pack
from warmfront.server.scheduling.jobs import Job, Tokens
from warmfront.server.scheduling.planning import Planner
from warmfront.server.service import Backend

logger = logging.getLogger(__name__)

# A request that itself brings replicas down must not take all of them in turn, again and again.
_ATTEMPTS = 3
_BROADCAST_TIMEOUT_S = 3.0


@dataclass(eq=False, kw_only=True)
class _PackedJob(Job):
    packed: bytes


class PackingPlanner(Planner):
    def job(self, ask: Ask, workspace: str, notify: Callable[[Sequence[Update]], None]) -> Job:
        job = super().job(ask, workspace, notify)
        parts = {field.name: getattr(job, field.name) for field in fields(job)}
        return _PackedJob(**parts, packed=pack(job, ask))


class RemoteJobs:
    """Call it on the server's event loop."""

    def __init__(self, handle: DeploymentHandle) -> None:
        self._run = handle.options(method_name="run", stream=True)
        self._draft = handle.options(method_name="draft")
        self._relays: dict[Job, asyncio.Task[None]] = {}

    def submit(self, job: Job) -> None:
        assert isinstance(job, _PackedJob)
        self._relays[job] = relay = asyncio.create_task(self._relay(job))
        relay.add_done_callback(lambda _: self._relays.pop(job))

    def cancel(self, job: Job) -> None:
        if relay := self._relays.get(job):
            relay.cancel()

    def draft(self, key: bytes, tokens: Tokens) -> None:
        self._draft.remote(key, tokens)

    async def _relay(self, job: _PackedJob) -> None:
        """Until its prompt is done, nobody has heard of a job, and another replica can take it."""
        started = False
        for attempt in count(1):
            route = _route_of(job)
            stream = self._run.remote(route, job.packed)
            try:
                async for updates in stream:
                    if isinstance(first := updates[0], Started):
                        started = True
                        elsewhere = first.usage.read_tokens < route.known_tokens
                        updates[0] = first._replace(evicted=first.evicted or elsewhere)
                    route.finished = isinstance(updates[-1], Finished | Failed)
                    job.notify(updates)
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
