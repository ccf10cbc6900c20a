"""A comparison of two requests as it appears in a terminal."""

from rich.text import Text

from warmfront.cache.usage import Usage
from warmfront.diagnosis.compare import Comparison
from warmfront.report.terminal.parts import cause_text, excerpt_lines, hanging, open_console
from warmfront.report.terminal.text import dollars, plain

_GUTTER = 10


def print_comparison(comparison: Comparison) -> None:
    console = open_console()
    rows = [
        *_parting(comparison, console.width - _GUTTER),
        ("A", Text(_split(comparison.first))),
        ("B", Text(_split(comparison.second))),
        *_loss(comparison),
        *(("Rejected", Text(f"A: {plain(why)}", "red")) for why in comparison.first_rejections),
        *(("Rejected", Text(f"B: {plain(why)}", "red")) for why in comparison.second_rejections),
    ]
    for label, text in rows:
        console.print(Text("\n").join(hanging(console, Text(label.ljust(_GUTTER), "dim"), text)))


def _parting(comparison: Comparison, width: int) -> list[tuple[str, Text]]:
    change = comparison.change
    if change is None:
        return [("Change", Text("none: the prompts are the same as far as both go"))]
    where = cause_text(change.cause, change.pattern, change.path)
    if change.offset is not None:
        where.append(f", character {change.offset:,}")
    excerpts = excerpt_lines(change.before, change.after, width)
    return [("Change", where), *(("", line) for line in excerpts)]


def _split(usage: Usage) -> str:
    return (
        f"about {usage.prompt_tokens:,} tokens: {usage.read_tokens:,} read, "
        f"{usage.written_tokens:,} written, {usage.uncached_tokens:,} uncached"
    )


def _loss(comparison: Comparison) -> list[tuple[str, Text]]:
    miss = comparison.miss
    if miss is None:
        return [("Lost", Text("nothing", "green"))]
    amount = f"about {miss.lost_tokens:,} tokens ({dollars(miss.lost_usd)})"
    lost = Text.assemble((amount, "bold red"), f" to {miss.cause}")
    return [("Lost", lost), ("Fix", Text(plain(miss.fix)))]
