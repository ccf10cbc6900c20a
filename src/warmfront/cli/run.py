"""`warmfront run`: one command, with its requests going through a proxy of its own."""

import argparse
import logging
import os
import secrets
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from yarl import URL

from warmfront.cli.child import exit_status, run_child
from warmfront.cli.proxy import add_gateway_arguments, open_gateway, open_signer
from warmfront.errors import InputError
from warmfront.gateway import certificates, environment
from warmfront.gateway.forward import ForwardProxy
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.process import tune_process
from warmfront.gateway.proxy import reverse_proxy
from warmfront.gateway.relay import Relay
from warmfront.report.terminal.brief import brief_lines
from warmfront.report.terminal.text import counted, plain
from warmfront.web import runner

logger = logging.getLogger(__name__)

_NOT_FOUND, _NOT_RUNNABLE = 127, 126
_SHOWN_WARNINGS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND..."
    parser.add_argument(
        "--intercept",
        action="append",
        type=_host,
        default=[],
        metavar="HOST",
        help="also read HTTPS requests to this host, such as your own router (may be repeated)",
    )
    add_gateway_arguments(parser, default_port=0)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InputError("name a command, as in: warmfront run -- python app.py")
    if shutil.which(command[0]) is None:
        _say(f"cannot run {command[0]}: there is no such program")
        return _NOT_FOUND
    # The terminal is the command's until it ends.
    logging.getLogger().addHandler(warnings := _Warnings())
    with ExitStack() as stack:
        pipeline, proxy, variables = _start_gateway(arguments, stack)
        try:
            # The process is tuned only now, since the command would inherit its limit on files.
            status = run_child(command, variables, tune_process)
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return _NOT_RUNNABLE
        pipeline.policy.conversations_ended(pipeline.clock())
        pipeline.accounts.record(None)
    for line in (*warnings.lines, *_summary(pipeline, proxy)):
        _say(line)
    return exit_status(status)


def _start_gateway(
    arguments: argparse.Namespace, stack: ExitStack
) -> tuple[Pipeline, ForwardProxy, dict[str, str]]:
    """Also returns the command's environment."""
    signer, password, variables = open_signer(arguments), secrets.token_hex(16), dict(os.environ)
    hosts = environment.hosts_to_read(arguments.intercept, signer)
    base_urls = environment.base_urls(variables, signer, bedrock=signer is not None)
    listener = stack.enter_context(runner.bind(arguments.host, arguments.port))
    url, folder = runner.url_of(listener), Path(stack.enter_context(TemporaryDirectory()))
    pipeline = open_gateway(arguments, base_urls, listener)
    relay = Relay(pipeline, trust=certificates.client_context(variables), transparent=True)
    wrapped, by_name = environment.wrapped(base_urls, url, password)
    authority, context = certificates.issue(hosts)
    app = reverse_proxy(by_name, relay, arguments.host, not_found="this is for one command only")
    proxy = ForwardProxy(app, relay, password=password, targets=hosts, context=context)
    stack.enter_context(runner.serving(proxy, listener))
    if wrapped:
        variables |= wrapped | environment.exempting(url, variables)
    if "ANTHROPIC_BASE_URL" in wrapped:
        # Behind a base URL, Claude Code otherwise puts every MCP tool into the prefix.
        variables.setdefault("ENABLE_TOOL_SEARCH", "true")
    if environment.can_chain():
        variables |= certificates.trusting(authority, variables, folder)
        variables |= environment.proxy_variables(url, password)
    else:
        logger.warning("a SOCKS proxy is set, so HTTPS requests went to it and were not read.")
    return pipeline, proxy, variables


class _Warnings(logging.Handler):
    """Keeps the first few different ones."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.lines) < _SHOWN_WARNINGS:
            self.lines[record.getMessage()] = None


def _host(text: str) -> str:
    try:
        host = URL(text if "://" in text else f"https://{text}").raw_host
    except ValueError:
        host = None
    if not host or "*" in host:
        raise argparse.ArgumentTypeError("give one host's name, such as llm.example.com")
    return host


def _summary(pipeline: Pipeline, proxy: ForwardProxy) -> Iterator[str]:
    totals = pipeline.monitor.totals
    if not totals.requests:
        yield "no request to a model came through. Any that the command made went direct."
        if proxy.tunnelled:
            hosts = ", ".join(proxy.tunnelled)
            yield f"it connected to {hosts}. If one serves models, add --intercept HOST."
        yield (
            "some clients ignore HTTPS_PROXY, such as `fetch` before Node 22.21. For those, set "
            "ANTHROPIC_BASE_URL or OPENAI_BASE_URL to the provider's own URL before `run`."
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
    yield from brief_lines(pipeline.monitor.summary())
    yield f"for details: warmfront report {shlex.quote(str(pipeline.monitor.state_dir))}"


def _say(line: str) -> None:
    print(f"warmfront: {plain(line)}", file=sys.stderr)
