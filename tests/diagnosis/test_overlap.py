from tests.monitor.traffic import diagnosis
from warmfront.diagnosis.overlap import without_copies


def test_a_load_tests_equal_bills_are_each_matched_once():
    logged, recorded = (
        [diagnosis(read=2000, start_s=1e9 + n / 10 + late_s) for n in range(20_000)]
        for late_s in (0, 0.05)
    )

    assert len(without_copies(logged, recorded)) == 20_000
