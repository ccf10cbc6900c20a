"""`warmfront demo`."""

import argparse
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx2
from rich.console import Console

from warmfront.cli.options import add_model
from warmfront.demo.tour import tour
from warmfront.errors import InputError
from warmfront.monitor import Monitor
from warmfront.server.http.app import create_app
from warmfront.server.service import DEFAULT_MODEL, Settings, open_service
from warmfront.web.runner import serving


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, DEFAULT_MODEL)


def run(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False)
    console.print(f"Starting the server on {arguments.model}", markup=False)
    with (
        TemporaryDirectory(prefix="warmfront-demo-") as folder,
        closing(Monitor(folder, "serve")) as monitor,
        open_service(
            Settings(state_dir=Path(folder), model=arguments.model, strict_cache=True)
        ) as service,
        serving(create_app(service, monitor)) as url,
        httpx2.Client(base_url=url, timeout=None, trust_env=False) as client,
    ):
        try:
            tour(client, console, service.cache_view)
        except httpx2.HTTPError as error:
            raise InputError(f"the demo cannot run on this model: {error}") from error
    return 0
