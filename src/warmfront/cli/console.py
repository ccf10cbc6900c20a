"""`warmfront console`: the console and the playground, over logs or over nothing."""

import argparse
import sys
import threading
import webbrowser
from functools import cache
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from warmfront.cli.options import add_address
from warmfront.console.routes import console_routes
from warmfront.console.sources import Console, LedgerConsole, LogConsole
from warmfront.diagnosis.results import Diagnosis
from warmfront.logs.files import find_files
from warmfront.logs.models_file import load_models
from warmfront.prompt.jsontext import encode
from warmfront.report.analysis import analyze
from warmfront.report.html.conversations import pack_conversations
from warmfront.report.terminal.progress import print_problems, progress_bar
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
        app = create_app(arguments)
        url = f"{url_of(listener)}/console"
        print(f"The console is at {url} (Ctrl-C stops it)", flush=True)
        if sys.stdout.isatty() and not arguments.no_browser:
            # A text browser keeps `open` waiting until it quits, and needs the server meanwhile.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        serve(app, listener)
    return 0


def create_app(arguments: argparse.Namespace) -> ASGIApp:
    console, extra = _open(arguments)
    routes = console_routes(console, bound_host=arguments.host, extra=extra)
    home = Route("/", RedirectResponse("console"))
    return BrowserGuard(Starlette(routes=[home, *routes]), bound_host=arguments.host)


def _open(arguments: argparse.Namespace) -> tuple[Console, list[Route]]:
    """A ledger in use is followed where it lies, whatever its size. All else is read once."""
    prices = load_models(arguments.models).prices
    found = find_files(arguments.paths)
    alone = len(found.ledgers) == 1 and not found.logs
    if alone and (followed := LedgerConsole(found.ledgers[0])).is_current():
        return followed, []
    diagnoses = _diagnose(arguments)
    packed = cache(lambda: encode(pack_conversations(diagnoses)))

    async def conversations(request: Request) -> Response:
        return Response(await run_in_threadpool(packed), media_type="application/json")

    extra = [Route("/console/api/conversations", conversations)] if diagnoses else []
    return LogConsole(diagnoses, prices), extra


def _diagnose(arguments: argparse.Namespace) -> list[Diagnosis]:
    if not arguments.paths:
        return []
    with progress_bar() as progress:
        report = analyze(
            arguments.paths, separate=arguments.separate, models=arguments.models, progress=progress
        )
    print_problems(report.problems, everything=False)
    return report.diagnoses
