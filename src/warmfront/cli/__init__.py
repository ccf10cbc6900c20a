"""The `warmfront` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

from warmfront.errors import InputError


class Command(NamedTuple):
    summary: str
    example: str
    """The arguments that `--help` shows."""


COMMANDS = {
    "demo": Command(
        "Start the server and watch a prompt be cached, read and missed",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
    "serve": Command(
        "Serve an open model on Anthropic's and OpenAI's APIs, with a prompt cache",
        "Qwen/Qwen3-4B-Instruct-2507 --context 16384 --cache-memory 8GiB",
    ),
    "models": Command("List or remove the copies of models that serve has made", "--json"),
    "check-gpu": Command("Check that serve computes right answers on your GPU", "Qwen/Qwen3-8B"),
    "proxy": Command(
        "Add cache markers to requests on their way to a provider", "anthropic --port 8484"
    ),
    "run": Command("Run a command with its requests going through the proxy", "-- python app.py"),
    "report": Command(
        "Explain and price every cache miss in logs", "~/.claude/projects --since 7d --by day"
    ),
    "diff": Command(
        "Show where two requests start to differ, and what that costs", "first.json second.json"
    ),
    "check": Command("Show whether a request can be cached, and why not", "request.json"),
    "estimate": Command(
        "Work out whether caching pays for a workload, without a log",
        "--model claude-sonnet-4-6 --prefix 10k --tail 200 --requests 1000 --every 10m",
    ),
    "simulate": Command(
        "Show what logged requests would have cost with other markers, or the proxy",
        "examples/day.jsonl.gz",
    ),
    "console": Command(
        "Browse logs, or try out the caching rules, in a web page", "examples/day.jsonl.gz"
    ),
}


def parser_for(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warmfront", description="Prompt caching for LLMs.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (summary, example) in COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary}.\n\nexample:\n  warmfront {name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # Only the chosen command is imported, so none pays for another's libraries.
        if argv and argv[0] == name:
            module = import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a crossed threshold or a break, or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = parser_for(argv)
    arguments = parser.parse_args(argv)
    if arguments.version:
        print("warmfront", import_module("importlib.metadata").version("warmfront"))
        return 0
    if "run" not in arguments:
        parser.print_help(sys.stderr)
        return 2
    try:
        return int(arguments.run(arguments))
    except InputError as error:
        from warmfront.report.terminal.text import plain

        print(f"warmfront: {plain(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
