"""`warmfront console`: the console and the playground, over logs or over nothing."""

import argparse
import sys
import threading
import webbrowser
from pathlib import Path

from starlette.applications import Starlette
from starlette.responses import RedirectResponse
from starlette.routing import Route
from starlette.types import ASGIApp

from warmfront.cli.options import add_address
from warmfront.cli.reading import add_logs, analyze_logs
from warmfront.console.routes import console_routes
from warmfront.console.sources import Console, LedgerConsole, LogConsole
from warmfront.ledger.schema import FILE_NAME
from warmfront.logs.files import STANDARD_INPUT, find_files
from warmfront.logs.models_file import load_models
from warmfront.web.guard import BrowserGuard
from warmfront.web.runner import bind, log_to_stderr, serve, url_of

DEFAULT_PORT = 8488


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_logs(parser, nargs="*")
    add_address(parser, DEFAULT_PORT)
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
    catalog = load_models(arguments.models)
    routes = console_routes(_open(arguments), bound_host=arguments.host, catalog=catalog)
    home = Route("/", RedirectResponse("console"))
    return BrowserGuard(Starlette(routes=[home, *routes]), bound_host=arguments.host)


def _open(arguments: argparse.Namespace) -> Console:
    """A ledger in use is followed where it lies, whatever its size. All else is read once."""
    if not arguments.paths:
        return LogConsole([])
    if len(arguments.paths) == 1 and _awaits_ledger(folder := Path(arguments.paths[0])):
        print(f"{folder} holds nothing yet. Waiting for a ledger there.", file=sys.stderr)
        return LedgerConsole(folder / FILE_NAME)
    found = find_files(arguments.paths)
    alone = len(found.ledgers) == 1 and not found.logs
    if alone and (followed := LedgerConsole(found.ledgers[0])).is_current():
        return followed
    report, catalog = analyze_logs(arguments), load_models(arguments.models)
    return LogConsole(report.diagnoses, report.savings, catalog, complete=report.is_complete)


def _awaits_ledger(path: Path) -> bool:
    """An empty folder, or one still to be made. A name with a suffix is a mistyped log."""
    if path.is_dir():
        return not any(path.iterdir())
    return (
        not (path.exists() or path.suffix) and path.parent.is_dir() and path.name != STANDARD_INPUT
    )
