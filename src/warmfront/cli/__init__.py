"""The `warmfront` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from warmfront.errors import InputError

COMMANDS = {
    "demo": "Start the server and watch a prompt be cached, read and missed",
    "serve": "Serve the Messages API on an open model, with a real prompt cache",
    "models": "List or remove converted models",
    "check-gpu": "Check that the torch engine computes rightly on this machine's GPU",
    "proxy": "Make any client hit a hosted provider's cache",
    "run": "Run a command with its requests going through the proxy",
    "report": "Explain and price every cache miss in logs",
    "diff": "Show where two requests part and what is lost",
    "check": "Show a request's blocks and markers, and what would keep it from caching",
    "estimate": "Price a workload under each caching policy, without a log",
    "simulate": "Replay logs under other caching policies, in dollars",
    "console": "Open the console and the playground, without a model or an upstream",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, 1 for a crossed threshold or a break, or 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="warmfront", description="Prompt caching for LLMs.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary}.")
        # Only the chosen command is imported, so none pays for another's libraries.
        if argv and argv[0] == name:
            module = import_module(f"{__name__}.{name.replace('-', '_')}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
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
