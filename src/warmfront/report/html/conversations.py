"""Every request and miss by conversation, packed small. `scripts/unpack.js` reads it back."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from warmfront.diagnosis.results import Diagnosis, FindingKey, Miss, Stretch
from warmfront.prompt.jsontext import Fields, encode
from warmfront.report.findings import Finding, miss_group
from warmfront.report.result import failure_of
from warmfront.report.summary import why_unjudged
from warmfront.report.terminal.text import caution

_Warnings = dict[tuple[FindingKey, str], str]
"""For each finding, what must follow its fix."""


class _Pool(dict[Hashable, int]):
    """Numbers each distinct value, since names, fixes and stretches repeat many times over."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = number = len(self)
        return number


def pack_conversations(diagnoses: Iterable[Diagnosis], findings: Iterable[Finding]) -> Fields:
    pool = _Pool()
    warnings = {miss_group(f.example.miss): caution(f) for f in findings if f.example.miss}
    rows: defaultdict[tuple[str, str], list[list[object]]] = defaultdict(list)
    for diagnosis in diagnoses:
        # The page adds these rows up, and a ping is no request.
        if not diagnosis.ping:
            rows[diagnosis.workspace, diagnosis.conversation].append(
                _request(diagnosis, pool, warnings)
            )
    return {
        "conversations": [[name, requests] for (_, name), requests in rows.items()],
        "pool": [value._asdict() if isinstance(value, Stretch) else value for value in pool],
    }


def finding_id(miss: Miss) -> str:
    return encode(miss_group(miss)).decode()


def _request(diagnosis: Diagnosis, pool: _Pool, warnings: _Warnings) -> list[object]:
    usage, cost = diagnosis.usage, diagnosis.counted_cost
    return [
        pool[diagnosis.file],
        diagnosis.line,
        diagnosis.start_s,
        pool[diagnosis.model],
        pool[diagnosis.verdict],
        pool[failure_of(diagnosis) or (diagnosis.unjudged and why_unjudged(diagnosis.unjudged))],
        int(diagnosis.by_prediction),
        usage.uncached_tokens,
        usage.read_tokens,
        usage.written_tokens,
        cost and round(cost.input_usd, 9),
        diagnosis.miss and _miss(diagnosis.miss, pool, warnings),
    ]


def _miss(miss: Miss, pool: _Pool, warnings: _Warnings) -> list[object]:
    fix = miss.fix + warnings.get(miss_group(miss), "")
    texts = (miss.cause, miss.path, miss.pattern, fix, miss.before, miss.after)
    return [
        [pool[text] for text in (finding_id(miss), *texts)],
        miss.offset,
        miss.lost_tokens,
        miss.lost_usd,
        [pool[stretch] for stretch in miss.outline],
    ]
