"""What a reply is expected to say next."""

import random

import numpy as np
import pytest

from warmfront.server.scheduling.ngram_drafter import NgramDrafter


def after(prompt, reply):
    drafter = NgramDrafter([], np.int32(prompt), 300, overhead=1, guess_share=0.07)
    for token in reply:
        drafter.add(token)
    return drafter


def test_equal_matches_vote():
    assert after([1, 5, 9, 1, 5, 8, 1, 6, 7], [1]).guess(1, cost=0.01) == [5]


def test_a_longer_match_outvotes_several_short_ones():
    assert after([3, 2, 1, 6, 1, 5, 1, 5, 1, 5], [3, 2, 1]).guess(1, cost=0.01) == [6]


def test_a_copy_goes_on_after_a_token_that_was_replaced():
    file = list(range(100, 160))

    assert after(file, [*file[:20], 7]).guess(3, cost=0.01) == file[21:24]


def test_a_loop_goes_round():
    assert after([9], [1, 2, 3] * 4).guess(7, cost=0.01) == [1, 2, 3, 1, 2, 3, 1]


@pytest.mark.parametrize("seed", range(20))
def test_a_long_draft_is_what_short_ones_would_have_guessed_in_turn(seed):
    """Otherwise timings, which choose the length, could change which tokens are checked."""
    choose = random.Random(seed)
    prompt, reply = (choose.choices(range(4), k=size) for size in (300, choose.randint(1, 200)))
    draft, stepping = after(prompt, reply).guess(64, cost=0), after(prompt, reply)

    assert len(draft) == 64
    for token in draft:
        assert stepping.guess(1, cost=0) == [token]
        stepping.add(token)
