"""Every request and miss by conversation, packed small. `scripts/unpack.js` reads it back."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from warmfront.diagnosis.results import Diagnosis, Miss, Stretch
from warmfront.prompt.jsontext import Fields, encode
from warmfront.report.summary import miss_group


class _Pool(dict[Hashable, int]):
    """Numbers each distinct value, since names, fixes and stretches repeat many times over."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = number = len(self)
        return number


def pack_conversations(diagnoses: Iterable[Diagnosis]) -> Fields:
    pool = _Pool()
    rows: defaultdict[tuple[str, str], list[list[object]]] = defaultdict(list)
    for diagnosis in diagnoses:
        # The page adds these rows up, and a ping is no request.
        if not diagnosis.ping:
            rows[diagnosis.workspace, diagnosis.conversation].append(_request(diagnosis, pool))
    return {
        "conversations": [[name, requests] for (_, name), requests in rows.items()],
        "pool": [value._asdict() if isinstance(value, Stretch) else value for value in pool],
    }


def finding_id(miss: Miss) -> str:
    return encode(miss_group(miss)).decode()


def _request(diagnosis: Diagnosis, pool: _Pool) -> list[object]:
    usage, cost = diagnosis.usage, diagnosis.cost
    return [
        pool[diagnosis.file],
        diagnosis.line,
        diagnosis.start_s,
        pool[diagnosis.model],
        diagnosis.status,
        int(diagnosis.billed is not None),
        usage.uncached_tokens,
        usage.read_tokens,
        usage.written_tokens,
        cost and round(cost.input_usd + cost.output_usd, 9),
        diagnosis.miss and _miss(diagnosis.miss, pool),
    ]


def _miss(miss: Miss, pool: _Pool) -> list[object]:
    texts = (miss.cause, miss.path, miss.pattern, miss.fix, miss.before, miss.after)
    return [
        [pool[text] for text in (finding_id(miss), *texts)],
        miss.offset,
        miss.lost_tokens,
        miss.lost_usd,
        [pool[stretch] for stretch in miss.outline],
    ]
