"""The policy and its memory, for every thread of one proxy or transport."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

from warmfront.apis.parts import Memo
from warmfront.apis.table import parse_prompt
from warmfront.gateway.credits import Refusals
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.memory import News
from warmfront.policy.planner import Policy
from warmfront.policy.stabilize import Stabilizer

_MEMO_BYTES = 16 * 2**20

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class SharedPolicy:
    """It alone takes the lock. Nothing that waits on a socket or a disk runs under it."""

    def __init__(self, *, keep_warm: bool) -> None:
        self._lock = threading.Lock()
        self._policy = policy = Policy(keep_warm=keep_warm)
        self.unanswered: set[Decision] = set()
        """The requests that were sent and that others may wait for."""
        refusals, locked = Refusals(), self._locked
        self.restore_tools = locked(Stabilizer().restore)
        self.note_refused = locked(refusals.note)
        self.markers_of_refused = locked(refusals.markers_for)
        self.markers_refused = locked(policy.markers_refused)
        self.learn = locked(policy.learn)
        self.due_pings = locked(policy.due_pings)
        self.pinged = locked(policy.pinged)
        self.finished = locked(policy.finished)
        self.parse = locked(partial(parse_prompt, memo=Memo(_MEMO_BYTES)))
        self.arrive = locked(policy.arrive)

    @property
    def next_ping_s(self) -> float | None:
        return self._policy.next_ping_s

    def try_to_send(
        self, arrival: Arrival, now_s: float, *, mark: bool, may_wait: bool
    ) -> Decision:
        """Decide, and unless the decision has a leader to wait for, count the request as sent."""
        with self._lock:
            decision = self._policy.decide(arrival, now_s, mark=mark)
            if not may_wait:
                decision.leader = None
            if decision.leader is None:
                self._policy.send(decision, now_s)
                self.unanswered.add(decision)
            return decision

    def answering(self, decision: Decision, now_s: float) -> News:
        with self._lock:
            news = self._policy.answering(decision, now_s)
            self.unanswered.discard(decision)
            return news

    def give_up(self, decision: Decision) -> None:
        with self._lock:
            self._policy.failed(decision)
            self.unanswered.discard(decision)

    def _locked(self, method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
            with self._lock:
                return method(*arguments, **options)

        return call
