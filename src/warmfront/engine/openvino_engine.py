"""The default engine: OpenVINO on the CPU, with paged attention over a pool that we own."""

import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmfront.engine.base import EngineInfo, Feed, Logits, Model, State
from warmfront.engine.checkpoint import Checkpoint, read_checkpoint
from warmfront.engine.openvino_graph import GRAPH_VERSION, read_graph, write_graph
from warmfront.engine.openvino_runtime import ov
from warmfront.engine.pages import PagePool
from warmfront.engine.storage import build_once, digest_of, progress

PAGE_TOKENS = 32  # Fixed by the CPU plugin.
_CHUNK_TOKENS = 512
_MAX_RUNNING = 64
_TOUCH_AHEAD_BYTES = 256 << 20
_TOUCH_STEP_BYTES = 2 << 20


class OpenVinoEngine:
    """Implements `Engine`."""

    def __init__(self, model: Model, pool_bytes: int, context_tokens: int) -> None:
        checkpoint = read_checkpoint(model.path)
        layout = checkpoint.layout
        self._request, arithmetic = _compile(model, checkpoint)
        # One plane for each layer's keys, and one for its values, at 16 bits.
        planes = [
            f"{side}_cache.{layer}"
            for layer in range(layout.num_hidden_layers)
            for side in ("key", "value")
        ]
        page_shape = (layout.num_key_value_heads, PAGE_TOKENS, layout.head_dim)
        page_bytes = 2 * len(planes) * int(np.prod(page_shape))
        self._pool = PagePool(pool_bytes // page_bytes, PAGE_TOKENS, self._copy_page)
        self._spare_page = self._pool.total_pages
        self._memory = _reserve((len(planes), self._pool.total_pages + 1, *page_shape))
        self._touched = (0, 0)
        for name, plane in zip(planes, self._memory, strict=True):
            element_type = self._request.get_compiled_model().input(name).element_type
            self._request.set_tensor(name, ov.Tensor(plane, plane.shape, element_type))
        self._frequencies = np.tile(layout.rope_frequencies(), 2)
        self._vocabulary_size = checkpoint.tensors["token_embd.weight"].shape[0]
        self.info = EngineInfo(
            fingerprint=digest_of(model.fingerprint, ov.__version__, GRAPH_VERSION, arithmetic),
            page_tokens=PAGE_TOKENS,
            page_bytes=page_bytes,
            chunk_tokens=_CHUNK_TOKENS,
            max_running=_MAX_RUNNING,
            max_snapshots=1 << 20,
            split_sensitive=False,
        )

    @property
    def total_pages(self) -> int:
        return self._pool.total_pages

    @property
    def free_pages(self) -> int:
        return self._pool.free_pages

    def open(self, prefix: State | None = None) -> State:
        return self._pool.open(prefix)

    def snapshot(self, state: State, length: int) -> State:
        return self._pool.snapshot(state, length)

    def close(self, state: State) -> None:
        self._pool.close(state)

    def run(self, feeds: Sequence[Feed]) -> list[Logits | None]:
        starts = [feed.state.length for feed in feeds]
        self._pool.extend((feed.state, len(feed.tokens)) for feed in feeds)
        for name, values in self._inputs(feeds, starts).items():
            self._request.set_tensor(name, ov.Tensor(values))
        self._request.infer(share_outputs=True)
        rows = iter(self._request.get_output_tensor().data)
        return [next(rows).copy() if feed.want_logits else None for feed in feeds]

    def export(self, state: State, start: int, stop: int) -> bytes:
        pages = self._memory[:, state.pages[start // PAGE_TOKENS : self._pool.pages_for(stop)]]
        return pages.tobytes()

    def restore(self, state: State, data: bytes, tokens: int) -> None:
        first = len(state.pages)
        pages = np.frombuffer(data, np.uint16).reshape(
            len(self._memory), self._pool.pages_for(tokens), *self._memory.shape[2:]
        )
        self._pool.extend([(state, tokens)])
        self._memory[:, state.pages[first:]] = pages

    def tidy(self) -> bool:
        return False

    def _copy_page(self, source: int, target: int) -> None:
        self._memory[:, target] = self._memory[:, source]

    def _inputs(self, feeds: Sequence[Feed], starts: list[int]) -> dict[str, NDArray[Any]]:
        tokens: list[int] = []
        positions: list[int] = []
        pages: list[int] = []
        token_ends, page_ends, wanted_rows = [0], [0], []
        for feed, start in zip(feeds, starts, strict=True):
            tokens += feed.tokens
            pages += feed.state.pages
            if feed.want_logits:
                wanted_rows.append(len(tokens) - 1)
            if len(feed.tokens) == 1 and not feed.decoding:
                # A lone token would get the decoding kernel, which rounds differently. Its dummy
                # neighbour lands beyond the state's length, where the next token overwrites it.
                tokens.append(tokens[-1])
                if feed.state.length % PAGE_TOKENS == 0:
                    pages.append(self._spare_page)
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
        return {name: np.array(values, np.int32) for name, values in indices.items()} | {
            "cos": np.cos(angles).astype(np.float32),
            "sin": np.sin(angles).astype(np.float32),
        }


def _compile(model: Model, checkpoint: Checkpoint) -> tuple[Any, str]:
    """A request on the compiled graph, and a name for the arithmetic that it uses."""

    def convert(folder: Path) -> None:
        with progress(f"Converting {model.name} for OpenVINO (only this once)"):
            write_graph(checkpoint, folder / "model.xml")

    key = digest_of(model.fingerprint, ov.__version__, GRAPH_VERSION)
    folder = build_once(f"openvino/{key[:32]}", convert)
    core = ov.Core()
    has_bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",
        "KV_CACHE_PRECISION": "bf16" if has_bf16 else "f16",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        "PERFORMANCE_HINT": "LATENCY",
    }
    with progress(f"Loading {model.name}"):
        graph = read_graph(core, checkpoint.layout, folder / "model.xml")
        compiled = core.compile_model(graph, "CPU", settings)
    processor = core.get_property("CPU", "FULL_DEVICE_NAME")
    return compiled.create_infer_request(), f"{processor} {settings}"


def _reserve(shape: tuple[int, ...]) -> NDArray[np.uint16]:
    """Zeroed address space, which becomes real memory only where it is written."""
    memory = mmap.mmap(-1, 2 * int(np.prod(shape)), access=mmap.ACCESS_COPY)
    return np.frombuffer(memory, np.uint16).reshape(shape)
