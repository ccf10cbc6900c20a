"""`warmfront proxy`."""

import argparse
import logging
import socket
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from warmfront.cli import monitoring
from warmfront.cli.options import add_address, add_state_dir, positive_int
from warmfront.cli.reading import add_models
from warmfront.errors import InputError
from warmfront.gateway.aws import Signer
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.process import tune_process
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import Target, aws_region, target_of
from warmfront.gateway.wire import PROVIDER_URLS
from warmfront.logs.models_file import load_models
from warmfront.web import runner
from warmfront.web.guard import is_loopback

logger = logging.getLogger(__name__)

_DRAIN_S = 25
"""Kubernetes and ECS kill a process 30 seconds after they ask it to stop."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "upstream",
        nargs="?",
        metavar="UPSTREAM",
        help=f"a URL, or one of {', '.join(PROVIDER_URLS)} (default: all, as in /anthropic)",
    )
    parser.add_argument(
        "--drain",
        type=positive_int,
        default=_DRAIN_S,
        metavar="SECONDS",
        help="how long open requests may go on after SIGTERM (default: %(default)s)",
    )
    add_gateway_arguments(parser, default_port=8484)


def add_gateway_arguments(parser: argparse.ArgumentParser, default_port: int) -> None:
    """Those that `run` takes too."""
    add_address(parser, default_port)
    add_state_dir(parser, "proxy")
    parser.add_argument("--observe", action="store_true", help="change nothing, and only record")
    parser.add_argument(
        "--stabilize",
        action="store_true",
        help="restore the earlier order of tools and schema keys when only their order changed",
    )
    parser.add_argument(
        "--move-volatile",
        action="store_true",
        help="move a changing timestamp or id from the top of the system text to the request's end",
    )
    parser.add_argument(
        "--split",
        action="store_true",
        help="cut a text in two where it starts to vary, so that its fixed start can be cached",
    )
    parser.add_argument(
        "--record",
        type=Path,
        metavar="FILE",
        help="append each request and response to this log, prompts included and keys left out",
    )
    parser.add_argument(
        "--keep-warm",
        type=float,
        default=0.0,
        metavar="USD_PER_DAY",
        help="keep cache entries alive through pauses, spending at most this many dollars a day",
    )
    parser.add_argument(
        "--gemini-caches",
        type=float,
        default=0.0,
        metavar="USD_PER_DAY",
        help="store repeated prefixes at Google, spending at most this many dollars a day",
    )
    parser.add_argument(
        "--aws-profile", metavar="NAME", help="sign requests to Bedrock with this AWS profile"
    )
    parser.add_argument(
        "--valkey",
        metavar="URL",
        help="share state with other proxies through this Valkey or Redis server",
    )
    add_models(parser)
    parser.add_argument(
        "--workspace-names",
        type=Path,
        metavar="FILE",
        help="lines of ID NAME, where ID is a workspace's id in the console or its key's SHA-256",
    )
    monitoring.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    signer = open_signer(arguments)
    if arguments.upstream is None:
        names = [name for name in PROVIDER_URLS if name != "bedrock" or signer or aws_region()]
        targets = {name: target_of(name, signer if name == "bedrock" else None) for name in names}
    elif signer and arguments.upstream.lower() in PROVIDER_URLS.keys() - {"bedrock"}:
        raise InputError("--aws-profile is for Bedrock alone.")
    else:
        targets = {"": target_of(arguments.upstream, signer)}
    runner.log_to_stderr()
    tune_process()
    with runner.bind(arguments.host, arguments.port) as listener:
        pipeline = open_gateway(arguments, targets, listener)
        app, address = (
            proxy_app(targets, pipeline, bound_host=arguments.host),
            runner.url_of(listener),
        )
        for name, target in targets.items():
            logger.info("Proxying %s to %s", f"{address}/{name}".rstrip("/"), target.url)
        logger.info("Console: %s/console", address)
        runner.serve(app, listener, arguments.drain)
    return 0


def open_signer(arguments: argparse.Namespace) -> Signer | None:
    if arguments.aws_profile is None:
        return None
    if not is_loopback(arguments.host):
        raise InputError("--aws-profile signs for every caller, so --host must be loopback.")
    return Signer(arguments.aws_profile)


def open_gateway(
    arguments: argparse.Namespace,
    targets: Mapping[str, Target],
    listener: socket.socket,
    accounts_dir: Path | None = None,
) -> Pipeline:
    for target in targets.values():
        if is_loopback(target.url.host or "") and target.url.port == listener.getsockname()[1]:
            raise InputError("UPSTREAM is the proxy's own address. Name the provider instead.")
    load_catalog = partial(load_models, arguments.models)
    return Pipeline(
        monitoring.open_monitor(
            arguments, "proxy", load_catalog(), load_catalog, arguments.workspace_names
        ),
        observe=arguments.observe,
        stabilize=arguments.stabilize,
        move_volatile=arguments.move_volatile,
        split=arguments.split,
        record=arguments.record,
        accounts_dir=accounts_dir,
        keep_warm_usd_per_day=arguments.keep_warm,
        gemini_caches_usd_per_day=arguments.gemini_caches,
        valkey_url=arguments.valkey,
    )
