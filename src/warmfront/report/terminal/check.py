"""One request's blocks and faults as they appear in a terminal."""

from collections.abc import Iterator

from rich.text import Text

from warmfront.diagnosis.check import Checkup, SizedBlock
from warmfront.diagnosis.fixes import lifetime_words
from warmfront.report.terminal.parts import hanging, open_console, table
from warmfront.report.terminal.text import counted, plain

_END_BLOCKS = 15
"""Of a long prompt, this many are shown at each end, and any marked one between."""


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
        text = Text(plain(fault.message))
        if fault.path:
            text = Text.assemble((plain(fault.path), "cyan"), ": ", text)
        lines = hanging(console, Text(f"{fault.kind}  ", "bold red"), text)
        if fault.excerpt:
            lines.append(Text(f"{'':{len(fault.kind)}}  {plain(fault.excerpt)}", "dim"))
        console.print(*lines, sep="\n")
    for note in checkup.notes:
        console.print(Text(plain(note), "yellow"))
    if not checkup.faults:
        console.print(
            Text("No faults: a request that starts the same way can read this one.", "green")
        )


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
