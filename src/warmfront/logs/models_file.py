"""The file in which users give prices and rules for their own models."""

import math
import time
import tomllib
from pathlib import Path
from typing import Any

from warmfront.cache.catalog import Catalog
from warmfront.cache.prices import MILLION, PriceBook, Rates
from warmfront.cache.rules import RuleBook
from warmfront.errors import InputError
from warmfront.logs.files import PathName

MAX_FILE_BYTES = 2**20

_NEEDED_PRICES = ("input", "read", "write", "output")
_PRICES = (*_NEEDED_PRICES, "long_write", "storage_hour")


def load_models(path: PathName | None) -> Catalog:
    """Read `[prices."MODEL"]` and `[rules."MODEL"]` tables. With no path, there are none."""
    if path is None:
        return Catalog(prices=PriceBook(undated_s=time.time()))
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise InputError("it is larger than 1 MiB")
        document = tomllib.loads(data.decode("utf-8-sig"))
        if unknown := document.keys() - {"prices", "rules"}:
            raise InputError(f'{min(unknown)!r} is neither [prices."MODEL"] nor [rules."MODEL"]')
        prices = {name: _rates(name, table) for name, table in _tables(document, "prices").items()}
        rules = RuleBook(_tables(document, "rules"))
        return Catalog(rules, PriceBook(prices, undated_s=time.time()))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _tables(document: dict[str, Any], section: str) -> dict[str, dict[str, Any]]:
    tables = document.get(section, {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise InputError(f'give each model a table of its own: [{section}."MODEL"]')
    for name, table in tables.items():
        if any(isinstance(value, dict) for value in table.values()):
            raise InputError(f'put a model name that has a dot in quotes: [{section}."{name}..."]')
    return tables


def _rates(model: str, table: dict[str, Any]) -> Rates:
    for name, usd in table.items():
        if name not in _PRICES:
            raise InputError(f"{model}: no price is called {name!r}. Use {', '.join(_PRICES)}.")
        if type(usd) not in (int, float) or not 0 <= usd < math.inf:
            raise InputError(f"{model}: {name} must be dollars per million tokens, not {usd!r}.")
    if missing := [name for name in _NEEDED_PRICES if name not in table]:
        raise InputError(f"{model}: add {', '.join(missing)}, in dollars per million tokens.")
    usd = {name: price / MILLION for name, price in table.items()}
    return Rates(
        input=usd["input"],
        read=usd["read"],
        short_write=usd["write"],
        long_write=usd.get("long_write", usd["write"]),
        output=usd["output"],
        storage_hour=usd.get("storage_hour"),
    )
