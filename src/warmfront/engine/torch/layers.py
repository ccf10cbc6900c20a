"""What is put into transformers' models: paged attention, fixed-order products, the delta net.

A pass is one sequence of rows to transformers, with no cache of its own. The operators here are
opaque to the compiler, and find the pass that is running by themselves. A layer tells them which it
is through a tensor on the CPU, since a plain number would have each layer compiled anew.
"""

# mypy: disable-error-code="untyped-decorator, misc"

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from warmfront.engine.torch.arithmetic import Arithmetic, Attention, DeltaInputs
from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.runtime import Tensor

_functional = torch.nn.functional


class Memory(NamedTuple):
    """What the layers of one engine work on."""

    arithmetic: Arithmetic
    batch: Batch
    attention: Sequence[Attention]
    recurrent: Sequence[tuple[Tensor, Tensor]]
    """For each recurrent layer: every row's last inputs to the convolution, and its state."""


class _Running(threading.local):
    memory: Memory


running = _Running()


@torch.library.custom_op("warmfront::product", mutates_args=())
def _product(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    result = running.memory.arithmetic.product(inputs.reshape(-1, inputs.shape[-1]), weight)
    return result.view(*inputs.shape[:-1], -1)


@_product.register_fake
def _(inputs: Tensor, weight: Tensor) -> Tensor:
    return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])


@torch.library.custom_op("warmfront::expert_product", mutates_args=())
def _expert_product(
    inputs: torch.Tensor, weights: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    return running.memory.arithmetic.expert_product(inputs, weights, order, bounds)


@_expert_product.register_fake
def _(inputs: Tensor, weights: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    return inputs.new_empty(order.shape[0], weights.shape[1])


@torch.library.custom_op("warmfront::attend", mutates_args=())
def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, layer: torch.Tensor
) -> torch.Tensor:
    memory = running.memory
    pages = memory.attention[int(layer)]
    rows = (each.to(pages.keys.dtype) for each in (queries, keys, values))
    return memory.arithmetic.attend(memory.batch, pages, *rows).to(queries.dtype)


@_attend.register_fake
def _(queries: Tensor, keys: Tensor, values: Tensor, layer: Tensor) -> Tensor:
    return queries.new_empty(*queries.shape[:2], values.shape[2])


@torch.library.custom_op("warmfront::recall", mutates_args=())
def _recall(inputs: torch.Tensor, layer: torch.Tensor, taps: int) -> torch.Tensor:
    """Each row's inputs to the convolution, oldest first. The newest are kept for the next pass."""
    batch, rows = running.memory.batch, len(inputs)
    kept = running.memory.recurrent[int(layer)][0]
    back = torch.arange(taps - 1, -1, -1, device=inputs.device)
    within = batch.offsets[:rows, None] - back
    own = inputs[(torch.arange(rows, device=inputs.device)[:, None] - back).clamp(min=0)]
    earlier = kept[batch.recurrent_rows[:rows, None], (within + taps - 1).clamp(max=taps - 2)]
    window = torch.where((within >= 0)[..., None], own, earlier.to(inputs.dtype))
    kept[batch.final_rows[:rows]] = window[:, 1:].float()
    return window.contiguous()


@_recall.register_fake
def _(inputs: Tensor, layer: Tensor, taps: int) -> Tensor:
    return inputs.new_empty(inputs.shape[0], taps, inputs.shape[1])


@torch.library.custom_op("warmfront::delta_rule", mutates_args=())
def _delta_rule(inputs: list[torch.Tensor], layer: torch.Tensor) -> torch.Tensor:
    memory = running.memory
    states = memory.recurrent[int(layer)][1]
    return memory.arithmetic.delta_rule(memory.batch, states, DeltaInputs(*inputs)).contiguous()


@_delta_rule.register_fake
def _(inputs: list[Tensor], layer: Tensor) -> Tensor:
    return inputs[2].new_empty(inputs[2].shape)


def paged_attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`."""
    queries, keys, values = (each[0].transpose(0, 1) for each in (queries, keys, values))
    return _attend(queries, keys, values, module.warmfront_layer)[None], None


def experts(module: Any, hidden: Tensor, picked: Tensor, shares: Tensor) -> Tensor:
    """For transformers' `ExpertsInterface`."""
    picks, each_row = picked.reshape(-1), picked.shape[1]
    ranked, order = picks.sort()
    count = module.down_proj.shape[0]
    bounds = torch.searchsorted(ranked, torch.arange(count + 1, device=picks.device))

    def project(inputs: Tensor, name: str) -> Tensor:
        weights = getattr(module, name)
        weights = weights.transpose(1, 2) if module.is_transposed else weights
        result = _expert_product(inputs, weights, order, bounds)
        return result + getattr(module, f"{name}_bias")[picks] if module.has_bias else result

    if module.has_gate:
        inner = module._apply_gate(project(hidden, "gate_up_proj"))
    else:
        inner = module.act_fn(project(hidden, "up_proj"))
    outputs = project(inner, "down_proj").view(-1, each_row, hidden.shape[1]).float()
    return _sum_in_order(outputs * shares[..., None]).to(hidden.dtype)


def _sum_in_order(terms: Tensor) -> Tensor:
    """Over the second dimension."""
    total = terms[:, 0]
    for at in range(1, terms.shape[1]):
        total = total + terms[:, at]
    return total


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype != inputs.dtype or (weight.is_cuda and weight.dtype == torch.float32):
        return _functional.linear(inputs, weight, bias)
    result = _product(inputs, weight)
    return result if bias is None else result + bias


class _FixedOrderProducts(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if func is _functional.linear else func)(*args, **(kwargs or {}))


def _linear_forward(self: Any, inputs: Tensor) -> Tensor:
    return _linear(inputs, self.weight, self.bias)


def _router_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
    """A router multiplies by its own weight, with no `Linear` to replace."""
    with _FixedOrderProducts():
        return self.plain_forward(*args, **kwargs)


def _delta_net_forward(self: Any, hidden_states: Tensor, **_: Any) -> Tensor:
    """Qwen3.5's recurrent layer. transformers' own would run on from one append into the next."""
    rows, layer = hidden_states[0], self.warmfront_layer
    window = _recall(self.in_proj_qkv(rows), layer, self.conv_kernel_size)
    mixed = _functional.silu(_sum_in_order(window.float() * self.conv1d.weight[:, 0].T))
    queries, keys, values = mixed.split([self.key_dim, self.key_dim, self.value_dim], 1)
    queries, keys = (
        _unit_length(each.reshape(-1, self.num_k_heads, self.head_k_dim))
        for each in (queries, keys)
    )
    rates = _functional.softplus(self.in_proj_a(rows).float() + self.dt_bias)
    inputs = [
        queries * self.head_k_dim**-0.5,
        keys,
        values.reshape(-1, self.num_v_heads, self.head_v_dim),
        (-self.A_log.float().exp() * rates).exp(),
        self.in_proj_b(rows).float().sigmoid(),
    ]
    output = _delta_rule(inputs, layer).to(rows.dtype).view(-1, self.head_v_dim)
    output = self.norm(output, self.in_proj_z(rows).view(-1, self.head_v_dim))
    return self.out_proj(output.view(1, -1, self.value_dim))


def _unit_length(heads: Tensor) -> Tensor:
    return heads * torch.rsqrt((heads * heads).sum(-1, keepdim=True) + 1e-6)


def is_delta_net(module: Any) -> bool:
    return "GatedDeltaNet" in type(module).__name__ and hasattr(module, "in_proj_qkv")


def replace_forward(module: Any) -> None:
    """Give a module our arithmetic, if it is of a kind that needs it."""
    kind: Any = type(module)
    if type(module) is torch.nn.Linear:
        module.__class__ = _with_forward(kind, _linear_forward)
    elif kind.__name__.endswith("Router"):
        module.__class__ = _with_forward(kind, _router_forward)
    elif is_delta_net(module):
        module.__class__ = _with_forward(kind, _delta_net_forward)


@cache
def _with_forward(kind: Any, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "plain_forward": kind.forward})
