"""`warmfront simulate`: what logged traffic would have cost under each caching policy."""

import argparse
import math
import sys
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.text import Text

from warmfront.cli.reading import add_logs
from warmfront.diagnosis.totals import Totals
from warmfront.errors import InputError
from warmfront.logs.models_file import load_models
from warmfront.logs.reader import read_exchanges
from warmfront.report.recommendation import Recommendation
from warmfront.report.result import recommendation_json
from warmfront.report.terminal.answers import Answer
from warmfront.report.terminal.parts import answer_lines, open_console, table
from warmfront.report.terminal.text import counted, json_text, plain, seconds
from warmfront.simulation.compare import PolicyCosts, simulate

_POLICIES = {
    "as_sent": "as they were",
    "no_cache": "with no caching",
    "ttl_5m": "with a 5-minute marker on the newest block",
    "ttl_1h": "with a 1-hour marker on the newest block",
    "warmfront": "through the proxy, with --keep-warm added",
    "hindsight": "with only lifetimes changed, in hindsight",
}
_SELF_HOSTED = {
    "as_sent": _POLICIES["as_sent"],
    "no_cache": "with prefix caching off",
    "nothing_lost": "with every miss fixed",
}
_LEVERS = {
    "markers": "add markers where they pay",
    "hold": "make parallel requests wait for one write",
    "keep_warm": "keep entries alive through pauses",
    "stabilize": "restore the order of tools",
    "move_volatile": "move times and ids to the end",
    "split": "cut a text where it starts to vary",
}
# A flag is advised only for a saving that the model's own error could not explain.
_WORTHWHILE_SHARE = 0.005


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_logs(parser)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def run(arguments: argparse.Namespace) -> int:
    catalog = load_models(arguments.models)
    caches = read_exchanges(
        arguments.paths,
        separate=arguments.separate,
        on_problem=lambda problem: print(f"warmfront: {plain(str(problem))}", file=sys.stderr),
    )
    result = simulate(caches, catalog)
    if not result.requests and result.self_hosted.requests:
        _show_self_hosted(result.self_hosted, as_json=arguments.json)
        return 0
    if not result.requests and result.unpriced:
        raise InputError(
            f"no price is known for {_names(result)}. Give one in a file named with --models."
        )
    if not result.requests:
        raise InputError("there is nothing to replay: every request failed, or holds no prompt")
    if arguments.json:
        print(json_text(_as_json(result), indent=True))
    else:
        _show(result, open_console())
    return 0


def _flags(result: PolicyCosts) -> dict[str, str]:
    cap_usd = max(1, math.ceil(result.cap_usd_per_day))
    return {
        "markers": "",
        "hold": "",
        "keep_warm": f"--keep-warm {cap_usd}",
        "stabilize": "--stabilize",
        "move_volatile": "--move-volatile",
        "split": "--split",
    }


def _recommendation(result: PolicyCosts) -> Recommendation:
    """The change to a prompt or the command, whichever would have saved more."""
    command, as_sent_usd = _command(result), result.costs_usd["as_sent"]
    saving_usd, fix = max(result.reorderings, default=(0.0, ""))
    if as_sent_usd - saving_usd < (command.input_usd or 0.0) - _WORTHWHILE_SHARE * as_sent_usd:
        return Recommendation(fix, None, as_sent_usd - saving_usd)
    return command


def _command(result: PolicyCosts) -> Recommendation:
    as_sent_usd, savings = result.costs_usd["as_sent"], result.savings_usd
    least_usd = _WORTHWHILE_SHARE * as_sent_usd
    if savings["keep_warm"] <= least_usd:
        savings = savings | result.without_keep_warm_usd
    flags = {k: flag for k, flag in _flags(result).items() if not flag or savings[k] > least_usd}
    saving_usd, chosen = sum(savings[lever] for lever in flags), [*filter(None, flags.values())]
    change = "Send the requests through the proxy."
    if saving_usd < -least_usd:
        change, saving_usd, chosen = (
            "Your own markers cost less than the proxy's.",
            0,
            ["--observe"],
        )
    elif saving_usd <= least_usd:
        # That is no reason to observe: the log may be of traffic that the gateway already marks.
        change = "The proxy would have saved nothing more here. It would show new misses."
    chosen += ["--aws-profile PROFILE"] * bool(result.to_bedrock)
    command = " ".join(["warmfront proxy UPSTREAM", *chosen])
    return Recommendation(change, command, as_sent_usd - saving_usd)


def _notes(result: PolicyCosts) -> list[str]:
    notes = {
        "had token counts but no prompt, so these figures are estimates. They assume that the "
        "proxy may replace any 5-minute marker": result.without_body,
        "had neither a body nor a `conversation`. If several conversations ran at once, longer "
        "lifetimes and pings would save more than is shown": result.without_conversation,
        "had no time, so nothing expires and nothing is pinged": result.without_time,
        "went to a model that takes no markers, and cost the same under every policy but "
        "no_cache": result.without_markers,
        "went to Bedrock, where the proxy can mark a signed request only if it signs it again. "
        "Use --aws-profile, or the botocore hook": result.to_bedrock,
        "left out, since a self-hosted server has no price": result.self_hosted.requests,
        f"left out, since no price is known for {_names(result)}": result.unpriced.total(),
    }
    return [f"{counted(count, 'request')} {text}." for text, count in notes.items() if count]


def _names(result: PolicyCosts) -> str:
    return ", ".join(plain(model[:80]) for model, _ in result.unpriced.most_common(5))


def _as_json(result: PolicyCosts) -> dict[str, Any]:
    flags = _flags(result)
    return {
        "policies": {name: {"input_cost_usd": usd} for name, usd in result.costs_usd.items()},
        "levers": {
            name: {"saving_usd": usd, "flags": flags[name]}
            for name, usd in result.savings_usd.items()
        },
        "pings": {**asdict(result.pings), "profit_usd": result.pings.profit_usd},
        "requests": result.requests,
        "command": _command(result).command,
        "recommendation": recommendation_json(_recommendation(result)),
        "notes": _notes(result),
    }


def _show(result: PolicyCosts, console: Console) -> None:
    as_sent_usd = result.costs_usd["as_sent"]

    def usd(amount: float) -> str:
        digits = 2 if as_sent_usd >= 1 else 4
        return f"{'-' if round(amount, digits) < 0 else ''}${abs(amount):,.{digits}f}"

    def share(amount: float) -> str:
        return f"{amount / as_sent_usd:z.1%}" if as_sent_usd else ""

    change, command, input_usd = _recommendation(result)
    wasted = "Nothing that the proxy, or a new order of the prompt, would have saved."
    if input_usd is not None and input_usd < (1 - _WORTHWHILE_SHARE) * as_sent_usd:
        wasted = f"About {usd(as_sent_usd - input_usd)} of that would be saved by the change below."
        change += f" Input would cost about {usd(input_usd)}."
    lead = [
        Answer(
            "Cost", f"{usd(as_sent_usd)} for the input of {counted(result.requests, 'request')}."
        ),
        Answer("Wasted", wasted),
        Answer("Change", plain(change)),
        *([Answer("Run", command, "bold")] if command else []),
    ]
    policies = table(
        ("Had the requests been sent", ">Input cost", ">Of your cost", "Name in JSON"),
        [(_POLICIES[name], usd(x), share(x), name) for name, x in result.costs_usd.items()],
    )
    savings = result.savings_usd
    levers = table(
        ("What the proxy can do", ">Saves", ">Of your cost", "Option"),
        [
            (_LEVERS[name], usd(savings[name]), share(savings[name]), flag or "always on")
            for name, flag in _flags(result).items()
        ],
    )
    console.print(*answer_lines(console, lead), "", policies, "", levers, sep="\n")
    notes = _notes(result)
    if (pings := result.pings).pings:
        notes.insert(
            0,
            f"--keep-warm would have sent {counted(pings.pings, 'ping')}, which cost "
            f"{usd(pings.spent_usd)} and saved {usd(pings.saved_usd)}. The rest of its effect "
            "comes from asking for longer lifetimes.",
        )
    if notes:
        console.print("", *(Text(note, style="dim") for note in notes), sep="\n")


def _show_self_hosted(totals: Totals, *, as_json: bool) -> None:
    """Such a server takes no markers, so every policy but `no_cache` is the log as it is."""
    as_sent = totals.prompt_tokens - totals.read_tokens
    computed = dict.fromkeys(_POLICIES, as_sent) | {"no_cache": totals.prompt_tokens}
    computed["nothing_lost"] = max(0, as_sent - totals.lost_tokens)
    notes = ["A self-hosted server caches by itself, and has no lifetime or marker to choose."]
    if totals.lost_tokens:
        took = f", about {seconds(totals.lost_s)} of prefill" if totals.lost_s else ""
        notes.append(
            f"Misses cost {totals.lost_tokens:,} tokens{took}. `warmfront report` says why."
        )
    if unknown := totals.unjudged_requests + totals.failed_requests:
        notes.append(f"{counted(unknown, 'request')} failed or could not be judged.")
    if as_json:
        policies = {k: {"input_cost_usd": None, "computed_tokens": n} for k, n in computed.items()}
        print(
            json_text(
                {"policies": policies, "requests": totals.requests, "notes": notes}, indent=True
            )
        )
        return
    costs = table(
        ("Had the requests been sent", ">Tokens computed", ">Of yours", "Name in JSON"),
        [
            (meaning, f"{computed[name]:,}", f"{computed[name] / (as_sent or 1):.1%}", name)
            for name, meaning in _SELF_HOSTED.items()
        ],
    )
    title = f"{counted(totals.requests, 'request')} had {as_sent:,} prompt tokens computed."
    open_console().print(title, *notes, "", costs, sep="\n")
