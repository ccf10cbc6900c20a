"""Compile the engine's launches, at real models' widths, for a GPU that need not be there."""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from warmfront.engine.torch import kernels, on_gpu
from warmfront.engine.torch.arithmetic import Attention, DeltaInputs

TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}
# Heads, key heads, their size, a window, a cap and sinks: Qwen3, gpt-oss, Gemma 2 and Phi-3.
ATTENTIONS = [
    (32, 8, 128, 0, 0.0, False),
    (64, 8, 64, 128, 0.0, True),
    (16, 8, 256, 4096, 50.0, False),
    (32, 32, 96, 0, 0.0, False),
]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


class Compiler:
    """Stands in for a kernel, and compiles each launch of it."""

    def __init__(self, kernel, target, compiled):
        self.kernel, self.target, self.compiled = kernel, target, compiled

    def __getitem__(self, grid):
        return self.launch

    def launch(self, *arguments, **named):
        options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
        values = dict(zip(self.kernel.arg_names, arguments, strict=False)) | named
        signature, constants, aligned = {}, {}, {}
        for at, parameter in enumerate(self.kernel.params):
            name, value = parameter.name, values[parameter.name]
            if parameter.is_constexpr:
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[name], aligned[(at,)] = TYPES[value.dtype], [["tt.divisibility", 16]]
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        self.compiled.append(triton.compile(source, self.target, options))


def compile_launches(capability, shared_bytes):
    compiled, target = [], GPUTarget("cuda", capability, 32)
    stand_ins = {
        name: Compiler(each, target, compiled)
        for name, each in vars(kernels).items()
        if isinstance(each, triton.JITFunction)
    }
    arithmetic = on_gpu.TritonArithmetic(torch.device("meta"), 64, 256, 128)
    arithmetic.shared_bytes = shared_bytes
    indices = ["slots", "positions", "last_keys", "first_partials", "item_count", "items"]
    indices += ["append_rows", "append_counts", "recurrent_rows"]
    batch = SimpleNamespace(**dict.fromkeys(indices, empty(16, dtype=torch.int32)))
    with mock.patch.object(on_gpu, "kernels", SimpleNamespace(**stand_ins)):
        for rows in (2, 64, 256, 2048):
            for columns, depth in ((4096, 12288), (151_936, 2880)):
                arithmetic.product(empty(rows, depth), empty(columns, depth))
        for rows, weights in ((2, empty(128, 1536, 2048)), (2048, empty(32, 2880, 5760).mT)):
            order, bounds = empty(rows * 4, dtype=torch.int64), empty(129, dtype=torch.int64)
            arithmetic.expert_product(empty(rows, weights.shape[2]), weights, order, bounds)
        for heads, kv_heads, size, window, cap, has_sinks in ATTENTIONS:
            pages, new = empty(9, 32, kv_heads, size), empty(16, kv_heads, size)
            layer = Attention(pages, pages, 0.1, window, cap, empty(heads) if has_sinks else None)
            for is_split in (True, False):
                batch.plan = SimpleNamespace(is_split=is_split, items=[0])
                arithmetic.attend(batch, layer, empty(16, heads, size), new, new)
        shapes = [
            (16, 16, 128),
            (16, 16, 128),
            (16, 32, 128),
            (16, 32),
            (16, 32),
            (9, 32, 128, 128),
        ]
        *inputs, states = (empty(*shape, dtype=torch.float32) for shape in shapes)
        arithmetic.delta_rule(batch, states, DeltaInputs(*inputs))
    return compiled
