"""`warmfront run`: one command, with its requests going through a proxy of its own."""

import argparse
import logging
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from logging.handlers import BufferingHandler

from warmfront.cli.proxy import add_gateway_arguments, open_gateway, open_signer
from warmfront.errors import InputError
from warmfront.gateway.aws import Signer
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.process import tune_process
from warmfront.gateway.proxy import proxy_app
from warmfront.gateway.upstream import Target, target_of
from warmfront.report.terminal.text import counted, plain
from warmfront.web import runner

# Each variable gets a path of its own, so that a key goes only where that variable pointed.
_VARIABLES = {
    "anthropic": "ANTHROPIC_BASE_URL",
    "openai": "OPENAI_BASE_URL",
    "gemini": "GOOGLE_GEMINI_BASE_URL",
    "bedrock": "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    "claude-code-bedrock": "ANTHROPIC_BEDROCK_BASE_URL",
}
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_NOT_FOUND, _NOT_RUNNABLE, _SIGNALLED = 127, 126, 128
_SHOWN_WARNINGS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    add_gateway_arguments(parser, default_port=0)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InputError("name a command, as in: warmfront run -- python app.py")
    if shutil.which(command[0]) is None:
        _say(f"cannot run {command[0]}: there is no such program")
        return _NOT_FOUND
    targets, warnings = _targets(open_signer(arguments)), _Warnings(_SHOWN_WARNINGS)
    # The terminal is the command's until it ends.
    logging.getLogger().addHandler(warnings)
    with runner.bind(arguments.host, arguments.port) as listener:
        pipeline = open_gateway(arguments, targets, listener)
        app = proxy_app(targets, pipeline, bound_host=arguments.host)
        with runner.serving(app, listener) as url:
            status = _run_command(command, _environment(url, targets))
            pipeline.policy.conversations_ended(pipeline.clock())
            pipeline.accounts.record(None)
    for line in (*(each.getMessage() for each in warnings.buffer), *_summary(pipeline, targets)):
        _say(line)
    return status


class _Warnings(BufferingHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if len(self.buffer) < self.capacity and record.levelno >= logging.WARNING:
            self.buffer.append(record)


def _targets(signer: Signer | None) -> dict[str, Target]:
    """The base URLs that are set. Setting another could outrank the command's own settings.

    Without a signer Bedrock's clients stay direct, since a signature covers the host.
    """
    targets = {}
    for name, variable in _VARIABLES.items():
        signs, given = "bedrock" in name, os.environ.get(variable)
        if not given or (signs and signer is None):
            continue
        try:
            targets[name] = target_of(given, signer if signs else None)
        except InputError as error:
            raise InputError(str(error).replace("UPSTREAM", variable)) from None
    return targets


def _environment(url: str, targets: Mapping[str, Target]) -> dict[str, str]:
    # Behind a base URL, Claude Code otherwise puts every MCP tool into the prefix.
    environment = {"ENABLE_TOOL_SEARCH": "true", **os.environ}
    environment |= {_VARIABLES[name]: f"{url}/{name}" for name in targets}
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in environment):
        # A forward proxy could not reach ours, and would see the keys in the clear.
        skipped = environment.get("no_proxy") or environment.get("NO_PROXY")
        host = url.removeprefix("http://").rpartition(":")[0].strip("[]")
        if skipped != "*":
            hosts = f"{skipped},{host}" if skipped else host
            environment |= {"no_proxy": hosts, "NO_PROXY": hosts}
    return environment


def _run_command(command: list[str], environment: dict[str, str]) -> int:
    try:
        child = subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        _say(f"cannot run {command[0]}: {error.strerror}")
        return _NOT_RUNNABLE

    def pass_on(number: int, _: object) -> None:
        # A terminal sends its keys' signals to the command itself, and twice can mean "quit".
        if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _in_foreground():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    previous = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        # Only now, since the command would inherit the limit on open files.
        tune_process()
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status if status >= 0 else _SIGNALLED - status


def _in_foreground() -> bool:
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _summary(pipeline: Pipeline, targets: Mapping[str, Target]) -> Iterator[str]:
    totals, misses = pipeline.monitor.totals, pipeline.monitor.misses
    if not totals.requests:
        variables = ", ".join(_VARIABLES[name] for name in targets) or "no base URL"
        yield (
            f"no request to a model came through. The command was given {variables}. "
            "A base URL in its code or its settings file overrides these."
        )
        return
    share = totals.read_share or 0.0
    yield f"{counted(totals.requests, 'request')}, {share:.0%} of the input read from the cache."
    if (savings := pipeline.accounts.total).direct_usd:
        verdict = "saved" if savings.saved_usd > -5e-5 else "lost"
        yield (
            f"cost ${totals.cost_usd:,.4f}. The gateway {verdict} ${abs(savings.saved_usd):,.4f} "
            "against sending direct."
        )
    if totals.unpriced_requests:
        yield f"no price is known for {counted(totals.unpriced_requests, 'request')}."
    causes = ", ".join(f"{count} {cause}" for cause, count in misses.most_common(3))
    yield f"misses: {causes}." if misses else "no misses."
    yield f"for details: warmfront report {shlex.quote(str(pipeline.monitor.state_dir))}"


def _say(line: str) -> None:
    print(f"warmfront: {plain(line)}", file=sys.stderr)
