"""Options and value types that several commands share."""

import argparse
import math
import re
from pathlib import Path

from platformdirs import user_state_path

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgt]?)(i?)b?", re.IGNORECASE)


def size_bytes(text: str) -> int:
    """Read `512MB`, `2GiB`, `4G` or a plain count of bytes."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512MB or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def whole_number(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, or is too large")
    return int(text)


def percent(text: str) -> float:
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    return number


def add_model(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=default,
        metavar="MODEL",
        help="OWNER/NAME or OWNER/NAME:QUANT on Hugging Face, a folder or a GGUF file "
        "(default: %(default)s)",
    )


def add_address(parser: argparse.ArgumentParser, default_port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="address to bind (default: loopback)")
    parser.add_argument(
        "--port", type=int, default=default_port, help="0 picks a free one (default: %(default)s)"
    )


def add_state_dir(parser: argparse.ArgumentParser, command: str) -> None:
    parser.add_argument(
        "--state-dir",
        type=Path,
        default=user_state_path("warmfront") / command,
        metavar="DIR",
        help="where the record of requests (the ledger) is kept (default: %(default)s)",
    )
