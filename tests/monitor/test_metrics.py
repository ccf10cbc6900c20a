import json
import time
from importlib.resources import files

import pytest
import yaml
from prometheus_client import generate_latest

from tests.monitor.traffic import MODEL, diagnosis, exchange, miss, request
from tests.programs import promtool
from warmfront.diagnosis.results import Cause
from warmfront.ledger import read_ledger
from warmfront.monitor import CacheView, LiveEntry
from warmfront.monitor.metrics import MAX_MODELS

RULES = str(files("warmfront.monitor") / "alert-rules.yml")


@pytest.fixture
def busy(monitor):
    monitor.record(diagnosis(read=2000, wait_s=0.1, ping_saved_usd=0.5))
    monitor.record(diagnosis(written=2000, wait_s=3, miss=miss()))
    monitor.record(diagnosis(read=2000, ping=True))
    monitor.record(diagnosis(status=529, billed=None, predicted=None, cost=None))
    live = LiveEntry(b"a", "acme", MODEL, 2000, 1, 300, time.time() + 300, 4096)
    monitor.watch_entries(lambda: CacheView([live, live._replace(expires_s=0)], 4096, 0))
    monitor.flush()
    return monitor


def test_the_figures(busy):
    def value(name, **labels):
        by_model = {"model": MODEL, "origin": "local"} | labels
        return busy.metrics.registry.get_sample_value(f"warmfront_{name}", by_model)

    assert value("tokens_total", kind="read") == value("tokens_total", kind="short_write") == 2000
    assert value("misses_total", cause="system_changed") == value("pings_total") == 1
    assert value("misses_total", cause="expired") == 0
    assert value("requests_total", result="error") == 1
    assert value("cost_usd_total") == pytest.approx(2 * 0.00213 + 0.00903)
    assert value("break_even_tokens_total") == pytest.approx(2000 * 0.25 / 0.9)
    assert value("first_token_seconds_sum", result="miss") == pytest.approx(3)
    assert value("ping_saved_usd_total") == 0.5
    text = generate_latest(busy.metrics.registry).decode()
    assert "warmfront_cache_entries 1.0" in text
    assert 'warmfront_cache_bytes{tier="memory"} 4096.0' in text
    assert "acme" not in text


def test_clients_cannot_add_series_without_end(monitor):
    for n in range(3 * MAX_MODELS):
        monitor.record(diagnosis(model=f"model-{n}", workspace=f"w{n}"))
    monitor.flush()

    samples = [sample for family in monitor.metrics.registry.collect() for sample in family.samples]
    assert len({sample.labels.get("model", "other") for sample in samples}) == MAX_MODELS + 1


def test_promtool_accepts_the_metrics_and_the_rules(busy):
    promtool("check", "metrics", stdin=generate_latest(busy.metrics.registry))
    promtool("check", "rules", RULES)


def scrapes(monitor, minutes):
    """The series that Prometheus would hold, had it scraped once for each list of exchanges."""
    series = {}
    for minute, exchanges in enumerate(minutes):
        for fields in exchanges:
            monitor.record(diagnosis(**fields))
        monitor.flush()
        for line in generate_latest(monitor.metrics.registry).decode().splitlines():
            name, _, value = line.rpartition(" ")
            if name.startswith("warmfront_") and "_created" not in name:
                series.setdefault(name, ["_"] * minute).append(value)
    return [{"series": name, "values": " ".join(values)} for name, values in series.items()]


HITS = [{"read": 2000}] * 2


@pytest.mark.parametrize(
    ("minutes", "firing"),
    [
        ([[{"written": 2000}]] + [HITS] * 44, []),
        (
            [HITS] * 30 + [[{"written": 2000, "miss": miss()}]] * 15,
            ["ReadRatioDropped", "ReadsAtZero"],
        ),
        ([[{"written": 2000}] * 2] * 45, ["WritesNotPayingOff"]),
        ([[{"uncached": 900, "miss": miss(Cause.BELOW_MINIMUM, 800)}]] * 45, ["MarkersDoNothing"]),
    ],
)
def test_the_rules_fire_on_the_metrics_as_exported(monitor, tmp_path, minutes, firing):
    with open(RULES) as stream:
        names = [rule["alert"] for rule in yaml.safe_load(stream)["groups"][0]["rules"]]
    checks = [
        {
            "expr": f'count(ALERTS{{alertname="{name}", alertstate="firing"}}) or vector(0)',
            "eval_time": "44m",
            "exp_samples": [{"labels": "{}", "value": int(name[len("Warmfront") :] in firing)}],
        }
        for name in names
    ]
    test = {"interval": "1m", "input_series": scrapes(monitor, minutes), "promql_expr_test": checks}
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [RULES], "tests": [test]}))

    promtool("test", "rules", str(tmp_path / "test.yml"))


def test_a_refused_model_is_named_only_once_the_provider_has_billed_it(monitor):
    now_s = time.time()
    typed = (f"{MODEL}-canary", f"canary/{MODEL}")
    for n, model in enumerate(typed):
        monitor.observe(exchange(request(model=model), now_s + n, status=404, usage=None))
    monitor.observe(exchange(request(), now_s + 2, written=2600))
    monitor.observe(exchange(request(), now_s + 3, status=429, usage=None))
    monitor.flush()

    assert [row.model for row in read_ledger(monitor.ledger)] == ["unknown"] * 2 + [MODEL] * 2
    assert b"canary" not in generate_latest(monitor.metrics.registry)
