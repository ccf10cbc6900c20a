"""`warmfront models`."""

import argparse

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from warmfront.errors import InputError
from warmfront.models.conversions import Conversion, conversions, remove
from warmfront.models.user_cache import cache_folder
from warmfront.prompt.jsontext import encode
from warmfront.report.terminal.text import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--remove",
        metavar="MODEL",
        help="delete the conversions with this name or id; the original weights stay",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    listed = conversions()
    if arguments.remove is not None:
        listed = [each for each in listed if arguments.remove in (each.id, each.model)]
        if not listed:
            raise InputError(
                f"No converted model is named {arguments.remove!r}. Run: warmfront models"
            )
        for each in listed:
            remove(each)
    if arguments.json:
        rows = [each._asdict() | {"folder": str(each.folder)} for each in listed]
        print(encode({"models": rows}).decode())
        return 0
    if listed:
        Console(highlight=False).print(_table(listed))
    total = decimal(sum(each.size_bytes for each in listed))
    print(f"{total} {'removed from' if arguments.remove else 'in'} {plain(str(cache_folder()))}")
    return 0


def _table(listed: list[Conversion]) -> Table:
    table = Table("Id", "Model", "Engine", "Size", box=None, pad_edge=False)
    table.columns[1].overflow = "fold"
    for each in listed:
        name = Text(plain(each.model or "(unknown)"))
        table.add_row(each.id, name, each.engine, decimal(each.size_bytes))
    return table
