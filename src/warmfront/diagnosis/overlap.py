"""An exchange that is both in a ledger and in a log, such as an agent's own, counts once."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

from warmfront.cache.names import identity
from warmfront.diagnosis.results import Diagnosis, Unjudged

_CLOCKS_APART_S = 120
"""A client and a gateway note the start of one request up to this far apart."""
_ROUNDING_S = 0.002


class Overlap:
    """Take the logs' exchanges first, then ask about each of the ledger's, in order of time."""

    def __init__(self, logged: Iterable[Diagnosis] = ()) -> None:
        self._by_key: dict[int, Diagnosis] = {}
        self._by_counts: defaultdict[Hashable, deque[Diagnosis]] = defaultdict(deque)
        self._taken: set[int] = set()
        for each in sorted(logged, key=lambda each: each.start_s or 0.0):
            self.add(each)

    def add(self, logged: Diagnosis) -> None:
        if logged.response_key is not None:
            self._by_key[logged.response_key] = logged
        if logged.start_s is not None:
            self._by_counts[_counts(logged, keyed=logged.response_key is not None)].append(logged)

    def take_copy(self, recorded: Diagnosis) -> Diagnosis | None:
        """The logged exchange that is the same one. Each is given once."""
        key = recorded.response_key
        copy = None if key is None else self._by_key.get(key)
        if copy is None or _counts(copy) != _counts(recorded):
            # Two that both have an id are one only by that.
            copy = self._near(recorded, keyed=False)
            copy = copy or (self._near(recorded, keyed=True) if key is None else None)
        if copy is None or id(copy) in self._taken:
            return None
        self._taken.add(id(copy))
        return copy

    def _near(self, recorded: Diagnosis, *, keyed: bool) -> Diagnosis | None:
        alike, start_s = (
            self._by_counts.get(_counts(recorded, keyed=keyed)),
            recorded.start_s or 0.0,
        )
        # With no bill, only a recording by the gateway itself can be told to be the same.
        limit_s = _CLOCKS_APART_S if recorded.billed else _ROUNDING_S
        while alike and (
            id(alike[0]) in self._taken or (alike[0].start_s or 0) < start_s - limit_s
        ):
            alike.popleft()
        return alike[0] if alike and (alike[0].start_s or 0) <= start_s + limit_s else None


def without_copies(logged: list[Diagnosis], recorded: list[Diagnosis]) -> list[Diagnosis]:
    """Of two copies the one that was judged with its body stays, and else the ledger's."""
    overlap, dropped, copied_files = Overlap(logged), set(), set()
    for each in recorded:
        if each.ping or (copy := overlap.take_copy(each)) is None:
            continue
        each.project, each.client = copy.project, copy.client
        dropped.add(id(copy if copy.markers is None else each))
        copied_files.add(copy.file)
    # The gateway also saw the side calls that an agent's output only sums.
    dropped |= {id(d) for d in logged if d.unjudged is Unjudged.SUM and d.file in copied_files}
    return [each for each in (*logged, *recorded) if id(each) not in dropped]


def _counts(each: Diagnosis, *, keyed: bool = False) -> Hashable:
    """Not the output: a transcript may have been written before the answer ended."""
    if (usage := each.billed) is None:
        return keyed
    return (
        keyed,
        identity(each.model),
        usage.uncached_tokens,
        usage.read_tokens,
        usage.written_tokens,
    )
