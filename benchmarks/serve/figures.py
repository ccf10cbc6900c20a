"""Take samples in turn, and print figures and targets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from benchmarks.serve.prompts import Prompts

Sample = TypeVar("Sample")


class Run(NamedTuple):
    """What a section is to measure."""

    prompts: Prompts
    tokens: int
    cold_rounds: int
    hit_rounds: int
    precision: str | None = None


def in_turn(
    contenders: Mapping[str, Callable[[], Sample]], rounds: int, settle: Callable[[], None]
) -> dict[str, list[Sample]]:
    """Each round starts with another contender, so that drift and order fall on all alike."""
    samples, names = defaultdict(list), list(contenders)
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            settle()
            samples[name].append(contenders[name]())
    return {name: samples[name] for name in names}


def figure(label: str, values: Iterable[float], unit: str) -> float:
    """Print the median and the range, and return the median. For "ms", give seconds."""
    values, scale = list(values), 1000 if unit == "ms" else 1
    low, middle, high = (scale * choose(values) for choose in (min, median, max))
    spread = f"({low:,.1f} to {high:,.1f}, n={len(values)})" if len(values) > 1 else ""
    print(f"  {label:<58}{middle:>10,.1f} {unit:<9}{spread}".rstrip(), flush=True)
    return median(values)


def target(
    label: str, value: float, *, at_least: float | None = None, at_most: float | None = None
) -> None:
    met = value >= at_least if at_most is None else value <= at_most
    bound = f">= {at_least:g}" if at_most is None else f"<= {at_most:g}"
    verdict = "met" if met else "MISSED"
    print(f"* {label:<58}{value:>10.3g} {bound:<9}{verdict}", flush=True)
