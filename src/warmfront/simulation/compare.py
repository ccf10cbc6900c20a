"""Run every policy over the same logs, and split the gateway's saving among its levers."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.overlap import Overlap
from warmfront.diagnosis.results import Cost, Diagnosis, Unjudged
from warmfront.diagnosis.totals import Totals
from warmfront.policy.pings import PingAccount
from warmfront.simulation.hindsight import Hindsight
from warmfront.simulation.replays import NewestBlock, SimulatedGateway, SimulatedProvider
from warmfront.simulation.requests import Requests, SimulatedRequest, replayed

POLICIES = ("as_sent", "no_cache", "ttl_5m", "ttl_1h", "warmfront", "hindsight")
LEVERS = ("markers", "hold", "keep_warm", "stabilize")
"""Each is measured on top of those before it. `warmfront` is all but the last."""

_DAY_S = 86_400


@dataclass
class PolicyCosts:
    costs_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(POLICIES, 0.0))
    savings_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LEVERS, 0.0))
    pings: PingAccount = field(default_factory=PingAccount)
    cap_usd_per_day: float = 0.0
    """A cap that would have let every ping and long write through, reservations included."""
    requests: int = 0
    without_body: int = 0
    without_conversation: int = 0
    """With neither a body nor an id to tell which request it continues."""
    without_time: int = 0
    without_markers: int = 0
    """To a model whose cache takes no markers, so that no policy changes their cost."""
    to_bedrock: int = 0
    """A signature covers these, so the gateway must be the one to sign."""
    unpriced: Counter[str] = field(default_factory=Counter)
    """Requests left out, by model."""
    self_hosted: Totals = field(default_factory=Totals)
    """Of requests to the user's own servers, which have no price and no policy to choose."""


def simulate(caches: Iterable[Iterable[Exchange | Diagnosis]], catalog: Catalog) -> PolicyCosts:
    """Each of `caches` gives the exchanges that shared one cache, in time order."""
    result, overlap = PolicyCosts(), Overlap()
    for rows in caches:
        requests, race = Requests(catalog), _Race(result)
        for row in rows:
            if isinstance(row, Diagnosis) and overlap.take_copy(row):
                continue
            if isinstance(row, Exchange) and row.unjudged == Unjudged.SUM:
                continue
            diagnosis, request = requests.diagnose(row)
            if isinstance(row, Exchange):
                overlap.add(diagnosis)
            usage, cost = replayed(diagnosis)
            if cost is None and diagnosis.server:
                result.self_hosted.add(diagnosis)
            elif cost is None:
                result.unpriced[diagnosis.model] += any(usage)
            elif diagnosis.ping:
                race.add_logged_ping(cost.input_usd)
            elif request:
                if isinstance(row, Exchange) and request.rules.takes_markers:
                    result.without_conversation += not (request.has_body or row.conversation)
                race.feed(request, cost)
        result.unpriced = +result.unpriced
        race.finish()
    return result


class _Race:
    def __init__(self, result: PolicyCosts) -> None:
        self._result = result
        self._as_sent = SimulatedProvider()
        self._as_sent_usd = self._baseline_usd = self._unchanged_usd = 0.0
        self._newest = NewestBlock(long=False), NewestBlock(long=True)
        self._gateways = [
            SimulatedGateway(hold=False, keep_warm=False),
            SimulatedGateway(hold=True, keep_warm=False),
            SimulatedGateway(hold=True, keep_warm=True),
        ]
        self._stabilizing: SimulatedGateway | None = None
        """It is the last of those until a request's tools are out of order."""
        self._hindsight = Hindsight()

    def add_logged_ping(self, cost_usd: float) -> None:
        self._as_sent_usd += cost_usd
        self._baseline_usd += cost_usd

    def feed(self, request: SimulatedRequest, cost: Cost) -> None:
        result = self._result
        result.requests += 1
        result.without_body += not request.has_body
        result.without_time += request.diagnosis.start_s is None
        result.costs_usd["no_cache"] += cost.no_cache_input_usd
        if not request.rules.takes_markers:
            result.without_markers += 1
            self._unchanged_usd += cost.input_usd
            return
        result.to_bedrock += request.diagnosis.provider is Provider.BEDROCK
        self._as_sent_usd += cost.input_usd
        # Levers are measured against the rules' view of the log, so that a provider's own
        # misses are not counted as savings.
        self._baseline_usd += self._model_as_sent(request) if request.has_body else cost.input_usd
        if request.stabilized and self._stabilizing is None:
            self._stabilizing = deepcopy(self._gateways[-1])
        self._hindsight.feed(request)
        for newest in self._newest:
            newest.feed(request)
        for gateway in self._gateways:
            gateway.feed(request)
        if self._stabilizing:
            self._stabilizing.feed(request.stabilized or request)

    def _model_as_sent(self, request: SimulatedRequest) -> float:
        usage = self._as_sent.charge(request, request.prompt, request.start_s)
        if (billed := request.diagnosis.billed) and billed.read_tokens > usage.read_tokens:
            request.given_tokens = billed.read_tokens
            if request.stabilized:
                request.stabilized.given_tokens = request.given_tokens
            usage = billed
        return request.rates.input_usd(usage)

    def finish(self) -> None:
        result, gateway = self._result, self._gateways[2]
        before_usd = self._baseline_usd
        for lever, replay in zip(
            LEVERS, [*self._gateways, self._stabilizing or gateway], strict=True
        ):
            replay.finish()
            result.savings_usd[lever] += before_usd - replay.cost_usd
            before_usd = replay.cost_usd
        costs = {
            "as_sent": self._as_sent_usd,
            "ttl_5m": self._newest[0].cost_usd,
            "ttl_1h": self._newest[1].cost_usd,
            "warmfront": gateway.cost_usd,
            "hindsight": self._hindsight.cost_usd,
        }
        for name, cost_usd in costs.items():
            result.costs_usd[name] += cost_usd + self._unchanged_usd
        account = gateway.policy.ping_account
        result.pings.pings += account.pings
        result.pings.missed += account.missed
        result.pings.spent_usd += account.spent_usd
        result.pings.saved_usd += account.saved_usd
        result.cap_usd_per_day = max(result.cap_usd_per_day, _cap_usd(gateway.spending))


def _cap_usd(pings: list[tuple[float, float, float]]) -> float:
    """The most that any day spent, with the last reservation on top."""
    cap_usd, day_usd, oldest = 0.0, 0.0, 0
    for start_s, spent_usd, reserve_usd in pings:
        while pings[oldest][0] <= start_s - _DAY_S:
            day_usd -= pings[oldest][1]
            oldest += 1
        cap_usd = max(cap_usd, day_usd + reserve_usd)
        day_usd += spent_usd
    return cap_usd
