"""OpenVINO on the CPU, attending straight to the pool's pages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.base import (
    CPU_LIBRARY_COSTS,
    EngineInfo,
    Feed,
    Hardware,
    Repeatability,
    State,
)
from warmfront.engine.compression import compression_tag
from warmfront.engine.cores import quota_cores, usable_cores
from warmfront.engine.openvino.graph import GRAPH_VERSION, read_graph, recurrent_inputs, write_graph
from warmfront.engine.openvino.identity import state_fingerprint
from warmfront.engine.openvino.rows import RecurrentRows
from warmfront.engine.openvino.runtime import ov
from warmfront.engine.page_memory import PAGE_TOKENS, Bytes, PagedEngine, PlaneShape
from warmfront.engine.sampling import ArrayRows
from warmfront.errors import InputError
from warmfront.models.checkpoint import Checkpoint, read_checkpoint
from warmfront.models.conversions import convert_once
from warmfront.models.model import Model
from warmfront.models.user_cache import progress

_MAX_RUNNING = 64


class OpenVinoEngine(PagedEngine):
    """Implements `Engine`."""

    def __init__(
        self, model: Model, pool_bytes: int, working_bytes: int, hardware: Hardware
    ) -> None:
        checkpoint = read_checkpoint(model.path)
        config = checkpoint.config
        caches = [
            f"{side}_cache.{layer}"
            for layer in config.attention_layers
            for side in ("key", "value")
        ]
        heads = PlaneShape(lanes=config.num_key_value_heads, token_bytes=2 * config.head_dim)
        self._rows = rows = RecurrentRows(
            recurrent_inputs(config), working_bytes // 4, _MAX_RUNNING
        )
        pool_bytes = max(pool_bytes - rows.count * rows.row_bytes, 0)
        super().__init__([heads] * len(caches), pool_bytes, rows.row_bytes)
        core = ov.Core()
        # In bf16 the delta net's kernel takes twice as long, and rounds its state at every pass.
        has_bf16 = _has_bf16(core) and not config.delta_net
        if hardware.precision == "bf16" and not has_bf16:
            reason = "a hybrid model runs in f32" if config.delta_net else "this CPU has no bf16"
            raise InputError(f"--precision bf16: {reason}.")
        has_bf16 &= hardware.precision != "f32"
        compiled = _compile(core, model, checkpoint, has_bf16, hardware)
        self._request = compiled.create_infer_request()
        for name, plane in zip(caches, self._planes, strict=True):
            pages = plane.pages.view(np.uint16).reshape(
                -1, heads.lanes, PAGE_TOKENS, config.head_dim
            )
            element_type = compiled.input(name).element_type
            self._request.set_tensor(name, ov.Tensor(pages, pages.shape, element_type))
        for name, table in rows.tables.items():
            self._request.set_tensor(name, ov.Tensor(table, shared_memory=True))
        self._frequencies = config.rope_frequencies()
        rounding = compression_tag(checkpoint, hardware.weight_bits)
        self.info = EngineInfo(
            fingerprint=state_fingerprint(model, has_bf16, rounding),
            page_tokens=PAGE_TOKENS,
            page_bytes=self._page_bytes,
            chunk_tokens=512,
            max_running=rows.count,
            # In 32 bits, some CPUs order a matrix product's sums by its number of rows. That moves
            # a logit by a ten-thousandth of their spread, which is not worth a pass for each block.
            repeatability=Repeatability.EXACT_PREFILL if has_bf16 else Repeatability.CLOSE,
            costs=CPU_LIBRARY_COSTS,
            recurrent_pages=self._recurrent_pages,
        )
        if self.total_pages:
            # The first pass repacks the weights, and should not fall to a request.
            state = self.open()
            self.run([Feed(state, [0], decoding=False, want_logits=False)])
            self.close(state)

    def close(self, state: State) -> None:
        super().close(state)
        self._rows.owners.pop(state, None)

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        super().restore(state, data, tokens)
        self._rows.owners.pop(state, None)

    def run(self, feeds: Sequence[Feed]) -> ArrayRows:
        for state in (feed.state for feed in feeds if self._rows.tables):
            if state not in self._rows.owners:
                self._rows.assign(state, self._read_recurrent(state) if state.length else None)
        starts = [feed.state.length for feed in feeds]
        self.extend((feed.state, len(feed.tokens)) for feed in feeds)
        for name, values in self._inputs(feeds, starts).items():
            self._request.set_tensor(name, ov.Tensor(values))
        self._request.infer(share_outputs=True)
        rows = sum(feed.logit_rows for feed in feeds)
        return ArrayRows(self._request.get_output_tensor().data[:rows].copy())

    def _fetch_recurrent(self, state: State, target: Bytes) -> bool:
        if running := state in self._rows.owners:
            np.concatenate(self._rows.parts(state), out=target)
        return running

    def _inputs(self, feeds: Sequence[Feed], starts: list[int]) -> dict[str, NDArray[Any]]:
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        wanted_rows: list[int] = []
        token_ends, page_ends = [0], [0]
        for feed, start in zip(feeds, starts, strict=True):
            tokens += feed.tokens
            pages += feed.state.pages
            wanted_rows += range(len(tokens) - feed.logit_rows, len(tokens))
            if len(feed.tokens) == 1 and not feed.decoding and not self._rows.tables:
                # A lone token would get the decoding kernel, which rounds differently. Its dummy
                # neighbour lands beyond the state's length, where the next token overwrites it.
                # A recurrent state would remember it, but runs in 32 bits, where it matters little.
                tokens.append(tokens[-1])
                if feed.state.length % PAGE_TOKENS == 0:
                    pages.append(self._scratch_page)
            positions += range(start, start + len(tokens) - token_ends[-1])
            token_ends.append(len(tokens))
            page_ends.append(len(pages))
        angles = np.array(positions)[:, None, None, None] * self._frequencies
        indices = {
            "input_ids": tokens,
            "wanted_rows": wanted_rows or [0],
            "past_lens": starts,
            "subsequence_begins": token_ends,
            "block_indices": pages,
            "block_indices_begins": page_ends,
            "max_context_len": max(positions) + 1,
        }
        if self._rows.tables:
            indices |= {
                # The row to read, and the row to write.
                "row_indices": [self._rows.owners[feed.state] for feed in feeds for _ in range(2)],
                "row_indices_begins": range(0, 2 * len(feeds) + 1, 2),
                "row_interval": [0] * len(feeds),
            }
        return {name: np.array(values, np.int32) for name, values in indices.items()} | {
            "cos": np.tile(np.cos(angles).astype(np.float32), 2),
            "sin": np.tile(np.sin(angles).astype(np.float32), 2),
        }


def _compile(
    core: Any, model: Model, checkpoint: Checkpoint, has_bf16: bool, hardware: Hardware
) -> Any:
    threads, bits = hardware.threads, hardware.weight_bits

    def write(folder: Path) -> None:
        write_graph(checkpoint, folder / "model.xml", bits)

    versions = [ov.__version__, GRAPH_VERSION, *compression_tag(checkpoint, bits)]
    folder = convert_once(model, checkpoint, "openvino", versions, write)
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
        "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "PERFORMANCE_HINT": "LATENCY",
    }
    if threads or quota_cores():
        settings |= {
            "INFERENCE_NUM_THREADS": threads or usable_cores(),
            "ENABLE_CPU_PINNING": False,
        }
    with progress(f"Loading {model.name}"):
        graph = read_graph(core, checkpoint.config, folder / "model.xml")
        return core.compile_model(graph, "CPU", settings)


def _has_bf16(core: Any) -> bool:
    return bool(core.get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16)
