"""An engine in which a token's keys, values and logits depend on its prefix and on nothing else.

They are the same bits whether it is prefilled, decoded or checked in a draft, alone or in a batch,
and on any number of threads.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from warmfront.engine.base import CPU_COSTS, BadFeedError, EngineInfo, Feed, Hardware, Repeatability
from warmfront.engine.compression import compression_tag
from warmfront.engine.cores import usable_cores
from warmfront.engine.numba.arrays import Batch, allocate, batch_of
from warmfront.engine.numba.exports import gather, scatter
from warmfront.engine.numba.forward import forward
from warmfront.engine.numba.loops import LANES
from warmfront.engine.numba.runtime import FEATURES
from warmfront.engine.numba.tasks import new_counters
from warmfront.engine.numba.weights import PACKING_VERSION, read_weights, write_weights
from warmfront.engine.page_memory import PAGE_TOKENS, Bytes, PagedEngine, PlaneShape
from warmfront.engine.sampling import ArrayRows
from warmfront.errors import InputError
from warmfront.models.checkpoint import read_checkpoint
from warmfront.models.conversions import convert_once
from warmfront.models.model import Model
from warmfront.models.user_cache import digest_of, progress

ARITHMETIC_VERSION = 1
"""Raise it with any change to the bits of a key or a value, and drop `_released_fingerprint`."""
_CHUNK_TOKENS = 512
_MAX_RUNNING = 64
_OVERFLOW = (
    "This prompt gives a key or a value beyond the range of the server's 16-bit cache. Serve the "
    "model with --precision bf16 if the CPU has it, or else with --engine torch."
)


class NumbaEngine(PagedEngine):
    """Implements `Engine`."""

    def __init__(self, model: Model, pool_bytes: int, hardware: Hardware) -> None:
        checkpoint = read_checkpoint(model.path)
        config = checkpoint.config
        in_bf16 = "+avx512bf16" in FEATURES and hardware.precision != "f32"
        if hardware.precision == "bf16" and not in_bf16:
            raise InputError("--precision bf16: this CPU has no bf16.")
        heads = PlaneShape(lanes=config.num_key_value_heads, token_bytes=2 * config.head_dim)
        super().__init__([heads] * 2 * config.num_hidden_layers, pool_bytes)
        self._vocabulary = checkpoint.tensors["token_embd.weight"].shape[0]
        self._frequencies, self._head_size = config.rope_frequencies(), config.head_dim
        threads = hardware.threads or usable_cores()
        self._helpers = ThreadPoolExecutor(threads, "warmfront-kernels")
        tag = compression_tag(checkpoint, hardware.weight_bits)
        write = partial(write_weights, checkpoint, bits=hardware.weight_bits, in_bf16=in_bf16)
        settings = [PACKING_VERSION, in_bf16, *tag]
        folder = convert_once(model, checkpoint, "numba", settings, write)
        self.info = EngineInfo(
            fingerprint=digest_of(model.fingerprint, "numba", ARITHMETIC_VERSION, LANES, *settings),
            former_fingerprint=cache(partial(_released_fingerprint, model, in_bf16, tag)),
            page_tokens=PAGE_TOKENS,
            page_bytes=self._page_bytes,
            chunk_tokens=_CHUNK_TOKENS,
            max_running=_MAX_RUNNING,
            repeatability=Repeatability.EXACT,
            costs=CPU_COSTS,
        )
        with progress(f"Loading {model.name} (the first start also compiles for this CPU)"):
            self._weights = read_weights(folder, config)
            formats = set(self._weights.panels[:, 1].tolist())
            self._shared, self._private = allocate(
                config, _CHUNK_TOKENS, self._memory, threads, in_bf16, formats
            )
            if self.total_pages:
                # These compile the kernels, or load them, which should not fall to a request.
                state = self.open()
                self.extend([(state, 1)])
                self._forward([Feed(state, [0], decoding=False, want_logits=False)])
                self._write_tokens(state.pages, 0, 1, np.frombuffer(self.export(state, 0, 1), "u1"))
                self.close(state)

    def run(self, feeds: Sequence[Feed]) -> ArrayRows:
        tokens = [token for feed in feeds for token in feed.tokens]
        # Kernels check no index.
        if len(tokens) > _CHUNK_TOKENS or not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise ValueError("a pass has too many tokens, or one that the model does not know")
        self.extend(growth := [(feed.state, len(feed.tokens)) for feed in feeds])
        batch = self._forward(feeds)
        if batch.overflowed.any():
            self.take_back(growth)
            states = [feed.state for feed in feeds for _ in feed.tokens]
            raise BadFeedError(states[batch.overflowed[batch.in_order].argmax()], _OVERFLOW)
        rows, panels, width = batch.logits.shape
        logits = batch.logits.reshape(rows, panels * width)
        return ArrayRows(logits[:, : self._vocabulary])

    def _forward(self, feeds: Sequence[Feed]) -> Batch:
        batch, counters = batch_of(feeds, self._frequencies, self._vocabulary), new_counters()
        own, *others = (
            partial(forward, self._weights, batch, self._shared, each, len(self._private), counters)
            for each in self._private
        )
        for other in others:
            self._helpers.submit(other)
        own()
        return batch

    def _read_tokens(self, pages: Sequence[int], start: int, stop: int) -> bytes:
        data = np.empty((stop - start) * self._page_bytes // PAGE_TOKENS, np.uint8)
        self._move(gather, pages, start, stop, data)
        return data.tobytes()

    def _write_tokens(self, pages: Sequence[int], start: int, stop: int, data: Bytes) -> None:
        self._move(scatter, pages, start, stop, data)

    def _move(
        self, move: Callable[..., None], pages: Sequence[int], start: int, stop: int, data: Bytes
    ) -> None:
        if start % PAGE_TOKENS:
            raise ValueError(f"token {start} does not begin a page")
        cache = self._shared.cache.view(np.uint16)
        table = np.array(pages[start // PAGE_TOKENS :], np.int32)
        layers, sides, _, heads, _ = cache.shape
        export = data.view(np.uint16).reshape(layers, sides, heads, stop - start, self._head_size)
        move(cache, self._shared.places, table, export)


def _released_fingerprint(model: Model, in_bf16: bool, tag: list[object]) -> str:
    """The second release wrote this engine's entries under OpenVINO's name."""
    try:
        from warmfront.engine.openvino.identity import state_fingerprint
    except ImportError:
        return ""
    return state_fingerprint(model, in_bf16, tag and [*tag, "in squares"])
