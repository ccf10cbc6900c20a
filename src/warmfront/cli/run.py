"""`warmfront run`: one command, with its requests going through a proxy of its own."""

import argparse
import logging
import os
import secrets
import shlex
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from yarl import URL

from warmfront.cli.child import exit_status, run_child
from warmfront.cli.options import percent
from warmfront.cli.proxy import add_gateway_arguments, open_gateway, open_signer
from warmfront.errors import InputError
from warmfront.gateway import certificates, environment
from warmfront.gateway.forward import ForwardProxy
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.process import tune_process
from warmfront.gateway.proxy import reverse_proxy
from warmfront.gateway.relay import Relay
from warmfront.monitor.log_lines import ALERTS_LOGGER
from warmfront.report.summary import Summary
from warmfront.report.terminal.brief import brief_lines, gate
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
    parser.add_argument(
        "--offline",
        action="store_true",
        help="answer requests to models with a free stand-in, and block HTTPS to all other hosts",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        type=_host,
        default=[],
        metavar="HOST",
        help="with --offline, let the command reach this host (may be repeated)",
    )
    parser.add_argument(
        "--max-lost",
        type=percent,
        metavar="PERCENT",
        help="exit with 1 if misses cost more than this share of the input",
    )
    add_gateway_arguments(parser, default_port=0)
    parser.set_defaults(usual_state_dir=parser.get_default("state_dir"))
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise InputError("name a command, as in: warmfront run -- python app.py")
    if shutil.which(command[0]) is None:
        _say(f"cannot run {command[0]}: there is no such program")
        return _NOT_FOUND
    if arguments.offline and arguments.valkey:
        raise InputError("--offline shares nothing with replicas: leave out --valkey.")
    try:
        return exit_status(_run(command, arguments))
    except KeyboardInterrupt:
        return exit_status(-signal.SIGINT)


def _run(command: list[str], arguments: argparse.Namespace) -> int:
    # The terminal is the command's until it ends.
    logging.getLogger().addHandler(warnings := _Warnings())
    keeps_ledger = not arguments.offline or arguments.state_dir is not arguments.usual_state_dir
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        arguments.state_dir = arguments.state_dir if keeps_ledger else folder
        pipeline, proxy, variables = _start_gateway(arguments, folder, stack)
        try:
            # The process is tuned only now, since the command would inherit its limit on files.
            status = run_child(command, variables, tune_process)
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}")
            return _NOT_RUNNABLE
        pipeline.policy.conversations_ended(pipeline.clock())
        pipeline.accounts.record(None)
    if not pipeline.monitor.totals.requests:
        for line in (*warnings.lines, *_why_nothing_came(proxy, status, offline=arguments.offline)):
            _say(line)
        return status or int(arguments.offline or arguments.max_lost is not None)
    summary = pipeline.monitor.summary()
    for line in (*_summary_lines(pipeline, summary, offline=arguments.offline), *warnings.lines):
        _say(line)
    if proxy.other_hosts and (arguments.offline or arguments.max_lost is not None):
        _say(_other_hosts(proxy, offline=arguments.offline))
    if keeps_ledger:
        _say(f"for details: warmfront report {shlex.quote(str(pipeline.monitor.state_dir))}")
    # The summary holds only the latest requests, and the limit is for all of them.
    whole = replace(summary, totals=pipeline.monitor.totals)
    if arguments.max_lost is not None and (fault := gate(whole, arguments.max_lost)):
        _say(f"{fault}.")
        return status or 1
    return status


def _start_gateway(
    arguments: argparse.Namespace, folder: Path, stack: ExitStack
) -> tuple[Pipeline, ForwardProxy, dict[str, str]]:
    """Also returns the command's environment. `folder` is deleted after the run."""
    offline, password, variables = arguments.offline, secrets.token_hex(16), dict(os.environ)
    signer = None if offline else open_signer(arguments)
    hosts = environment.hosts_to_read(arguments.intercept, signer)
    base_urls = environment.base_urls(variables, signer, bedrock=offline or signer is not None)
    if offline:
        # Markers of ours would hide what the command's own requests lack.
        arguments.observe |= not (arguments.split or arguments.move_volatile or arguments.stabilize)
        arguments.keep_warm = arguments.gemini_caches = 0.0
        defaults = environment.offline_defaults(variables)
        base_urls = environment.base_urls(defaults, None, bedrock=True) | base_urls
        variables = environment.without_proxies(variables) | defaults
    listener = stack.enter_context(runner.bind(arguments.host, arguments.port))
    pipeline = open_gateway(arguments, base_urls, listener, folder if offline else None)
    if offline:
        from warmfront.cli.offline import offline_provider

        stand_in = URL(stack.enter_context(offline_provider(pipeline.catalog)))
        hosts, base_urls = (
            {name: target._replace(stand_in=stand_in) for name, target in targets.items()}
            for targets in (hosts, base_urls)
        )
    relay = Relay(pipeline, trust=certificates.client_context(variables), transparent=True)
    wrapped, by_name = environment.wrapped(base_urls, url := runner.url_of(listener), password)
    authority, context = certificates.issue(hosts)
    app = reverse_proxy(by_name, relay, arguments.host, not_found="this is for one command only")
    allowed = arguments.allow_host if offline else None
    proxy = ForwardProxy(
        app, relay, password=password, targets=hosts, context=context, allowed=allowed
    )
    stack.enter_context(runner.serving(proxy, listener))
    if wrapped:
        variables |= wrapped | environment.exempting(url, variables)
    if "ANTHROPIC_BASE_URL" in wrapped:
        # Behind a base URL, Claude Code otherwise puts every MCP tool into the prefix.
        variables.setdefault("ENABLE_TOOL_SEARCH", "true")
    if offline or environment.can_chain():
        variables |= certificates.trusting(authority, variables, folder)
        variables |= environment.proxy_variables(url, password)
    else:
        logger.warning("a SOCKS proxy is set, so HTTPS requests went to it and were not read.")
    return pipeline, proxy, variables


class _Warnings(logging.Handler):
    """Keeps the first few different ones. Alerts are left out, since the findings say the same."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.lines) < _SHOWN_WARNINGS and record.name != ALERTS_LOGGER:
            self.lines[record.getMessage()] = None


def _host(text: str) -> str:
    try:
        host = URL(text if "://" in text else f"https://{text}").raw_host
    except ValueError:
        host = None
    if not host or "*" in host:
        raise argparse.ArgumentTypeError("give one host's name, such as llm.example.com")
    return host


def _other_hosts(proxy: ForwardProxy, *, offline: bool) -> str:
    hosts, advice = ", ".join(proxy.other_hosts), "If one serves models, add --intercept HOST."
    if offline:
        return f"--offline blocked {hosts}. {advice} To let another through, add --allow-host HOST."
    return f"the command connected to {hosts}, which was not read. {advice}"


def _why_nothing_came(proxy: ForwardProxy, status: int, *, offline: bool) -> Iterator[str]:
    yield f"{'the command failed, and ' if status else ''}no request to a model came through."
    if proxy.other_hosts:
        yield _other_hosts(proxy, offline=offline)
    if not offline and not status:
        yield (
            "some clients ignore HTTPS_PROXY, such as `fetch` on Node 20. For those, set "
            "ANTHROPIC_BASE_URL or OPENAI_BASE_URL to the provider's own URL before `run`."
        )


def _summary_lines(pipeline: Pipeline, summary: Summary, *, offline: bool) -> Iterator[str]:
    totals, savings = pipeline.monitor.totals, pipeline.accounts.total
    yield from brief_lines(replace(summary, totals=totals))
    if offline:
        yield "these requests were not billed. The costs are what the provider would have charged."
    elif savings.direct_usd:
        verdict = "saved" if savings.saved_usd > -5e-5 else "lost"
        yield f"the proxy {verdict} ${abs(savings.saved_usd):,.4f} against sending direct."
    if totals.unpriced_requests:
        yield f"no price is known for {counted(totals.unpriced_requests, 'request')}."
    if summary.totals.requests < totals.requests:
        yield f"the findings are those of the last {summary.totals.requests:,} requests."


def _say(line: str) -> None:
    print(f"warmfront: {plain(line)}", file=sys.stderr)
