"""Runs the replicas as an application of Ray Serve, on a Ray that is connected already."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from ray import serve
from ray._private.state import available_resources_per_node
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.serve.handle import DeploymentHandle

from warmfront.errors import InputError
from warmfront.server.ray.replica import Replica
from warmfront.server.ray.resources import resources_per_replica
from warmfront.server.ray.router import logger as router_logger
from warmfront.server.service import Settings

_QUIET = {"log_level": "ERROR", "enable_access_log": False}
_HEALTH_PERIOD_S = 2
_HEALTH_TIMEOUT_S = 10
_SAVE_TIMEOUT_S = 60
# The front bounds the queue. Serve's own bound would only send requests away from their prefix.
_UNBOUNDED = 10**6


@contextmanager
def serve_started(*, shared: bool) -> Iterator[None]:
    """Start Serve without its HTTP proxy, unless it runs already. `shared`: others use this Ray."""
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    ours = _get_global_client(raise_if_no_controller_running=False) is None
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    try:
        yield
    finally:
        # Left running, it would deny the proxy to whoever deploys next.
        if shared and ours and not serve.status().applications:
            serve.shutdown()


@contextmanager
def deployed(
    name: str, settings: Settings, fingerprint: str, replicas: int, router: str
) -> Iterator[DeploymentHandle]:
    """`router` is the import path of a `RequestRouter`."""
    # A front that was killed leaves its replicas behind on a cluster.
    serve.delete(name)
    nodes = list(available_resources_per_node().values())
    use_gpus = settings.engine in ("torch", "llama-cpp") and settings.hardware.gpu_layers != 0
    # The torch engine fills its GPU's memory, so it cannot share one.
    resources = resources_per_replica(
        nodes, replicas, use_gpus=use_gpus, one_gpu_each=settings.engine == "torch"
    )
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas,
        max_replicas_per_node=resources.per_node,
        ray_actor_options={"num_cpus": resources.cpus, "num_gpus": resources.gpus},
        request_router_config=RequestRouterConfig(request_router_class=router),
        max_ongoing_requests=_UNBOUNDED,
        max_constructor_retry_count=1,
        health_check_period_s=_HEALTH_PERIOD_S,
        health_check_timeout_s=_HEALTH_TIMEOUT_S,
        graceful_shutdown_wait_loop_s=0.05,
        graceful_shutdown_timeout_s=_SAVE_TIMEOUT_S,
        logging_config=_QUIET,
    )
    application = deployment.bind(replace(settings, keys=None), fingerprint, resources.per_node)
    try:
        yield _run(name, application)
    finally:
        # The replicas that go now are no loss to report.
        router_logger.setLevel(logging.ERROR)
        serve.delete(name)


def _run(name: str, application: object) -> DeploymentHandle:
    try:
        return serve.run(application, name=name, route_prefix=None)
    except RuntimeError as error:
        # Serve keeps only the text of a replica's traceback.
        status = serve.status().applications[name].deployments[Replica.__name__]
        causes = re.findall(r"^[\w.]+Error: (.*)", status.message, re.MULTILINE)
        raise InputError(f"a replica did not start: {causes[-1] if causes else error}") from error
