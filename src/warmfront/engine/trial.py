"""A short run that shows whether an engine computes a model rightly, and how repeatably."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from warmfront.engine.base import Engine, Feed
from warmfront.engine.choice import Logits
from warmfront.models.model import Model
from warmfront.models.tokenizer import TextTokenizer

COMPARED_ROWS = 12
_PIECE_TOKENS = 200


class Trial(NamedTuple):
    error: float
    """A typical row's distance from the expected logits, in their standard deviations."""
    is_exact: bool
    """Whether a cold pass and a hit in pieces, beside another state, gave the same bits."""


def trial_prompt(model: Model, tokens: int) -> list[int]:
    """Plain text. A trained model's logits for random tokens would turn on every rounding."""
    lines = (f"On day {day} the river rose to {day * 7 % 23} feet." for day in range(1, tokens))
    return TextTokenizer(model.tokenizer_json).ids(" ".join(lines))[:tokens]


def run_trial(engine: Engine, prompt: list[int], expected: Logits) -> Trial:
    """`expected` are the prompt's last `COMPARED_ROWS` rows of logits. It must fit in a pass."""
    state = engine.open()
    cold = engine.run([Feed(state, prompt, decoding=False, want_logits=True)]).array()
    engine.close(state)

    head, state, other = len(prompt) - COMPARED_ROWS, engine.open(), engine.open()
    for start, stop in pairwise([*range(0, head, _PIECE_TOKENS), head]):
        engine.run([Feed(state, prompt[start:stop], decoding=False, want_logits=False)])
    snapshot = engine.snapshot(state, head)
    engine.close(state)
    state, rows = engine.open(snapshot), []
    for at, token in enumerate(prompt[head:]):
        beside = [Feed(other, prompt[: at + 1], False, False)] if at in (0, 1, 8) else []
        rows.append(engine.run([*beside, Feed(state, [token], True, True)]).array()[0])
    for each in (state, snapshot, other):
        engine.close(each)

    errors = (np.array(rows) - expected).std(axis=1) / expected.std(axis=1)
    cold_error = (cold[0] - expected[-1]).std() / expected[-1].std()
    # The median, since a router's near tie may fall the other way in a row or two. For the same
    # reason the cold pass, which has one row only, is judged more mildly.
    error = np.maximum(np.median(errors), cold_error / 4)
    return Trial(float(error), np.array_equal(cold[0], rows[-1]))
