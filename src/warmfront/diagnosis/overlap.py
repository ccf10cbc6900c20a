"""An exchange that is both in a ledger and in a log, such as an agent's own, counts once."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from warmfront.cache.names import identity
from warmfront.diagnosis.results import Diagnosis, Unjudged

_CLOCKS_APART_S = 120
"""A client and a gateway note the start of one request up to this far apart."""


class Overlap:
    """Take the logs' exchanges first, then ask about each of the ledger's."""

    def __init__(self, logged: Iterable[Diagnosis] = ()) -> None:
        self._by_counts: defaultdict[Hashable, list[Diagnosis]] = defaultdict(list)
        for each in logged:
            self.add(each)

    def add(self, logged: Diagnosis) -> None:
        self._by_counts[_counts(logged)].append(logged)

    def take_copy(self, recorded: Diagnosis) -> Diagnosis | None:
        """The logged exchange that is the same one. Each is given once."""
        alike = self._by_counts.get(_counts(recorded), [])
        for at, logged in enumerate(alike):
            if _are_one(logged, recorded):
                return alike.pop(at)
        return None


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


def _counts(each: Diagnosis) -> Hashable:
    """Not the output: a transcript may have been written before the answer ended."""
    usage = each.billed
    return usage and (usage.uncached_tokens, usage.read_tokens, usage.written_tokens)


def _are_one(logged: Diagnosis, recorded: Diagnosis) -> bool:
    if logged.response_key is not None and recorded.response_key is not None:
        return logged.response_key == recorded.response_key
    if logged.start_s is None or recorded.start_s is None:
        return False
    # With no bill, only a recording by the gateway itself can be told to be the same.
    limit_s = _CLOCKS_APART_S if logged.billed else 0.002
    same_model = identity(logged.model) == identity(recorded.model) or not logged.billed
    return same_model and abs(logged.start_s - recorded.start_s) <= limit_s
