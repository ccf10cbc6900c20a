"""How long a workspace's conversations pause, and so whether pings or a long lifetime pay.

A pause that is still going on is evidence too: leaving those out is what makes pinging until
break-even look good. So the chance of a return is estimated for each stretch that one more ping
would cover, among the pauses that got that far (Kaplan-Meier), and pinging stops where no number
of further pings is expected to pay.
"""

import math
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from warmfront.prompt.model import FIVE_MINUTES_S

PING_MARGIN_S = 15
"""How long before its entry expires a ping is sent."""

_HORIZON_S = 4 * 3600
_MAX_STRETCHES = 50
_MAX_PAUSES = 2_000
_RECOUNT_S = 60
_PAUSES_COUNTED_PER_USE = 50
_PRIOR_PAUSES = 1


class PauseKind(Enum):
    """What came before a pause. Each kind is learned apart."""

    OPENING = auto()
    """A prompt whose end was new and that continued nothing."""
    TOOL_CALL = auto()
    END_OF_TURN = auto()


# Until traffic says otherwise, this share of the pauses past the lifetime ends, mostly soon.
_PRIOR_RETURNS = {PauseKind.OPENING: 0.1, PauseKind.TOOL_CALL: 0.5, PauseKind.END_OF_TURN: 0.5}


class Stakes(NamedTuple):
    """In USD, or any one unit."""

    ping: float
    rescue: float
    """What a return saves if the entry is still there."""


class Outlook(NamedTuple):
    pings: int
    cost: float
    """Expected for a pause that outlasts the lifetime: pings, and the writes that remain."""


@dataclass(slots=True, eq=False)
class Pause:
    start_s: float
    tokens: int
    kind: PauseKind
    fresh_tokens_before: int
    length_s: float | None = None
    returned: bool = False
    key: bytes = b""
    """Of the prefix, while it is awaited."""
    fresh_tokens_after: int = 0
    ttl_s: int = FIVE_MINUTES_S
    """The provider's short lifetime. A shorter pause costs nothing, and is not kept."""


class _Curve(NamedTuple):
    hazards: list[float]
    """For each ping, the chance that a pause which lasted until it ends in the time it buys."""
    tokens: int
    """Of all the pauses that outlasted the lifetime."""


def ping_interval_s(ttl_s: int) -> int:
    return ttl_s - min(PING_MARGIN_S, ttl_s // 2)


class Pauses:
    def __init__(self) -> None:
        self._pauses: dict[Pause, None] = {}
        self._open: dict[bytes, Pause] = {}
        self._fresh_tokens = self._forgotten_fresh_tokens = 0
        self._curves: dict[tuple[PauseKind, int], _Curve] = {}
        self._counted_s, self._uses = 0.0, 0

    def __len__(self) -> int:
        return len(self._pauses)

    @property
    def sample(self) -> list[Pause]:
        return list(self._pauses)

    def recall(self, sample: list[Pause]) -> None:
        """Start from another process's `sample`."""
        if sample:
            self._pauses = dict.fromkeys(sample)
            self._open = {pause.key: pause for pause in sample if pause.key}
            self._forgotten_fresh_tokens = sample[0].fresh_tokens_before
            self._fresh_tokens = sample[-1].fresh_tokens_after

    def cut_short(self, now_s: float) -> None:
        self.end(list(self._open), now_s, returned=False)

    def begin(
        self,
        key: bytes,
        tokens: int,
        fresh_tokens: int,
        *,
        kind: PauseKind,
        start_s: float,
        ttl_s: int,
    ) -> None:
        if key in self._open:
            return
        if len(self._pauses) >= _MAX_PAUSES:
            oldest = next(iter(self._pauses))
            # Under heavy traffic, follow a sample to its end rather than every pause for a moment.
            if start_s - oldest.start_s < _HORIZON_S:
                return
            self._forgotten_fresh_tokens = oldest.fresh_tokens_before
            del self._pauses[oldest]
            self._open.pop(oldest.key, None)
        pause = Pause(start_s, tokens, kind, self._fresh_tokens, key=key, ttl_s=ttl_s)
        pause.fresh_tokens_after = self._fresh_tokens = self._fresh_tokens + fresh_tokens
        self._pauses[pause], self._open[key] = None, pause

    def end(self, keys: list[bytes], now_s: float, *, returned: bool = True) -> None:
        """A request has come that holds these prefixes, or else one that has left them behind."""
        for key in self._open.keys() & keys:
            pause = self._open.pop(key)
            pause.length_s, pause.returned, pause.key = now_s - pause.start_s, returned, b""
            if pause.length_s < min(pause.ttl_s, FIVE_MINUTES_S):
                del self._pauses[pause]
            else:
                self._counted_s = -math.inf

    def outlook(
        self, stakes: Stakes, ttl_s: int, *, kind: PauseKind, sent: int, now_s: float
    ) -> Outlook:
        """The best number of further pings, for a pause that has had `sent` of them."""
        return best_pings(self._curve(kind, ttl_s, now_s).hazards[sent:], stakes)

    def cost_of_pauses(self, per_token: Stakes, ttl_s: int, now_s: float) -> float:
        """What pauses cost at this lifetime, for each new token that the workspace writes."""
        curves = [self._curve(kind, ttl_s, now_s) for kind in PauseKind]
        total = sum(curve.tokens * best_pings(curve.hazards, per_token).cost for curve in curves)
        return total / max(1, self._fresh_tokens - self._forgotten_fresh_tokens)

    def _curve(self, kind: PauseKind, ttl_s: int, now_s: float) -> _Curve:
        self._uses += 1
        stale = abs(now_s - self._counted_s) >= _RECOUNT_S
        if stale and self._uses * _PAUSES_COUNTED_PER_USE >= len(self._pauses):
            self._curves.clear()
            self._counted_s, self._uses = now_s, 0
        if (kind, ttl_s) not in self._curves:
            pauses = [pause for pause in self._pauses if pause.kind == kind]
            self._curves[kind, ttl_s] = _count(pauses, _PRIOR_RETURNS[kind], ttl_s, now_s)
        return self._curves[kind, ttl_s]


def best_pings(hazards: list[float], stakes: Stakes) -> Outlook:
    """Work back from the last stretch, choosing at each between one more ping and giving up."""
    pings, cost, returns = 0, 0.0, 0.0
    for hazard in reversed(hazards):
        returns = hazard + (1 - hazard) * returns
        giving_up, pinging = returns * stakes.rescue, stakes.ping + (1 - hazard) * cost
        pings, cost = (pings + 1, pinging) if pinging < giving_up else (0, giving_up)
    return Outlook(pings, cost)


def _count(pauses: list[Pause], prior_returns: float, ttl_s: int, now_s: float) -> _Curve:
    """Pauses weigh by their prompts' sizes, as their costs do."""
    interval_s = ping_interval_s(ttl_s)
    stretches = min(_MAX_STRETCHES, _HORIZON_S // interval_s)
    # The last place of each is for the pauses that outlasted every stretch.
    ended, going = [0] * (stretches + 1), [0] * (stretches + 1)
    count = 0
    for pause in pauses:
        length_s = now_s - pause.start_s if pause.length_s is None else pause.length_s
        if length_s >= ttl_s:
            count += 1
            stretch = min(stretches, int((length_s - ttl_s) // interval_s))
            if pause.returned:
                ended[stretch] += pause.tokens
            else:
                # One that was left behind is known not to have returned in its last stretch.
                left = pause.length_s is not None
                going[min(stretches, stretch + left)] += pause.tokens
    tokens = lasting = sum(ended) + sum(going)
    prior_tokens = _PRIOR_PAUSES * (tokens / count if tokens else 1)
    survival, hazards = partial(_survival, prior_returns, min(ttl_s, FIVE_MINUTES_S)), []
    for stretch in range(stretches):
        lasting -= going[stretch]
        from_s = ttl_s + stretch * interval_s
        prior = 1 - survival(from_s + interval_s) / survival(from_s)
        hazards.append((ended[stretch] + prior * prior_tokens) / (lasting + prior_tokens))
        lasting -= ended[stretch]
    return _Curve(hazards, tokens)


def _survival(returns: float, lifetime_s: int, length_s: float) -> float:
    return 1 - returns * (1 - min(1.0, lifetime_s / length_s))
