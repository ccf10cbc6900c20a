"""A request's place in a cold burst: it waits for a leader here or on another replica, or leads.

Waiting is polling, which works alike across threads, event loops and machines.
"""

import secrets

from warmfront.cache.usage import Usage
from warmfront.gateway.budget import Charge
from warmfront.gateway.pipeline import Pipeline
from warmfront.policy.allowance import Settlement
from warmfront.policy.arrival import Arrival, Decision
from warmfront.policy.bursts import HOLD_DEADLINE_S, SETTLE_S

_POLL_S = 0.05


class Hold:
    decision: Decision
    """Final once `wait_s` has returned 0."""

    def __init__(self, pipeline: Pipeline, arrival: Arrival, *, mark: bool) -> None:
        self._pipeline, self._arrival, self._mark = pipeline, arrival, mark
        self._sent = False
        self._leader: Decision | None = None
        self._led_elsewhere = False
        self._claim: tuple[tuple[bytes, ...], str] | None = None
        self._charge: Charge | None = None

    def wait_s(self) -> float:
        """How long to wait before asking again, or 0 when the request should go now."""
        pipeline, now_s = self._pipeline, self._pipeline.clock()
        replicas = pipeline.replicas if now_s < self._arrival.start_s + HOLD_DEADLINE_S else None
        if self._led_elsewhere and replicas:
            self._led_elsewhere = replicas.is_claimed(self.decision.cold)
            return _POLL_S if self._led_elsewhere else SETTLE_S
        if wait_s := self._wait_here_s(now_s):
            return wait_s
        if replicas and self.decision.cold:
            # While it waits for another replica it still leads here, so only it asks Valkey.
            claim = secrets.token_hex(8)
            self._led_elsewhere = not replicas.claim(self.decision.cold, claim)
            if self._led_elsewhere:
                return _POLL_S
            self._claim = self.decision.cold, claim
        self._fund(now_s)
        return 0.0

    def go_unmarked(self) -> None:
        """Send at once, and add nothing."""
        policy, now_s = self._pipeline.policy, self._pipeline.clock()
        self.decision = policy.try_to_send(self._arrival, now_s, mark=False, may_wait=False)
        self._sent = True
        self.decision.drop_blocks()

    def answering(self) -> None:
        news = self._pipeline.policy.answering(self.decision, self._pipeline.clock())
        if self._pipeline.replicas:
            self._pipeline.replicas.share_news(news)
        self._release()

    def give_up(self) -> None:
        """Let another request lead. It does nothing after `answering`."""
        self._resign()
        self._release()

    def settle(self, usage: Usage | None) -> Settlement:
        """The provider took the request, or may have."""
        outcome = self._pipeline.policy.settle(self.decision, usage)
        charge, self._charge = self._charge, None
        # With no bill, all that was set aside stands.
        if charge and usage:
            self._pipeline.accounts.settle(charge, outcome.keep_warm_usd)
        return outcome

    def refund(self) -> None:
        """The provider did not take the request. It does nothing after `settle`."""
        charge, self._charge = self._charge, None
        if charge:
            self._pipeline.accounts.settle(charge, 0.0)

    def _fund(self, now_s: float) -> None:
        """Set aside what the keep-warm cap must cover, or else decide again without it."""
        if usd := self.decision.keep_warm_usd:
            self._charge = self._pipeline.accounts.reserve(usd)
            if self._charge is None:
                self._resign()
                self.decision = self._pipeline.policy.try_to_send(
                    self._arrival, now_s, mark=self._mark, may_wait=False, funded=False
                )
                self._sent = True

    def _wait_here_s(self, now_s: float) -> float:
        policy, leader, self._leader = self._pipeline.policy, self._leader, None
        if leader and now_s < min(leader.sent_s, self._arrival.start_s) + HOLD_DEADLINE_S:
            if leader in policy.unanswered:
                self._leader = leader
                return _POLL_S
            if leader.answered_s is not None:
                return SETTLE_S
        self._resign()
        decision = policy.try_to_send(self._arrival, now_s, mark=self._mark, may_wait=True)
        if decision.leader:
            self._leader = decision.leader
            self._arrival.drop_text()
            return _POLL_S
        self.decision, self._sent = decision, True
        return 0.0

    def _resign(self) -> None:
        if self._sent:
            self._sent = False
            self._pipeline.policy.give_up(self.decision)

    def _release(self) -> None:
        claim, self._claim = self._claim, None
        if claim and self._pipeline.replicas:
            self._pipeline.replicas.release(*claim)
