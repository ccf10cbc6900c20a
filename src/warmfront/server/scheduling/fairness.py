"""How workspaces share the engine: who is admitted next, and who takes part in the next pass."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from cachetools import TTLCache

from warmfront.engine.base import Costs, Feed
from warmfront.server.jobs import Job

_REMEMBERED_S = 3600


class Shares:
    """Work is counted in prompt tokens."""

    def __init__(self, costs: Costs, clock: Callable[[], float]) -> None:
        self._costs = costs
        self._recent: TTLCache[str, None] = TTLCache(2, _REMEMBERED_S, clock)
        self._ahead_tokens: dict[str, float] = {}

    @property
    def contested(self) -> bool:
        """Whether several workspaces have used the server lately. A lone one may take all of it."""
        return len(self._recent) > 1

    def note(self, workspace: str) -> None:
        self._recent[workspace] = None

    def in_turn(self, waiting: Iterable[Job], running: Iterable[Job]) -> list[Job]:
        """Each workspace's jobs in their order, and first those of the one that runs fewest."""
        held, turns = Counter(job.workspace for job in running), {}
        for job in waiting:
            turns[job] = held[job.workspace]
            held[job.workspace] += 1
        return sorted(turns, key=turns.__getitem__)

    def due(self, workspaces: Collection[str]) -> set[str]:
        """Which of the workspaces with work may use the next pass. A newcomer is never ahead."""
        ahead = {workspace: self._ahead_tokens.get(workspace, 0) for workspace in workspaces}
        least = min(ahead.values(), default=0)
        self._ahead_tokens = {workspace: tokens - least for workspace, tokens in ahead.items()}
        # Those that are this close to the least served one share its pass.
        slack = 1.5 * self._costs.pass_tokens
        return {each for each, tokens in self._ahead_tokens.items() if tokens <= slack}

    def charge(self, feeds: Iterable[tuple[str, Feed]]) -> None:
        """Count a pass against the workspaces whose feeds are in it."""
        work = Counter[str]()
        for workspace, feed in feeds:
            work[workspace] += len(feed.tokens) * (
                self._costs.decoded_row_tokens if feed.decoding else 1
            )
        for workspace, tokens in work.items():
            self._ahead_tokens[workspace] += tokens + self._costs.pass_tokens / len(work)
