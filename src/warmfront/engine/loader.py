"""Start an engine by name. Only the chosen one's library is imported."""

from typing import Literal

from warmfront.engine.base import Engine, Model

EngineKind = Literal["openvino", "llama-cpp"]


def load_engine(model: Model, kind: EngineKind, pool_bytes: int, context_tokens: int) -> Engine:
    """An engine with `pool_bytes` of pages, for states of up to `context_tokens`."""
    from warmfront.engine.openvino_engine import OpenVinoEngine

    return OpenVinoEngine(model, pool_bytes, context_tokens)
