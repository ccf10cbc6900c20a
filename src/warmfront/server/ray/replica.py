"""One model replica: an engine, its store and its scheduler, in a worker process of Ray Serve."""

import asyncio
import logging
import pickle
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve._private import replica as ray_replica

from warmfront.apis.answer import Failed
from warmfront.apis.api import Provider
from warmfront.cache.rules import Rules
from warmfront.engine.base import EngineInfo
from warmfront.engine.hardware import default_host_bytes
from warmfront.errors import InputError
from warmfront.models.loading import load_model
from warmfront.monitor import CacheView
from warmfront.server.jobs import Job, JobEvent, Refused, Scope, Tokens, is_last
from warmfront.server.planning.request import CheckedRequest, replies_to
from warmfront.server.ray.replica_choice import JobRoute
from warmfront.server.ray.resources import pin_to_cores
from warmfront.server.service import Settings, open_service
from warmfront.web.guard import is_loopback

logger = logging.getLogger(__name__)


class ReplicaInfo(NamedTuple):
    context_tokens: int
    rules: dict[Provider, Rules]
    engine: EngineInfo


def pack(job: Job, checked: CheckedRequest) -> bytes:
    """A job for `Replica.run`. Its reply cannot travel, so what makes one goes in its place."""
    names = {field.name for field in fields(Job)} - {"reply", "siblings", "notify"}
    return pickle.dumps(
        (
            {name: getattr(job, name) for name in names},
            checked.prompt,
            checked.options,
            checked.choices,
        )
    )


class Replica:
    def __init__(self, settings: Settings, fingerprint: str, per_node: int) -> None:
        self._stack = ExitStack()
        _bind_grpc_to_loopback()
        pin_to_cores(serve.get_replica_context().rank.local_rank, per_node)
        if settings.hardware.host_bytes is None:
            hardware = settings.hardware._replace(host_bytes=default_host_bytes() // per_node)
            settings = replace(settings, hardware=hardware)
        try:
            # The front makes the tokens, which would mean something else to another model.
            if load_model(settings.model).fingerprint != fingerprint:
                raise InputError(
                    f"{settings.model} on {socket.gethostname()} differs from the front's copy."
                )
            self._service = self._stack.enter_context(open_service(settings))
        except Exception as error:
            # Nobody waits for a replacement, so nobody else would say why it does not come.
            logger.error("This replica cannot start: %s", error)
            raise

    def __del__(self) -> None:
        """Serve calls this to stop a replica. Closing saves what the disk tier still lacks."""
        self._stack.close()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to the router, which so learns what came back from the disk tier."""
        now_s = self._service.settings.clock()
        recovered = [
            (key.hex(), entry.expires_s - now_s)
            for stored, entry in self._service.store.listing()
            for key in (stored.key, *stored.aliases)
        ]
        return {"recovered": recovered}

    async def describe(self) -> ReplicaInfo:
        # The front reads no files, and would have to import the engine to receive the function.
        info = replace(self._service.engine.info, former_fingerprint=None)
        return ReplicaInfo(self._service.context_tokens, self._service.rules, info)

    async def cache_view(self) -> CacheView:
        return self._service.cache_view()

    async def run(self, route: JobRoute, packed: bytes) -> AsyncIterator[list[JobEvent]]:
        """Yield a job's updates, all that have gathered at a time. Cancelling frees the job."""
        parts, prompt, options, unfinished = pickle.loads(packed)
        inbox: asyncio.Queue[Sequence[JobEvent]] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def notify(updates: Sequence[JobEvent]) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, updates)

        chat, ids = self._service.planner.chat, parts["tokens"].ids
        reply, *siblings = await asyncio.to_thread(
            replies_to, chat, prompt, options, ids, unfinished
        )
        job = Job(**parts, reply=reply, siblings=siblings, notify=notify)
        self._service.worker.submit(job)
        try:
            while True:
                updates = list(await inbox.get())
                while not inbox.empty():
                    updates += inbox.get_nowait()
                yield updates
                unfinished -= sum(map(is_last, updates))
                if unfinished <= 0 or isinstance(updates[-1], Failed | Refused):
                    return
        finally:
            self._service.worker.cancel(job)

    async def next_turn(self, key: bytes, scope: Scope, tokens: Tokens) -> None:
        """`key` is for the router."""
        self._service.worker.prefill_when_idle(scope, tokens)


def _bind_grpc_to_loopback() -> None:
    """Serve opens a gRPC port on every interface once a replica is built, and has no setting."""
    if is_loopback(address := ray.util.get_node_ip_address()):
        host = f"[{address}]" if ":" in address else address
        add_port = ray_replica.add_port_to_grpc_server
        ray_replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{host}:0")
