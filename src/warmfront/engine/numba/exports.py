"""Pages hold blocks, but an export has each token's values together, as OpenVINO's does.

An export's axes are the layer, key or value, the head, the token and the channel.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.numba.arrays import Integers
from warmfront.engine.numba.runtime import entry_point
from warmfront.engine.numba.vectors import WIDTH

Halves = NDArray[Any]


@entry_point
def gather(cache: Halves, places: Halves, pages: Integers, export: Halves) -> None:
    for layer, side, head, token in np.ndindex(export.shape[:4]):
        blocks, where = cache[layer, side, pages[token // WIDTH], head], places[side, token % WIDTH]
        row = export[layer, side, head, token]
        for at in range(len(row)):
            row[at] = blocks[where[at]]


@entry_point
def scatter(cache: Halves, places: Halves, pages: Integers, export: Halves) -> None:
    for layer, side, head, token in np.ndindex(export.shape[:4]):
        blocks, where = cache[layer, side, pages[token // WIDTH], head], places[side, token % WIDTH]
        row = export[layer, side, head, token]
        for at in range(len(row)):
            blocks[where[at]] = row[at]
