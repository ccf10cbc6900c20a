"""Run every policy over the same logs, and split the gateway's saving among its levers."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.results import Diagnosis
from warmfront.policy.pings import PingAccount
from warmfront.simulation.hindsight import Hindsight
from warmfront.simulation.replays import Gateway, NewestBlock, Replay
from warmfront.simulation.requests import Call, CallMaker

POLICIES = ("as_sent", "no_cache", "ttl_5m", "ttl_1h", "warmfront", "hindsight")
LEVERS = ("markers", "hold", "keep_warm", "stabilize")
"""Each is measured on top of those before it. `warmfront` is all but the last."""

_DAY_S = 86_400


@dataclass
class Comparison:
    costs_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(POLICIES, 0.0))
    savings_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LEVERS, 0.0))
    pings: PingAccount = field(default_factory=PingAccount)
    cap_usd_per_day: float = 0.0
    """A cap that would have let every ping through, reservations included."""
    requests: int = 0
    without_body: int = 0
    without_conversation: int = 0
    """With neither a body nor an id to tell which request it continues."""
    without_time: int = 0
    without_markers: int = 0
    """To a model whose cache takes no markers, so that no policy changes their cost."""
    unpriced: Counter[str] = field(default_factory=Counter)
    """Requests left out, by model."""


def simulate(caches: Iterable[Iterable[Exchange | Diagnosis]], catalog: Catalog) -> Comparison:
    """Each of `caches` gives the exchanges that shared one cache, in time order."""
    result = Comparison()
    for rows in caches:
        maker, race = CallMaker(catalog), _Race(result)
        for row in rows:
            if (row.status or 0) >= 400:
                continue
            if isinstance(row, Diagnosis) and row.ping:
                race.add_logged_ping(row.cost.input_usd if row.cost else 0.0)
            elif call := maker.make(row):
                if isinstance(row, Exchange) and call.rules.takes_markers:
                    result.without_conversation += not (call.has_body or row.conversation)
                race.feed(call)
        result.unpriced += maker.unpriced
        race.finish()
    return result


class _Race:
    def __init__(self, result: Comparison) -> None:
        self._result = result
        self._as_sent = Replay()
        self._as_sent_usd = self._no_cache_usd = self._baseline_usd = self._unchanged_usd = 0.0
        self._newest = NewestBlock(long=False), NewestBlock(long=True)
        self._gateways = (
            Gateway(hold=False, keep_warm=False),
            Gateway(hold=True, keep_warm=False),
            Gateway(hold=True, keep_warm=True),
            Gateway(hold=True, keep_warm=True),
        )
        self._hindsight = Hindsight()

    def add_logged_ping(self, cost_usd: float) -> None:
        self._as_sent_usd += cost_usd
        self._baseline_usd += cost_usd

    def feed(self, call: Call) -> None:
        result, rates, billed = self._result, call.rates, call.billed
        result.requests += 1
        result.without_body += not call.has_body
        result.without_time += not call.timed
        no_cache_usd = call.prompt_tokens * rates.input
        billed_usd = None if billed is None else rates.input_usd(billed)
        if not call.rules.takes_markers:
            if call.cost:
                billed_usd, no_cache_usd = call.cost.input_usd, call.cost.no_cache_input_usd
            result.without_markers += 1
            result.costs_usd["no_cache"] += no_cache_usd
            self._unchanged_usd += no_cache_usd if billed_usd is None else billed_usd
            return
        # Levers are measured against the rules' view of the log, so that a provider's own
        # misses are not counted as savings.
        modelled_usd = self._model_as_sent(call) if call.has_body else billed_usd or 0.0
        self._baseline_usd += modelled_usd
        self._as_sent_usd += modelled_usd if billed_usd is None else billed_usd
        self._no_cache_usd += no_cache_usd
        for replay in (*self._newest, *self._gateways[:-1], self._hindsight):
            replay.feed(call)
        self._gateways[-1].feed(call.stabilized or call)

    def _model_as_sent(self, call: Call) -> float:
        usage = self._as_sent.charge(call, call.prompt, call.start_s)
        if call.billed and call.billed.read_tokens > usage.read_tokens:
            call.given_tokens = call.billed.read_tokens
            if call.stabilized:
                call.stabilized.given_tokens = call.given_tokens
            usage = call.billed
        return call.rates.input_usd(usage)

    def finish(self) -> None:
        result, gateway = self._result, self._gateways[2]
        before_usd = self._baseline_usd
        for lever, replay in zip(LEVERS, self._gateways, strict=True):
            replay.finish()
            result.savings_usd[lever] += before_usd - replay.cost_usd
            before_usd = replay.cost_usd
        costs = {
            "as_sent": self._as_sent_usd,
            "ttl_5m": self._newest[0].cost_usd,
            "ttl_1h": self._newest[1].cost_usd,
            "warmfront": gateway.cost_usd,
        }
        # Hindsight could also have picked one of the others, which may vary within a conversation.
        costs["hindsight"] = min(self._hindsight.cost_usd, *costs.values())
        for name, cost_usd in costs.items():
            result.costs_usd[name] += cost_usd + self._unchanged_usd
        result.costs_usd["no_cache"] += self._no_cache_usd
        account = gateway.policy.ping_account
        result.pings.pings += account.pings
        result.pings.missed += account.missed
        result.pings.spent_usd += account.spent_usd
        result.pings.saved_usd += account.saved_usd
        result.cap_usd_per_day = max(result.cap_usd_per_day, _cap_usd(gateway.ping_log))


def _cap_usd(pings: list[tuple[float, float, float]]) -> float:
    """The most that any day's pings spent, with the last one's reservation on top."""
    cap_usd, day_usd, oldest = 0.0, 0.0, 0
    for start_s, spent_usd, reserve_usd in pings:
        while pings[oldest][0] <= start_s - _DAY_S:
            day_usd -= pings[oldest][1]
            oldest += 1
        cap_usd = max(cap_usd, day_usd + reserve_usd)
        day_usd += spent_usd
    return cap_usd
