"""What all requests through one proxy or transport share."""

import atexit
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from platformdirs import user_state_path

from warmfront.apis.api import Provider
from warmfront.errors import InputError
from warmfront.gateway import gemini_caches
from warmfront.gateway.accounts import Accounts
from warmfront.gateway.budget import Budget, FileBudget
from warmfront.gateway.gemini_markers import GeminiMarkers
from warmfront.gateway.pinger import Pinger
from warmfront.gateway.recording import Recording
from warmfront.gateway.shared_policy import SharedPolicy
from warmfront.ledger.writer import KEEP_ALL, MIN_LEDGER_BYTES, Retention
from warmfront.logs.models_file import load_models
from warmfront.monitor import Monitor

if TYPE_CHECKING:
    from warmfront.gateway.valkey.replicas import Replicas


class Pipeline:
    """The policy and what surrounds it. Each request goes through it as a `Call`."""

    def __init__(
        self,
        monitor: Monitor,
        *,
        observe: bool = False,
        stabilize: bool = False,
        keep_warm_usd_per_day: float = 0.0,
        move_volatile: bool = False,
        split: bool = False,
        gemini_caches_usd_per_day: float = 0.0,
        valkey_url: str | None = None,
        record: Path | str | None = None,
        accounts_dir: Path | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """It takes the monitor over, and closes it.

        The allowance and the savings are kept in the monitor's folder, or in `accounts_dir`.
        """
        caps_usd = {"keep-warm": keep_warm_usd_per_day, "Gemini": gemini_caches_usd_per_day}
        for name, usd in caps_usd.items():
            if not 0 <= usd < math.inf:
                raise InputError(f"the {name} cap must be a number of dollars a day, such as 2.50.")
        if observe and (stabilize or move_volatile or split or any(caps_usd.values())):
            raise InputError(
                "observing changes nothing: leave out stabilize, keep-warm and the like."
            )
        self.monitor = monitor
        self.observes_only = observe
        self.stabilizes = stabilize
        self.moves_volatile = move_volatile
        self.splits = split
        self.recording = Recording(Path(record)) if record else None
        self.catalog = monitor.catalog
        self.clock = clock
        # The first look-up loads the price list, which no request should wait for.
        self.catalog.rates(Provider.ANTHROPIC, "claude")

        self.policy = SharedPolicy(keep_warm=keep_warm_usd_per_day > 0)
        folder = accounts_dir or monitor.state_dir
        own = FileBudget(folder, keep_warm_usd_per_day)
        self.replicas = self._join(valkey_url, own) if valkey_url else None
        budget: Budget = self.replicas.budget if self.replicas else own
        self.accounts = Accounts(folder, monitor, self.policy, budget, self._now_s)
        self.pinger: Pinger | None = None
        if keep_warm_usd_per_day:
            self.pinger = Pinger(self.policy, budget, monitor, self.accounts, self._now_s)
        self.gemini: gemini_caches.GeminiCaches | None = None
        self.gemini_markers: GeminiMarkers | None = None
        if gemini_caches_usd_per_day:
            cap = FileBudget(folder, gemini_caches_usd_per_day, gemini_caches.FILE_NAME)
            self.gemini = gemini_caches.GeminiCaches(cap, monitor, self.accounts, self._now_s)
            self.gemini_markers = GeminiMarkers(cap, monitor, self.accounts, self._now_s)
        atexit.register(self.close)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self.pinger:
            self.pinger.close()
        if self.gemini:
            self.gemini.close()
        if self.gemini_markers:
            self.gemini_markers.close()
        if self.recording:
            self.recording.close()
        self.accounts.close()
        self.monitor.close()
        if self.replicas:
            self.replicas.close()

    def _now_s(self) -> float:
        """`clock` may be replaced."""
        return self.clock()

    def _join(self, valkey_url: str, own: FileBudget) -> "Replicas":
        with suppress(ModuleNotFoundError):
            from warmfront.gateway.valkey.replicas import Replicas

            replicas = Replicas(
                valkey_url, own, self.clock, self.policy.learn, self.monitor.adopt_row
            )
            self.monitor.share_rows(replicas.share_row)
            return replicas
        raise InputError("sharing through Valkey needs its client: pip install 'warmfront[valkey]'")


class Options(TypedDict, total=False):
    """Those of `warmfront proxy`, for a gateway inside the caller's process."""

    state_dir: Path | str | None
    observe: bool
    stabilize: bool
    move_volatile: bool
    split: bool
    record: Path | str | None
    keep_warm_usd_per_day: float
    gemini_caches_usd_per_day: float
    store_excerpts: bool
    valkey_url: str | None
    models_file: Path | str | None
    ledger_days: int
    ledger_size_bytes: int


def open_pipeline(**options: Unpack[Options]) -> Pipeline:
    rest: dict[str, Any] = dict(options)
    state_dir = rest.pop("state_dir", None)
    # A folder that the caller names may be a proxy's too, whose owner has set other limits.
    limits = KEEP_ALL if state_dir else Retention()
    retention = Retention(
        rest.pop("ledger_days", limits.days), rest.pop("ledger_size_bytes", limits.size_bytes)
    )
    if retention.days < 1 or retention.size_bytes < MIN_LEDGER_BYTES:
        raise InputError("a ledger's limits are at least one day and a million bytes.")
    monitor = Monitor(
        state_dir or user_state_path("warmfront") / "transport",
        "transport",
        store_excerpts=rest.pop("store_excerpts", False),
        catalog=load_models(rest.pop("models_file", None)),
        retention=retention,
    )
    return Pipeline(monitor, **rest)
