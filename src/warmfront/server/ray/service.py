"""Puts a cluster together: Ray, the replicas, and the front that plans their jobs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from warmfront.engine.loader import find_model
from warmfront.errors import InputError
from warmfront.server.planning.days import CachedDays
from warmfront.server.ray.runtime import joined_ray, local_ray, require_ray
from warmfront.server.service import Settings, chat_format

if TYPE_CHECKING:
    from warmfront.server.ray.front import Front

logger = logging.getLogger(__name__)

MAX_REPLICAS = 100
PREFIX_ROUTER = "warmfront.server.ray.router.PrefixRouter"


@contextmanager
def open_cluster(
    settings: Settings,
    replicas: int,
    *,
    address: str | None = None,
    name: str = "warmfront",
    router: str = PREFIX_ROUTER,
) -> Iterator["Front"]:
    """Each replica has the memory, disk and queue of `settings`. `name` is the Serve application's.

    Without the `address` of a cluster, it starts a Ray of its own.
    """
    if replicas > MAX_REPLICAS:
        raise InputError(f"--replicas: one front serves at most {MAX_REPLICAS}.")
    require_ray()
    # Here, so that a bad name shows before Ray starts, and local replicas download nothing.
    model, engine = find_model(settings.model, settings.engine, settings.hardware)
    chat = chat_format(model, engine)
    path = Path(settings.model).expanduser()
    settings = replace(
        settings,
        model=str(path.absolute()) if path.exists() else settings.model,
        engine=engine,
        state_dir=settings.state_dir.absolute(),
        max_queue=settings.max_queue * replicas,
    )
    logger.info("Starting replicas on %s.", f"Ray at {address}" if address else "a local Ray")
    with joined_ray(address) if address else local_ray():
        from warmfront.server.ray.deployment import deployed, serve_started
        from warmfront.server.ray.front import Front, PackingPlanner, RemoteJobs

        with (
            serve_started(shared=bool(address)),
            deployed(name, settings, model.fingerprint, replicas, router) as handle,
        ):
            found = handle.broadcast("describe").results()
            context_tokens, rules = min(each.context_tokens for each in found), found[0].rules
            days = CachedDays(settings.clock, settings.side_stores.days_bytes)
            info = found[0].engine
            planner = PackingPlanner(
                chat, model.name, context_tokens, rules, days, info, settings.side_stores
            )
            jobs = RemoteJobs(handle)
            yield Front(
                settings,
                settings.served_name or model.name,
                context_tokens,
                rules,
                planner,
                jobs,
                handle,
            )
