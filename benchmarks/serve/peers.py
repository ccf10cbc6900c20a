"""What the server is compared with. Each peer runs in this process, and is given token ids."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np
from gguf import GGMLQuantizationType, LlamaFileType

from benchmarks.serve.client import Timing
from support.gguf_copy import gguf_copy
from warmfront.engine.base import Feed, Hardware, State
from warmfront.engine.cores import usable_cores
from warmfront.engine.loader import find_model, load_engine
from warmfront.engine.openvino.runtime import ov  # Before GenAI, which must not report either.
from warmfront.models.model import Model


class Peer(Protocol):
    name: str

    def generate(
        self, ids: list[int], max_tokens: int, conversation: int = 0, tail_tokens: int = 1
    ) -> tuple[Timing, list[int]]:
        """Greedy tokens, whatever they are. It reuses all it can but the prompt's tail."""


class GenAi:
    """OpenVINO GenAI's pipeline, with prefix caching on."""

    def __init__(self, model: Model) -> None:
        import openvino_genai as genai

        self.name = "OpenVINO GenAI"
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.cache_size = 2
        scheduler.max_num_batched_tokens = 1024
        has_bf16 = ov.Core().get_property("CPU", "INFERENCE_PRECISION_HINT") == ov.Type.bf16
        self._pipeline = genai.LLMPipeline(
            str(gguf_copy(model, LlamaFileType.MOSTLY_F16)),  # It cannot read bf16.
            "CPU",
            scheduler_config=scheduler,
            KV_CACHE_PRECISION="bf16" if has_bf16 else "f16",
        )

        class Stopwatch(genai.StreamerBase):
            def write(self, token: int) -> Any:
                times.append(time.perf_counter())
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        self._times = times = []
        self._stopwatch = Stopwatch()

    def generate(
        self, ids: list[int], max_tokens: int, conversation: int = 0, tail_tokens: int = 1
    ) -> tuple[Timing, list[int]]:
        prompt = ov.Tensor(np.array([ids], np.int64))
        settings = self._pipeline.get_generation_config()
        settings.max_new_tokens, settings.ignore_eos, settings.do_sample = max_tokens, True, False
        self._times.clear()
        start_s = time.perf_counter()
        tokens = self._pipeline.generate(prompt, settings, self._stopwatch).tokens[0]
        return Timing(self._times[0] - start_s, self._times[-1] - start_s, len(tokens)), tokens


class LlamaCpp:
    """llama-cpp-python, with a context of its own for each conversation."""

    def __init__(self, model: Model, *, flash: bool, conversations: int = 1) -> None:
        import llama_cpp

        self.name = f"llama.cpp, flash {'on' if flash else 'off'}"
        self._library = llama_cpp
        # The faster 16-bit type for each kind of attention.
        bf16 = not flash and b"AVX512_BF16 = 1" in llama_cpp.llama_print_system_info()
        weights = LlamaFileType.MOSTLY_BF16 if bf16 else LlamaFileType.MOSTLY_F16
        keys = GGMLQuantizationType.BF16 if bf16 else GGMLQuantizationType.F16
        threads = usable_cores()
        settings = {"n_ctx": model.context_tokens, "flash_attn": flash, "verbose": False}
        settings |= {"type_k": keys, "type_v": keys}
        settings |= {"n_threads": threads, "n_threads_batch": threads}
        path = str(gguf_copy(model, weights))
        self._contexts = [llama_cpp.Llama(path, **settings) for _ in range(conversations)]

    def generate(
        self, ids: list[int], max_tokens: int, conversation: int = 0, tail_tokens: int = 1
    ) -> tuple[Timing, list[int]]:
        llama = self._contexts[conversation]
        held = llama.input_ids[: llama.n_tokens].tolist()
        llama.n_tokens = _shared_length(held, ids[:-tail_tokens])
        fed, tokens, times = ids[llama.n_tokens :], [], []
        start_s = time.perf_counter()
        for _ in range(max_tokens):
            llama.eval(fed)
            logits = self._library.llama_get_logits_ith(llama.ctx, -1)
            fed = [int(np.ctypeslib.as_array(logits, (llama.n_vocab(),)).argmax())]
            tokens += fed
            times.append(time.perf_counter() - start_s)
        return Timing(times[0], times[-1], max_tokens), tokens


class BarePass:
    """The server's own engine with nothing around it: one forward pass over a tail."""

    def __init__(self, model: Model, prefix: list[int], precision: str | None = None) -> None:
        sizes, hardware = (0, 1 << 30, model.context_tokens), Hardware(precision=precision)
        self._engine = engine = load_engine(
            *find_model(str(model.path), None, hardware), *sizes, hardware
        )
        self._prefix: State = engine.open()
        for start in range(0, len(prefix), engine.info.chunk_tokens):
            chunk = prefix[start : start + engine.info.chunk_tokens]
            engine.run([Feed(self._prefix, chunk, decoding=False, want_logits=False)])

    def seconds(self, ids: list[int]) -> float:
        state = self._engine.open(self._prefix)
        feed = Feed(state, ids[state.length :], decoding=False, want_logits=True)
        start_s = time.perf_counter()
        self._engine.run([feed])
        elapsed_s = time.perf_counter() - start_s
        # As after any reply, the next tail finds OpenVINO's graph shaped for decoding.
        self._engine.run([Feed(state, ids[-1:], decoding=True, want_logits=True)])
        self._engine.close(state)
        return elapsed_s


def llama_peers(model: Model, conversations: int = 1) -> list[Peer]:
    return [LlamaCpp(model, flash=flash, conversations=conversations) for flash in (True, False)]


def _shared_length(first: Iterable[int], second: Sequence[int]) -> int:
    length = 0
    for ours, theirs in zip(first, second, strict=False):
        if ours != theirs:
            break
        length += 1
    return length
