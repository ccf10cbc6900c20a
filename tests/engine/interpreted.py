"""The Triton kernels against naive arithmetic. test_torch.py runs this with TRITON_INTERPRET=1."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from support.engine_driver import start
from tests.engine.architectures import write_architecture
from warmfront.engine.torch.arithmetic import Attention
from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.on_gpu import TritonArithmetic
from warmfront.engine.torch.plan import Append, plan_pass

CPU = torch.device("cpu")
HEADS, KV_HEADS, KEY_SIZE, VALUE_SIZE = 6, 2, 24, 16


@pytest.fixture
def arithmetic(monkeypatch):
    def matmul(left, right, dtype):
        """NumPy's own rounds a row by its place in the tile, which a tensor core does not."""
        return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)

    monkeypatch.setattr(np, "matmul", matmul)
    torch.manual_seed(0)
    return TritonArithmetic(CPU, HEADS, VALUE_SIZE, 4)


def naive_attention(layer, query, pages, position, last_key):
    keys, values = (
        each[pages].flatten(0, 1)[: last_key + 1].repeat_interleave(3, 1) for each in layer[:2]
    )
    scores = torch.einsum("hd,khd->hk", query, keys) * layer.scale
    if layer.cap:
        scores = layer.cap * torch.tanh(scores / layer.cap)
    weights = scores.double().exp()
    if layer.window:
        weights[:, : max(position - layer.window + 1, 0)] = 0
    total = weights.sum(1) + (0 if layer.sinks is None else layer.sinks.exp())
    return torch.einsum("hk,khd->hd", (weights / total[:, None]).float(), values)


@pytest.mark.parametrize(("window", "cap", "has_sinks"), [(0, 0.0, False), (530, 2.0, True)])
def test_attention_is_right_and_the_same_bits_split_or_whole(arithmetic, window, cap, has_sinks):
    planes = torch.randn(41, 64 * (KEY_SIZE + VALUE_SIZE)).split(
        [64 * KEY_SIZE, 64 * VALUE_SIZE], 1
    )
    pool = [plane.unflatten(1, (32, KV_HEADS, -1)) for plane in planes]
    layer = Attention(*pool, 0.3, window, cap, torch.randn(HEADS) + 5 if has_sinks else None)
    shared = list(range(32))
    appends = [
        Append(1030, [0] * 2, np.int32([*shared, 32])),
        Append(3, [0] * 25, np.int32([33])),
        Append(1024, [0], np.int32([*shared, 34])),
        Append(509, [0] * 6, np.int32([*shared[:15], 35, 36])),
    ]
    for first, _, pages in appends:
        for each in pool:
            each[pages[first // 32], first % 32 :] = torch.nan
    new = [torch.randn(48, heads, size) for heads, size in ((6, 24), (2, 24), (2, 16))]
    batch, results = Batch(CPU, 64, 256, 40, 0), []
    for most in (256, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("warmfront.engine.torch.plan.SHORT_PASS_TOKENS", most)
            plan = plan_pass(appends, 21, both_ways=[(3, 510, 514)])
        assert plan.is_split == bool(most)
        batch.load(plan, appends, 48, [])
        results.append(arithmetic.attend(batch, layer, *new))

    assert torch.equal(*results)
    assert not results[0][34:].any()
    for at, (first, tokens, pages) in enumerate(appends):
        for row, position in enumerate(range(first, first + len(tokens)), plan.first_rows[at]):
            last_key = 513 if 510 <= position < 514 else position
            expected = naive_attention(layer, new[0][row], pages.tolist(), position, last_key)
            assert_close(results[0][row], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 17, 70, 2200])
@pytest.mark.parametrize(("columns", "depth"), [(300, 272), (1, 64)])
def test_a_product_is_right_whatever_its_tiles(arithmetic, rows, columns, depth):
    inputs, weight = torch.randn(rows, depth), torch.randn(columns, depth)
    assert_close(arithmetic.product(inputs, weight), inputs @ weight.T, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 40])
def test_each_pick_meets_its_own_expert(arithmetic, rows):
    inputs, weights = torch.randn(rows, 48), torch.randn(6, 48, 70).mT
    picks = torch.tensor([0, 2, 2, 2, 5])[torch.randint(5, (rows * 2,))]
    ranked, order = picks.sort()

    result = arithmetic.expert_product(
        inputs, weights, order, torch.searchsorted(ranked, torch.arange(7))
    )

    expected = torch.einsum("pk,pnk->pn", inputs.repeat_interleave(2, 0), weights[picks])
    assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_a_hybrid_with_experts_passes_its_trial_on_the_kernels(tmp_path):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1}
    folder = write_architecture(tmp_path, "qwen3_5_moe_text", linear_num_value_heads=2, **sizes)

    engine = start(folder, "torch-f32")

    assert isinstance(engine._arithmetic, TritonArithmetic)
    assert engine.trial.error < 1e-4
