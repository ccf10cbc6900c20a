"""`warmfront proxy`."""

import argparse
import logging

from warmfront.cli import monitoring
from warmfront.cli.options import add_address, add_state_dir
from warmfront.cli.reading import add_models
from warmfront.errors import InputError
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.process import tune_process
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import PROVIDER_URLS, upstream_url
from warmfront.logs.models_file import load_models
from warmfront.web import runner
from warmfront.web.guard import is_loopback

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "upstream", metavar="UPSTREAM", help=f"a URL, or one of {', '.join(PROVIDER_URLS)}"
    )
    add_address(parser, 8484)
    add_state_dir(parser, "proxy")
    parser.add_argument("--observe", action="store_true", help="change nothing, and only record")
    parser.add_argument(
        "--stabilize",
        action="store_true",
        help="restore the earlier order of tools and schema keys when only their order changed",
    )
    parser.add_argument(
        "--keep-warm",
        type=float,
        default=0.0,
        metavar="USD_PER_DAY",
        help="bridge pauses with pings or the 1h lifetime, and spend at most this on pings",
    )
    parser.add_argument(
        "--valkey",
        metavar="URL",
        help="share what is warm, cold bursts, the cap and the ledger with other replicas",
    )
    add_models(parser)
    monitoring.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    url, catalog = upstream_url(arguments.upstream), load_models(arguments.models)
    runner.log_to_stderr()
    tune_process()
    with runner.bind(arguments.host, arguments.port) as listener:
        if is_loopback(url.host or "") and url.port == listener.getsockname()[1]:
            raise InputError("UPSTREAM is the proxy's own address. Name the provider instead.")
        pipeline = Pipeline(
            monitoring.open_monitor(arguments, "proxy", catalog),
            observe=arguments.observe,
            stabilize=arguments.stabilize,
            keep_warm_usd_per_day=arguments.keep_warm,
            valkey_url=arguments.valkey,
        )
        app = proxy_app(url, pipeline, bound_host=arguments.host)
        address = runner.url_of(listener)
        logger.info("Proxying %s to %s. Console: %s/console", address, url, address)
        runner.serve(app, listener)
    return 0
