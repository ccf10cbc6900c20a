"""The policy and its memory, for every thread of one proxy or transport."""

import threading
from collections.abc import Callable
from functools import partial
from typing import ParamSpec, TypeVar

import msgspec

from warmfront.apis.parts import Memo
from warmfront.apis.table import parse_prompt
from warmfront.gateway.credits import Refusals
from warmfront.policy.allowance import Allowance
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.memory import News
from warmfront.policy.planner import Lessons, Policy
from warmfront.policy.stabilize import Stabilizer
from warmfront.policy.volatile import VolatileLines

_MEMO_BYTES = 16 * 2**20

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class SharedPolicy:
    """It alone takes the lock. Nothing that waits on a socket or a disk runs under it.

    Nor does reading a body, so that a large one on a thread never holds up the event loop.
    """

    def __init__(self, *, keep_warm: bool) -> None:
        self._lock = threading.Lock()
        self._allowance = Allowance()
        self._policy = policy = Policy(keep_warm=keep_warm, allowance=self._allowance)
        self.unanswered: set[Decision] = set()
        """The requests that were sent and that others may wait for."""
        refusals, locked = Refusals(), self._locked
        self.restore_tools = _locked(threading.Lock(), Stabilizer().restore)
        self.lift_volatile = _locked(threading.Lock(), VolatileLines().lift)
        self.note_refused = locked(refusals.note)
        self.markers_of_refused = locked(refusals.markers_for)
        self.markers_refused = locked(policy.markers_refused)
        self.learn = locked(policy.learn)
        self.due_pings = locked(policy.due_pings)
        self.pinged = locked(policy.pinged)
        self.finished = locked(policy.finished)
        self.settle = locked(policy.settle)
        self.conversations_ended = locked(policy.conversations_ended)
        self.observe = locked(policy.observe)
        self.parse, self.parse_large = (
            _locked(threading.Lock(), partial(parse_prompt, memo=Memo(_MEMO_BYTES)))
            for _ in range(2)
        )

    @property
    def next_ping_s(self) -> float | None:
        return self._policy.next_ping_s

    def progress(self) -> tuple[float, bytes]:
        """What the allowance has earned since it was last stored, and the lessons so far."""
        with self._lock:
            return self._allowance.unsaved_usd, msgspec.msgpack.encode(self._policy.lessons())

    def recall(self, lessons: bytes) -> None:
        with self._lock:
            self._policy.recall(msgspec.msgpack.decode(lessons, type=Lessons))

    def take_allowance(self, stored: Allowance, included_usd: float) -> None:
        """Go on from the stored balance, which includes this much of what was earned here."""
        with self._lock:
            allowance = self._allowance
            allowance.unsaved_usd -= included_usd
            allowance.balance_usd = stored.balance_usd + allowance.unsaved_usd
            allowance.granted_until_s = stored.granted_until_s

    def try_to_send(
        self, arrival: Arrival, now_s: float, *, mark: bool, may_wait: bool, funded: bool = True
    ) -> Decision:
        """Decide, and unless the decision has a leader to wait for, count the request as sent."""
        with self._lock:
            decision = self._policy.decide(arrival, now_s, mark=mark, funded=funded)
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
        return _locked(self._lock, method)


def _locked(
    lock: threading.Lock, method: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with lock:
            return method(*arguments, **options)

    return call
