"""The torch engine with a GPU's costs, under the server's tests. TEST_GPU=1 puts it on the GPU."""

import threading
import zlib
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from support.engine_driver import ON_GPU as HAS_GPU
from support.server_harness import server
from tests.engine.architectures import write_architecture
from tests.server.fakes import ON_GPU, TokenRows, prefilled
from warmfront.engine.base import Feed, Hardware
from warmfront.engine.loader import load_engine
from warmfront.models.loading import load_model

_POOL_BYTES = 32 << 20
# Tiny passes on a CPU are several times quicker in 32 bits and on one thread.
_HARDWARE = Hardware(host_bytes=1 << 20) if HAS_GPU else Hardware(1, 0, "f32", host_bytes=1 << 20)
_NARROW = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16384}
_MODELS = {
    "torch": ("llama", _NARROW | {"num_hidden_layers": 1}),
    "torch-hybrid": ("qwen3_5_text", _NARROW | {"linear_value_head_dim": 16}),
}


@contextmanager
def torch_server(state_dir, model, *, exact=True, **settings):
    """Unless `exact`, as on a GPU whose start check found results to depend on the batch."""
    from warmfront.engine.torch import engine

    def trial(*arguments, real=engine.run_trial):
        result = real(*arguments)
        return result._replace(is_exact=exact and result.is_exact)

    sizes = {"cache_memory_bytes": _POOL_BYTES, "working_memory_bytes": _POOL_BYTES}
    chosen = {"engine": "torch", "hardware": _HARDWARE}
    with (
        mock.patch.multiple(engine, CPU_COSTS=ON_GPU, run_trial=trial),
        server(state_dir, model, **sizes | chosen | settings) as running,
    ):
        yield running


class TinyModel:
    """Makes engines that stand in for `FakeEngine`, and has one more for cold answers."""

    def __init__(self, folder, kind):
        architecture, settings = _MODELS[kind]
        self._model = load_model(str(write_architecture(folder, architecture, **settings)))
        self._cold = self(1000)

    def __call__(self, total_pages, **settings):
        engine = load_engine(self._model, "torch", 0, _POOL_BYTES, 16384, _HARDWARE)
        return HashingEngine(engine, self._cold_answer, total_pages, **settings)

    def _cold_answer(self, ids, answer):
        """The token that follows each start of the answer, in passes that nothing else shares."""
        engine, tokens, chosen = self._cold, ids + answer[:-1], []
        state = engine.open()
        for at in range(0, len(tokens), 512):
            rows = engine.run([Feed(state, tokens[at : at + 512], False, True, True)])
            chosen += rows.array()[:, 0].astype(int).tolist()
        engine.close(state)
        return chosen[len(ids) - 1 :][: len(answer)]


class LateCopies:
    """A CPU's stand-in for the stream of copies. Each runs only once something waits for it."""

    def __init__(self, move):
        self._move, self._lock = move, threading.Lock()
        self._queued, self._done = deque(), 0

    def __call__(self, *arguments, **options):
        def queue(target, source, **_):
            self._queued.append((target.numpy(), source.numpy()))

        marks = mock.Mock(), (done := LateMark(self))
        with (
            self._lock,
            mock.patch("torch.Tensor.copy_", queue),
            mock.patch("warmfront.engine.torch.host.Mark", side_effect=marks),
        ):
            result = self._move(*arguments, **options)
            done.copies = self._done + len(self._queued)
        return result

    def run_to(self, copies):
        with self._lock:
            while self._done < copies:
                np.copyto(*self._queued.popleft())
                self._done += 1


class LateMark:
    """It is reached when it is asked about for the third time."""

    def __init__(self, stream):
        self._stream, self._asked, self.copies = stream, 0, 0

    @property
    def is_reached(self):
        self._asked += 1
        if self._asked >= 3:
            self.wait()
        return self._asked >= 3

    def wait(self):
        self._stream.run_to(self.copies)

    hold_stream = wait


class HashingEngine:
    """Its next token is a hash of the real logits, so one wrong bit changes the answer."""

    def __init__(self, engine, cold_answer, total_pages, costs=ON_GPU, host_pages=None, **_):
        assert total_pages <= engine.total_pages
        engine.memory[:] = 0xFF  # NaN, wherever nothing has been written.
        engine.total_pages = total_pages
        engine.info = replace(engine.info, chunk_tokens=512, max_running=8, costs=costs)
        if host_pages is None:
            engine.host = None
        else:
            engine.host.capacity_bytes = host_pages * engine.info.page_bytes
            if not HAS_GPU:
                engine.host._move = LateCopies(engine.host._move)
        self._engine, self.cold_answer = engine, cold_answer
        self.passes, self.fail_next = [], False

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @property
    def prefilled(self):
        return prefilled(self.passes)

    def run(self, feeds):
        known = [feed._replace(tokens=[token % 288 for token in feed.tokens]) for feed in feeds]
        logits = self._engine.run(known).array()
        # After the pass, so that the states have grown as they would have in a real failure.
        if error := self.fail_next:
            self.fail_next = False
            raise RuntimeError("injected") if error is True else error
        assert np.isfinite(logits).all()
        self.passes.append(feeds)
        return TokenRows(np.float32([[zlib.crc32(row.tobytes()) % 50_000] for row in logits]))
