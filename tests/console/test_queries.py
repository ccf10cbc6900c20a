import time

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

from tests.monitor.traffic import MODEL, diagnosis, exchange, miss, request
from warmfront.console.routes import console_routes, routes
from warmfront.console.sources import LogConsole
from warmfront.diagnosis.results import Cause
from warmfront.errors import InputError
from warmfront.monitor import CacheView, LiveEntry
from warmfront.web.guard import BrowserGuard

OVERVIEW = "/console/api/overview"
DATA_PATHS = [OVERVIEW, "/console/api/misses", "/console/api/presets", "/console", "/metrics"]
OFF_LOOPBACK = "0.0.0.0"


def client_of(route_list):
    app = BrowserGuard(Starlette(routes=route_list), bound_host="127.0.0.1")
    return TestClient(app, base_url="http://127.0.0.1")


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def log_routes(diagnoses, **options):
    return console_routes(LogConsole(diagnoses), **options)


def fill(monitor, *diagnoses):
    for each in diagnoses:
        monitor.record(each)
    assert monitor.flush()


def test_an_empty_console(monitor):
    overview = client_of(routes(monitor)).get(OVERVIEW).json()

    assert (overview["empty"], overview["window"], len(overview["series"])) == (True, "hour", 61)
    assert overview["totals"]["read_ratio"] is overview["keep_warm"] is None


def test_totals_findings_and_keep_warm(monitor):
    fill(
        monitor,
        diagnosis(written=2000, wait_s=2),
        diagnosis(read=2000, wait_s=0.25, ping_saved_usd=0.0069),
        diagnosis(read=2000, wait_s=0.75),
        diagnosis(written=2000, wait_s=4, miss=miss()),
        diagnosis(read=2000, ping=True),
    )
    client = client_of(routes(monitor))
    overview = client.get(OVERVIEW).json()

    verdicts = overview["totals"].pop("verdicts")
    assert verdicts == {"hit": 2, "miss": 1, "new": 1, "failed": 0, "unjudged": 0}
    assert overview["totals"] == pytest.approx(
        {
            "clear": False,
            "predicted_requests": 0,
            "lost_seconds": None,
            "input_cost_usd": 2 * 0.00753 + 2 * 0.00063 + 0.00213,
            "uncached_input_cost_usd": 4 * 0.00603,
            "requests": 4,
            "unpriced_requests": 0,
            "failed_requests": 0,
            "unjudged": 0,
            "dropped_systems": 0,
            "misses": 1,
            "input_tokens": 40,
            "cache_read_input_tokens": 4000,
            "cache_creation_input_tokens": 4000,
            "output_tokens": 400,
            "lost_tokens": 2000,
            "cost_usd": 2 * 0.00903 + 3 * 0.00213,
            "uncached_cost_usd": 4 * 0.00753,
            "lost_usd": 0.0069,
            "read_ratio": 4000 / 4040,
            "write_amortization": 1,
            "break_even": 0.25 / 0.9,
            "hit_first_token_s": 0.5,
            "miss_first_token_s": 3,
        }
    )
    assert overview["keep_warm"] == pytest.approx(
        {"pings": 1, "missed_pings": 0, "spent_usd": 0.00213, "saved_usd": 0.0069}
        | {"net_usd": 0.00477}
    )
    assert sum(bucket["requests"] for bucket in overview["series"]) == 4
    assert [each["cause"] for each in overview["recent"]][:2] == [None, "system_changed"]
    (finding,) = overview["findings"]
    (found,) = client.get("/console/api/misses", params={"finding": finding["id"]}).json()["misses"]
    assert (finding["path"], finding["pattern"]) == ("system.0.text", "timestamp")
    assert (found["offset"], found["before"], found["outline"][0]["changed"]) == (14, None, True)


@pytest.mark.parametrize(
    ("params", "requests"),
    [
        ({}, 3),
        ({"window": "day"}, 4),
        ({"window": "week"}, 5),
        ({"model": "other"}, 1),
        ({"workspace": "acme", "window": "week"}, 4),
        ({"workspace": "zenith", "model": "other"}, 0),
        ({"workspace": "' OR 1 = 1 --"}, 0),
    ],
)
def test_windows_and_filters(monitor, params, requests):
    ages_s = (3590, 86000, 7 * 86400 - 99, 8 * 86400)
    older = [diagnosis(start_s=time.time() - age_s, miss=miss()) for age_s in ages_s]
    others = [diagnosis(model="other", miss=miss()), diagnosis(workspace="zenith", miss=miss())]
    fill(monitor, *older, *others)

    overview = client_of(routes(monitor)).get(OVERVIEW, params=params).json()

    assert overview["totals"]["requests"] == len(overview["recent"]) == requests
    assert sum(each["requests"] for each in overview["findings"]) == requests
    assert (overview["models"], overview["workspaces"]) == ([MODEL, "other"], ["acme", "zenith"])


@pytest.mark.parametrize(("age_s", "window"), [(9, "hour"), (4000, "day"), (90_000, "week")])
def test_it_opens_on_the_shortest_window_with_traffic(monitor, age_s, window):
    fill(monitor, diagnosis(start_s=time.time() - age_s))

    overview = client_of(routes(monitor)).get(OVERVIEW).json()

    assert (overview["window"], overview["totals"]["requests"]) == (window, 1)


def test_an_alert_is_active_while_its_fault_shows_and_once_across_a_restart(open_monitor):
    def misses(*ages_s, **fields):
        return [diagnosis(start_s=time.time() - s, miss=miss(), **fields) for s in ages_s]

    before, after = open_monitor(), open_monitor()
    fill(before, *misses(3000, 2990, 2980, workspace="stopped"))
    fill(before, *misses(2000, 1990, 1980, 1200, 400, workspace="lasting"))
    fill(before, *misses(90, 80, 70, workspace="restarted"))
    fill(after, *misses(60, 50, 40, workspace="restarted"))
    fill(after, *misses(30, 29, 28, workspace="fixed"))
    fill(after, *[diagnosis(read=2000, workspace="fixed") for _ in range(5)])

    alerts = client_of(routes(after)).get(OVERVIEW).json()["alerts"]

    assert [(alert["workspace"], alert["active"]) for alert in alerts] == [
        ("fixed", False),
        ("restarted", True),
        ("restarted", False),
        ("lasting", True),
        ("stopped", False),
    ]


def test_a_model_without_a_price_is_not_shown_as_free(monitor):
    fill(monitor, diagnosis(model="local", cost=None, written=9, miss=miss(lost_usd=None)))

    overview = client_of(routes(monitor)).get(OVERVIEW).json()

    assert overview["totals"]["cost_usd"] is overview["findings"][0]["lost_usd"] is None
    assert overview["causes"] == [
        {"cause": "system_changed", "requests": 1, "lost_tokens": 2000, "lost_usd": None}
    ]


def test_a_proxy_shows_the_entries_that_the_rules_predict(monitor):
    body = request(model=f"{MODEL}-20250929")
    monitor.observe(exchange(body, time.time() - 20, written=2600))
    monitor.observe(exchange(body, time.time() - 10, read=2600))
    monitor.flush()

    overview = client_of(routes(monitor)).get(OVERVIEW, params={"model": body["model"]}).json()

    (entry,) = overview["cache"]["entries"]
    assert (entry["tokens"], entry["reads"], entry["tier"]) == (2600, 1, "provider")
    assert 200 < entry["left_s"] <= 290


def test_bad_requests_get_a_message(monitor):
    client = client_of(routes(monitor))

    assert "hour, day, week" in client.get(f"{OVERVIEW}?window=year").json()["error"]["message"]
    assert client.post("/console/api/playground", content=b"[").status_code == 400
    assert client.post("/console/v1/messages").status_code == 404


def test_a_damaged_ledger_is_named(open_monitor, tmp_path):
    (tmp_path / "ledger.sqlite").write_text("no database " * 99)

    response = client_of(routes(open_monitor("."))).get(OVERVIEW)

    assert (response.status_code, "not a database" in response.text) == (503, True)


def test_off_loopback_everything_needs_the_admin_key(monitor):
    client = client_of(routes(monitor, bound_host=OFF_LOOPBACK))
    key = (monitor.state_dir / "admin-key").read_text().strip()

    for path in DATA_PATHS:
        assert client.get(path).status_code == 401
        assert client.get(path, params={"key": key}).status_code == 401
        assert client.get(path, headers=bearer(key[:-1])).status_code == 401
        assert client.get(path, headers={"x-api-key": "é".encode()}).status_code == 401
        assert client.get(path, headers=bearer(key)).status_code == 200
    assert client.post("/console/api/playground", json={}).status_code == 401


def test_a_chosen_admin_key_is_needed_on_loopback_too(monitor, monkeypatch):
    monkeypatch.setenv("WARMFRONT_ADMIN_KEY", "0123456789abcdef")
    client = client_of(routes(monitor))

    for path in DATA_PATHS:
        assert client.get(path).status_code == 401
        assert client.get(path, headers=bearer("0123456789abcdef")).status_code == 200
    monkeypatch.setenv("WARMFRONT_ADMIN_KEY", "admin")
    with pytest.raises(InputError, match="at least 16"):
        routes(monitor)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"x-forwarded-for": "203.0.113.9"}, 401),
        ({"forwarded": "for=203.0.113.9"}, 401),
        ({"origin": "https://example.com"}, 403),
        ({"host": "example.com"}, 403),
    ],
)
def test_loopback_is_open_only_to_this_machines_user(monitor, headers, status):
    client = client_of(routes(monitor))

    for path in DATA_PATHS:
        response = client.get(path, headers=headers)
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers
        if status != 403:
            assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
            assert response.headers["cache-control"] == "no-store"


@pytest.mark.parametrize("source", ["serve", "proxy"])
def test_a_workspace_sees_only_itself(monitor, source):
    own = monitor.workspace_id("key-a")
    theirs = {"workspace": "zenith", "model": "zenith-model", "written": 2000, "miss": miss()}
    fill(monitor, diagnosis(workspace=own, miss=miss()), *[diagnosis(**theirs)] * 5)
    entry = LiveEntry(b"k", "zenith", "zenith-model", 2000, 1, 300, time.time() + 300)
    monitor.watch_entries(lambda: CacheView([entry], 4096))
    workspace_of = {"key-a": own}.get if source == "serve" else None
    client = client_of(routes(monitor, workspace_of=workspace_of))
    admin = bearer((monitor.state_dir / "admin-key").read_text().strip())
    everything = client.get(OVERVIEW, headers=admin).json()
    params = {"workspace": "zenith", "finding": everything["findings"][0]["id"]}

    overview = client.get(OVERVIEW, params=params, headers=bearer("key-a"))
    misses = client.get("/console/api/misses", params=params, headers={"x-api-key": "key-a"})

    assert (len(everything["alerts"]), everything["cache"]["count"]) == (1, 1)
    assert "zenith" not in overview.text + misses.text
    assert overview.json()["totals"]["requests"] == len(misses.json()["misses"]) == 1
    assert overview.json()["cache"]["memory_bytes"] is None
    assert client.get("/metrics", headers=bearer("key-a") | {"via": "1.1 tls"}).status_code == 403
    assert client.get(OVERVIEW, headers=bearer("key-b")).status_code == 401
    assert client.get(OVERVIEW).status_code == (401 if source == "serve" else 200)


def test_a_key_that_the_provider_refused_opens_nothing(monitor):
    fill(monitor, diagnosis(workspace=monitor.workspace_id("bad"), status=401, billed=None))
    client = client_of(routes(monitor, bound_host=OFF_LOOPBACK))

    assert client.get(OVERVIEW, headers=bearer("bad")).status_code == 401


@pytest.mark.parametrize("gap_s", [0, 7, 40 * 86400, None])
def test_logs_of_any_span_or_without_times(gap_s):
    diagnoses = [
        diagnosis(
            start_s=None if gap_s is None else 1.7e9 + n * gap_s,
            file="a.jsonl",
            line=n + 5,
            miss=miss(Cause.EXPIRED) if n == 40 else None,
        )
        for n in range(100)
    ]
    client = client_of(log_routes(diagnoses))

    overview = client.get(OVERVIEW).json()
    params = {"finding": overview["findings"][0]["id"]}
    (found,) = client.get("/console/api/misses", params=params).json()["misses"]

    assert (overview["totals"]["requests"], overview["timed"]) == (100, gap_s is not None)
    assert len(overview["series"]) <= 62
    assert (found["file"], found["line"]) == ("a.jsonl", 45)


def test_the_console_over_no_logs_is_empty_and_stays_on_loopback():
    assert client_of(log_routes([])).get(OVERVIEW).json()["empty"]
    with pytest.raises(InputError, match="WARMFRONT_ADMIN_KEY"):
        log_routes([], bound_host=OFF_LOOPBACK)
