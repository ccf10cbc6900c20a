"""What the playground is asked: send request A, then request B one or more times."""

from typing import Annotated, Literal

import msgspec

from warmfront.errors import InputError

MAX_SCENARIO_BYTES = 2_000_000


class MarkerEdit(msgspec.Struct, frozen=True):
    request: Literal[0, 1]
    block: Annotated[int, msgspec.Meta(ge=0)]


class Scenario(msgspec.Struct, frozen=True, omit_defaults=True):
    requests: tuple[str, str]
    """As typed: a browser that parsed them would reorder keys such as "2" and "1"."""
    gap_s: Annotated[float, msgspec.Meta(ge=0, le=86_400)]
    sends: Annotated[int, msgspec.Meta(ge=2, le=30)]
    cycle_marker: MarkerEdit | None = None
    """A block whose marker goes from none to the short lifetime, to the long one, to none."""


def read_scenario(body: bytes) -> Scenario:
    try:
        return msgspec.json.decode(body, type=Scenario)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"This is not a playground scenario: {error}") from error
