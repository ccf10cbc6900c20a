"""Start an engine by name. Only the chosen one's library is imported."""

from importlib.util import find_spec
from typing import Literal

from warmfront.engine.base import Engine, Model
from warmfront.errors import InputError

EngineKind = Literal["openvino", "llama-cpp"]


def load_engine(model: Model, kind: EngineKind, pool_bytes: int, context_tokens: int) -> Engine:
    """An engine with `pool_bytes` of pages, for states of up to `context_tokens`."""
    if kind == "openvino":
        from warmfront.engine.openvino_engine import OpenVinoEngine

        return OpenVinoEngine(model, pool_bytes)
    if not find_spec("llama_cpp"):
        raise InputError(
            "The llama.cpp engine is not installed. Install warmfront with its llama-cpp extra "
            "(in a clone: pip install '.[llama-cpp]'), which compiles for some minutes."
        )
    from warmfront.engine.llama_engine import LlamaEngine

    return LlamaEngine(model, pool_bytes, context_tokens)
