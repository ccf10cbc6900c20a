"""Choose an engine and start it. No inference library is imported until then."""

import platform
import shlex
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from warmfront.engine.base import Engine, Hardware
from warmfront.engine.cores import cpu_flags
from warmfront.errors import InputError
from warmfront.models.checkpoint import read_checkpoint, unsupported_in_gguf
from warmfront.models.folder import read_config
from warmfront.models.loading import load_model
from warmfront.models.model import Model

EngineKind = Literal["numba", "openvino", "llama-cpp"]


def find_model(
    name: str, wanted: EngineKind | None, hardware: Hardware
) -> tuple[Model, EngineKind]:
    """A model, and an engine that can run it here. Without one, no weights are downloaded."""
    if hardware.gpu_layers:
        if wanted not in (None, "llama-cpp"):
            raise InputError("--gpu-layers needs --engine llama-cpp.")
        wanted = "llama-cpp"
    if hardware.precision and wanted == "llama-cpp":
        raise InputError("--precision needs --engine openvino or numba. llama.cpp chooses its own.")
    # The Numba engine runs only what OpenVINO does, and only where OpenVINO does.
    family = "openvino" if wanted == "numba" or hardware.precision else wanted
    model = load_model(name, before_download=partial(_choose, family))
    if family is None and model.architecture == "qwen35" and find_spec("llama_cpp"):
        # OpenVINO's kernel for the delta net is the slower one.
        return model, "llama-cpp"
    kind = _choose(family, None if model.path.is_dir() else unsupported_in_gguf(model.path))
    if kind == "llama-cpp" or wanted == "openvino":
        return model, kind
    obstacle = _numba_obstacle(model.path)
    if wanted and obstacle:
        raise InputError(f"The Numba engine {obstacle}. Use --engine openvino.")
    # Only OpenVINO uses Intel's matrix unit, which has several times the arithmetic for bf16.
    outrun = not wanted and "amx_bf16" in cpu_flags() and hardware.precision != "f32"
    return model, "openvino" if obstacle or outrun else "numba"


def _choose(wanted: EngineKind | None, unsupported: str | None) -> EngineKind:
    """`unsupported` names a feature of the model that only llama.cpp implements."""
    obstacle = _openvino_obstacle(unsupported)
    if wanted != "llama-cpp" and not obstacle:
        return "openvino"
    if wanted == "openvino":
        raise InputError(f"{obstacle} Use --engine llama-cpp.")
    if not find_spec("llama_cpp"):
        raise InputError(
            f"{'' if wanted else f'{obstacle} '}The llama.cpp engine is not installed. This "
            f"compiles it, in some minutes: {shlex.quote(sys.executable)} -m pip install "
            '"warmfront[llama-cpp]"'
        )
    return "llama-cpp"


def _openvino_obstacle(unsupported: str | None) -> str | None:
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"OpenVINO's paged attention does not run on {platform.machine()}."
    if not find_spec("openvino"):
        return "OpenVINO is not installed, and has no build for some platforms."
    return unsupported and f"The OpenVINO engine does not implement {unsupported}."


def _numba_obstacle(path: Path) -> str | None:
    if not find_spec("numba") or not {"avx2", "fma", "f16c"} <= cpu_flags():
        return "needs Numba, Linux and a CPU with AVX2"
    # Reading a folder as a checkpoint can mean comparing two whole tables of embeddings.
    config = read_config(path) if path.is_dir() else read_checkpoint(path).config
    if config.delta_net:
        return "does not implement recurrent layers"
    return f"does not implement heads of size {config.head_dim}" if config.head_dim % 32 else None


def load_engine(
    model: Model,
    kind: EngineKind,
    cache_bytes: int,
    working_bytes: int,
    context_tokens: int,
    hardware: Hardware = Hardware(),  # noqa: B008 (it is immutable)
) -> Engine:
    """An engine with pages for both budgets. No state may pass the context, or `working_bytes`."""
    pool_bytes = cache_bytes + working_bytes
    if kind == "llama-cpp":
        from warmfront.engine.llama.engine import LlamaEngine

        return LlamaEngine(model, pool_bytes, working_bytes, context_tokens, hardware)
    if kind == "numba":
        from warmfront.engine.numba.engine import NumbaEngine

        return NumbaEngine(model, pool_bytes, hardware)
    from warmfront.engine.openvino.engine import OpenVinoEngine

    try:
        return OpenVinoEngine(model, pool_bytes, working_bytes, hardware)
    except RuntimeError as error:
        reason = str(error).strip().rpartition("\n")[2]  # After a trail of source files.
        raise InputError(
            f"OpenVINO cannot run {model.name} on this machine ({reason}). Run: "
            f"warmfront serve {shlex.quote(str(model.path))} --engine llama-cpp"
        ) from error
