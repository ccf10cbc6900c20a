import numpy as np
import pytest

from warmfront.chat.base import ReplyOptions
from warmfront.chat.sampling import Sampler
from warmfront.engine.sampling import choose

TOKENS = [3, 255, 256, 699]


def next_token(sampler, logits):
    token = choose(logits, sampler.choice()).token
    sampler.note(token)
    return token


def draws(count, **options):
    logits = np.full(700, -np.inf, np.float32)
    logits[TOKENS] = np.log([0.5, 0.3, 0.15, 0.05]) + 100
    sampler = Sampler(ReplyOptions(**{"seed": 0} | options), {})
    return [next_token(sampler, logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [50, 30, 15, 5]),
        ({"temperature": 0.5}, [2500, 900, 225, 25]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-44}, [1, 0, 0, 0]),
        ({"min_p": 0.4}, [50, 30, 0, 0]),
        ({"min_p": 0.4, "top_p": 0.9}, [50, 30, 0, 0]),
        ({"top_k": -1}, [50, 30, 15, 5]),
        ({"top_k": 2}, [50, 30, 0, 0]),
        ({"top_k": 100}, [50, 30, 15, 5]),
        ({"top_k": 10**9}, [50, 30, 15, 5]),
        ({"top_p": 0.79}, [50, 30, 0, 0]),
        ({"top_p": 0.81}, [50, 30, 15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(options, weights):
    drawn = draws(3000, **options)

    assert set(drawn) == {token for token, weight in zip(TOKENS, weights, strict=True) if weight}
    shares = [drawn.count(token) / len(drawn) for token in TOKENS]
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)


def test_a_nucleus_reaches_far_into_a_long_tail():
    logits = np.linspace(-9, -10, 20_000, dtype=np.float32)
    logits[0] = 0
    weights = np.exp(logits, dtype=np.float64)
    size = (weights.cumsum() < 0.9 * weights.sum()).sum() + 1
    sampler = Sampler(ReplyOptions(top_p=0.9, seed=1), {})

    assert 0.95 * size < max(next_token(sampler, logits) for _ in range(300)) <= size


def test_a_seed_repeats_its_draws_and_no_other_does():
    assert draws(50, seed=7) == draws(50, seed=7)
    assert draws(50, seed=7) != draws(50, seed=-7)
    assert draws(50, seed=None) != draws(50, seed=None)


def greedy(defaults=(), prompt=(), **options):
    sampler = Sampler(ReplyOptions(**options), {"temperature": 0, **dict(defaults)}, prompt)
    return [next_token(sampler, np.float32([3, 2.5, 1.2, -1])) for _ in range(4)]


def test_penalties_count_the_reply_and_only_repetition_counts_the_prompt_too():
    assert greedy(prompt=[0], presence_penalty=1) == [0, 1, 0, 0]
    assert greedy(prompt=[0], frequency_penalty=1) == [0, 1, 0, 1]
    assert greedy(prompt=[0], repetition_penalty=3) == [1, 2, 0, 0]


def test_the_models_defaults_hold_only_where_the_request_is_silent():
    assert greedy({"repetition_penalty": 3}) == [0, 1, 2, 0]
    assert greedy({"repetition_penalty": 3}, repetition_penalty=1) == [0, 0, 0, 0]
