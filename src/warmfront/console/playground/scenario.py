"""What the playground is asked: two requests, and how many like them are sent how far apart."""

from typing import Annotated, Literal

import msgspec

from warmfront.errors import InputError
from warmfront.simulation.estimate import MAX_GAP_S

MAX_SCENARIO_BYTES = 2_000_000
MAX_SENDS = 1_000_000
FIRST_TOKEN_S = 2.0
START_S = 1_798_675_200.0
"""31 December 2026. A fixed day gives fixed prices, so a lesson always comes out the same."""


class MarkerEdit(msgspec.Struct, frozen=True):
    request: Literal[0, 1]
    block: Annotated[int, msgspec.Meta(ge=0)]


class Scenario(msgspec.Struct, frozen=True, omit_defaults=True):
    requests: tuple[str, str]
    """As typed: a browser that parsed them would reorder keys such as "2" and "1"."""
    gap_s: Annotated[float, msgspec.Meta(ge=0, le=MAX_GAP_S)]
    sends: Annotated[int, msgspec.Meta(ge=2, le=MAX_SENDS)]
    shows: str | None = None
    """For a lesson, the cause that B should miss by, or `hit`."""
    cycle_marker: MarkerEdit | None = None
    """A block whose marker goes from none to the short lifetime, to the long one, to none."""


def read_scenario(body: bytes) -> Scenario:
    try:
        return msgspec.json.decode(body, type=Scenario)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"This is not a playground scenario: {error}") from error
