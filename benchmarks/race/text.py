"""Made-up prose and code. A seed fixes them, so no edit to this repository changes a workload."""

from random import Random

_WORDS = {
    "who": "operator, inspector, night clerk, foreman, visitor, pilot, supplier, apprentice, "
    "auditor, engineer, driver, keeper, surveyor, cook, steward, customer, warden, porter",
    "thing": "valve, ledger, crane, permit, invoice, ladder, furnace, cable, parcel, gauge, "
    "lantern, pump, timetable, anchor, filter, receipt, barrel, switch, sample, contract, engine, "
    "bridge, badge, trolley, antenna, battery, manifest, boiler, compass, drawer",
    "kind": "spare, damaged, sealed, heavy, northern, oldest, borrowed, unmarked, second, frozen, "
    "private, temporary, missing, narrow, approved, empty, loose, yellow, foreign, quiet",
    "act": "inspect, replace, record, weigh, return, label, clean, lock, report, measure, move, "
    "repair, cover, sign for, test, count, store, release, drain, adjust, photograph, deliver",
    "place": "cellar, east yard, workshop, front office, loading bay, tower, archive, kitchen, "
    "harbour, laboratory, guard room, tunnel, market hall, upper deck, garden shed, station",
    "time": "before noon, after a storm, once a week, at the end of each shift, during the winter, "
    "within two days, on public holidays, whenever the alarm rings, at low tide, in an emergency",
    "why": "the insurance requires it, rust spreads quickly, nobody else has a key, the last audit "
    "found a gap, delays are expensive, the floor may be wet, prices change every month, the law "
    "says so, an error is hard to undo, the neighbours have complained",
}
_SENTENCES = (
    "The <who> must <act> the <kind> <thing> <time>, because <why>.",
    "If the <thing> in the <place> is <kind>, ask the <who> to <act> it.",
    "No <who> may <act> more than <number> of them without a <kind> <thing>.",
    "Each <thing> stays in the <place> for <number> days, unless the <who> needs it <time>.",
    "Since <why>, it is better to <act> the <thing> than to <act> the <thing>.",
    "A <kind> <thing> belongs near the <place>, where the <who> can <act> it.",
    "Do not <act> the <thing> <time>; <act> the <kind> one instead.",
    "Rule <number> lets the <who> and the <who> share one <thing> in the <place>.",
    "What happens to the <kind> <thing> is decided <time> by the <who>.",
)
_STATEMENTS = (
    "<new> = [each.<thing> for each in <given> if each.<thing> > <number>]",
    'if not <old>:\n        raise ValueError(f"no <thing> in {<given>}")',
    '<new> = <given>.get("<thing>", <number>) + len(<old>)',
    "for <thing>_id in sorted(<old>):\n        <given>.update_<thing>(<old>, limit=<number>)",
    "<new> = load_<thing>(<given>, <old>, retries=<number>)",
    "<new> = max(<old>, key=lambda item: item.<thing>_count)",
    'logger.info("found %d of the <thing>", len(<given>.<thing>s))',
    "while <old> and <given>.has_<thing>():\n        <old>.pop()",
)


def paragraph(random: Random) -> str:
    return " ".join(_filled(random.choice(_SENTENCES), random) for _ in range(random.randint(3, 7)))


def module(random: Random) -> tuple[str, str]:
    """The path and the source of a few functions."""
    functions = [_function(random) for _ in range(4)]
    source = "import logging\n\nlogger = logging.getLogger(__name__)\n\n\n" + "\n\n\n".join(
        functions
    )
    return _filled("src/<thing>s/<thing>_<thing>.py", random), source


def _function(random: Random) -> str:
    given = old = _filled("<thing>s", random)
    lines = [f"def {_filled('find_<thing>_by_<thing>', random)}({given}, strict=False):"]
    lines.append(f'"""{_filled(random.choice(_SENTENCES), random)}"""')
    for statement in random.sample(_STATEMENTS, random.randint(1, 6)):
        new = _filled("<thing>_list", random)
        text = statement.replace("<given>", given).replace("<old>", old).replace("<new>", new)
        lines.append(_filled(text, random))
        old = new if "<new>" in statement else old
    return "\n    ".join([*lines, f"return {old} if strict else {given}"])


def _filled(template: str, random: Random) -> str:
    for name, words in (_WORDS | {"number": ", ".join(map(str, range(2, 99)))}).items():
        while f"<{name}>" in template:
            template = template.replace(f"<{name}>", random.choice(words.split(", ")), 1)
    return template
