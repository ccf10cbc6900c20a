"""The options that `serve` and `proxy` share for the ledger and alerts."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from warmfront.cache.catalog import Catalog
from warmfront.cli.options import positive_int, size_bytes
from warmfront.ledger.writer import MIN_LEDGER_BYTES, Retention
from warmfront.monitor import Monitor
from warmfront.monitor.keys import read_workspace_names

_WEBHOOK_VARIABLE = "WARMFRONT_ALERT_WEBHOOK"
_MAX_DAYS = 36500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("ledger and alerts")
    default = Retention()
    group.add_argument(
        "--store-excerpts",
        action="store_true",
        help="keep the few words of the prompt around each miss, which are otherwise never stored",
    )
    group.add_argument(
        "--ledger-days",
        type=positive_int,
        default=default.days,
        metavar="N",
        help="delete requests older than this (default: %(default)s)",
    )
    group.add_argument(
        "--ledger-size",
        type=_ledger_size,
        default=default.size_bytes,
        metavar="SIZE",
        help=f"delete the oldest requests past this size (default: {default.size_bytes / 1e9:g}GB)",
    )
    group.add_argument(
        "--alert-webhook",
        metavar="URL",
        help=f"also POST each alert here, as JSON (default: ${_WEBHOOK_VARIABLE})",
    )


def open_monitor(
    arguments: argparse.Namespace,
    source: str,
    catalog: Catalog,
    load_catalog: Callable[[], Catalog] | None = None,
    names_file: Path | None = None,
) -> Monitor:
    return Monitor(
        arguments.state_dir,
        source,
        store_excerpts=arguments.store_excerpts,
        catalog=catalog,
        retention=Retention(min(arguments.ledger_days, _MAX_DAYS), arguments.ledger_size),
        webhook_url=arguments.alert_webhook or os.environ.get(_WEBHOOK_VARIABLE),
        load_catalog=load_catalog,
        workspace_names=read_workspace_names(names_file) if names_file else None,
    )


def _ledger_size(text: str) -> int:
    size = size_bytes(text)
    if size < MIN_LEDGER_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is less than 1MB: give a unit, as in 500MB")
    return size
