"""What all requests through one proxy or transport share."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from warmfront.apis.api import Provider
from warmfront.errors import InputError
from warmfront.gateway.budget import Budget, FileBudget
from warmfront.gateway.pinger import Pinger
from warmfront.gateway.shared_policy import SharedPolicy
from warmfront.monitor import Monitor

if TYPE_CHECKING:
    from warmfront.gateway.valkey.replicas import Replicas


class Pipeline:
    """The policy and what surrounds it. Each request goes through it as a `Passage`."""

    def __init__(
        self,
        monitor: Monitor,
        *,
        observe: bool = False,
        stabilize: bool = False,
        keep_warm_usd_per_day: float = 0.0,
        valkey_url: str | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """It takes the monitor over, and closes it."""
        if not 0 <= keep_warm_usd_per_day < math.inf:
            raise InputError("the keep-warm cap must be a number of dollars a day, such as 2.50.")
        if observe and (stabilize or keep_warm_usd_per_day):
            raise InputError("observing changes nothing: leave out stabilize and keep-warm.")
        self.monitor = monitor
        self.observes_only = observe
        self.stabilizes = stabilize
        self.catalog = monitor.catalog
        self.clock = clock
        # The first look-up loads the price list, which no request should wait for.
        self.catalog.rates(Provider.ANTHROPIC, "claude")

        self.policy = SharedPolicy(keep_warm=keep_warm_usd_per_day > 0)
        own = FileBudget(monitor.state_dir, keep_warm_usd_per_day)
        self.replicas = self._join(valkey_url, own) if valkey_url else None
        budget: Budget = self.replicas.budget if self.replicas else own
        self.pinger: Pinger | None = None
        if keep_warm_usd_per_day:
            self.pinger = Pinger(self.policy, budget, monitor, lambda: self.clock())

    def close(self) -> None:
        if self.pinger:
            self.pinger.close()
        self.monitor.close()
        if self.replicas:
            self.replicas.close()

    def _join(self, valkey_url: str, own: FileBudget) -> "Replicas":
        with suppress(ModuleNotFoundError):
            from warmfront.gateway.valkey.replicas import Replicas

            replicas = Replicas(
                valkey_url, own, self.clock, self.policy.learn, self.monitor.adopt_row
            )
            self.monitor.share_rows(replicas.share_row)
            return replicas
        raise InputError("sharing through Valkey needs its client: pip install 'warmfront[valkey]'")
