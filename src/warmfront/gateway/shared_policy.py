"""The policy and its memory, for every thread of one proxy or transport."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ParamSpec, TypeVar

import msgspec
from cachetools import LRUCache

from warmfront.apis.parts import Memo
from warmfront.apis.table import parse_prompt
from warmfront.gateway.credits import Refusals
from warmfront.policy.allowance import Allowance
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.planner import Learned, Policy
from warmfront.policy.split import Splitter
from warmfront.policy.stabilize import Stabilizer
from warmfront.policy.volatile import VolatileLines

logger = logging.getLogger(__name__)

_MAX_BILL_KINDS = 1000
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
        self._gets_bill: LRUCache[Hashable, bool] = LRUCache(_MAX_BILL_KINDS)
        refusals, locked = Refusals(), self._locked
        self.restore_tools = _locked(threading.Lock(), Stabilizer().restore)
        self.lift_volatile = _locked(threading.Lock(), VolatileLines().lift)
        self.split = _locked(threading.Lock(), Splitter().split)
        self.note_refused = locked(refusals.note)
        self.markers_of_refused = locked(refusals.markers_for)
        self.markers_refused = locked(policy.markers_refused)
        self.learn = locked(policy.learn)
        self.due_pings = locked(policy.due_pings)
        self.pinged = locked(policy.pinged)
        self.waited = locked(policy.waited)
        self.answering = locked(policy.answering)
        self.bill = locked(policy.bill)
        self.finish = locked(policy.finish)
        self.withdraw = locked(policy.withdraw)
        self.conversations_ended = locked(policy.conversations_ended)
        self.observe = locked(policy.observe)
        self.parse, self.parse_large = (
            _locked(threading.Lock(), partial(parse_prompt, memo=Memo(_MEMO_BYTES)))
            for _ in range(2)
        )

    @property
    def next_ping_s(self) -> float | None:
        return self._policy.next_ping_s

    @property
    def is_idle(self) -> bool:
        return self._policy.is_idle

    def learned(self) -> bytes:
        with self._lock:
            return msgspec.msgpack.encode(self._policy.learned())

    def recall(self, learned: bytes) -> None:
        with self._lock:
            self._policy.recall(msgspec.msgpack.decode(learned, type=Learned))

    @contextmanager
    def allowance(self) -> Iterator[Allowance]:
        with self._lock:
            yield self._allowance

    def decide_and_send(
        self, arrival: Arrival, now_s: float, *, mark: bool, funded: bool
    ) -> Decision:
        """Decide, and unless the decision has a leader to wait for, count the request as sent."""
        with self._lock:
            decision = self._policy.decide(arrival, now_s, mark=mark, funded=funded)
            if decision.leader is None:
                self._policy.send(decision, now_s)
            return decision

    def send_unchanged(self, arrival: Arrival, now_s: float) -> Decision:
        """Count the request as sent at once, and with no added marker."""
        with self._lock:
            decision = self._policy.decide(arrival, now_s, mark=False)
            decision.leader = None
            self._policy.send(decision, now_s)
            return decision

    def gets_bill(self, kind: Hashable, unless_seen: bool) -> bool:
        """Whether the last whole response to this kind of request stated its usage."""
        with self._lock:
            return self._gets_bill.get(kind, unless_seen)

    def note_bill(self, kind: Hashable, billed: bool) -> None:
        with self._lock:
            before, self._gets_bill[kind] = self._gets_bill.get(kind), billed
        if not billed and before is not False:
            logger.warning(
                "A response had no usage, so requests like it get no marker that could cost money. "
                'For a streamed Chat Completion, send "stream_options": {"include_usage": true}.'
            )

    def _locked(self, method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        return _locked(self._lock, method)


def _locked(
    lock: threading.Lock, method: Callable[_Arguments, _Result]
) -> Callable[_Arguments, _Result]:
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with lock:
            return method(*arguments, **options)

    return call
