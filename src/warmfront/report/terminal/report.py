"""The report as it appears in a terminal."""

import math
from collections import Counter
from datetime import UTC, datetime

from rich.console import Console
from rich.text import Text

from warmfront.diagnosis.totals import Totals
from warmfront.ledger import Savings
from warmfront.report.findings import Finding
from warmfront.report.result import Report, failure_of, is_negligible
from warmfront.report.summary import Agreement
from warmfront.report.terminal.answers import Answer, answers
from warmfront.report.terminal.layouts import baseline_lines, map_lines
from warmfront.report.terminal.parts import (
    GUTTER,
    answer_lines,
    cause_text,
    excerpt_lines,
    hanging,
    label,
    open_console,
    table,
)
from warmfront.report.terminal.text import (
    advice,
    counted,
    dollars,
    plain,
    seconds,
    tokens,
    verdict_counts,
)

_FEWEST_ROWS = 24
_PIPED_ROWS = 40
_HEADLINES = 8
_NOTES = 3
_GROUPS = 31
_UNPRICED_MODELS = 3
_FAILURES = {
    "error": "with an error in the response",
    "cut": "cut off before the end",
    "web_page": "answered by a web page",
    "rejected": "with markers that the API refuses",
    "status_499": "given up by the client",
}


def print_report(report: Report, *, everything: bool = False) -> None:
    """Fit the screen by giving detail to the dearest findings only, unless `everything`."""
    console = open_console()
    lead = answer_lines(console, answers(report.summary, read_whole=report.is_complete))
    top = [_title(report), Text(), *lead, Text(), *_figures(console, report, everything), Text()]
    notes = _notes(console, report, everything=everything)
    if report.by:
        console.print(Text("\n").join(top), soft_wrap=True)
        _print_groups(console, report, everything=everything)
        top = [Text()]
    rows = max(console.height, _FEWEST_ROWS) - 1 if console.is_terminal else _PIPED_ROWS
    findings = report.summary.findings
    apart = _beyond_control(console, [f for f in findings if not f.avoidable], everything)
    ending, layouts = _ending(console, report), report.summary.layouts
    # A map that explains a finding is always shown, and the others as far as there is room.
    shown = len(layouts) if everything else min(1, sum(each.misses > 0 for each in layouts))
    maps = [line for each in layouts[:shown] for line in (Text(), *map_lines(console, each))]
    room = None if everything else rows - _rows(console, top + apart + notes + ending + maps)
    if avoidable := [each for each in findings if each.avoidable]:
        middle = [*_findings(console, avoidable, room), *([Text()] if apart else []), *apart]
    else:
        middle = apart
    free = rows - _rows(console, top + middle + maps + notes + ending) - 1
    for layout in layouts[shown:]:
        if (free := free - len(drawn := [Text(), *map_lines(console, layout)])) < 0:
            break
        maps, shown = maps + drawn, shown + 1
    if (hidden := len(layouts) - shown) and (free >= 0 or shown):
        maps.append(Text(f"--all draws {counted(hidden, 'more kind')} of prompt.", "dim"))
    lines = [*(top if middle else top[:-1]), *middle, *maps, *notes, *ending]
    if not everything:
        lines = _squeezed(lines, _rows(console, lines) - rows)
    console.print(Text("\n").join(lines), soft_wrap=True)


def _squeezed(lines: list[Text], excess: int) -> list[Text]:
    """Without as many blank lines as make it fit, if that is enough."""
    blanks = [at for at, line in enumerate(lines) if not line.plain]
    dropped = blanks[:excess] if 0 < excess <= len(blanks) else []
    return [line for at, line in enumerate(lines) if at not in dropped]


def _ending(console: Console, report: Report) -> list[Text]:
    return [Text(), *baseline_lines(console, report.baseline)] if report.baseline else []


def _print_groups(console: Console, report: Report, *, everything: bool) -> None:
    groups, summary = report.groups, report.summary
    failed, unjudged = bool(summary.totals.failed_requests), bool(summary.unjudged)
    shown = groups if everything else groups[-_GROUPS:] if report.by == "day" else groups[:_GROUPS]
    rows = [
        (
            name,
            "" if totals.uncounted_rows else f"{totals.requests:,}",
            tokens(totals.prompt_tokens),
            "" if totals.read_share is None else f"{totals.read_share:.0%}",
            f"{totals.misses:,}",
            *([f"{totals.failed_requests:,}"] if failed else []),
            *([f"{totals.unjudged_requests + totals.uncounted_rows:,}"] if unjudged else []),
            dollars(totals.cost_usd if totals.priced else None),
            dollars(totals.lost_usd) if totals.priced else "",
        )
        for _, name, totals in shown
    ]
    headings = (
        ">Requests",
        ">Prompt tokens",
        ">Read",
        ">Misses",
        *[">Failed"] * failed,
        *[">Unjudged"] * unjudged,
        ">Total cost",
        ">Wasted",
    )
    console.print(table((str(report.by).capitalize(), *headings), rows))
    if hidden := len(groups) - len(shown):
        console.print(Text(f"--all shows {hidden:,} more.", "dim"))


def _title(report: Report) -> Text:
    files = report.files
    source = plain(files[0]) if len(files) == 1 else counted(len(files), "file")
    totals = report.summary.totals
    counts = {"request": totals.requests, "summed row": totals.uncounted_rows}
    title = Text.assemble(
        (" and ".join(counted(n, noun) for noun, n in counts.items() if n) or "0 requests", "bold"),
        f" in {'standard input' if source == '-' else source}",
    )
    if times_s := [each.start_s for each in report.diagnoses if each.start_s is not None]:
        first, last = (datetime.fromtimestamp(pick(times_s), UTC) for pick in (min, max))
        end = f"{last:%H:%M}" if first.date() == last.date() else f"{last:%Y-%m-%d %H:%M}"
        title.append(f", {first:%Y-%m-%d %H:%M} to {end} UTC", "dim")
    return title


def _figures(console: Console, report: Report, everything: bool) -> list[Text]:
    totals, agreement = report.summary.totals, report.summary.agreement
    share = "" if totals.read_share is None else f" ({totals.read_share:.1%} of the input)"
    rows = {
        "Requests": verdict_counts(totals),
        "Tokens": f"{tokens(totals.read_tokens)} read from the cache{share}, "
        f"{tokens(totals.written_tokens)} written, {tokens(totals.uncached_tokens)} uncached, "
        f"{tokens(totals.output_tokens)} output",
        "Caching": _against_no_cache(totals),
        "Writes": everything and _reads_for_each_write(totals),
        "Check": (everything or agreement.agreed < agreement.compared) and _checked(agreement),
        "Keep-warm": totals.pings
        and f"{counted(totals.pings, 'ping')} cost {dollars(totals.ping_cost_usd)} "
        f"and saved {dollars(totals.ping_saved_usd)}. The cost of input includes them.",
        "Proxy": report.savings and _against_direct(report.savings),
    }
    given = [Answer(name, words) for name, words in rows.items() if words]
    return answer_lines(console, given, "dim")


def _against_no_cache(totals: Totals) -> str:
    if (saving := totals.input_saving) is None:
        return ""
    effect = f"saves {saving:.0%}" if saving >= 0 else f"costs {-saving:.0%} extra"
    effect = effect if round(saving, 2) else "saves nothing"
    return f"{effect}: with no cache, input would cost {dollars(totals.no_cache_input_usd)}"


def _reads_for_each_write(totals: Totals) -> str:
    if totals.write_amortization is None:
        return ""
    even = f" Writing pays from {totals.break_even:.2f} reads." if totals.break_even else ""
    return f"A written token was read {totals.write_amortization:.2f} times on average.{even}"


def _checked(agreement: Agreement) -> str:
    if not agreement.compared:
        return ""
    bills = f"{agreement.agreed:,} of {counted(agreement.compared, 'bill')}"
    warm = f" {agreement.warm:,} read more, from a cache already warm." if agreement.warm else ""
    return f"The caching rules predicted the cache read in {bills}.{warm}"


def _against_direct(savings: Savings) -> str:
    direct = (
        f"against sending direct, where input would have cost about {dollars(savings.direct_usd)}"
    )
    if is_negligible(savings):
        return f"made no difference {direct}"
    return (
        f"{'lost' if savings.saved_usd < 0 else 'saved'} {dollars(abs(savings.saved_usd))} {direct}"
    )


def _beyond_control(console: Console, findings: list[Finding], everything: bool) -> list[Text]:
    lines = [Text("Beyond your control", "bold")] if findings else []
    for finding in findings if everything else findings[:_NOTES]:
        lines += hanging(console, _amount(finding), _headline(finding))
        detail = _detail(console, finding)[:-1]
        lines += detail if everything else hanging(console, label(""), Text(finding.fix, "dim"))
    if not everything and len(findings) > _NOTES:
        lines.append(label("") + Text(f"--all shows {len(findings) - _NOTES} more.", "dim"))
    return lines


def _findings(console: Console, findings: list[Finding], room: int | None) -> list[Text]:
    shown = findings if room is None else findings[: max(1, min(_HEADLINES, (room - 2) // 3))]
    blocks = [hanging(console, _amount(finding), _headline(finding)) for finding in shown]
    # The last two rows are kept for the hint.
    used = sum(map(len, blocks)) + 2
    detailed = 0
    for finding, block in zip(shown, blocks, strict=True):
        detail = _detail(console, finding)
        used += _rows(console, detail)
        if room is not None and used > room and detailed:
            break
        block += detail
        detailed += 1
    lines = [line for block in blocks for line in block]
    if detailed == len(findings):
        return lines[:-1]
    hidden = len(findings) - len(shown)
    more = f"{counted(hidden, 'more finding')}. " if hidden else ""
    hint = Text(f"{more}See all in full with --all or --html FILE.", "dim")
    return [*lines, *hanging(console, label(""), hint)]


def _amount(finding: Finding) -> Text:
    amount = dollars(finding.lost_usd)
    if finding.lost_usd is None and finding.lost_s:
        amount = seconds(finding.lost_s)
    return Text(f"{amount:>{GUTTER - 2}}  ", "bold red")


def _headline(finding: Finding) -> Text:
    size = f", {counted(finding.requests, 'request')}"
    if finding.lost_usd is None:
        size += f", {tokens(finding.lost_tokens)} tokens"
    # Where timing or order is the fault, the path says only how far the entry reached.
    path = finding.path if finding.key.place else None
    return cause_text(finding.cause, finding.pattern, path).append(size, "dim")


def _detail(console: Console, finding: Finding) -> list[Text]:
    example, miss = finding.example, finding.example.miss
    where = f"{plain(example.file)}:{example.line}"
    if miss and miss.offset:
        where += f", character {miss.offset:,}"
    excerpts = excerpt_lines(miss.before, miss.after, console.width - GUTTER) if miss else []
    lines = [label("") + line for line in excerpts]
    lines += hanging(console, label(""), Text(plain(advice(finding))))
    # A path is left for the terminal to wrap, so that it can be copied or clicked.
    return [*lines, label("") + Text(where, "dim"), Text()]


def _notes(console: Console, report: Report, *, everything: bool) -> list[Text]:
    summary = report.summary
    texts = [note.text for note in summary.notes]
    if not everything and len(texts) > _NOTES:
        texts[_NOTES - 1 :] = [f"--all shows {len(texts) - _NOTES + 1} more notes."]
    texts += summary.unjudged_texts()
    if summary.unpriced and (
        summary.totals.cost_usd or not all(d.server for d in report.diagnoses)
    ):
        names = list(summary.unpriced)
        if not everything and len(names) > _UNPRICED_MODELS:
            names[_UNPRICED_MODELS:] = [f"{len(names) - _UNPRICED_MODELS} more"]
        texts.append(
            f"The dollars leave out {counted(summary.totals.unpriced_requests, 'request')} to "
            f"unpriced models: {', '.join(names)}. Give prices with --models FILE."
        )
    if unbilled := summary.totals.unbilled_requests - summary.totals.predicted_requests:
        texts.append(
            f"Tokens and costs leave out {counted(unbilled, 'request')} with no usage. "
            "Any loss among them is an estimate."
        )
    if failed := summary.totals.failed_requests:
        texts.append(f"{counted(failed, 'request')} failed: {_failures(report)}.")
    head = label("Note", "yellow")
    lines = [line for text in texts for line in hanging(console, head, Text(plain(text)))]
    return [Text(), *lines] if lines else []


def _failures(report: Report) -> str:
    kinds = Counter(filter(None, map(failure_of, report.diagnoses))).most_common(_NOTES)
    return ", ".join(f"{n:,} {_FAILURES.get(k) or 'with ' + k.replace('_', ' ')}" for k, n in kinds)


def _rows(console: Console, lines: list[Text]) -> int:
    return sum(max(1, math.ceil(line.cell_len / console.width)) for line in lines)
