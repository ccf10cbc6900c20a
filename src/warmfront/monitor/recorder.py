"""The one object that `serve`, `proxy` and the transports hand their exchanges to."""

import atexit
import hmac
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from warmfront.apis.exchange import Exchange
from warmfront.cache.catalog import Catalog
from warmfront.diagnosis.analyser import Analyser
from warmfront.diagnosis.limits import Limits
from warmfront.diagnosis.results import Diagnosis, Unjudged
from warmfront.diagnosis.totals import Totals
from warmfront.ledger.rows import AlertRow, Row, to_diagnosis, to_row
from warmfront.ledger.schema import FILE_NAME
from warmfront.ledger.writer import Retention
from warmfront.monitor import keys, log_lines, shared_rows
from warmfront.monitor.alerts import Alerts, is_raised_by
from warmfront.monitor.analyst import Analyst, AnalystProcess, ReadRequest, Settings
from warmfront.monitor.buffered_ledger import BufferedLedger
from warmfront.monitor.cache_view import CacheSampler, CacheView, TimeLimitedView
from warmfront.monitor.metrics import Metrics
from warmfront.monitor.privacy import scrub
from warmfront.monitor.sketch_file import SketchFile
from warmfront.monitor.waiting import Waiting
from warmfront.monitor.webhook import Webhook
from warmfront.monitor.worker import Worker, log_fault
from warmfront.prompt.jsontext import encode
from warmfront.prompt.model import ONE_DAY_S
from warmfront.report.summary import Summary, summarize

QUEUE_BYTES = 144 * 2**20
_ITEM_BYTES = 1000
_BATCH_DELAY_S = 0.25
_IDLE_S = 2.0
_CLOSE_TIMEOUT_S = 10.0
_DIAGNOSIS_AT_CLOSE_S = 6.0
"""At a stop, diagnosis gets this long. What is left then is stored as figures only."""
_MOST_SUMMARISED = 20_000
_DEFAULT_RETENTION = Retention()

_log = logging.getLogger(__name__)


class _Observation(NamedTuple):
    exchange: Exchange
    ping: bool
    ping_saved_usd: float
    read_request: ReadRequest | None


_Item = _Observation | Diagnosis | bytes


class Monitor:
    """Diagnoses, records, logs, counts and alerts on a thread of its own.

    `observe`, `record` and `adopt_row` return at once and may be called from any thread.
    """

    def __init__(
        self,
        state_dir: Path | str,
        source: str,
        *,
        store_excerpts: bool = False,
        catalog: Catalog | None = None,
        retention: Retention = _DEFAULT_RETENTION,
        webhook_url: str | None = None,
        load_catalog: Callable[[], Catalog] | None = None,
        workspace_names: Mapping[str, str] | None = None,
    ) -> None:
        """`source` is `serve`, `proxy` or `transport`.

        With `load_catalog`, diagnosis runs in a process of its own, which calls it for a copy of
        `catalog`. It and each `read_request` must then be fit to pickle.
        """
        self.retention = retention
        self.state_dir = Path(state_dir).expanduser().absolute()
        self.ledger = self.state_dir / FILE_NAME
        self.source = source
        self._workspace_names = workspace_names
        self.started_s = time.time()
        self.store_excerpts = store_excerpts
        self._buffered_ledger = BufferedLedger(self.ledger, retention)
        secret = keys.from_environment(keys.SECRET_VARIABLE)
        self._secret = (secret or keys.from_file(self.state_dir / "secret")).encode()
        self._webhook = Webhook(webhook_url) if webhook_url else None
        self.catalog = catalog or Catalog()
        sketches = SketchFile(self.state_dir, retention.days * ONE_DAY_S)
        self._settings = settings = Settings(store_excerpts, self._secret, sketches)
        self._analyst = Analyst(self.catalog, settings)
        self._apart = load_catalog and AnalystProcess(load_catalog, settings)
        self._pricer = Analyser(self.catalog)
        self._unsaved = False
        self._latest: deque[Diagnosis] = deque(maxlen=_MOST_SUMMARISED)
        self.waiting = Waiting()
        self._analysing = threading.Lock()
        self._alerts = Alerts(self._buffered_ledger.open_alerts)
        self.totals = Totals()
        """Of this process's own exchanges."""
        self._billed_models: set[str] = set()
        self._cache_sampler = CacheSampler(
            TimeLimitedView(CacheSampler(self._predicted_entries).view)
        )
        self._share: Callable[[bytes], None] | None = None
        self.metrics = Metrics(self.cache)
        self.metrics.waiting.set_function(lambda: len(self.waiting.requests()))
        self.metrics.ledger_up.set_function(lambda: self.problem is None)
        self._worker: Worker[_Item] = Worker(
            self._handle,
            name="warmfront-monitor",
            limit_bytes=QUEUE_BYTES,
            delay_s=_BATCH_DELAY_S,
            idle_s=_IDLE_S,
        )
        atexit.register(self.close)

    @property
    def problem(self) -> str | None:
        """Why the ledger cannot be written, while it cannot."""
        return self._buffered_ledger.problem

    def limit_memory(self, memory_bytes: int) -> None:
        """Keep about so much of past exchanges, and none for `summary`.

        It is for a caller that diagnoses prompts itself, to call before its first exchange.
        """
        limits = Limits.within(memory_bytes // 8)
        self._analyst = Analyst(self.catalog, self._settings._replace(limits=limits))
        self._pricer = Analyser(self.catalog, limits=limits)
        self._alerts = Alerts(self._buffered_ledger.open_alerts, memory_bytes * 3 // 4)
        self._latest = deque(maxlen=0)

    def digest(self, text: str) -> str:
        """A name for `text` that tells nothing to anyone without the secret."""
        # Unlike `hmac.digest`, this keeps the interpreter lock, which is slow to win back.
        keyed = hmac.new(self._secret, text.encode(errors="surrogatepass"), "sha256")
        return keyed.hexdigest()[:24]

    def workspace_id(self, credential: str) -> str:
        digest = self.digest(f"workspace {credential}")[:16]
        if not (names := self._workspace_names):
            return digest
        return names.get(keys.fingerprint(credential)) or names.get(digest, digest)

    def observe(
        self,
        exchange: Exchange,
        *,
        ping: bool = False,
        ping_saved_usd: float = 0.0,
        size_bytes: int | None = None,
        read_request: ReadRequest | None = None,
    ) -> None:
        """Take an exchange that has ended, and that the caller will not change again.

        `size_bytes` is the length of its request's body, which is otherwise measured here.
        `read_request` gives that body later, on the monitor's thread, in place of `request`.
        """
        if size_bytes is None:
            size_bytes = len(encode(exchange.request))
        observed = _Observation(exchange, ping, ping_saved_usd, read_request)
        if self._worker.put(observed, _ITEM_BYTES + size_bytes, bulky=True):
            return
        # Under overload the bill matters more than the cause.
        self._put(observed._replace(exchange=_figures_of(exchange), read_request=None), _ITEM_BYTES)

    def record(self, diagnosis: Diagnosis) -> None:
        """Take an exchange that the caller has diagnosed itself."""
        self._put(diagnosis, _ITEM_BYTES * (8 if diagnosis.miss else 1))

    def share_rows(self, callback: Callable[[bytes], None]) -> None:
        """Call back with each of this process's rows, without excerpts, for `adopt_row`."""
        self._share = callback

    def adopt_row(self, row: bytes) -> None:
        """Take another replica's row into the ledger and the metrics. It logs no line or alert."""
        self._put(row, _ITEM_BYTES + len(row))

    def watch_entries(self, callback: Callable[[], CacheView]) -> None:
        """Show these entries, not those that the rules predict. Any thread may call back."""
        self._cache_sampler = CacheSampler(callback)

    def cache(self) -> CacheView:
        return self._cache_sampler.view()

    def summary(self) -> Summary:
        """Totals, findings and notes of this process's latest exchanges, as `report` gives them."""
        return summarize(self._latest.copy(), self.catalog)

    def flush(self, timeout_s: float = 30.0) -> bool:
        """Wait until all that was handed in is dealt with, and say whether it is."""
        return self._worker.flush(timeout_s)

    def close(self) -> None:
        atexit.unregister(self.close)
        if not self._worker.close(_DIAGNOSIS_AT_CLOSE_S) and self._apart:
            self._apart.give_up()
        if self._worker.close(_CLOSE_TIMEOUT_S):
            self._buffered_ledger.close()
        else:
            _log.warning("Stopping before every exchange is recorded.")
        if self._apart:
            self._apart.close()
        if self._webhook:
            self._webhook.close()

    def _put(self, item: _Item, size_bytes: int) -> None:
        if not self._worker.put(item, size_bytes):
            self.metrics.dropped.inc()

    def _handle(self, batch: list[_Item]) -> None:
        rows: list[Row] = []
        alerts: list[AlertRow] = []
        batch.sort(key=_start_s, reverse=True)
        while batch:
            try:
                self._handle_item(batch.pop(), rows, alerts)
            except Exception as error:
                log_fault("Recording an exchange", error)
        self.metrics.dropped.inc(self._buffered_ledger.write(rows, alerts))
        if self._unsaved:
            self._unsaved = False
            with self._analysing, suppress(OSError, EOFError):
                (self._apart or self._analyst).save()

    def _handle_item(self, item: _Item, rows: list[Row], alerts: list[AlertRow]) -> None:
        if isinstance(item, bytes):
            rows.append(row := shared_rows.decode(item))
            # A replica that starts reads the whole backlog, which an earlier run has counted.
            if row.start_s >= self.started_s:
                self.metrics.count(to_diagnosis(row), "peer")
            return
        diagnosis = self._diagnose(item) if isinstance(item, _Observation) else item
        diagnosis = scrub(diagnosis, self.digest, self._billed_models, excerpts=self.store_excerpts)
        start_s = time.time() if diagnosis.start_s is None else diagnosis.start_s
        rows.append(row := to_row(diagnosis, self.source, start_s))
        # Counted as stored, so that the metrics agree with the ledger even on absurd counts.
        self.metrics.count(stored := to_diagnosis(row, with_outline=False), "local")
        self.totals.add(stored)
        self._latest.append(stored)
        if diagnosis.reused_tokens is not None:
            self.metrics.reused_tokens.inc(diagnosis.reused_tokens)
        log_lines.log_exchange(row, diagnosis.reused_tokens)
        for alert in self._alerts.observe(row):
            alerts.append(alert)
            self._announce(alert, row)
        if self._share:
            self._share(shared_rows.encode(row))

    def _diagnose(self, observed: _Observation) -> Diagnosis:
        exchange, diagnosis = observed.exchange, None
        resting = self._apart and self._apart.is_resting
        if exchange.unjudged != Unjudged.NOT_DIAGNOSED and not resting:
            try:
                with self._analysing:
                    analyst = self._apart or self._analyst
                    diagnosis = analyst.diagnose(exchange, observed.read_request)
                self._unsaved = True
            except Exception as error:
                log_fault("Diagnosis", error)
        if diagnosis is None:
            self.metrics.undiagnosed.inc()
            diagnosis = self._pricer.observe(_figures_of(exchange))
        diagnosis.ping, diagnosis.ping_saved_usd = observed.ping, observed.ping_saved_usd
        return diagnosis

    def _announce(self, alert: AlertRow, row: Row) -> None:
        if alert.resolved_s is not None:
            log_lines.log_alert(alert)
        elif is_raised_by(alert, row):
            log_lines.log_alert(alert)
            self.metrics.alerts.labels(alert.kind).inc()
            if self._webhook:
                self._webhook.send(alert)

    def _predicted_entries(self) -> CacheView:
        with self._analysing:
            return CacheView((self._apart or self._analyst).live_entries(time.time()))


def _figures_of(exchange: Exchange) -> Exchange:
    return replace(exchange, request=None, prompt=None, unjudged=Unjudged.NOT_DIAGNOSED)


def _start_s(item: _Item) -> float:
    if isinstance(item, bytes):
        return 0.0
    return (item.exchange if isinstance(item, _Observation) else item).start_s or 0.0
