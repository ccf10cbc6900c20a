"""Words and figures for a terminal. A log's text is shown, never obeyed."""

import json
from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    from warmfront.diagnosis.totals import Totals
    from warmfront.report.findings import Finding

_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def plain(text: str) -> str:
    """Spell out control, direction and invisible characters, which are also what a diff hides."""
    if text.isprintable():
        return text
    return "".join(
        each if each.isprintable() else _ESCAPES.get(each) or each.encode("unicode_escape").decode()
        for each in text
    )


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unpriced"
    if 0 < abs(usd) < 0.0001:
        return "<$0.0001"
    return f"${usd:,.4f}" if 0 < abs(usd) < 0.1 else f"${usd:,.2f}"


def tokens(count: int) -> str:
    for size, letter in ((10**9, "B"), (10**6, "M")):
        if count >= size:
            return f"{count / size:.1f}{letter}"
    return f"{count / 1000:.0f}k" if count >= 100_000 else f"{count:,}"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def seconds(amount: float) -> str:
    return f"{amount:,.0f} s" if amount >= 10 else f"{amount:.2g} s"


def advice(finding: "Finding") -> str:
    return finding.fix + caution(finding)


def caution(finding: "Finding") -> str:
    """What follows a fix whose saving is not simply the loss."""
    usd = finding.saving_usd
    if usd is None or usd == finding.lost_usd:
        return ""
    if usd > 0:
        return f" Even with its higher write price, that would have saved {dollars(usd)}."
    return f" On this traffic that does not pay: it would have cost {dollars(-usd)} more."


def verdict_counts(totals: "Totals") -> str:
    return ", ".join(f"{count:,} {name}" for name, count in totals.verdicts.items() if count)


def json_text(value: object, *, indent: bool = False) -> str:
    """JSON in ASCII, which any locale can print and in which no terminal finds a command."""
    try:
        data = msgspec.json.encode(value)
        if data.isascii():
            return (msgspec.json.format(data) if indent else data).decode()
    except UnicodeEncodeError:
        pass  # Half a surrogate pair, which only an escape can spell.
    return json.dumps(value, indent=2 if indent else None)
