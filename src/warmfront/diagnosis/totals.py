"""What exchanges add up to. Reports, the ledger, the console, alerts and metrics all count here."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields
from typing import Self, TypeVar

from warmfront.diagnosis.results import Diagnosis, Verdict

Key = TypeVar("Key", bound=Hashable)
_FAILED = Verdict.FAILED
_COUNTS = {
    Verdict.HIT: "hits",
    Verdict.MISS: "misses",
    Verdict.NEW: "new_requests",
    Verdict.FAILED: "failed_requests",
    Verdict.UNJUDGED: "unjudged_requests",
}


@dataclass(slots=True)
class Totals:
    """Every field is a plain sum, so the totals of parts add up to those of the whole.

    Dollars leave out unpriced models. Tokens do not. A keep-warm ping adds only its cost: it is no
    request, its reads would flatter the read ratio, and with no cache it would not have been sent.
    """

    requests: int = 0
    hits: int = 0
    misses: int = 0
    new_requests: int = 0
    failed_requests: int = 0
    unjudged_requests: int = 0
    """These five count the verdicts, and add up to `requests`."""
    unbilled_requests: int = 0
    """They did not fail, and have no usage."""
    predicted_requests: int = 0
    """Those of them that are from logs of requests alone. Their estimates are in the sums."""
    unbilled_input_usd: float = 0.0
    unbilled_prompt_tokens: int = 0
    """Estimates for the others, which are in no other sum. The tokens are of unpriced models."""
    uncached_tokens: int = 0
    read_tokens: int = 0
    written_tokens: int = 0
    long_write_tokens: int = 0
    """A part of `written_tokens`."""
    output_tokens: int = 0
    lost_tokens: int = 0
    cost_usd: float = 0.0
    uncached_cost_usd: float = 0.0
    """What the same requests would cost with no caching, output included."""
    input_usd: float = 0.0
    no_cache_input_usd: float = 0.0
    lost_usd: float = 0.0
    lost_s: float = 0.0
    """Of prefill, on models with no price."""
    unpriced_requests: int = 0
    unpriced_prompt_tokens: int = 0
    unpriced_lost_tokens: int = 0
    priced_written_tokens: int = 0
    break_even_tokens: float = 0.0
    """The reads that would repay the premium on `priced_written_tokens`."""
    timed_hits: int = 0
    hit_wait_s: float = 0.0
    timed_misses: int = 0
    miss_wait_s: float = 0.0
    pings: int = 0
    missed_pings: int = 0
    ping_cost_usd: float = 0.0
    ping_saved_usd: float = 0.0
    dropped_systems: int = 0
    uncounted_rows: int = 0
    """Sums that do not say how many requests they cover."""

    @classmethod
    def of(cls, diagnoses: Iterable[Diagnosis]) -> Self:
        totals = cls()
        for diagnosis in diagnoses:
            totals.add(diagnosis)
        return totals

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def add(self, diagnosis: Diagnosis) -> None:
        usage, miss = diagnosis.billed or diagnosis.usage, diagnosis.miss
        cost = diagnosis.cost or diagnosis.counted_cost
        read, written = usage.read_tokens, usage.short_write_tokens + usage.long_write_tokens
        cost_usd = cost.input_usd + cost.output_usd if cost else 0.0
        self.cost_usd += cost_usd
        self.ping_saved_usd += diagnosis.ping_saved_usd
        if diagnosis.ping:
            self.pings += 1
            self.missed_pings += not usage.read_back(usage.cached_tokens)
            self.ping_cost_usd += cost_usd
            self.input_usd += cost_usd
            return
        requests, verdict = diagnosis.requests, diagnosis.verdict
        if requests is None:
            self.uncounted_rows += 1
        else:
            self.requests += requests
            count = _COUNTS[verdict]
            setattr(self, count, getattr(self, count) + requests)
        self.dropped_systems += diagnosis.dropped_system
        if diagnosis.billed is None:
            self._add_unbilled(diagnosis)
        self.uncached_tokens += usage.uncached_tokens
        self.read_tokens += read
        self.written_tokens += written
        self.long_write_tokens += usage.long_write_tokens
        self.output_tokens += usage.output_tokens
        if miss:
            self.lost_tokens += miss.lost_tokens
            self.lost_usd += miss.lost_usd or 0.0
            self.lost_s += miss.lost_s or 0.0
            self.unpriced_lost_tokens += miss.lost_tokens if miss.lost_usd is None else 0
        if cost:
            # An answer that failed was paid for, and saved nobody anything.
            no_cache_usd = cost.input_usd if verdict is _FAILED else cost.no_cache_input_usd
            self.input_usd += cost.input_usd
            self.no_cache_input_usd += no_cache_usd
            self.uncached_cost_usd += no_cache_usd + cost.output_usd
            if cost.break_even_tokens is not None:
                self.priced_written_tokens += written
                self.break_even_tokens += cost.break_even_tokens
        elif any(usage):
            self.unpriced_requests += requests or 1
            self.unpriced_prompt_tokens += usage.prompt_tokens
        if (wait_s := first_token_wait_s(diagnosis)) is None:
            return
        # A first write waits as long as a miss does. A prompt that was never cached is neither.
        if verdict is Verdict.HIT:
            self.timed_hits += 1
            self.hit_wait_s += wait_s
        elif verdict is Verdict.MISS or (written and verdict is Verdict.NEW):
            self.timed_misses += 1
            self.miss_wait_s += wait_s

    def _add_unbilled(self, diagnosis: Diagnosis) -> None:
        self.unbilled_requests += not diagnosis.failed
        if diagnosis.by_prediction:
            self.predicted_requests += 1
        elif (predicted := diagnosis.predicted) and predicted.cost:
            self.unbilled_input_usd += predicted.cost.input_usd
        elif predicted:
            self.unbilled_prompt_tokens += predicted.usage.prompt_tokens

    @property
    def verdicts(self) -> dict[Verdict, int]:
        return {verdict: getattr(self, count) for verdict, count in _COUNTS.items()}

    @property
    def is_clear(self) -> bool:
        """Whether there are requests, and each was a hit or new. Only then may a view be green."""
        return 0 < self.requests == self.hits + self.new_requests and not self.uncounted_rows

    @property
    def prompt_tokens(self) -> int:
        return self.uncached_tokens + self.read_tokens + self.written_tokens

    @property
    def short_write_tokens(self) -> int:
        return self.written_tokens - self.long_write_tokens

    @property
    def output_usd(self) -> float:
        return self.cost_usd - self.input_usd

    @property
    def priced(self) -> bool:
        """Whether the dollars mean anything. To have no price is not to be free."""
        return self.cost_usd > 0 or not (self.unpriced_requests or self.unbilled_prompt_tokens)

    @property
    def input_saving(self) -> float | None:
        """The share of the input cost that caching saved. Negative if it added to it."""
        return 1 - self.input_usd / self.no_cache_input_usd if self.no_cache_input_usd else None

    @property
    def whole_input_usd(self) -> float:
        """With the estimate for requests that have no bill."""
        return self.input_usd + self.unbilled_input_usd

    @property
    def lost_percent(self) -> float:
        """Misses as a share of the input cost.

        Unpriced models must not slip through a gate, so their share of tokens counts if larger.
        """
        tokens = self.unpriced_prompt_tokens + self.unbilled_prompt_tokens
        of_cost = _ratio(self.lost_usd, self.whole_input_usd)
        return 100 * max(of_cost or 0.0, _ratio(self.unpriced_lost_tokens, tokens) or 0.0)

    @property
    def read_share(self) -> float | None:
        """Of all prompt tokens. The read ratio leaves writes out, so misses barely move it."""
        return _ratio(self.read_tokens, self.prompt_tokens)

    @property
    def read_ratio(self) -> float | None:
        return _ratio(self.read_tokens, self.read_tokens + self.uncached_tokens)

    @property
    def write_amortization(self) -> float | None:
        return _ratio(self.read_tokens, self.written_tokens)

    @property
    def break_even(self) -> float | None:
        """The reads per written token that repay the write premium."""
        return _ratio(self.break_even_tokens, self.priced_written_tokens)

    @property
    def hit_first_token_s(self) -> float | None:
        return _ratio(self.hit_wait_s, self.timed_hits)

    @property
    def miss_first_token_s(self) -> float | None:
        return _ratio(self.miss_wait_s, self.timed_misses)


def totals_by(keyed: Iterable[tuple[Key, Diagnosis]]) -> defaultdict[Key, Totals]:
    """Totals for each key, such as a model or a day, in the order in which the keys first come."""
    groups: defaultdict[Key, Totals] = defaultdict(Totals)
    for key, diagnosis in keyed:
        groups[key].add(diagnosis)
    return groups


def first_token_wait_s(diagnosis: Diagnosis) -> float | None:
    start_s, first_token_s = diagnosis.start_s, diagnosis.first_token_s
    return None if start_s is None or first_token_s is None else first_token_s - start_s


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
