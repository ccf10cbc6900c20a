"""`warmfront console`: the console and the playground, over logs or over nothing."""

import argparse
import sys
import threading
import webbrowser
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from warmfront.analysis import analyze
from warmfront.cache.prices import PriceBook
from warmfront.cli.options import add_address
from warmfront.diagnosis.results import Diagnosis
from warmfront.logs.models_file import load_models
from warmfront.monitor.routes import log_routes
from warmfront.prompt.jsontext import encode
from warmfront.views.conversations import pack_conversations
from warmfront.views.terminal_progress import print_problems, progress_bar
from warmfront.web.guard import BrowserGuard
from warmfront.web.runner import bind, log_to_stderr, serve, url_of

DEFAULT_PORT = 8488


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="a log, a folder of logs, a state folder or -"
    )
    add_address(parser, DEFAULT_PORT)
    parser.add_argument("--separate", action="store_true", help="give each file a cache of its own")
    parser.add_argument(
        "--models", type=Path, metavar="FILE", help="a TOML file of your own prices and rules"
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def run(arguments: argparse.Namespace) -> int:
    log_to_stderr()
    with bind(arguments.host, arguments.port) as listener:
        prices = PriceBook(load_models(arguments.models).prices)
        app = console_app(_diagnose(arguments), prices, arguments.host)
        url = f"{url_of(listener)}/console"
        print(f"The console is at {url} (Ctrl-C stops it)", flush=True)
        if sys.stdout.isatty() and not arguments.no_browser:
            # A text browser keeps `open` waiting until it quits, and needs the server meanwhile.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        serve(app, listener)
    return 0


def console_app(diagnoses: Sequence[Diagnosis], prices: PriceBook, host: str) -> ASGIApp:
    packed = cache(lambda: encode(pack_conversations(diagnoses)))

    async def conversations(request: Request) -> Response:
        return Response(await run_in_threadpool(packed), media_type="application/json")

    extra = [Route("/console/api/conversations", conversations)] if diagnoses else []
    routes = log_routes(diagnoses, bound_host=host, prices=prices, extra=extra)
    home = Route("/", RedirectResponse("/console"))
    return BrowserGuard(Starlette(routes=[home, *routes]), bound_host=host)


def _diagnose(arguments: argparse.Namespace) -> list[Diagnosis]:
    if not arguments.paths:
        return []
    with progress_bar() as progress:
        report = analyze(
            arguments.paths, separate=arguments.separate, models=arguments.models, progress=progress
        )
    print_problems(report.problems, everything=False)
    return report.diagnoses
