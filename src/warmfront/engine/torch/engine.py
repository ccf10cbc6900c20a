"""The torch engine. On a GPU its layers are compiled, and short passes are CUDA graphs."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np
import torch

from warmfront.engine.base import (
    CPU_COSTS,
    GPU_COSTS,
    BadFeedError,
    EngineInfo,
    Feed,
    Hardware,
    OutOfMemoryError,
    Repeatability,
    State,
)
from warmfront.engine.cores import cpu_flags, usable_cores
from warmfront.engine.hardware import default_host_bytes, memory_budgets, sees_nvidia_gpu
from warmfront.engine.page_memory import PAGE_TOKENS
from warmfront.engine.torch import layers
from warmfront.engine.torch.arithmetic import TILE_LANES, Arithmetic
from warmfront.engine.torch.batch import Batch
from warmfront.engine.torch.host import HostPages
from warmfront.engine.torch.image_layouts import image_layout, processor_settings
from warmfront.engine.torch.network import Network
from warmfront.engine.torch.on_cpu import TILE_ROWS, PlainArithmetic, WideActivations
from warmfront.engine.torch.pages import DevicePages, PageLayout
from warmfront.engine.torch.plan import SHORT_PASS_TOKENS, Append, Ints, plan_pass
from warmfront.engine.torch.rows import DeviceRows
from warmfront.engine.torch.runtime import Tensor, first_line, gpu_obstacle, to_device
from warmfront.engine.torch.vision import Vision, both_ways, rotary_positions
from warmfront.engine.trial import COMPARED_ROWS, run_trial, trial_prompt
from warmfront.errors import InputError
from warmfront.models.model import Model
from warmfront.models.user_cache import digest_of, progress

logger = logging.getLogger(__name__)

ARITHMETIC_VERSION = 1
"""Raise it when a change here would give other keys and values."""
# None has one row, for which the layers would be compiled anew.
_GRAPH_ROWS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, SHORT_PASS_TOKENS)
_TOLERANCES = {torch.bfloat16: 0.15, torch.float32: 0.005}


class TorchEngine(DevicePages):
    """Implements `Engine`."""

    def __init__(
        self,
        model: Model,
        cache_bytes: int | None,
        working_bytes: int | None,
        context_tokens: int,
        hardware: Hardware,
    ) -> None:
        device, dtype = _device_for(hardware)
        on_gpu = device.type == "cuda"
        chunk_tokens, max_running = (2048, 128) if on_gpu else (512, 64)
        # On a GPU it is long enough for both kinds of attention, and for several spans.
        prompt = trial_prompt(model, max(min(1100 if on_gpu else 48, context_tokens), 32))
        with progress(f"Loading {model.name}"):
            self._network = network = Network(model, device, dtype, context_tokens)
            expected = network.plain_logits(prompt, COMPARED_ROWS).float().cpu().numpy()
            layout = PageLayout(*network.use_pages(), dtype)
        images = image_layout(model)
        self._vision = images and Vision(network, images, device)
        # A pass goes on to the end of an image whose tokens see each other.
        self._max_rows = chunk_tokens + getattr(network.module.config, "mm_tokens_per_image", 0)
        self._arithmetic = _arithmetic(device, layout, max_running)
        free_bytes = _free_bytes(network, chunk_tokens, max_running) if on_gpu else None
        cache_bytes, working_bytes = memory_budgets(cache_bytes, working_bytes, free_bytes)
        pool_bytes, rows = cache_bytes + working_bytes, 0
        if free_bytes is not None and not 0 < pool_bytes <= free_bytes:
            raise InputError(
                f"The GPU has {max(free_bytes, 0) / 2**30:.1f} GiB left for --cache-memory and "
                "--working-memory together. Lower them, or choose a smaller model."
            )
        if row_bytes := layout.recurrent_pages * layout.page_bytes:
            rows = max_running = max(min(working_bytes // 4 // row_bytes, max_running), 2)
            pool_bytes -= rows * row_bytes
        pages = max(pool_bytes // layout.page_bytes, 0)
        trial_pages = len(prompt) // PAGE_TOKENS + 4 + layout.recurrent_pages
        super().__init__(layout, device, max(pages, trial_pages), rows)
        table_pages = max_running * min(context_tokens // PAGE_TOKENS + 4, self.total_pages)
        self._batch = Batch(device, self._max_rows + TILE_ROWS, table_pages, self.total_pages, rows)
        self._memory = layers.Memory(
            self._arithmetic, self._batch, self.attention_layers(), self.recurrent_layers()
        )
        self._tile_rows = min(TILE_LANES * x.kv_heads // x.heads for x in layout.attention)
        self._activations = nullcontext if on_gpu else WideActivations
        self._tables: dict[State, Ints] = {}
        self._graphs: dict[int, tuple[Any, Tensor]] = {}
        host_bytes = hardware.host_bytes
        host_bytes = default_host_bytes() if on_gpu and host_bytes is None else host_bytes
        self.host = None if host_bytes is None else HostPages(self, host_bytes)
        self.info = EngineInfo(
            fingerprint=_fingerprint(model, network, device, dtype),
            page_tokens=PAGE_TOKENS,
            page_bytes=layout.page_bytes,
            chunk_tokens=chunk_tokens,
            max_running=max_running,
            repeatability=Repeatability.EXACT,
            costs=GPU_COSTS._replace(overlaps=True) if on_gpu else CPU_COSTS,
            recurrent_pages=layout.recurrent_pages,
            on_device=on_gpu,
        )
        if on_gpu:
            with progress("Compiling for this GPU (slowest the first time)"):
                self._compile()
        self._try_out(prompt, expected, _TOLERANCES[dtype])
        self.total_pages = pages

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs)

    def close(self, state: State) -> None:
        super().close(state)
        self._tables.pop(state, None)
        if self._vision:
            self._vision.forget(state)

    def run(self, feeds: Sequence[Feed]) -> DeviceRows:
        if sum(len(feed.tokens) for feed in feeds) > self._max_rows:
            raise ValueError("a pass has too many tokens")
        # A tokenizer may have more tokens than its model. On a GPU, a bad index would end every
        # later pass too.
        for feed in feeds:
            for token in (min(feed.tokens), max(feed.tokens)):
                if token >= self._network.vocabulary or (token < 0 and not feed.images):
                    raise BadFeedError(feed.state, f"This model has no token {token}.")
        try:
            return self._run(feeds)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(first_line(error)) from None

    def tidy(self) -> bool:
        return self.host is not None and self.host.pin_ahead()

    def _run(self, feeds: Sequence[Feed]) -> DeviceRows:
        patches = self._vision.patches(feeds) if self._vision else []
        recurrent_rows = [self.row_of(feed.state) for feed in feeds if self.info.recurrent_pages]
        self.extend((feed.state, len(feed.tokens)) for feed in feeds)
        appends = [
            Append(feed.state.length - len(feed.tokens), feed.tokens, self._table(feed.state))
            for feed in feeds
        ]
        plan = plan_pass(appends, self._tile_rows, both_ways(feeds, appends))
        plan.ids.clip(min=0, out=plan.ids)
        rotary = rotary_positions(feeds, plan)
        wanted = [
            first + row
            for feed, first in zip(feeds, plan.first_rows.tolist(), strict=True)
            for row in range(len(feed.tokens) - feed.logit_rows, len(feed.tokens))
        ]
        used = len(plan.ids)
        if self._graphs and plan.is_split and not patches:
            rows = next(rows for rows in _GRAPH_ROWS if rows >= used)
            self._batch.load(plan, appends, rows, recurrent_rows, rotary)
            graph, logits = self._graphs[rows]
            graph.replay()
            return DeviceRows(logits, wanted)
        self._batch.load(plan, appends, used + -used % TILE_ROWS, recurrent_rows, rotary)
        vision = self._vision
        with vision.inserted(patches, plan, appends) if vision and patches else nullcontext():
            logits = self._forward(to_device(np.array(wanted or [0]), self.device))
        return DeviceRows(logits, range(len(wanted)))

    def _forward(self, wanted: Tensor | None) -> Tensor:
        batch, layers.running.memory = self._batch, self._memory
        ids, positions = batch.ids[: batch.rows], batch.rotary[:, : batch.rows]
        try:
            with torch.no_grad(), self._activations():
                return self._network.logits(ids, positions, wanted)
        finally:
            del layers.running.memory

    def _table(self, state: State) -> Ints:
        """A state's pages only ever grow, and most passes add none."""
        table = self._tables.get(state)
        if table is None or len(table) != len(state.pages):
            table = self._tables[state] = np.array(state.pages, np.int32)
        return table

    def _compile(self) -> None:
        """Every kernel is built now, so that no request waits for one."""
        self._network.compile()
        appends = [Append(0, [0], np.array([self.total_pages], np.int32))]  # On the scratch page.
        plan = plan_pass(appends, self._tile_rows)
        # Experts' tiles depend on the rows that each gets, so the sizes in between are needed too.
        for rows in range(SHORT_PASS_TOKENS, self.info.chunk_tokens + 1, SHORT_PASS_TOKENS):
            self._batch.load(plan._replace(is_split=False), appends, rows, [])
            self._forward(to_device(np.array([0]), self.device))
        pool = torch.cuda.graph_pool_handle()
        try:
            # The largest first, so that the others fit in the memory that it has let go.
            for rows in reversed(_GRAPH_ROWS):
                self._batch.load(plan, appends, rows, [])
                self._forward(None)
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    logits = self._forward(None)
                self._graphs[rows] = graph, logits
        except RuntimeError as error:
            reason = first_line(error)
            logger.warning("Decoding will be slow, as no CUDA graph holds this model: %s", reason)
            torch.cuda.set_stream(torch.cuda.default_stream())
            self._graphs.clear()

    def _try_out(self, prompt: list[int], expected: Any, tolerance: float) -> None:
        try:
            self.trial = trial = run_trial(self, prompt, expected)
        except Exception as error:  # A model's code may fail in any way on rows that it is not for.
            reason = first_line(error)
            raise self._network.refusal(f"on pages it fails with {reason!r}") from error
        if not trial.error <= tolerance:
            raise self._network.refusal(
                f"on pages its logits differ from transformers' by {trial.error:.2f} standard "
                "deviations"
            )
        if not trial.is_exact:
            logger.warning("This model's results depend on the batch here, by a rounding.")
            self.info = replace(self.info, repeatability=Repeatability.SAME_CUTS)


def _device_for(hardware: Hardware) -> tuple[Any, Any]:
    if hardware.gpu_layers != 0 and hardware.precision != "f32" and sees_nvidia_gpu():
        if not (obstacle := gpu_obstacle()):
            return torch.device("cuda", 0), torch.bfloat16
        logger.warning("This machine's NVIDIA GPU is not used: %s", obstacle)
    torch.set_num_threads(hardware.threads or usable_cores())
    precision = hardware.precision or ("bf16" if "avx512_bf16" in cpu_flags() else "f32")
    return torch.device("cpu"), torch.bfloat16 if precision == "bf16" else torch.float32


def _arithmetic(device: Any, layout: PageLayout, max_running: int) -> Arithmetic:
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return PlainArithmetic()
    from warmfront.engine.torch.on_gpu import TritonArithmetic

    heads = max(layer.heads for layer in layout.attention)
    size = max(layer.value_size for layer in layout.attention)
    return TritonArithmetic(device, heads, size, max_running)


def _free_bytes(network: Network, chunk_tokens: int, max_running: int) -> int:
    """What the GPU has for pages, once room is left for passes and for choosing their tokens."""
    torch.cuda.empty_cache()
    config = network.config
    logits = network.vocabulary * (2 * sum(_GRAPH_ROWS) + 40 * max_running)
    width = config.hidden_size * (getattr(config, "num_experts_per_tok", None) or 4)
    kernels_and_graphs = 2**30
    vision_tower = 2**31 * hasattr(network.module.config, "vision_config")
    free_bytes: int = torch.cuda.mem_get_info()[0]
    return int(free_bytes - logits - 16 * chunk_tokens * width - kernels_and_graphs - vision_tower)


def _fingerprint(model: Model, network: Network, device: Any, dtype: Any) -> str:
    versions = [metadata.version(name) for name in ("torch", "transformers")]
    if device.type == "cuda":
        unit = torch.cuda.get_device_name()
    else:
        unit = torch.backends.cpu.get_cpu_capability()
    return digest_of(
        model.fingerprint,
        ARITHMETIC_VERSION,
        versions,
        unit,
        str(dtype),
        network.long_rope,
        processor_settings(model),
    )
