"""`Arithmetic` in plain PyTorch, for a CPU.

A library sums in an order that suits the shapes that it is given. So each call here has a shape
that depends on the row's own position at most, and not on the pass.
"""

from itertools import groupby, pairwise
from typing import Any

import torch

from warmfront.engine.page_memory import PAGE_TOKENS
from warmfront.engine.torch.arithmetic import Attention, DeltaInputs
from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.runtime import Tensor

TILE_ROWS = 16
_functional = torch.nn.functional
_ACTIVATIONS = {_functional.silu, _functional.gelu, _functional.softplus}
_ACTIVATIONS |= {torch.sigmoid, torch.Tensor.sigmoid}


class WideActivations(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Compute activations in 64 bits, where their last bit does not matter.

    PyTorch gives the elements that do not fill a vector other code, which rounds differently. Which
    elements those are depends on the count of rows and of threads.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ACTIVATIONS and not (kwargs or {}).get("inplace"):
            return func(args[0].double(), *args[1:], **(kwargs or {})).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class PlainArithmetic:
    def product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        rows = len(inputs)
        tiles = _functional.pad(inputs, (0, 0, 0, -rows % TILE_ROWS)).contiguous().split(TILE_ROWS)
        return torch.cat([_functional.linear(tile, weight) for tile in tiles])[:rows]

    def expert_product(
        self, inputs: Tensor, weights: Tensor, order: Tensor, bounds: Tensor
    ) -> Tensor:
        result, per_input = (
            inputs.new_empty(len(order), weights.shape[1]),
            len(order) // len(inputs),
        )
        for expert, (start, stop) in enumerate(pairwise(bounds.tolist())):
            if start < stop:
                picks = order[start:stop]
                result[picks] = self.product(inputs[picks // per_input], weights[expert])
        return result

    def attend(
        self, batch: Batch, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        slots = batch.slots[: batch.rows]
        layer.keys[slots // PAGE_TOKENS, slots % PAGE_TOKENS] = keys
        layer.values[slots // PAGE_TOKENS, slots % PAGE_TOKENS] = values
        result = queries.new_zeros(*queries.shape[:2], values.shape[2])
        last_keys = batch.plan.last_keys.tolist()
        for (start, tokens, pages), first in zip(batch.appends, batch.plan.first_rows, strict=True):
            past = [each[torch.from_numpy(pages)].flatten(0, 1) for each in layer[:2]]
            for each in past:
                each[start + len(tokens) :] = 0  # It may be anything, even NaN.
            shift = start - int(first)
            tiles = groupby(
                range(first, first + len(tokens)),
                lambda row, shift=shift: ((row + shift) // TILE_ROWS, last_keys[row] // TILE_ROWS),  # type: ignore[misc]
            )
            for (tile, last_tile), members in tiles:
                rows = list(members)
                own = slice(rows[0], rows[-1] + 1)
                lanes = slice((own.start + shift) % TILE_ROWS, (rows[-1] + shift) % TILE_ROWS + 1)
                padded = queries.new_zeros(TILE_ROWS, *queries.shape[1:])
                positions = tile * TILE_ROWS + torch.arange(TILE_ROWS)
                limits = positions.clone()
                padded[lanes], limits[lanes] = queries[own], batch.last_keys[own]
                low = max(tile * TILE_ROWS - layer.window, 0) if layer.window else 0
                seen = slice(low, (last_tile + 1) * TILE_ROWS)
                at = torch.arange(seen.start, seen.stop)
                visible = at <= limits[:, None]
                if layer.window:
                    visible &= at > positions[:, None] - layer.window
                result[own] = _attend(layer, padded, past[0][seen], past[1][seen], visible)[lanes]
        return result

    def delta_rule(self, batch: Batch, states: Tensor, inputs: DeltaInputs) -> Tensor:
        values, result = inputs.values, torch.zeros_like(inputs.values)
        group = values.shape[1] // inputs.keys.shape[1]
        queries, keys = (each.repeat_interleave(group, 1)[..., None] for each in inputs[:2])
        for append, first in zip(batch.appends, batch.plan.first_rows.tolist(), strict=True):
            state = states[int(batch.recurrent_rows[first])]
            for row in range(first, first + len(append.tokens)):
                state *= inputs.decays[row, :, None, None]
                change = (values[row] - (state * keys[row]).sum(1)) * inputs.betas[row, :, None]
                state += keys[row] * change[:, None]
                result[row] = (state * queries[row]).sum(1)
        return result


def _attend(
    layer: Attention, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor
) -> Tensor:
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    if layer.sinks is None and not layer.cap:
        output = _functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=layer.scale, enable_gqa=True
        )
        return output[0].transpose(0, 1)
    heads, kv_heads = queries.shape[1], keys.shape[1]
    grouped = queries.reshape(kv_heads, -1, queries.shape[3]).float()
    scores = (grouped @ keys[0].float().mT * layer.scale).view(heads, TILE_ROWS, -1)
    if layer.cap:
        scores = torch.tanh(scores / layer.cap) * layer.cap
    scores = scores.masked_fill(~visible, -torch.inf)
    if layer.sinks is not None:
        scores = torch.cat([scores, layer.sinks.view(-1, 1, 1).expand(-1, TILE_ROWS, 1)], 2)
    weights = scores.softmax(2)[..., : keys.shape[2]].reshape(kv_heads, -1, keys.shape[2])
    return (weights @ values[0].float()).view(heads, TILE_ROWS, -1).transpose(0, 1)
