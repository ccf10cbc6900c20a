"""`warmfront estimate`: price a workload under each caching policy, without a log."""

import argparse
import re
import time

from warmfront.apis.api import Provider
from warmfront.cli.reading import add_models
from warmfront.diagnosis.fixes import lifetime_words
from warmfront.logs.models_file import load_models
from warmfront.logs.values import parse_duration_s
from warmfront.report.terminal.parts import open_console, table
from warmfront.report.terminal.text import counted, dollars, json_text, plain
from warmfront.simulation.estimate import Estimate, Workload, estimate

_COUNT = re.compile(r"(\d{1,3}(?:[,_]\d{3}){1,4}|\d{1,12})([km]?)", re.ASCII)
_MULTIPLES = {"": 1, "k": 1000, "m": 1_000_000}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help="such as claude-sonnet-4-6")
    for name, words in (
        ("--prefix", "tokens that every request starts with"),
        ("--tail", "tokens that follow them, and differ in each request"),
        ("--requests", "how many requests there are"),
    ):
        parser.add_argument(name, required=True, type=_count, metavar="N", help=words)
    parser.add_argument(
        "--every", required=True, type=_duration_s, metavar="DURATION", help="such as 30s or 10m"
    )
    parser.add_argument(
        "--first-token",
        type=_duration_s,
        default=Workload.first_token_s,
        metavar="DURATION",
        help="the wait until an answer begins and its entry can be read (default: 1s)",
    )
    parser.add_argument(
        "--provider", type=Provider, choices=list(Provider), help="default: by the model's name"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    add_models(parser)


def run(arguments: argparse.Namespace) -> int:
    workload = Workload(
        model=arguments.model,
        prefix_tokens=arguments.prefix,
        tail_tokens=arguments.tail,
        requests=arguments.requests,
        every_s=arguments.every,
        first_token_s=arguments.first_token,
        provider=arguments.provider,
    )
    result = estimate(workload, load_models(arguments.models), at_s=time.time())
    if arguments.json:
        print(json_text({**result.to_json(), "requests": workload.requests}, indent=True))
    else:
        _show(workload, result)
    return 0


def _show(workload: Workload, result: Estimate) -> None:
    costs, console = result.costs_usd, open_console()
    marked = result.break_even if result.rules.takes_markers else {}
    meanings = {
        "as_sent": "with no markers",
        "no_cache": "with no caching",
        "ttl_5m": "with the shorter lifetime",
        "ttl_1h": "with the longer lifetime",
        **{n: f"with a {lifetime_words(x.ttl_s)} marker on the prefix" for n, x in marked.items()},
        "warmfront": "through the proxy, with --keep-warm",
        "hindsight": "with the best lifetimes, in hindsight",
    }
    rows = [
        (meanings[name], dollars(usd), f"{usd / (costs['no_cache'] or 1):.1%}", name)
        for name, usd in costs.items()
    ]
    headings = ("If they are sent", ">Input cost", ">Of the uncached cost", "Name in JSON")
    console.print(f"{counted(workload.requests, 'request')} to {plain(workload.model)}\n")
    console.print(table(headings, rows), "")
    for each in dict.fromkeys(marked.values()):
        if each.reads_per_write is not None:
            console.print(
                f"A {lifetime_words(each.ttl_s)} write breaks even at {each.reads_per_write:.2f} "
                f"reads, so it pays from {each.requests} requests within its lifetime."
            )
    for note in result.notes:
        console.print(note)


def _count(text: str) -> int:
    if not (match := _COUNT.fullmatch(text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number such as 200 or 10k")
    return int(match[1].replace(",", "")) * _MULTIPLES[match[2]]


def _duration_s(text: str) -> float:
    """A bare number is seconds."""
    seconds = parse_duration_s(f"{text}s" if text[-1:].isdigit() and not text.islower() else text)
    if seconds is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30s, 10m or 1h30m")
    return seconds
