"""Asks about one document: unmarked, marked, and behind a timestamp."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.resources import files
from statistics import median
from typing import Any, NamedTuple

import httpx2
from rich.console import Console
from rich.text import Text

from warmfront.apis.api import Provider
from warmfront.apis.reader import read_response
from warmfront.cache.prices import PriceBook, Rates
from warmfront.cache.usage import Usage
from warmfront.monitor import CacheView
from warmfront.prompt.jsontext import decode
from warmfront.server.http.explaining import MISS_HEADER

PRICED_AS = "claude-sonnet-4-6"
QUESTIONS = (
    "What gas are the weather balloons filled with?",
    "How many litres does the fuel tank hold?",
    "How many observers live at the station?",
)
_INSTRUCTION = "Answer from this handbook, in one short sentence."
_HEADING = f"  {'uncached':>9}{'written':>9}{'read':>7}{'first token':>13}{'cost':>10}  answer"


class TimedAnswer(NamedTuple):
    usage: Usage
    first_token_s: float
    text: str
    miss: str | None


class _Activity(NamedTuple):
    """Drawn anew beside each frame of a spinner."""

    view: Callable[[], CacheView]

    def __rich__(self) -> str:
        for _, done, total in self.view().prefills:
            return f"Reading the prompt: {done:,} of {total:,} tokens"
        return "Answering"


def document() -> str:
    return f"{_INSTRUCTION}\n\n" + (files(__package__) / "handbook.txt").read_text(encoding="utf-8")


def tour(client: httpx2.Client, console: Console, view: Callable[[], CacheView]) -> None:
    rates = PriceBook().rates(Provider.ANTHROPIC, PRICED_AS)
    assert rates is not None
    plain = {"type": "text", "text": document()}
    marked = plain | {"cache_control": {"type": "ephemeral"}}

    def act(title: str, system: dict[str, Any], questions: tuple[str, ...]) -> list[TimedAnswer]:
        console.print(f"\n[bold]{title}[/]\n[dim]{_HEADING}[/]")
        calls = []
        for question in questions:
            with console.status(_Activity(view)):
                calls.append(_ask(client, system, question))
            console.print(_row(calls[-1], rates), no_wrap=True, overflow="ellipsis")
        return calls

    console.print("\nThree questions about one handbook, sent over HTTP:")
    for question in QUESTIONS:
        console.print(f"  {question}")
    console.print("\n[dim]This server has --strict-cache, so that a miss takes its full time.[/]")
    console.print("[dim]Normally, repeated text is also fast when it has no marker.[/]")
    [cold] = act("1. With no marker, a request pays for the whole handbook", plain, QUESTIONS[:1])
    warm = act("2. With cache_control, the first writes it and the rest read it", marked, QUESTIONS)
    _summarize(cold, warm, rates, console)

    stamp = f"Current time: {datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}\n"
    stamped = marked | {"text": stamp + document()}
    [missed] = act("3. A timestamp at the top breaks the match", stamped, QUESTIONS[:1])
    if missed.miss:
        console.print(f"\n  The server names the cause in its {MISS_HEADER} header:")
        console.print(Text(f"  {missed.miss}", "yellow"), soft_wrap=True)
    console.print(f"\n[dim]Costs are these tokens at the list prices of {PRICED_AS}.[/]")
    console.print("[dim]Next: run `warmfront serve`, and point an Anthropic SDK at it.[/]")


def _ask(client: httpx2.Client, system: dict[str, Any], question: str) -> TimedAnswer:
    body = {
        "model": "local",
        "max_tokens": 24,
        "temperature": 0,
        "stream": True,
        "system": [system],
        "messages": [{"role": "user", "content": question}],
    }
    start_s, first_token_s, lines, text = time.perf_counter(), None, [], ""
    with client.stream("POST", "/v1/messages", json=body) as response:
        if response.is_error:
            raise httpx2.HTTPError(decode(response.read())["error"]["message"])
        for line in response.iter_lines():
            lines.append(line)
            if line.startswith("data:") and '"text_delta"' in line:
                first_token_s = first_token_s or time.perf_counter()
                text += decode(line.removeprefix("data:"))["delta"]["text"]
    usage = read_response("\n".join(lines) + "\n").usage or Usage()
    waited_s = (first_token_s or time.perf_counter()) - start_s
    return TimedAnswer(usage, waited_s, text, response.headers.get(MISS_HEADER))


def _row(call: TimedAnswer, rates: Rates) -> Text:
    usage = call.usage
    cost = f"${rates.input_usd(usage) + rates.output_usd(usage):.4f}"
    words = "".join(letter if letter.isprintable() else " " for letter in call.text).split()
    return Text.assemble(
        f"  {usage.uncached_tokens:>9,}",
        (f"{usage.written_tokens:>9,}", "yellow" if usage.written_tokens else "dim"),
        (f"{usage.read_tokens:>7,}", "green" if usage.read_tokens else "dim"),
        f"{call.first_token_s * 1000:>10,.0f} ms{cost:>10}  ",
        (" ".join(words), "italic"),
    )


def _summarize(cold: TimedAnswer, warm: list[TimedAnswer], rates: Rates, console: Console) -> None:
    hits = [call for call in warm if call.usage.read_tokens]
    if not hits:
        return
    cold_s, hit_s = cold.first_token_s, median(call.first_token_s for call in hits)
    cold_usd = rates.input_usd(Usage(uncached_tokens=sum(x.usage.prompt_tokens for x in warm)))
    warm_usd = sum(rates.input_usd(call.usage) for call in warm)
    console.print(
        f"\n  A hit starts answering [bold green]{cold_s / hit_s:.0f}x sooner[/], and the three "
        f"prompts cost [bold green]{1 - warm_usd / cold_usd:.0%} less[/]."
    )
