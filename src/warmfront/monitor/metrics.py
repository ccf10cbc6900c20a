"""Prometheus metrics. No label names a workspace, and none can grow with what clients send."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from warmfront.diagnosis.results import Cause, Diagnosis, Verdict
from warmfront.diagnosis.totals import Totals, first_token_wait_s
from warmfront.ledger.savings import Saving
from warmfront.monitor.alerts import AlertKind
from warmfront.monitor.cache_view import CacheView

MAX_MODELS = 32
_FIRST_TOKEN_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120)
_TOKEN_KINDS = ("uncached", "read", "short_write", "long_write", "output")
_RESULTS = ("hit", "miss", "write", "uncached", "error", "unjudged")
# Fields of `Totals`, each exported under its own name.
_SUMS = {
    "cost_usd": "Cost of requests and pings.",
    "uncached_cost_usd": "The cost without caching.",
    "break_even_tokens": "Tokens that must be read to repay the premium on writes.",
    "pings": "Keep-warm pings.",
    "ping_cost_usd": "Cost of keep-warm pings.",
    "ping_saved_usd": "Rewrites that pings avoided.",
}


class Metrics:
    def __init__(self, cache: Callable[[], CacheView]) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_CacheCollector(cache))
        ProcessCollector(registry=self.registry)
        self._started_series: set[tuple[str, str]] = set()
        self._models: set[str] = set()
        self._requests = self._by_model("requests", "Requests, by what the cache did.", "result")
        self._verdicts = self._by_model("verdicts", "Requests, by their verdict.", "verdict")
        self._tokens = self._by_model("tokens", "Tokens of requests, by how they billed.", "kind")
        self._misses = self._by_model("misses", "Requests that lost reusable tokens.", "cause")
        self._lost_tokens = self._by_model("lost_tokens", "Reusable tokens not read.", "cause")
        self._lost_usd = self._by_model("lost_usd", "What the misses cost.", "cause")
        self._sums = {name: self._by_model(name, meaning) for name, meaning in _SUMS.items()}
        self._direct_usd = self._counter(
            "gateway_direct_usd", "What the input would have cost sent direct.", "model"
        )
        self._paid_usd = self._counter(
            "gateway_paid_usd", "What it cost, with pings and explicit caches.", "model"
        )
        self._first_token = Histogram(
            "warmfront_first_token_seconds",
            "Time from a request's start to its first token.",
            ("model", "origin", "result"),
            buckets=_FIRST_TOKEN_BUCKETS_S,
            registry=self.registry,
        )
        self.reused_tokens = self._counter(
            "reused_tokens", "Prompt tokens that serve did not compute, however they billed."
        )
        self.alerts = self._counter("alerts", "Alerts raised.", "kind")
        self.dropped = self._counter("ledger_dropped", "Exchanges that the ledger never got.")
        self.undiagnosed = self._counter("undiagnosed", "Exchanges recorded as figures only.")
        self.ledger_up = Gauge(
            "warmfront_ledger_up", "Whether the last write succeeded.", registry=self.registry
        )
        self.waiting = Gauge(
            "warmfront_waiting_requests", "Requests with no answer yet.", registry=self.registry
        )
        for kind in AlertKind:
            self.alerts.labels(kind.value)

    def count(self, diagnosis: Diagnosis, origin: str) -> None:
        """`origin` is `local`, or `peer` for a row that another replica shared."""
        labels, added = self._labels(diagnosis.model, origin), Totals.of([diagnosis])
        for name, counter in self._sums.items():
            _add(counter, getattr(added, name), *labels)
        if not added.requests:
            return
        result = _result_of(diagnosis)
        _add(self._verdicts, 1, *labels, diagnosis.verdict)
        _add(self._requests, 1, *labels, result)
        for kind in _TOKEN_KINDS:
            _add(self._tokens, getattr(added, f"{kind}_tokens"), *labels, kind)
        if miss := diagnosis.miss:
            _add(self._misses, added.misses, *labels, miss.cause)
            _add(self._lost_tokens, added.lost_tokens, *labels, miss.cause)
            _add(self._lost_usd, added.lost_usd, *labels, miss.cause)
        if (wait_s := first_token_wait_s(diagnosis)) is not None and result != "error":
            self._first_token.labels(*labels, result).observe(wait_s)

    def count_saving(self, saving: Saving) -> None:
        model = self._model_label(saving.model)
        _add(self._direct_usd, saving.direct_usd, model)
        _add(self._paid_usd, saving.paid_usd, model)

    def _model_label(self, model: str) -> str:
        if len(self._models) < MAX_MODELS:
            self._models.add(model)
        return model if model in self._models else "other"

    def _labels(self, model: str, origin: str) -> tuple[str, str]:
        labels = (self._model_label(model), origin)
        if labels not in self._started_series:
            self._started_series.add(labels)
            # `rate` misses the first step of a series that does not start at zero.
            for counter, values in (
                (self._requests, _RESULTS),
                (self._verdicts, tuple(Verdict)),
                (self._tokens, _TOKEN_KINDS),
                (self._misses, tuple(Cause)),
                (self._lost_tokens, tuple(Cause)),
            ):
                for value in values:
                    counter.labels(*labels, value)
        return labels

    def _by_model(self, name: str, meaning: str, *labels: str) -> Counter:
        return self._counter(name, meaning, "model", "origin", *labels)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"warmfront_{name}", meaning, labels, registry=self.registry)


def _result_of(diagnosis: Diagnosis) -> str:
    """The verdict, with `new` in two kinds."""
    if (verdict := diagnosis.verdict) is Verdict.NEW:
        return "write" if diagnosis.usage.written_tokens else "uncached"
    return "error" if verdict is Verdict.FAILED else verdict.value


def _add(counter: Counter, amount: float, *labels: str) -> None:
    if amount > 0:
        counter.labels(*labels).inc(amount)


class _CacheCollector(Collector):
    def __init__(self, cache: Callable[[], CacheView]) -> None:
        self._cache = cache

    def collect(self) -> Iterator[GaugeMetricFamily]:
        view = self._cache()
        yield GaugeMetricFamily("warmfront_cache_entries", "Live entries.", len(view.entries))
        yield GaugeMetricFamily(
            "warmfront_cache_tokens",
            "Tokens in live entries. Entries that share a prefix each count it.",
            sum(entry.tokens for entry in view.entries),
        )
        yield GaugeMetricFamily(
            "warmfront_prefill_tokens_left",
            "Prompt tokens that running requests have yet to compute.",
            sum(each.total_tokens - each.done_tokens for each in view.prefills),
        )
        size = GaugeMetricFamily("warmfront_cache_bytes", "Size of the cache.", labels=["tier"])
        for tier, size_bytes in (("memory", view.memory_bytes), ("disk", view.disk_bytes)):
            if size_bytes is not None:
                size.add_metric([tier], size_bytes)
        if size.samples:
            yield size
