"""One request's life in the gateway, as a state machine that does no I/O.

A driver asks `next_step` what to do, does it, and reports what came of it:

    Wait           sleep
    BlockingCheck  call `check`, which waits for Valkey or the disk, and tell `checked` the result
    Send           send the request, and pass the response's head to `responded`
    ReadError      read the whole response, and pass it to `error_read`
    Relay          give the response to the client, and show each chunk to `feed`

It calls `close` at the end, however that comes. No method raises: after a fault of ours the
client's own bytes are sent, and the response is relayed.

Holding a request is polling, which works alike across threads, event loops and machines.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Self

from warmfront.apis.errors import Failure
from warmfront.apis.reader import ResponseReader
from warmfront.gateway import rejections
from warmfront.gateway.billing import UPSTREAM_FAILED, CallProgress, record
from warmfront.gateway.pipeline import Pipeline
from warmfront.gateway.rewriting import Rewriter
from warmfront.gateway.splice import RepeatedKeyError
from warmfront.gateway.wire import Headers, Request, Sender, WholeResponse, header
from warmfront.monitor.worker import log_fault
from warmfront.policy.arrival import Arrival, Stage
from warmfront.policy.bursts import HOLD_DEADLINE_S, SETTLE_S
from warmfront.prompt.model import PromptError

_CLIENT_LEFT = 499
_POLL_S = 0.05
_MAX_STAKES = 4
"""How often a request tries for money that other processes keep taking first."""


class State(Enum):
    NEW = auto()
    DECIDING = auto()
    HELD = auto()
    """It waits for another request of this process."""
    CLAIMING = auto()
    """It asks whether it may write a cold prefix, or another replica is doing so."""
    HELD_ELSEWHERE = auto()
    """It waits for that replica. It still leads here, so that only it asks Valkey."""
    STAKING = auto()
    """It asks whether another process has spent the allowance that its markers need."""
    FUNDING = auto()
    """It asks the keep-warm cap for what the allowance does not cover."""
    READY = auto()
    SENT = auto()
    READING_ERROR = auto()
    """The status is one that our change may have caused."""
    RELAYING = auto()
    CLOSED = auto()


class Wait(NamedTuple):
    seconds: float


class BlockingCheck(NamedTuple):
    check: Callable[[], bool]


class Send(NamedTuple):
    request: Request


class ReadError(NamedTuple):
    pass


class Relay(NamedTuple):
    pass


Step = Wait | BlockingCheck | Send | ReadError | Relay


class Call:
    def __init__(self, pipeline: Pipeline, request: Request, sender: Sender) -> None:
        """`sender` is for pings and Gemini's caches, which follow the request's own way."""
        self.state = State.NEW
        self._pipeline, self._policy = pipeline, pipeline.policy
        self._rewriter = Rewriter(pipeline, request)
        self._progress = CallProgress(self._rewriter, sender, pipeline.clock())
        self._ticket: int | None = None
        self._arrival: Arrival | None = None
        self._pause_s = 0.0
        self._funded, self._stakes = True, 0
        self._claim: tuple[tuple[bytes, ...], str] | None = None
        self._fell_back = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.close(error)

    @property
    def is_slow(self) -> bool:
        """Whether `next_step` may take long enough to hold up an event loop."""
        return self._rewriter.is_large and self.state not in (State.SENT, State.RELAYING)

    def next_step(self) -> Step:
        try:
            while (step := self._step()) is None:
                pass
        except Exception as error:
            if not isinstance(error, PromptError | RepeatedKeyError):
                log_fault("Placing markers", error)
            self._fall_back()
            step = self._send()
        if self.state is State.CLOSED:
            # The client left while this ran on a thread.
            self._withdraw()
        return step

    def checked(self, yes: bool) -> None:
        match self.state, yes:
            case State.CLAIMING, True:
                self._enter(State.STAKING)
            case (State.CLAIMING, False) | (State.HELD_ELSEWHERE, True):
                self._claim, self._pause_s = None, _POLL_S
                self._enter(State.HELD_ELSEWHERE)
            case State.HELD_ELSEWHERE, False:
                self._pause_s = SETTLE_S
                self._enter(State.DECIDING)
            case State.STAKING, _:
                self._enter(State.FUNDING if yes else State.DECIDING)
            case State.FUNDING, _:
                self._funded = yes
                self._enter(State.READY if yes else State.DECIDING)

    def suspects(self, status: int) -> bool:
        """Whether our change may have caused a response with this status."""
        gone = status == rejections.CACHE_GONE and self._rewriter.gemini_use is not None
        return (status in rejections.STATUSES or gone) and self._rewriter.has_changed

    def responded(self, status: int, headers: Headers) -> None:
        if self.suspects(status):
            self._enter(State.READING_ERROR)
        else:
            self._relay(status, headers)

    def error_read(self, error: WholeResponse) -> None:
        if rejections.may_be_ours(error):
            self._fell_back = True
            self._fall_back()
        else:
            self._relay(error.status, error.headers)

    def unreachable(self) -> None:
        """No connection was made, so nothing can have been billed."""
        self._withdraw(refused=True)

    def feed(self, chunk: bytes) -> None:
        reader = self._progress.reader
        if reader is None or not chunk:
            return
        if self._pipeline.recording:
            self._progress.chunks.append(chunk)
        # No `_guard`, which would take longer than reading most chunks does.
        try:
            reader.feed(chunk)
            if self._progress.first_token_s is None and reader.is_answering:
                self.answering()
                self._progress.bill_early(self._pipeline)
            elif reader.opens_with_error:
                self._withdraw(refused=True)
        except Exception as error:
            self._progress.reader = None
            log_fault("Reading a response", error)

    def answering(self) -> None:
        """Let those that wait for this request's writes go. Only the first call counts."""
        progress, replicas = self._progress, self._pipeline.replicas
        if progress.first_token_s is None and (progress.status or 0) < 300:
            progress.first_token_s = self._pipeline.clock()
            self._pipeline.monitor.waiting.remove(self._ticket)
            with self._guard("Ending a hold"):
                if progress.decision and progress.decision.stage is Stage.SENT:
                    answered = self._policy.answering(progress.decision, progress.first_token_s)
                    if replicas:
                        replicas.share_answered(answered)
            self._release_claim()

    def close(self, error: BaseException | None = None) -> None:
        """The response is over, or there will be none.

        An `Exception` means that the upstream failed, and any other error that the client left.
        """
        if self.state is State.CLOSED:
            return
        self.state, progress, broke = State.CLOSED, self._progress, isinstance(error, Exception)
        self._pipeline.monitor.waiting.remove(self._ticket)
        with self._guard("Recording an exchange"):
            reply = progress.reader.finish() if progress.reader else None
            if reply and reply.usage:
                self.answering()
            status = progress.status or (UPSTREAM_FAILED if broke else _CLIENT_LEFT)
            if error and not broke and reply and reply.failure is Failure.CUT:
                status = _CLIENT_LEFT
            record(self._pipeline, progress, reply, status)
        self._withdraw()

    def _step(self) -> Step | None:
        """What to do in this state, or None after moving on to another."""
        if self._pause_s:
            seconds, self._pause_s = self._pause_s, 0.0
            self._rewriter.drop_bodies()
            return Wait(seconds)
        match self.state:
            case State.NEW:
                self._arrive()
            case State.DECIDING:
                self._decide()
            case State.HELD:
                self._check_leader()
            case State.CLAIMING | State.HELD_ELSEWHERE:
                return self._ask_replicas()
            case State.STAKING | State.FUNDING:
                return self._ask_for_money()
            case State.READY:
                if self._progress.decision:
                    self._rewriter.apply(self._progress.decision)
                return self._send()
            case State.READING_ERROR:
                return ReadError()
            case _:
                return Relay()
        return None

    def _arrive(self) -> None:
        arrival = None if self._pipeline.observes_only else self._rewriter.read_arrival()
        self._arrival = arrival and self._policy.observe(arrival)
        self._enter(State.DECIDING if arrival else State.READY)

    def _decide(self) -> None:
        assert self._arrival
        self._withdraw()
        mark = self._rewriter.may_mark and self._stakes < _MAX_STAKES
        self._progress.decision = decision = self._policy.decide_and_send(
            self._arrival, self._pipeline.clock(), mark=mark, funded=self._funded
        )
        if decision.leader:
            decision.drop_text()
            self._pause_s = _POLL_S
        self._enter(State.HELD if decision.leader else State.CLAIMING)

    def _check_leader(self) -> None:
        decision = self._progress.decision
        assert decision
        assert decision.leader
        leader = decision.leader
        deadline_s = min(leader.sent_s, decision.arrival.start_s) + HOLD_DEADLINE_S
        if self._pipeline.clock() < deadline_s:
            if leader.stage < decision.awaits:
                self._pause_s = _POLL_S
                return
            only_read = leader.billed and leader.billed.read_tokens and not leader.cold
            self._pause_s = SETTLE_S if leader.answered_s and not only_read else 0.0
        self._policy.waited(decision)
        self._enter(State.DECIDING)

    def _ask_replicas(self) -> BlockingCheck | None:
        decision, replicas = self._progress.decision, self._pipeline.replicas
        assert decision
        in_time = self._pipeline.clock() < decision.arrival.start_s + HOLD_DEADLINE_S
        if not (replicas and decision.cold and in_time):
            self._enter(State.STAKING if self.state is State.CLAIMING else State.DECIDING)
            return None
        if self.state is State.HELD_ELSEWHERE:
            return BlockingCheck(partial(replicas.is_claimed, decision.cold))
        self._claim = claim = decision.cold, secrets.token_hex(8)

        def ask() -> bool:
            won = replicas.claim(*claim)
            if won and self.state is State.CLOSED:
                replicas.release(*claim)
            return won

        return BlockingCheck(ask)

    def _ask_for_money(self) -> BlockingCheck | None:
        progress, accounts = self._progress, self._pipeline.accounts
        assert progress.decision
        if self.state is State.STAKING and progress.decision.needs_from_others_usd is not None:
            self._stakes += 1
            return BlockingCheck(
                partial(accounts.confirm_stake, progress.decision.needs_from_others_usd)
            )
        if self.state is State.FUNDING and (usd := progress.decision.stake.keep_warm_usd):
            progress.charge = accounts.new_charge(usd)
            return BlockingCheck(partial(accounts.reserve, progress.charge))
        markers, unmanaged = self._pipeline.gemini_markers, not progress.decision.arrival.keys
        if self.state is State.FUNDING and markers and markers.is_prepaying and unmanaged:
            return BlockingCheck(markers.flush)
        self.checked(True)
        return None

    def _send(self) -> Send:
        self._progress.sent_s = self._pipeline.clock()
        if self._ticket is None:
            monitor = self._pipeline.monitor
            self._ticket = monitor.waiting.add(monitor.workspace_id(self._rewriter.caller.key))
        self._rewriter.drop_bodies()
        if self._progress.decision:
            self._progress.decision.drop_blocks()
        self._enter(State.SENT)
        return Send(self._rewriter.outgoing)

    def _fall_back(self) -> None:
        """Send the client's own bytes, and count them as such."""
        self._withdraw(refused=True)
        had_arrived, self._progress.decision, self._pause_s = self._arrival is not None, None, 0.0
        self._rewriter.restore()
        with self._guard("Withdrawing markers"):
            # It arrives anew, since its own order of tools may give it other keys.
            if had_arrived and (arrival := self._rewriter.read_arrival()):
                self._arrival, now_s = self._policy.observe(arrival), self._pipeline.clock()
                self._progress.decision = self._policy.send_unchanged(self._arrival, now_s)
        self._enter(State.READY)

    def _relay(self, status: int, headers: Headers) -> None:
        progress = self._progress
        progress.status = status
        self._enter(State.RELAYING)
        with self._guard("Reading a response"):
            progress.coding = header(headers, b"content-encoding")
            progress.reader = ResponseReader(progress.coding)
            if status >= 300:
                self._withdraw(refused=True)
            elif self._fell_back:
                self._rewriter.note_refusal(progress.decision)

    def _withdraw(self, *, refused: bool = False) -> None:
        """Give back all that it holds, unless the provider has taken the request."""
        progress = self._progress
        with self._guard("Ending a hold"):
            if progress.decision:
                self._policy.withdraw(progress.decision, refused=refused)
            charge, progress.charge = progress.charge, None
            if charge and self._funded:
                self._pipeline.accounts.amend(charge, 0.0)
        self._release_claim()

    def _release_claim(self) -> None:
        claim, self._claim = self._claim, None
        if claim and self._pipeline.replicas:
            self._pipeline.replicas.release(*claim)

    def _enter(self, state: State) -> None:
        if self.state is not State.CLOSED:
            self.state = state

    @contextmanager
    def _guard(self, task: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log_fault(task, error)
