"""`warmfront serve`."""

import argparse
import gc
import logging
import os
import re
import socket
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import get_args

from warmfront.apis.api import Provider
from warmfront.cache.catalog import Catalog
from warmfront.cache.prices import PriceBook
from warmfront.cli import monitoring
from warmfront.cli.options import (
    add_address,
    add_model,
    add_state_dir,
    positive_int,
    size_bytes,
    whole_number,
)
from warmfront.engine.base import Hardware, Precision, WeightBits
from warmfront.engine.loader import EngineKind
from warmfront.errors import InputError
from warmfront.server.http.app import create_app
from warmfront.server.http.workspaces import read_keys
from warmfront.server.ray.service import open_cluster
from warmfront.server.service import Backend, Settings, open_service
from warmfront.web import runner
from warmfront.web.guard import is_loopback

logger = logging.getLogger(__name__)

_DEFAULTS = Settings(state_dir=Path())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, _DEFAULTS.model)
    add_address(parser, default_port=8480)
    add_state_dir(parser, "serve")
    parser.add_argument(
        "--served-model-name",
        metavar="NAME",
        help="what responses and /v1/models call the model (default: its own name)",
    )
    parser.add_argument(
        "--keys",
        type=Path,
        metavar="FILE",
        help="allow only these API keys: one a line, as KEY or KEY WORKSPACE",
    )
    parser.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let web pages from this origin call the API (repeatable)",
    )
    parser.add_argument(
        "--engine",
        choices=get_args(EngineKind),
        help="the inference back end (default: one that can run the model on this machine)",
    )
    parser.add_argument(
        "--weights",
        type=int,
        choices=get_args(WeightBits),
        help="bits for each weight; fewer decode faster and lose accuracy (default: the file's)",
    )
    parser.add_argument(
        "--precision",
        choices=get_args(Precision),
        help="the arithmetic, except on llama.cpp (default: bf16 if the CPU has it)",
    )
    parser.add_argument(
        "--no-drafts",
        action="store_true",
        help="decode one token a pass, without guessing the next ones from the prompt",
    )
    parser.add_argument(
        "--threads",
        type=positive_int,
        metavar="N",
        help="CPU threads for the engine (default: one for each physical core)",
    )
    parser.add_argument(
        "--gpu-layers",
        type=whole_number,
        metavar="N",
        help="layers that llama.cpp puts on the GPU (default: all); 0 keeps any engine off it",
    )
    parser.add_argument(
        "--context",
        type=positive_int,
        metavar="N",
        help="tokens of prompt and reply together (default: all that the model takes)",
    )
    parser.add_argument(
        "--max-queue",
        type=positive_int,
        default=_DEFAULTS.max_queue,
        metavar="N",
        help="requests running or waiting, past which more get HTTP 529 (default: %(default)s)",
    )
    parser.add_argument(
        "--price-as",
        metavar="NAME",
        help="show costs, at the list prices of this Anthropic model",
    )
    _add_cache_arguments(parser)
    _add_replica_arguments(parser)
    monitoring.add_arguments(parser)


def _origin(text: str) -> str:
    """An origin as a browser spells it: in lower case, with no path and no default port."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/?#@*\s]+", origin):
        raise argparse.ArgumentTypeError(f"{text!r} is not an origin such as http://localhost:3000")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("cache")
    group.add_argument(
        "--min-tokens",
        type=positive_int,
        default=_DEFAULTS.min_tokens,
        metavar="N",
        help="the shortest prefix that is cached (default: %(default)s)",
    )
    group.add_argument(
        "--auto-cache", action="store_true", help="place markers on requests that have none"
    )
    group.add_argument(
        "--strict-cache",
        action="store_true",
        help="keep only what markers ask for, and only until it expires",
    )
    for flag, purpose in (
        ("--cache-memory", "memory for entries (default: 2GiB, or half of what a GPU has free)"),
        ("--working-memory", "memory for running requests (default: 4GiB, or what a GPU has left)"),
        (
            "--host-memory",
            "main memory for entries that a GPU has no room for (default: a quarter of it)",
        ),
    ):
        group.add_argument(flag, type=size_bytes, metavar="SIZE", help=purpose)
    group.add_argument(
        "--side-memory",
        type=size_bytes,
        default=_DEFAULTS.side_memory_bytes,
        metavar="SIZE",
        help="memory for stored responses, token ids and explaining misses (default: 256MiB)",
    )
    group.add_argument(
        "--cache-disk",
        type=size_bytes,
        default=0,
        metavar="SIZE",
        help="disk for entries, kept over restarts; its files reveal prompts (default: off)",
    )


def _add_replica_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("replicas")
    group.add_argument(
        "--replicas",
        type=positive_int,
        metavar="N",
        help="run N copies of the model on Ray Serve, each with the memory, disk and queue above",
    )
    group.add_argument(
        "--ray",
        metavar="ADDRESS",
        help="run them on this Ray cluster, as HOST:PORT or auto (default: start a local Ray)",
    )


def settings_from(arguments: argparse.Namespace) -> Settings:
    if arguments.keys is None and not is_loopback(arguments.host):
        raise InputError(f"{arguments.host} can be reached from other machines: give --keys FILE.")
    if (arguments.threads or 0) > (cpus := os.cpu_count() or 1) and not arguments.ray:
        raise InputError(f"--threads: this machine has {cpus} CPUs, and more threads only slow it.")
    return Settings(
        state_dir=arguments.state_dir.expanduser(),
        model=arguments.model,
        engine=arguments.engine,
        hardware=Hardware(
            arguments.threads,
            arguments.gpu_layers,
            arguments.precision,
            arguments.weights,
            arguments.host_memory,
        ),
        host=arguments.host,
        keys=read_keys(arguments.keys) if arguments.keys else None,
        allow_origins=tuple(arguments.allow_origin),
        context_tokens=arguments.context,
        min_tokens=arguments.min_tokens,
        cache_memory_bytes=arguments.cache_memory,
        working_memory_bytes=arguments.working_memory,
        cache_disk_bytes=arguments.cache_disk,
        max_queue=arguments.max_queue,
        auto_cache=arguments.auto_cache,
        strict_cache=arguments.strict_cache,
        drafts=not arguments.no_drafts,
        side_memory_bytes=arguments.side_memory,
        served_name=arguments.served_model_name,
    )


def _prices_as(name: str | None) -> PriceBook:
    listed = PriceBook()
    if name is None:
        return listed
    if (rates := listed.rates(Provider.ANTHROPIC, name)) is None:
        raise InputError(f"--price-as: {name} has no list price. Try claude-haiku-4-5.")
    return PriceBook({"*": rates})


def _open(
    arguments: argparse.Namespace, settings: Settings, port: int
) -> AbstractContextManager[Backend]:
    if arguments.replicas is None:
        if arguments.ray:
            raise InputError("--ray needs --replicas N.")
        return open_service(settings)
    name = f"warmfront-{socket.gethostname()}-{port}"
    return open_cluster(settings, arguments.replicas, address=arguments.ray, name=name)


def run(arguments: argparse.Namespace) -> int:
    settings, prices = settings_from(arguments), _prices_as(arguments.price_as)
    runner.log_to_stderr()
    with (
        runner.bind(arguments.host, arguments.port) as listener,
        closing(monitoring.open_monitor(arguments, "serve", Catalog(prices=prices))) as monitor,
        _open(arguments, settings, listener.getsockname()[1]) as service,
    ):
        app, url = create_app(service, monitor), runner.url_of(listener)
        logger.info("Serving %s on %s (console: %s/console)", service.model_name, url, url)
        # The libraries' objects would otherwise stall every full collection, and the exit.
        gc.freeze()
        runner.serve(app, listener)
    return 0
