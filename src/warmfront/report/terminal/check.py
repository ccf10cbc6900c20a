"""Requests' blocks and faults as they appear in a terminal."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from warmfront.diagnosis.check import Checkup, Flaw, SizedBlock
from warmfront.diagnosis.fixes import lifetime_words
from warmfront.report.terminal.parts import hanging, open_console, table
from warmfront.report.terminal.text import counted, plain

_END_BLOCKS = 15
"""Of a long prompt, this many are shown at each end, and any marked one between."""
_MOST_LISTED = 20


class Checked(NamedTuple):
    file: str
    line: int
    checkup: Checkup


def print_checkups(checked: list[Checked]) -> None:
    """Each fault once, with the first request that has it."""
    console = open_console()
    first: dict[tuple[str, str | None], tuple[Flaw, Checked]] = {}
    counts: Counter[tuple[str, str | None]] = Counter()
    for each in checked:
        for fault in each.checkup.faults:
            first.setdefault((fault.kind, fault.path), (fault, each))
        counts.update({(fault.kind, fault.path) for fault in each.checkup.faults})
    faulty = sum(bool(each.checkup.faults) for each in checked)
    console.print(f"{counted(len(checked), 'request')}, {faulty:,} with faults\n")
    for key, count in counts.most_common(_MOST_LISTED):
        fault, (file, line, _) = first[key]
        _print_fault(console, fault)
        where = f"{counted(count, 'request')}, first {plain(file)}{f':{line}' if line else ''}"
        console.print(Text(f"{'':{len(fault.kind)}}  {where}", "dim"), soft_wrap=True)
    if (hidden := len(counts) - _MOST_LISTED) > 0:
        console.print(Text(f"--json lists {hidden:,} more.", "dim"))
    notes = Counter(note for each in checked for note in each.checkup.notes)
    for note, _count in notes.most_common(_MOST_LISTED):
        console.print(Text(plain(note), "yellow"))
    if not faulty and all(each.checkup.known_model for each in checked):
        console.print(Text("No faults in any one request.", "green"))
    console.print(Text("`warmfront report` compares requests with each other.", "dim"))


def print_checkup(checkup: Checkup) -> None:
    console, blocks = open_console(), checkup.blocks
    console.print(
        f"{counted(len(blocks), 'block')} of about {blocks[-1].prefix_tokens if blocks else 0:,} "
        f"tokens for {plain(checkup.model)}, which caches from {checkup.min_tokens:,}\n"
    )
    console.print(
        table(("Block", "Role", "Kind", ">Tokens", ">Prefix", "Marker"), _rows(blocks)), ""
    )
    for fault in checkup.faults:
        _print_fault(console, fault)
    for note in checkup.notes:
        console.print(Text(plain(note), "yellow"))
    if checkup.known_model and not checkup.faults:
        console.print(
            Text("No faults: a request that starts the same way can read this one.", "green")
        )


def _print_fault(console: Console, fault: Flaw) -> None:
    text = Text(plain(fault.message))
    if fault.path:
        text = Text.assemble((plain(fault.path), "cyan"), ": ", text)
    lines = hanging(console, Text(f"{fault.kind}  ", "bold red"), text)
    if fault.excerpt:
        lines.append(Text(f"{'':{len(fault.kind)}}  {plain(fault.excerpt)}", "dim"))
    console.print(*lines, sep="\n")


def _rows(blocks: list[SizedBlock]) -> Iterator[tuple[str, ...]]:
    left_out = 0
    for at, block in enumerate(blocks):
        if _END_BLOCKS <= at < len(blocks) - _END_BLOCKS and not block.marker_ttl_s:
            left_out += 1
            continue
        if left_out:
            yield (f"({left_out:,} more)",)
            left_out = 0
        marker = lifetime_words(block.marker_ttl_s) if block.marker_ttl_s else ""
        yield (*block[:3], f"{block.tokens:,}", f"{block.prefix_tokens:,}", marker)
