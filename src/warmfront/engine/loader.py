"""Start an engine by name. Only the chosen one's library is imported."""

import shlex
from importlib.util import find_spec
from typing import Literal

from warmfront.engine.base import Engine
from warmfront.errors import InputError
from warmfront.models.model import Model

EngineKind = Literal["openvino", "llama-cpp"]


def load_engine(
    model: Model, kind: EngineKind, cache_bytes: int, working_bytes: int, context_tokens: int
) -> Engine:
    """An engine with pages for both budgets. No state may pass the context, or `working_bytes`."""
    pool_bytes = cache_bytes + working_bytes
    if kind == "openvino":
        from warmfront.engine.openvino.engine import OpenVinoEngine

        try:
            return OpenVinoEngine(model, pool_bytes)
        except RuntimeError as error:
            reason = str(error).strip().rpartition("\n")[2]  # After a trail of source files.
            raise InputError(
                f"OpenVINO cannot run {model.name} on this machine ({reason}). Run: "
                f"warmfront serve {shlex.quote(str(model.path))} --engine llama-cpp"
            ) from error
    if not find_spec("llama_cpp"):
        raise InputError(
            "The llama.cpp engine is not installed. Install warmfront with its llama-cpp extra "
            "(in a clone: pip install '.[llama-cpp]'), which compiles for some minutes."
        )
    from warmfront.engine.llama.engine import LlamaEngine

    return LlamaEngine(model, pool_bytes, working_bytes, context_tokens)
