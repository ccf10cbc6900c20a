"""A query's softmax, summed up for each partition of pages and then merged in order of position.

A *summary* is a list of vectors: the weighted sum of the values, then the weights' sums by lane,
then the highest score. Each weight is 2 to the power of its score less that peak.
"""

from typing import Any

from numpy.typing import NDArray

from warmfront.engine.numba.arrays import Floats
from warmfront.engine.numba.runtime import inlined
from warmfront.engine.numba.vectors import (
    WIDTH,
    at_least,
    exp2,
    first_lanes,
    largest,
    load,
    multiply_add,
    splat,
    store,
    total,
)

_TOTALS, _PEAK = -2, -1
_UNSEEN = -3e38


@inlined
def clear(summary: Floats) -> None:
    for vector in range(len(summary) - 1):
        store(summary[vector], 0.0)
    store(summary[_PEAK], _UNSEEN)


@inlined
def weigh(scores: Floats, seen: int, weights: NDArray[Any], summary: Floats) -> None:
    """Begin a partition's summary. Scores after the first `seen` weigh exactly zero."""
    whole, peaks = min(max(seen, 0) // WIDTH, len(scores)), splat(_UNSEEN)
    for page in range(whole):
        peaks = at_least(load(scores[page]), peaks)
    if whole < len(scores):
        peaks = at_least(first_lanes(load(scores[whole]), seen - whole * WIDTH, _UNSEEN), peaks)
    peak, totals = largest(peaks), splat(0.0)
    for page in range(len(scores)):
        powers = exp2(load(scores[page]) - peak)
        if page >= whole:
            powers = first_lanes(powers, seen - page * WIDTH, 0.0)
        totals = totals + powers
        store(weights[page], powers)
    clear(summary)
    store(summary[_TOTALS], totals)
    store(summary[_PEAK], peak)


@inlined
def merge(summary: Floats, later: Floats) -> None:
    """A partition in which the query sees nothing leaves every bit as it was."""
    peak = at_least(load(summary[_PEAK]), load(later[_PEAK]))
    old, new = exp2(load(summary[_PEAK]) - peak), exp2(load(later[_PEAK]) - peak)
    for vector in range(len(summary) - 1):
        store(summary[vector], multiply_add(load(later[vector]), new, load(summary[vector]) * old))
    store(summary[_PEAK], peak)


@inlined
def inverse_total(summary: Floats) -> float:
    inverse: float = 1 / total(load(summary[_TOTALS]))
    return inverse
