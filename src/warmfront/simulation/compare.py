"""Run every policy over the same logs, and split the gateway's saving among its levers."""

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field

from warmfront.apis.api import Provider
from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.overlap import Overlap
from warmfront.diagnosis.results import Cause, Cost, Diagnosis, Pattern, Unjudged
from warmfront.diagnosis.totals import Totals
from warmfront.policy.pings import PingAccount
from warmfront.prompt.model import ONE_DAY_S
from warmfront.simulation.hindsight import Hindsight
from warmfront.simulation.replays import NewestBlock, SimulatedGateway, SimulatedProvider
from warmfront.simulation.requests import REWRITES, Requests, SimulatedRequest, replayed

POLICIES = ("as_sent", "no_cache", "ttl_5m", "ttl_1h", "warmfront", "hindsight")
LEVERS = ("markers", "hold", "keep_warm", *REWRITES)
"""Each is measured on top of those before it. `warmfront` is the first three."""


@dataclass
class PolicyCosts:
    costs_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(POLICIES, 0.0))
    savings_usd: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LEVERS, 0.0))
    without_keep_warm_usd: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(REWRITES, 0.0)
    )
    """What the rewrites save if keep-warm stays off."""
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
    reorderings: list[tuple[float, str]] = field(default_factory=list)
    """For each prompt whose fixed text comes last, what the right order saves, and that fix."""


def simulate(caches: Iterable[Iterable[Exchange | Diagnosis]], catalog: Catalog) -> PolicyCosts:
    """Each of `caches` gives the exchanges that shared one cache, in time order."""
    result, overlap = PolicyCosts(), Overlap()
    for rows in caches:
        requests, race = Requests(catalog), _Race(result)
        self_hosted: list[Diagnosis] = []
        recorded: dict[object, tuple[float, str]] = {}
        for row in rows:
            if isinstance(row, Diagnosis) and overlap.take_copy(row):
                continue
            if isinstance(row, Exchange) and row.unjudged == Unjudged.SUM:
                continue
            diagnosis, request = requests.diagnose(row)
            if isinstance(row, Exchange):
                overlap.add(diagnosis)
            elif (miss := diagnosis.miss) and miss.cause is Cause.FIXED_TEXT_LAST:
                # A ledger has no text to lay out, but it has what the order lost.
                lost_usd = recorded.get(place := (diagnosis.model, miss.path), (0.0, ""))[0]
                recorded[place] = lost_usd + (miss.lost_usd or 0.0), miss.fix
            usage, cost = replayed(diagnosis)
            if cost is None and diagnosis.server:
                self_hosted.append(diagnosis)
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
        faulty = (each for each in requests.finish() if each.misses and not each.example.client)
        result.reorderings += [
            *((each.saving_usd, each.fix) for each in faulty),
            *recorded.values(),
        ]
        # Only now are their misses final.
        result.self_hosted += Totals.of(self_hosted)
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
        self._cold, self._warm = _Rewriting(self._gateways[1]), _Rewriting(self._gateways[2])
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
            for savings_usd in (result.savings_usd, result.without_keep_warm_usd):
                savings_usd["move_volatile"] += _lost_to_volatile_usd(request)
            return
        result.to_bedrock += request.diagnosis.provider is Provider.BEDROCK
        self._as_sent_usd += cost.input_usd
        # Levers are measured against the rules' view of the log, so that a provider's own
        # misses are not counted as savings.
        self._baseline_usd += self._model_as_sent(request) if request.has_body else cost.input_usd
        self._cold.feed(request)
        self._warm.feed(request)
        self._hindsight.feed(request)
        for newest in self._newest:
            newest.feed(request)
        for gateway in self._gateways:
            gateway.feed(request)

    def _model_as_sent(self, request: SimulatedRequest) -> float:
        usage = self._as_sent.charge(request, request.prompt, request.start_s)
        if (billed := request.diagnosis.billed) and billed.read_tokens > usage.read_tokens:
            for each in (request, *request.rewritten.values()):
                each.given_tokens = billed.read_tokens
            usage = billed
        return request.rates.input_usd(usage)

    def finish(self) -> None:
        result, gateway = self._result, self._gateways[2]
        before_usd = self._baseline_usd
        for lever, replay in zip(LEVERS, self._gateways, strict=False):
            replay.finish()
            result.savings_usd[lever] += before_usd - replay.cost_usd
            before_usd = replay.cost_usd
        self._cold.finish(result.without_keep_warm_usd)
        self._warm.finish(result.savings_usd)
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


class _Rewriting:
    """A gateway with each rewrite added in turn. It is copied when one first changes a request."""

    def __init__(self, base: SimulatedGateway) -> None:
        self._base = base
        self._replays: dict[str, SimulatedGateway] = {}

    def feed(self, request: SimulatedRequest) -> None:
        """Before the base is fed."""
        before, latest = self._base, request
        for name in REWRITES:
            if name in request.rewritten and name not in self._replays:
                self._replays[name] = deepcopy(before)
            before = self._replays.get(name, before)
        for name in REWRITES:
            latest = request.rewritten.get(name, latest)
            if name in self._replays:
                self._replays[name].feed(latest)

    def finish(self, savings_usd: dict[str, float]) -> None:
        before_usd = self._base.cost_usd
        for name in REWRITES:
            if replay := self._replays.get(name):
                replay.finish()
                savings_usd[name] += before_usd - replay.cost_usd
                before_usd = replay.cost_usd


def _lost_to_volatile_usd(request: SimulatedRequest) -> float:
    """Where the provider caches by itself, moving a line wins back what that line lost."""
    moved, miss = request.rewritten.get("move_volatile"), request.diagnosis.miss
    if not (moved and miss) or moved.is_new or miss.cause is not Cause.SYSTEM_CHANGED:
        return 0.0
    return (miss.lost_usd or 0.0) * (miss.pattern in (Pattern.TIMESTAMP, Pattern.ID))


def _cap_usd(pings: list[tuple[float, float, float]]) -> float:
    """The most that any day spent, with the last reservation on top."""
    cap_usd, day_usd, oldest = 0.0, 0.0, 0
    for start_s, spent_usd, reserve_usd in pings:
        while pings[oldest][0] <= start_s - ONE_DAY_S:
            day_usd -= pings[oldest][1]
            oldest += 1
        cap_usd = max(cap_usd, day_usd + reserve_usd)
        day_usd += spent_usd
    return cap_usd
