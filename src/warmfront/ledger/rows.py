"""A diagnosis as a row of the ledger, and back."""

import secrets
from hashlib import sha256
from typing import NamedTuple

from warmfront.apis.api import Provider
from warmfront.apis.errors import Failure
from warmfront.cache.usage import Usage
from warmfront.diagnosis.results import (
    Cause,
    Cost,
    Diagnosis,
    Estimate,
    Miss,
    Pattern,
    Stretch,
    Unjudged,
    finding_key,
)
from warmfront.prompt.jsontext import decode, encode

_MAX_TOKENS = 2**40


class Row(NamedTuple):
    """The columns of `exchanges`, but for its id."""

    uid: int
    """Random, and the same in every ledger that holds this exchange."""
    source: str
    provider: str
    model: str
    workspace: str
    conversation: str
    start_s: float
    first_token_s: float | None
    status: int | None
    stop_reason: str | None
    markers: int | None
    rejection: str | None
    ping: bool
    ping_saved_usd: float
    billed: bool
    """Whether the five counts that follow are a bill. A live exchange without one has zeros."""
    uncached_tokens: int
    read_tokens: int
    short_write_tokens: int
    long_write_tokens: int
    output_tokens: int
    predicted: str | None
    estimated: bool
    input_usd: float | None
    output_usd: float | None
    no_cache_input_usd: float | None
    break_even_tokens: float | None
    """How many tokens must be read to pay for this exchange's writes."""
    finding: str | None = None
    cause: str | None = None
    place: str | None = None
    """The path as its finding spells it."""
    path: str | None = None
    char_offset: int | None = None
    pattern: str | None = None
    lost_tokens: int | None = None
    lost_usd: float | None = None
    fix: str | None = None
    text_before: str | None = None
    text_after: str | None = None
    outline: str | None = None
    unjudged: str | None = None
    dropped_system: bool = False
    verdict: str | None = None
    """None only in a row that a replica of an older release shares."""
    failure: str | None = None
    server: str = ""
    response_key: int | None = None
    lost_s: float | None = None
    estimated_input_usd: float | None = None
    """Of the prediction, where there is no bill."""

    @property
    def usage(self) -> Usage:
        writes = self.short_write_tokens, self.long_write_tokens
        return Usage(self.uncached_tokens, self.read_tokens, *writes, self.output_tokens)


COLUMNS = ", ".join(Row._fields)


class AlertRow(NamedTuple):
    """The columns of `alerts`."""

    id: str
    time_s: float
    last_s: float
    """When the latest request that showed the fault began."""
    resolved_s: float | None
    kind: str
    workspace: str
    model: str
    cause: str | None
    path: str | None
    pattern: str | None
    symptom: str
    fix: str
    finding: str | None = None
    misses: int = 0
    lost_tokens: int = 0
    lost_usd: float | None = None
    """What the fault has cost so far. None for a model with no price."""

    @property
    def message(self) -> str:
        text = self.symptom
        text += f": {self.cause}" if self.cause else ""
        text += f" at {self.path}" if self.path else ""
        text += f" ({self.pattern})" if self.pattern else ""
        lost = f" It has cost ${self.lost_usd:,.4f} so far." if self.lost_usd else ""
        return f"{text}. {self.fix}".strip() + lost


def to_row(diagnosis: Diagnosis, source: str, start_s: float) -> Row:
    cost, predicted = diagnosis.counted_cost, diagnosis.predicted
    row = Row(
        secrets.randbits(63),
        source,
        diagnosis.provider.value,
        diagnosis.model,
        diagnosis.workspace,
        diagnosis.conversation,
        start_s,
        diagnosis.first_token_s,
        diagnosis.status,
        diagnosis.stop_reason,
        diagnosis.markers,
        diagnosis.rejection and _storable(diagnosis.rejection),
        diagnosis.ping,
        diagnosis.ping_saved_usd,
        diagnosis.billed is not None,
        *_storable_usage(diagnosis.usage),
        encode(_storable_usage(predicted.usage)).decode() if predicted else None,
        diagnosis.estimated,
        cost.input_usd if cost else None,
        cost.output_usd if cost else None,
        cost.no_cache_input_usd if cost else None,
        cost.break_even_tokens if cost else None,
        unjudged=diagnosis.unjudged.value if diagnosis.unjudged else None,
        dropped_system=diagnosis.dropped_system,
        verdict=diagnosis.verdict.value,
        failure=diagnosis.failure.value if diagnosis.failure else None,
        server=diagnosis.server,
        response_key=diagnosis.response_key,
        estimated_input_usd=predicted.cost.input_usd if predicted and predicted.cost else None,
    )
    if (miss := diagnosis.miss) is None:
        return row
    key = finding_key(miss)
    outline = [each._replace(tokens=min(each.tokens, _MAX_TOKENS)) for each in miss.outline]
    return row._replace(
        finding=sha256(_storable(" ".join(part or "" for part in key)).encode()).hexdigest()[:12],
        cause=miss.cause.value,
        place=key.place and _storable(key.place),
        path=miss.path and _storable(miss.path),
        char_offset=miss.offset,
        pattern=miss.pattern.value if miss.pattern else None,
        lost_tokens=min(miss.lost_tokens, _MAX_TOKENS),
        lost_usd=miss.lost_usd,
        lost_s=miss.lost_s,
        fix=miss.fix,
        text_before=miss.before and _storable(miss.before),
        text_after=miss.after and _storable(miss.after),
        outline=encode(outline).decode(),
    )


def to_diagnosis(
    row: Row, file: str = "", line: int = 0, *, with_outline: bool = True
) -> Diagnosis:
    cost = None
    if row.input_usd is not None:
        usd = row.input_usd, row.output_usd or 0.0, row.no_cache_input_usd or 0.0
        cost = Cost(*usd, row.break_even_tokens)
    # Only the console's own copy of a log of requests alone holds a prediction in the counts.
    by_prediction = not row.billed and any(row.usage)
    predicted = None
    if row.predicted:
        input_usd = row.estimated_input_usd
        rough_cost = None if input_usd is None else Cost(input_usd, 0.0, input_usd)
        predicted = Estimate(Usage(*decode(row.predicted)), cost if by_prediction else rough_cost)
    return Diagnosis(
        file=file,
        line=line,
        provider=Provider(row.provider),
        model=row.model,
        workspace=row.workspace,
        start_s=row.start_s,
        first_token_s=row.first_token_s,
        status=row.status,
        stop_reason=row.stop_reason,
        conversation=row.conversation,
        markers=row.markers,
        rejection=row.rejection,
        billed=row.usage if row.billed else None,
        predicted=predicted,
        estimated=bool(row.estimated),
        cost=cost if row.billed else None,
        miss=_to_miss(row, with_outline),
        ping=bool(row.ping),
        ping_saved_usd=row.ping_saved_usd,
        unjudged=Unjudged(row.unjudged) if row.unjudged else None,
        dropped_system=bool(row.dropped_system),
        failure=Failure(row.failure) if row.failure else None,
        by_prediction=by_prediction,
        server=row.server,
        response_key=row.response_key,
    )


def _to_miss(row: Row, with_outline: bool) -> Miss | None:
    if row.cause is None:
        return None
    outline = decode(row.outline) if with_outline and row.outline else []
    return Miss(
        cause=Cause(row.cause),
        lost_tokens=row.lost_tokens or 0,
        lost_usd=row.lost_usd,
        lost_s=row.lost_s,
        fix=row.fix or "",
        path=row.path,
        offset=row.char_offset,
        pattern=Pattern(row.pattern) if row.pattern else None,
        before=row.text_before,
        after=row.text_after,
        outline=tuple(Stretch(*stretch) for stretch in outline),
    )


def _storable_usage(usage: Usage) -> Usage:
    """A count from a broken upstream must not overflow SQLite's integers."""
    return Usage._make(min(max(count, 0), _MAX_TOKENS) for count in usage)


def _storable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
