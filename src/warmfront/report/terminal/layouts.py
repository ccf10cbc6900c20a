"""Maps of prompts and the comparison with a baseline, in a terminal."""

from collections.abc import Callable
from itertools import zip_longest

from rich.console import Console
from rich.text import Text

from warmfront.diagnosis.layout.parts import Part
from warmfront.diagnosis.layout.right_order import Layout
from warmfront.report.baseline import Comparison
from warmfront.report.terminal.parts import cause_text, hanging, label
from warmfront.report.terminal.text import counted, dollars, plain, tokens

_MOST_PARTS = 10


def map_lines(console: Console, layout: Layout) -> list[Text]:
    """The parts as sent, and beside them in the order that costs least."""
    sign, width = "*" if console.options.ascii_only else "◆", (console.width - 2) // 2
    what = counted(layout.requests, "conversation" if layout.continued else "request")
    where = f"{plain(layout.example.file)}:{layout.example.line}"
    title = Text.assemble(f"{what} to {plain(layout.example.model)}", (f", such as {where}", "dim"))
    is_best = layout.best == layout.parts
    columns = [
        [
            Text(f"{name}{_price(usd)}", "bold"),
            *(_row(part, sign, width - 2) for part in parts[:_MOST_PARTS]),
        ]
        for name, parts, usd in (
            ("As sent", layout.parts, layout.input_usd),
            ("Cheapest", layout.best, layout.best_input_usd),
        )
    ]
    if is_best:
        columns[1] = [Text("No other order or marker costs less.", "dim")]
    marks = f", and {sign} is a marker" * any(p.marked for p in (*layout.parts, *layout.best))
    title.append(f". Sizes are in tokens{marks}.", "dim")
    lines = hanging(console, label("Prompt"), title)
    for left, right in zip_longest(*columns, fillvalue=Text()):
        lines.append(Text.assemble("  ", left, " " * (width - left.cell_len), right))
        lines[-1].rstrip()
    if (hidden := len(layout.parts) - _MOST_PARTS) > 0:
        lines.append(Text(f"  and {counted(hidden, 'more part')}, which --json lists", "dim"))
    return lines


def baseline_lines(console: Console, comparison: Comparison) -> list[Text]:
    before, after = comparison.before, comparison.after

    def change(
        name: str, old: float | None, new: float | None, spell: Callable[[float], str]
    ) -> str:
        words = ("unknown" if each is None else spell(each) for each in (old, new))
        return f"{name} {' -> '.join(words)}"

    figures = (
        change("input read from the cache", before.read_share, after.read_share, "{:.1%}".format),
        change(
            "input cost of a request", before.request_input_usd, after.request_input_usd, dollars
        ),
        change("wasted", before.lost_percent, after.lost_percent, "{:.1f}%".format),
    )
    lines = hanging(console, label("Baseline"), Text(", ".join(figures)))
    for word, style, findings in (
        ("New", "red", comparison.new_findings),
        ("Gone", "green", comparison.gone_findings),
    ):
        for each in findings:
            text = cause_text(each.cause, each.pattern, each.path if each.key.place else None)
            lines += hanging(
                console, label(word, style), text.append(f", {counted(each.requests, 'request')}")
            )
    return lines if comparison.new_findings else [*lines, label("") + Text("No new findings.")]


def _row(part: Part, sign: str, width: int) -> Text:
    often = f"changes {max(part.changes, 0.01):.0%}" if part.changes else "fixed"
    row = Text.assemble(
        (f"{sign if part.marked else ' '} ", "bold"),
        f"{tokens(part.tokens):>6}  ",
        (f"{often:<12} ", "yellow" if part.changes else "green"),
        (plain(part.path) + (f" +{part.offset:,}" if part.offset else ""), "dim"),
    )
    row.truncate(width, overflow="ellipsis")
    return row


def _price(usd: float | None) -> str:
    return "" if usd is None else f": {dollars(usd)}"
