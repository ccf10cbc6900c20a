"""Pieces that the terminal report and the diff share."""

import io
import sys
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from warmfront.diagnosis.results import Cause, Pattern
from warmfront.diagnosis.texts import common_chars
from warmfront.report.terminal.answers import Answer
from warmfront.report.terminal.text import plain

GUTTER = 11
"""The width of the column of labels."""
_WIDEST = 100


def open_console() -> Console:
    """One that reads no markup, and prints what its encoding lacks as `?`."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    return console


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """A heading that starts with `>` is of a column of figures, which never wraps."""
    grid = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        if heading.startswith(">"):
            grid.add_column(heading[1:], justify="right", no_wrap=True)
        else:
            grid.add_column(heading, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(plain(cell)) for cell in row))
    return grid


def cause_text(cause: Cause, pattern: Pattern | None, path: str | None) -> Text:
    text = Text.assemble((cause, "bold"))
    if pattern:
        text.append(f" ({pattern.replace('_', ' ')})")
    if path:
        text.append(" at ").append(plain(path), "cyan")
    return text


def excerpt_lines(before: str | None, after: str | None, width: int) -> list[Text]:
    """The two excerpts, a line each, coloured from where they part to where they agree again."""
    if not before and not after:
        return []
    before, after = before or "", after or ""
    start = common_chars(before, after)
    tail = common_chars(before[start:][::-1], after[start:][::-1])
    lines = [
        Text.assemble(
            (sign, colour),
            (plain(text[:start]), "dim"),
            (plain(text[start : len(text) - tail]), f"underline {colour}"),
            (plain(text[len(text) - tail :]), "dim"),
        )
        for sign, colour, text in (("- ", "red", before), ("+ ", "green", after))
    ]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def label(words: str, style: str = "dim") -> Text:
    return Text(words.ljust(GUTTER), style)


def hanging(console: Console, head: Text, text: Text) -> list[Text]:
    """The text wrapped beside a label, with later lines indented to match."""
    lines = text.wrap(console, max(console.width - head.cell_len, 20), overflow="fold")
    for line in lines:
        line.rstrip()
    indent = Text(" " * head.cell_len)
    return [Text.assemble(indent if n else head, line) for n, line in enumerate(lines)]


def answer_lines(console: Console, given: list[Answer], label_style: str = "bold") -> list[Text]:
    rows = (hanging(console, label(x.label, label_style), Text(x.text, x.style)) for x in given)
    return [line for row in rows for line in row]
