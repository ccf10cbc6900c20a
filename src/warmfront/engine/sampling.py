"""`Rows` in main memory, for the CPU engines. Tokens are chosen without sorting the vocabulary."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.choice import Choice, Chosen, Logits, Sampling

GROUP_TOKENS = 256


class ArrayRows:
    """Implements `Rows`."""

    def __init__(self, logits: Logits) -> None:
        self._logits = logits

    def choose(self, rows: Sequence[int], choices: Sequence[Choice]) -> Callable[[], list[Chosen]]:
        pairs = zip(rows, choices, strict=True)
        return lambda: [choose(self._logits[row], choice) for row, choice in pairs]

    def array(self) -> Logits:
        return self._logits


def choose(logits: Logits, choice: Choice) -> Chosen:
    logits = logits[: choice.vocabulary]
    if choice.given is not None:
        token = choice.given
    elif choice.if_likeliest is not None and logits.argmax() == choice.if_likeliest:
        token = choice.if_likeliest
    else:
        token = _sample(_adjusted(logits, choice), choice.sampling, iter(choice.draws))
    if choice.top_logprobs is None:
        return Chosen(token)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    count = min(choice.top_logprobs, len(logits))
    best = _at_least_top(logprobs, count) if count else np.empty(0, np.intp)
    best = best[np.argsort(-logprobs[best], kind="stable")[:count]]
    likeliest = list(zip(best.tolist(), logprobs[best].tolist(), strict=True))
    return Chosen(token, float(logprobs[token]), likeliest)


def _adjusted(logits: Logits, choice: Choice) -> Logits:
    logits = logits.copy()
    if choice.repeated is not None:
        seen, penalty = logits[choice.repeated], choice.repetition
        logits[choice.repeated] = np.where(seen > 0, seen / penalty, seen * penalty)
    if choice.bias:
        logits[list(choice.bias)] += np.fromiter(choice.bias.values(), np.float32)
    if choice.banned:
        logits[list(choice.banned)] = -np.inf
    if choice.allowed is not None:
        bits = np.unpackbits(choice.allowed, count=len(logits), bitorder="little")
        np.putmask(logits, ~bits.view(bool), -np.inf)
    return logits


def _sample(logits: Logits, sampling: Sampling, draws: Iterator[float]) -> int:
    if sampling.is_greedy:
        return int(logits.argmax())
    if not 0 < sampling.top_k < len(logits):
        return _sample_among(logits, sampling, draws)
    best = _at_least_top(logits, sampling.top_k)
    return int(best[_sample_among(logits[best], sampling, draws)])


def _at_least_top(logits: Logits, count: int) -> NDArray[np.intp]:
    """The best tokens, and any that tie with the last of them."""
    return np.flatnonzero(logits >= np.partition(logits, -count)[-count])


def _sample_among(logits: Logits, sampling: Sampling, draws: Iterator[float]) -> int:
    logits -= logits.max()
    logits /= sampling.temperature
    weights = np.exp(logits, out=logits)
    if sampling.top_p < 1:
        nucleus = _nucleus(weights, sampling.top_p)
        nucleus = nucleus[weights[nucleus] >= sampling.min_p]
        return int(nucleus[_draw(weights[nucleus], next(draws))])
    if sampling.min_p:
        weights[weights < sampling.min_p] = 0
    # A running sum is slow, so draw a group of tokens first.
    groups = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_TOKENS))
    start = _draw(groups, next(draws)) * GROUP_TOKENS
    return start + _draw(weights[start : start + GROUP_TOKENS], next(draws))


def _draw(weights: Logits, draw: float) -> int:
    running = weights.cumsum(dtype=np.float64)
    return int(running.searchsorted(draw * running[-1]))


def _nucleus(weights: Logits, top_p: float) -> NDArray[np.intp]:
    """The fewest tokens that hold `top_p` of the weight. The heaviest token weighs 1."""
    wanted = top_p * float(weights.sum())
    for floor in (1e-2, 1e-3, 1e-4, 1e-6, 0.0):
        heavy = np.flatnonzero(weights > floor)
        if weights[heavy].sum() >= wanted:
            break
    heavy = heavy[np.argsort(-weights[heavy])]
    return heavy[: weights[heavy].cumsum(dtype=np.float64).searchsorted(wanted) + 1]
