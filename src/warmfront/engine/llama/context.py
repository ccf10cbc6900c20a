"""The few calls into llama.cpp that the engine needs, with Python's types and errors."""

import ctypes
import os
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from gguf import GGMLQuantizationType

from warmfront.engine.base import Hardware
from warmfront.engine.choice import Logits
from warmfront.engine.cores import usable_cores
from warmfront.engine.page_memory import Bytes
from warmfront.errors import InputError

BATCH_TOKENS = 512
_LOG_LEVEL_ERROR = 4
_recent_errors: deque[str] = deque(maxlen=3)
# OpenMP keeps a team of threads for each thread that calls it. With more of those than cores, it
# stops spinning at barriers, and decoding loses a quarter of its speed.
_only_caller = ThreadPoolExecutor(1, "warmfront-llama")


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == _LOG_LEVEL_ERROR:
        _recent_errors.append(text.decode(errors="replace").strip())


def _last_errors() -> str:
    text = "; ".join(_recent_errors)
    _recent_errors.clear()
    return text


def load_file(path: Path, settings: Any) -> Any:
    llama.llama_log_set(_keep_errors, ctypes.c_void_p())
    if handle := llama.llama_model_load_from_file(os.fsencode(path), settings):
        return handle
    raise InputError(
        f"llama.cpp cannot load {path}: {_last_errors()}. If the file is whole, a newer "
        "llama-cpp-python may know its architecture."
    )


class Append(NamedTuple):
    """Tokens for one sequence."""

    sequence: int
    start: int
    tokens: Sequence[int]
    logit_rows: int = 0
    """For how many of its last tokens logits are wanted."""
    padded: bool = False
    """Run with a dummy token after them, which is then removed."""


class LlamaModel:
    """Weights, offloaded to a GPU if the library was built for one."""

    def __init__(self, path: Path, hardware: Hardware) -> None:
        llama.llama_log_set(_keep_errors, ctypes.c_void_p())
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers = -1 if hardware.gpu_layers is None else hardware.gpu_layers
        if hardware.gpu_layers and not llama.llama_supports_gpu_offload():
            raise InputError(
                "--gpu-layers: llama.cpp finds no GPU, or was built without one. Reinstall "
                "llama-cpp-python with CMAKE_ARGS set as it documents."
            )
        self.hardware = hardware
        self.on_gpu = bool(settings.n_gpu_layers and llama.llama_supports_gpu_offload())
        self.handle = load_file(path, settings)
        weakref.finalize(self, llama.llama_model_free, self.handle).atexit = False
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(
            llama.llama_model_get_vocab(self.handle)
        )
        self.window_tokens: int | None = llama.llama_model_n_swa(self.handle) or None
        self.is_recurrent = bool(
            llama.llama_model_is_recurrent(self.handle) or llama.llama_model_is_hybrid(self.handle)
        )
        """Whether some or all of its layers are."""

    def is_dense_on_cpu(self, architecture: str) -> bool:
        """Whether all tokens meet the same weights and attend alike, in the CPU's kernels."""
        key, experts = f"{architecture}.expert_count".encode(), ctypes.create_string_buffer(16)
        llama.llama_model_meta_val_str(self.handle, key, experts, len(experts))
        dense = experts.value in (b"", b"0") and not self.window_tokens
        return dense and not self.is_recurrent and not self.on_gpu

    def unsupported_kind(self) -> str | None:
        """What kind of model this is, if it does not write its tokens one after another."""
        kinds = {
            "an encoder": llama.llama_model_has_encoder,
            "a diffusion": llama.llama_model_is_diffusion,
        }
        return next((kind for kind, test in kinds.items() if test(self.handle)), None)


class LlamaContext:
    """Working memory for some sequences. Each has its own buffer, so none slows another."""

    def __init__(self, model: LlamaModel, sequences: int, context_tokens: int) -> None:
        self._model = model
        settings = _settings(model, sequences, context_tokens)
        self._handle = llama.llama_init_from_model(model.handle, settings)
        if not self._handle:
            raise InputError(
                f"llama.cpp cannot make room for {sequences} x {context_tokens:,} tokens: "
                f"{_last_errors()}. Lower --context or --working-memory."
            )
        self._batch = llama.llama_batch_init(settings.n_batch, 0, 1)
        weakref.finalize(self, llama.llama_free, self._handle).atexit = False
        weakref.finalize(self, llama.llama_batch_free, self._batch).atexit = False
        layers = [] if model.hardware.gpu_layers is None else [model.hardware.gpu_layers]
        build = llama.__version__, llama.llama_print_system_info()
        self.arithmetic = (*build, settings.n_threads, *layers)
        """Changes when the same tokens could give other bytes."""

    def decode(self, appends: Sequence[Append]) -> list[list[Logits]]:
        """The rows of logits that each asked for. They are valid until the next call."""
        batch, rows, count = self._batch, [], 0
        if sum(len(append.tokens) for append in appends) > BATCH_TOKENS:
            raise ValueError(f"a batch holds at most {BATCH_TOKENS} tokens")
        for append in appends:
            tokens = [*append.tokens, *[0] * append.padded]
            for position, token in enumerate(tokens, append.start):
                batch.token[count], batch.pos[count] = token, position
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, append.sequence
                batch.logits[count] = False
                count += 1
            # Asked for even when unwanted, so that wanting them cannot change the arithmetic.
            end = count - append.padded
            for row in range(end - max(append.logit_rows, 1), end):
                batch.logits[row] = True
            rows.append(range(end - append.logit_rows, end))
        batch.n_tokens = count
        if status := _only_caller.submit(llama.llama_decode, self._handle, batch).result():
            raise RuntimeError(f"llama_decode returned {status}: {_last_errors()}")
        for append in appends:
            if append.padded:
                self.truncate(append.sequence, append.start + len(append.tokens))
        return [[self._logits(row) for row in own] for own in rows]

    def truncate(self, sequence: int, length: int) -> None:
        if not llama.llama_memory_seq_rm(
            llama.llama_get_memory(self._handle), sequence, length, -1
        ):
            raise RuntimeError(f"llama.cpp could not cut a sequence back to {length} tokens")

    def save(self, sequence: int, *, partial: bool = False) -> Bytes:
        """`partial` leaves out what could be cut back: all but recurrent states and windows."""
        place = sequence, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * partial
        saved = np.empty(llama.llama_state_seq_get_size_ext(self._handle, *place), np.uint8)
        if not llama.llama_state_seq_get_data_ext(
            self._handle, _pointer(saved), saved.size, *place
        ):
            raise RuntimeError(f"llama.cpp could not save a sequence: {_last_errors()}")
        return saved

    def load(self, sequence: int, saved: Bytes, *, partial: bool = False) -> None:
        place = sequence, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY * partial
        if not llama.llama_state_seq_set_data_ext(
            self._handle, _pointer(saved), saved.size, *place
        ):
            raise RuntimeError(f"llama.cpp could not load a sequence: {_last_errors()}")

    def _logits(self, row: int) -> Logits:
        pointer = llama.llama_get_logits_ith(self._handle, row)
        return np.ctypeslib.as_array(pointer, (self._model.vocabulary_size,))


def quantise(source: Path, target: Path, bits: int) -> None:
    llama.llama_log_set(_keep_errors, ctypes.c_void_p())
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_Q{bits}_0")
    settings.allow_requantize = True
    if llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(settings)):
        raise InputError(f"llama.cpp cannot compress {source}: {_last_errors()}. Omit --weights.")


def _settings(model: LlamaModel, sequences: int, context_tokens: int) -> Any:
    settings = llama.llama_context_default_params()
    settings.n_seq_max = sequences
    # Each sequence has room for a dummy token, within llama.cpp's own padding.
    settings.n_ctx = sequences * (context_tokens // 256 + 1) * 256
    settings.n_batch, settings.n_ubatch = BATCH_TOKENS + sequences, BATCH_TOKENS
    settings.n_threads = settings.n_threads_batch = model.hardware.threads or usable_cores()
    settings.kv_unified = False
    # Each token then stays in the cell of its position, however its sequence got there.
    settings.swa_full = True
    if not model.on_gpu:
        settings.op_offload = False
        # On a CPU, hits and decoding are faster without flash attention.
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if b"AVX512_BF16 = 1" in llama.llama_print_system_info():
            settings.type_k = settings.type_v = GGMLQuantizationType.BF16
    return settings


def _pointer(array: Bytes) -> Any:
    return array.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
