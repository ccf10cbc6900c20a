"""The torch engine's plan of a pass, its choice of tokens, and its kernels as a GPU gets them."""

import random

import numpy as np
import pytest

from warmfront.engine.choice import Choice, Sampling
from warmfront.engine.sampling import choose
from warmfront.engine.torch.plan import Append, plan_pass


def random_appends(rng, most_tokens):
    """States that share pages as those of a pool do: whole ones, from the start on."""
    tables, appends, fresh = [[]], [], iter(rng.sample(range(9000), 9000))
    for _ in range(rng.randrange(1, 12)):
        shared = rng.choice(tables)[: rng.choice([17, 40, 200])]
        start, count = 32 * len(shared) + rng.choice([0, 5, 511, 900]), rng.randint(1, most_tokens)
        pages = shared + [next(fresh) for _ in range(-(-(start + count) // 32) - len(shared))]
        tables.append(pages[: start // 32])
        appends.append(Append(start, rng.choices(range(99), k=count), np.int32(pages)))
    return appends


@pytest.mark.parametrize("seed", range(40))
def test_each_row_gets_each_of_its_own_pages_once(seed):
    rng = random.Random(seed)
    appends, tile_rows = random_appends(rng, rng.choice([1, 20, 90])), rng.choice([9, 16])
    plan, seen = plan_pass(appends, tile_rows), {}
    for first, count, table, low, high in plan.items.tolist():
        assert count <= tile_rows
        for row in range(first, first + count):
            stop = min(high, plan.last_keys[row] + 1)
            for at in range(low // 32, -(-stop // 32)):
                seen.setdefault(row, []).append((at, plan.tables[table + at]))

    for (start, tokens, pages), first in zip(appends, plan.first_rows, strict=True):
        assert plan.ids[first:][: len(tokens)].tolist() == tokens
        for row, at in enumerate(range(start, start + len(tokens)), first):
            assert sorted(seen[row]) == list(enumerate(pages[: at // 32 + 1]))
            assert plan.slots[row] == pages[at // 32] * 32 + at % 32


def test_a_batch_reads_the_spans_that_it_shares_once():
    prefixes = [list(range(64)), list(range(32)) + list(range(100, 132))]
    appends = [Append(2050, [1], np.int32([*prefixes[at % 2], 200 + at])) for at in range(16)]

    items = plan_pass(appends, 16).items

    assert (items[:, 4] - items[:, 3]).sum() == 1024 + 2 * 1024 + 16 * 3


def device_rows(logits):
    import torch

    from support.engine_driver import ON_GPU
    from warmfront.engine.torch.rows import DeviceRows

    return DeviceRows(torch.from_numpy(logits).to("cuda" if ON_GPU else "cpu"), range(len(logits)))


def random_choice(rng, sampling=Sampling()):  # noqa: B008
    some = lambda: rng.sample(range(700), 300)  # noqa: E731
    bits = np.packbits([rng.random() < 0.3 for _ in range(704)], bitorder="little")
    options = {
        "repeated": np.array(some()),
        "bias": {token: rng.uniform(-3, 3) for token in some()},
        "banned": some(),
        "allowed": bits,
        "top_logprobs": rng.randrange(5),
        "given": 5,
    }
    options = {name: value for name, value in options.items() if rng.random() < 0.3}
    return Choice(sampling, (1 - rng.random(), 0.5), 700, repetition=1.5, **options)


@pytest.mark.torch
@pytest.mark.parametrize("seed", range(10))
def test_the_device_chooses_as_the_cpu_engines_do_and_alike_in_any_batch(seed):
    rng, logits = random.Random(seed), np.random.default_rng(seed).normal(0, 3, (24, 720))
    logits = logits.astype(np.float32)
    samplings = [
        Sampling(),
        Sampling(),
        Sampling(0.7),
        Sampling(1, 20, 0.9),
        Sampling(2, 0, 0.5, 0.1),
    ]
    choices = [random_choice(rng, rng.choice(samplings)) for _ in logits]
    choices[0].if_likeliest, choices[1].if_likeliest = int(logits[0, :700].argmax()), 3

    together, rows = device_rows(logits).choose(range(24), choices)(), device_rows(logits)

    for at, (chosen, choice) in enumerate(zip(together, choices, strict=True)):
        assert rows.choose([at], [choice])() == [chosen]
        if choice.sampling.is_greedy:
            expected = choose(logits[at], choice)
            assert chosen.token == expected.token
            assert chosen.logprob == pytest.approx(expected.logprob, abs=1e-4)
            assert np.allclose(chosen.likeliest, expected.likeliest, atol=1e-4)


@pytest.mark.torch
def test_a_batch_that_is_too_large_for_the_memory_left_gets_the_same_tokens(monkeypatch):
    import torch

    def log_softmax(logits, axis, real=torch.Tensor.log_softmax):
        sizes.append(len(logits))
        if len(logits) > 2:
            raise torch.OutOfMemoryError
        return real(logits, axis)

    logits, sizes = np.random.default_rng(0).normal(0, 3, (7, 720)).astype(np.float32), []
    choices = [Choice(Sampling(1), (at / 8, 0.5), top_logprobs=2) for at in range(1, 8)]
    expected = device_rows(logits).choose(range(7), choices)()
    monkeypatch.setattr(torch.Tensor, "log_softmax", log_softmax)

    assert device_rows(logits).choose(range(7), choices)() == expected
    assert sizes == [7, 3, 1, 2, 4, 2, 2]


@pytest.mark.torch
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.8),
        Sampling(1, 5),
        Sampling(1, 0, 0.7),
        Sampling(1.5, 30, 0.6),
        Sampling(1, 0, 1, 0.2),
        Sampling(1, 0, 0),
    ],
)
def test_the_device_draws_in_the_proportions_that_transformers_gives(sampling):
    import torch
    import transformers

    logits = np.random.default_rng(0).normal(0, 2.5, (1, 1000)).astype(np.float32)
    scores = torch.from_numpy(logits) / sampling.temperature
    for warper in (
        transformers.TopKLogitsWarper(sampling.top_k or 1000),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(None, scores)
    choices = [Choice(sampling, ((at + 0.5) / 2000,)) for at in range(2000)]

    tokens = [each.token for each in device_rows(logits).choose([0] * 2000, choices)()]

    shares = np.bincount(tokens, minlength=1000) / 2000
    assert shares == pytest.approx(scores.softmax(1)[0].numpy(), abs=1 / 2000)


@pytest.mark.torch
@pytest.mark.parametrize(("capability", "shared_kib"), [(90, 227), (86, 99)])
def test_the_kernels_compile_for_a_gpu_and_fit_its_shared_memory(capability, shared_kib):
    from tests.engine.ahead_of_time import compile_launches

    compiled = compile_launches(capability, shared_kib << 10)

    names = {"store_rows", "attend", "join_spans", "product", "expert_product", "delta_rule"}
    assert {kernel.name for kernel in compiled} == names
    assert max(kernel.metadata.shared for kernel in compiled) <= shared_kib << 10
