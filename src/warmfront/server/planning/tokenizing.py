"""Token ids of the blocks that each workspace has sent lately, so that a hit need not make them."""

import threading

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from warmfront.chat.base import Rendering
from warmfront.server.jobs import Tokens

_OVERHEAD_BYTES = 600


class SpanCache:
    """Any thread may use it."""

    def __init__(self, size_bytes: int) -> None:
        self._lock = threading.Lock()
        self._spans: LRUCache[tuple[str, int, bytes], NDArray[np.int32]] = LRUCache(
            size_bytes, lambda ids: ids.nbytes + _OVERHEAD_BYTES
        )

    def tokenize(self, workspace: str, rendering: Rendering) -> Tokens:
        """The whole prompt, with a cut at the end of each block."""
        keys = [(workspace, at, digest) for at, digest in enumerate(rendering.digests)]
        spans: list[NDArray[np.int32]] = []
        with self._lock:
            while len(spans) < len(keys) and keys[len(spans)] in self._spans:
                spans.append(self._spans[keys[len(spans)]])
        fresh = [np.array(span, np.int32) for span in rendering.tokenize(len(spans))]
        with self._lock:
            for key, span in zip(keys[len(spans) :], fresh, strict=False):
                if self._spans.getsizeof(span) <= self._spans.maxsize:
                    self._spans[key] = span
        spans += fresh
        return Tokens(np.concatenate(spans), np.cumsum([*map(len, spans[:-1])], dtype=np.int32))
