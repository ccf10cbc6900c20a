import pytest

from tests.diagnosis.traffic import cached
from tests.diagnosis.wires import WIRES
from tests.diagnosis.world import World

MODES = pytest.mark.parametrize(
    ("seed", "timed", "billed"), [(0, True, True), (1, False, True), (2, True, False)]
)


@MODES
@pytest.mark.parametrize("wire", WIRES)
def test_healthy_traffic_raises_no_alarm(wire, seed, timed, billed):
    world = World(seed, wire, timed=timed, billed=billed)
    # Where a provider matches tokens and not blocks, the last step is a guess.
    slack_tokens = 128 if wire in ("chat", "gemini") else 0

    for _ in range(50):
        diagnosis, before, _ = world.step(fault_rate=0)

        assert diagnosis.miss is None
        if before and billed:
            read_tokens = diagnosis.billed.read_tokens
            assert diagnosis.predicted.read_tokens == pytest.approx(read_tokens, abs=slack_tokens)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("wire", WIRES)
def test_healthy_bills_alone_raise_no_alarm(wire, seed):
    world = World(seed, wire, bodies=False)

    for _ in range(40):
        assert world.step(fault_rate=0)[0].miss is None


@MODES
@pytest.mark.parametrize("wire", ["anthropic", "invoke", "converse", "responses"])
def test_each_fault_is_named_and_nothing_else_is(wire, seed, timed, billed):
    world = World(seed, wire, timed=timed, billed=billed)

    for _ in range(60):
        diagnosis, before, fault = world.step(fault_rate=0.3)

        miss = diagnosis.miss
        assert (miss and miss.cause) == (fault and fault[0])
        if fault and wire in ("anthropic", "invoke"):
            assert miss.path.startswith(fault[1])
        if fault and billed:
            lost = min(cached(before), cached(diagnosis)) - diagnosis.billed.read_tokens
            assert miss.lost_tokens == lost
