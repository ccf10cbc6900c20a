"""Requests with bodies, replayed one by one against a mirror of the provider's cache."""

from collections.abc import Mapping
from typing import Any

from warmfront.cache.rules import Rules
from warmfront.diagnosis.explain import Case, Neighbour
from warmfront.diagnosis.limits import DEFAULT_LIMITS, Limits
from warmfront.diagnosis.lineage.content import Kinship, Parent, appended_to, find_parent
from warmfront.diagnosis.lineage.index import Threads
from warmfront.diagnosis.lookalikes import common_tokens
from warmfront.diagnosis.mirror import Mirror, Outcome
from warmfront.diagnosis.request import TrackedRequest, shared_blocks
from warmfront.diagnosis.sizes import Sizes
from warmfront.prompt.keys import prefix_keys


class Replay:
    """`open` a request, ask the case what it lost, then `commit` it before the next."""

    def __init__(self, limits: Limits = DEFAULT_LIMITS) -> None:
        self.mirror = Mirror(limits.entries)
        self._threads = Threads(limits)

    def open(self, request: TrackedRequest, body: Mapping[str, Any] | None, rules: Rules) -> Case:
        """What the rules and earlier exchanges say of a request."""
        parent, neighbours = self._place(request)
        request.sizes = Sizes(request.prompt, _known_ratio(parent, neighbours))
        partial_tokens = _longest_start(request, neighbours) if rules.step_tokens else 0
        hit, _, usage, _ = self.mirror.predict(request, rules, partial_tokens)
        measured = hit and hit.tokens >= partial_tokens and self.mirror.is_measured(hit.key)
        estimated = usage.read_tokens > 0 and not (measured and rules.ttl_known)
        outcome = Outcome(usage, hit.block if hit else -1, billed=False)
        return Case(request, body, outcome, estimated, parent, neighbours, self.mirror, rules)

    def commit(self, case: Case) -> None:
        request, parent = case.request, case.parent
        self.mirror.commit(request, case.outcome, case.rules)
        if parent is not None and parent.is_extended:
            self._threads.extend(parent.thread, request)
        elif parent is not None and parent.kinship is not Kinship.FORK:
            self._threads.start(request, parent.thread)
        else:
            self._threads.start(request, None)

    def _place(self, request: TrackedRequest) -> tuple[Parent | None, list[Neighbour]]:
        """Give the request its keys, and find its parent and the requests near it."""
        thread = next(self._threads.by_content(request), None)
        known: list[bytes] = []
        if thread is not None and thread.last is not None:
            known = thread.last.keys[: shared_blocks(thread.last, request)]
        request.keys = prefix_keys(request.prompt, request.root, known)
        parent = appended_to(thread, request, len(known)) or appended_to(
            next(self._threads.by_key(request), None), request
        )
        if parent is not None:
            return parent, [Neighbour(parent.request, parent.shared)]
        candidates = self._threads.candidates(request)
        earlier = [thread.last for thread in candidates if thread.last is not None]
        neighbours = [Neighbour(each, shared_blocks(each, request)) for each in earlier]
        return find_parent(request, candidates), neighbours


def _known_ratio(parent: Parent | None, neighbours: list[Neighbour]) -> float:
    """Real tokens per estimated token, in the request that is most like this one."""
    if parent is not None:
        return parent.request.sizes.ratio
    nearest = max(neighbours, key=lambda each: each.shared, default=None)
    return nearest.request.sizes.ratio if nearest else 1.0


def _longest_start(request: TrackedRequest, neighbours: list[Neighbour]) -> int:
    """A provider that matches tokens also reads the start of the first block that differs."""
    longest = 0
    for earlier, shared in neighbours:
        markers = earlier.prompt.markers
        if markers and earlier.visible_s <= request.start_s < earlier.start_s + markers[-1].ttl_s:
            partial = common_tokens(earlier, request, shared)
            longest = max(longest, partial and earlier.sizes.through(shared - 1) + partial)
    return longest
