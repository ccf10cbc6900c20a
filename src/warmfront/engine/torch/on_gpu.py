"""`Arithmetic` on a GPU: the Triton kernels, and the tiles that they are launched with."""

from typing import Any

import torch
import triton

from warmfront.engine.torch import kernels
from warmfront.engine.torch.arithmetic import TILE_LANES, Attention, DeltaInputs
from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.plan import MAX_PARTIALS
from warmfront.engine.torch.runtime import Tensor

_DELTA_COLUMNS = 32


class TritonArithmetic:
    def __init__(self, device: Any, heads: int, value_size: int, max_running: int) -> None:
        """`heads` and `value_size` are the largest of any layer."""
        self.shared_bytes, self._programs = 96 << 10, 2  # In Triton's interpreter.
        if device.type == "cuda":
            gpu = torch.cuda.get_device_properties(device)
            self.shared_bytes = gpu.shared_memory_per_block_optin
            self._programs = 2 * gpu.multi_processor_count
        self._max_running = max_running
        self._scores_at = MAX_PARTIALS * heads * value_size
        size = self._scores_at + 2 * MAX_PARTIALS * heads
        self._partials = torch.empty(size, dtype=torch.float32, device=device)

    def product(self, inputs: Tensor, weight: Tensor) -> Tensor:
        rows, (columns, depth) = len(inputs), weight.shape
        tiles, result = self._tiles(rows, columns, depth), inputs.new_empty(rows, columns)
        programs = triton.cdiv(rows, tiles["BM"]) * triton.cdiv(columns, tiles["BN"])
        kernels.product[(programs,)](
            result, inputs.contiguous(), weight, rows, columns, depth, *weight.stride(), **tiles
        )
        return result

    def expert_product(
        self, inputs: Tensor, weights: Tensor, order: Tensor, bounds: Tensor
    ) -> Tensor:
        picks, (experts, columns, depth) = len(order), weights.shape
        tiles = self._tiles(min(triton.cdiv(picks, experts), 256), columns, depth)
        result = inputs.new_empty(picks, columns)
        # Each expert that was picked may end with a tile that is not full.
        grid = picks // tiles["BM"] + min(experts, picks), triton.cdiv(columns, tiles["BN"])
        kernels.expert_product[grid](
            result, inputs.contiguous(), weights, order, bounds,
            experts, triton.next_power_of_2(experts), picks // len(inputs),
            columns, depth, *weights.stride(), **tiles,
        )  # fmt: skip
        return result

    def attend(
        self, batch: Batch, layer: Attention, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        (rows, heads, key_size), (_, kv_heads, value_size) = queries.shape, values.shape
        key_block, value_block = _block(key_size), _block(value_size)
        page_stride, is_split = layer.keys.stride(0), batch.plan.is_split
        for new, pages in ((keys, layer.keys), (values, layer.values)):
            new, size = new if new.stride(2) == 1 else new.contiguous(), new.shape[2]
            kernels.store_rows[rows, kv_heads](
                new, pages, batch.slots, *new.stride()[:2],
                page_stride, kv_heads, size, _block(size), num_warps=1,
            )  # fmt: skip
        # Without `join_spans`, nothing would be written to the rows that are padding.
        result = (queries.new_empty if is_split else queries.new_zeros)(rows, heads, value_size)
        has_sinks = layer.sinks is not None
        sinks = layer.sinks if has_sinks else result
        step = 64 if max(key_block, value_block) <= 128 else 32
        room = self.shared_bytes - 2 * TILE_LANES * (key_block + step)
        stages = max(min(room // (2 * step * (key_block + value_block)), 5), 1)
        programs = self._programs if is_split else len(batch.plan.items) * kv_heads
        kernels.attend[(programs,)](
            result, self._partials, queries.contiguous(), layer.keys, layer.values, sinks,
            batch.positions, batch.last_keys, batch.first_partials, batch.item_count, batch.items,
            layer.scale, page_stride, heads, kv_heads, key_size, value_size, key_block, value_block,
            TILE_LANES, step, layer.window, layer.cap, has_sinks, is_split, self._scores_at,
            num_warps=4, num_stages=stages,
        )  # fmt: skip
        if is_split:
            kernels.join_spans[rows, heads](
                result, self._partials, sinks, batch.last_keys, batch.first_partials,
                heads, value_size, value_block, has_sinks, self._scores_at, num_warps=1,
            )  # fmt: skip
        return result

    def delta_rule(self, batch: Batch, states: Tensor, inputs: DeltaInputs) -> Tensor:
        (rows, key_heads, key_size), (_, heads, value_size) = inputs.keys.shape, inputs.values.shape
        result = inputs.values.new_zeros(rows, heads, value_size)
        grid = min(rows, self._max_running), heads, triton.cdiv(value_size, _DELTA_COLUMNS)
        kernels.delta_rule[grid](
            result, *(each.contiguous() for each in inputs), states,
            batch.append_rows, batch.append_counts, batch.recurrent_rows,
            states.stride(0), key_heads, heads, key_size, value_size, _block(key_size),
            _DELTA_COLUMNS, num_warps=4,
        )  # fmt: skip
        return result

    def _tiles(self, rows: int, columns: int, depth: int) -> dict[str, int]:
        """With few rows, narrow tiles give every multiprocessor some of the weights to read."""
        if rows <= 16:
            tile = (16, 32, 256, 2, 6) if columns <= 4096 else (16, 64, 128, 4, 5)
        elif rows <= 64:
            tile = (64, 32, 256, 4, 4) if columns <= 4096 else (64, 64, 128, 4, 5)
        elif rows <= 256:
            tile = (64, 64, 128, 4, 5) if columns <= 6144 else (128, 128, 64, 4, 4)
        else:
            tile = 128, 256, 64, 8, 4
        height, width, step, warps, stages = tile
        step = min(step, _block(depth))
        stages = max(min(stages, self.shared_bytes // (2 * step * (height + width))), 1)
        return {"BM": height, "BN": width, "BK": step, "num_warps": warps, "num_stages": stages}


def _block(size: int) -> int:
    """Triton's blocks are powers of two, and its products need 16 at least."""
    return max(int(triton.next_power_of_2(size)), 16)
