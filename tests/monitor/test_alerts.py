import itertools

import pytest

from tests.monitor.traffic import miss, row
from warmfront.diagnosis.results import Cause
from warmfront.monitor.alerts import Alerts, is_raised_by

HIT = {"read": 2000}
STAMPED = {"written": 2000, "miss": miss()}


def play(*steps, gap_s=10.0):
    """(request number, alert) for each alert that these requests raise or resolve."""
    alerts = Alerts()
    rows = [row(start_s=number * gap_s, **step) for number, step in enumerate(steps, 1)]
    return [
        (number, alert)
        for number, each in enumerate(rows, 1)
        for alert in alerts.observe(each)
        if is_raised_by(alert, each) or alert.resolved_s is not None
    ]


def raised(*steps, **options):
    return [(n, alert.kind) for n, alert in play(*steps, **options) if alert.resolved_s is None]


def test_a_timestamp_raises_one_alert_however_long_it_lasts():
    ((number, alert),) = play(*[HIT] * 40, *[STAMPED] * 500)

    assert number == 43
    assert (alert.kind, alert.cause, alert.path, alert.pattern) == (
        "reads_at_zero",
        "system_changed",
        "system.0.text",
        "timestamp",
    )
    assert alert.message == (
        "Reads stay at zero on a repeated prefix of 2,000 tokens: system_changed at "
        "system.0.text (timestamp). Move it below the last marker. It has cost $0.0207 so far."
    )


def test_a_timestamp_behind_cached_tools_is_noticed():
    assert raised(*[STAMPED | {"read": 90_000}] * 100) == [(3, "reads_at_zero")]


@pytest.mark.parametrize("read", [2000, 1200])
def test_a_healthy_neighbour_neither_hides_nor_repeats_an_alert(read):
    steps = [STAMPED, *[{"read": read, "conversation": "other"}] * 30] * 10

    assert [(n, alert.kind) for n, alert in play(*steps, gap_s=1)] == [(63, "reads_at_zero")]


def test_a_fault_that_comes_back_after_its_fix_is_a_new_incident():
    changes = play(*[STAMPED] * 4, *[HIT] * 5, *[STAMPED] * 4)

    assert [(n, alert.resolved_s) for n, alert in changes] == [(3, None), (9, 90.0), (12, None)]
    assert changes[0][1].id == changes[1][1].id != changes[2][1].id


@pytest.mark.parametrize(("read", "ends"), [(2000, 8), (1200, 23)])
def test_among_one_off_conversations_five_hits_end_it_if_they_read_what_was_lost(read, ends):
    broken = [STAMPED | {"conversation": f"a{n}"} for n in range(3)]
    changes = play(*broken, *[{"read": read, "conversation": f"b{n}"} for n in range(80)], gap_s=60)

    assert [(n, alert.resolved_s is not None) for n, alert in changes] == [(3, False), (ends, True)]


def test_a_timestamp_that_changes_once_a_minute_is_one_incident_until_two_changes_fail_to_come():
    changes = play(*[STAMPED, *[HIT] * 59] * 10, *[HIT] * 100, gap_s=1)

    assert [(n, alert.kind) for n, alert in changes] == [
        (121, "recurring_miss"),
        (661, "recurring_miss"),
    ]
    assert changes[1][1].resolved_s == 661


@pytest.mark.parametrize(
    ("steps", "resolved"), [([HIT] * 5, 1), ([HIT] * 4, 0), ([STAMPED, *[HIT] * 9], 0)]
)
def test_hits_after_a_restart_resolve_what_the_last_process_left_open(steps, resolved):
    ((_, left),) = play(*[STAMPED] * 3)
    alerts = Alerts([left])

    changes = [alert for step in steps for alert in alerts.observe(row(start_s=60.0, **step))]

    if STAMPED in steps:
        # The fault showed again, so it is still the same incident.
        assert {(each.id, each.time_s, each.misses) for each in changes} == {(left.id, 30.0, 4)}
    else:
        assert changes == [left._replace(resolved_s=60.0)] * resolved


def test_each_workspace_has_its_own_incident():
    changes = play(*[STAMPED, STAMPED | {"workspace": "zenith"}] * 9)

    assert [alert.workspace for _, alert in changes] == ["acme", "zenith"]


@pytest.mark.parametrize("cause", [Cause.BELOW_MINIMUM, Cause.NO_MARKER, Cause.UNEXPLAINED])
def test_markers_that_neither_read_nor_write(cause):
    assert raised(*[{"uncached": 900, "miss": miss(cause, 800)}] * 99) == [
        (3, "markers_do_nothing")
    ]


def test_a_repeated_prefix_without_markers_reads_nothing():
    step = {"uncached": 2000, "markers": 0, "miss": miss(Cause.NO_MARKER)}

    assert raised(*[step] * 9) == [(3, "reads_at_zero")]


def test_scattered_misses_that_halve_the_read_ratio():
    flaky = [HIT, {"written": 2000, "miss": miss(Cause.EVICTED)}]
    changes = play(*[HIT] * 40, *flaky * 100, *[HIT] * 20)

    assert [(n, alert.kind, alert.cause) for n, alert in changes] == [
        (60, "read_ratio_dropped", "evicted"),
        (260, "read_ratio_dropped", "evicted"),
    ]
    assert "fell from 100% to 50%" in changes[0][1].message


def test_writes_that_are_never_read():
    ((number, alert),) = play(*[{"written": 2000}] * 300)

    assert (number, alert.kind, alert.cause) == (61, "writes_not_paying_off", None)
    assert "122,000 tokens were written and 0 read, where 33,889 would break even" in alert.message


def test_writes_that_always_expire_first():
    ((_, alert),) = play(*[{"written": 2000, "miss": miss(Cause.EXPIRED)}] * 60, gap_s=400)

    assert (alert.kind, alert.cause) == ("writes_not_paying_off", "expired")


HEALTHY = {
    "cold burst": [{"written": 2000, "miss": miss(Cause.CONCURRENT_WRITE)}] * 15 + [HIT] * 90,
    "new conversations": [HIT] * 40 + [{"written": 2000}] * 25 + [HIT] * 90,
    "pauses": [{"written": 2000, "miss": miss(Cause.EXPIRED)}, HIT, HIT] * 50,
    "a prompt edited now and then": [STAMPED | {"miss": miss(pattern=None)}, *[HIT] * 20] * 9,
    "a timestamp that costs little": [STAMPED, *[HIT] * 400] * 4,
    "a rare provider miss": [{"written": 9, "miss": miss(Cause.UNEXPLAINED, 9)}, *[HIT] * 9] * 9,
    "a young conversation": [
        {"uncached": n + 50, "miss": miss(Cause.BELOW_MINIMUM, n)} for n in range(100, 1000, 100)
    ],
    "many young conversations": [
        {
            "uncached": n + 50,
            "conversation": f"c{c}",
            "miss": miss(Cause.BELOW_MINIMUM, n) if n else None,
        }
        for n in (0, 300, 600)
        for c in range(200)
    ],
    "no caching at all": [{"uncached": 50, "markers": 0}] * 200,
    "failed requests": [STAMPED | {"billed": None, "status": 529}] * 50,
    "pings that miss": [STAMPED | {"ping": True}] * 50,
}


@pytest.mark.parametrize(("name", "gap_s"), list(itertools.product(HEALTHY, [0.1, 20])))
def test_healthy_traffic_raises_nothing(name, gap_s):
    assert play(*HEALTHY[name], gap_s=gap_s) == []
