"""Choose an engine and start it. No inference library is imported until then."""

import logging
import platform
import shlex
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Literal, NamedTuple

from warmfront.engine.base import Engine, Hardware
from warmfront.engine.cores import cpu_flags
from warmfront.engine.extras import install_command
from warmfront.engine.hardware import memory_budgets, sees_nvidia_gpu
from warmfront.engine.images import ImageReader
from warmfront.errors import InputError
from warmfront.models.loading import load_model
from warmfront.models.model import Model
from warmfront.models.outline import Outline, outline_of

logger = logging.getLogger(__name__)

EngineKind = Literal["torch", "numba", "openvino", "llama-cpp"]
_EXTRAS: dict[EngineKind, tuple[str, list[str]]] = {
    "torch": ("The torch engine is not installed. This installs it", ["torch", "transformers"]),
    "llama-cpp": (
        "The llama.cpp engine is not installed. This compiles it, in some minutes",
        ["llama_cpp"],
    ),
}


def _torch_obstacle(model: Outline, hardware: Hardware) -> str | None:
    if model.is_gguf:
        return "The torch engine reads safetensors, and no GGUF files."
    if hardware.gpu_layers:
        return "--gpu-layers needs --engine llama-cpp."
    if hardware.weight_bits in (4, 8):
        return "The torch engine does not compress weights."
    if model.quantisation not in (None, "fp8", "mxfp4"):
        return f"The torch engine does not read {model.quantisation} weights."
    return None


def _numba_obstacle(model: Outline, hardware: Hardware) -> str | None:
    if not find_spec("numba") or not {"avx2", "fma", "f16c"} <= cpu_flags():
        return "The Numba engine needs Numba, Linux and a CPU with AVX2."
    # It runs only what OpenVINO does, and only where OpenVINO does.
    if obstacle := _openvino_obstacle(model, hardware):
        return obstacle.replace("The OpenVINO engine", "The Numba engine")
    if model.config and model.config.delta_net:
        return "The Numba engine does not implement recurrent layers."
    if model.config and model.config.head_dim % 32:
        return f"The Numba engine does not implement heads of size {model.config.head_dim}."
    return None


def _openvino_obstacle(model: Outline, hardware: Hardware) -> str | None:
    if hardware.gpu_layers:
        return "--gpu-layers needs --engine llama-cpp."
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return f"OpenVINO's paged attention does not run on {platform.machine()}."
    if not find_spec("openvino"):
        return "OpenVINO is not installed, and has no build for some platforms."
    return model.unsupported and f"The OpenVINO engine does not implement {model.unsupported}."


def _llama_obstacle(model: Outline, hardware: Hardware) -> str | None:
    if hardware.precision:
        return "--precision needs --engine torch, numba or openvino. llama.cpp chooses its own."
    if model.unsupported and not model.is_gguf:
        return f"The llama.cpp engine needs a GGUF file of a model with {model.unsupported}."
    return None


_OBSTACLES: dict[EngineKind, Callable[[Outline, Hardware], str | None]] = {
    "numba": _numba_obstacle,
    "openvino": _openvino_obstacle,
    "llama-cpp": _llama_obstacle,
    "torch": _torch_obstacle,
}


class _Preference(NamedTuple):
    kind: EngineKind
    applies: Callable[[Outline, Hardware], bool] = lambda model, hardware: True


def _torch_has_a_gpu(model: Outline, hardware: Hardware) -> bool:
    if hardware.gpu_layers == 0 or hardware.precision == "f32" or not sees_nvidia_gpu():
        return False
    if not _is_installed("torch"):
        logger.warning("To use this machine's NVIDIA GPU, run: %s", install_command("torch"))
        return False
    from warmfront.engine.torch.runtime import gpu_obstacle

    if obstacle := gpu_obstacle():
        logger.warning("This machine's NVIDIA GPU is not used: %s", obstacle)
    return not obstacle


_PREFERENCES = [
    _Preference("torch", _torch_has_a_gpu),
    # OpenVINO's kernel for the delta net is the slower one.
    _Preference("llama-cpp", lambda model, _: bool(model.config and model.config.delta_net)),
    # Only OpenVINO uses Intel's matrix unit, which has several times the arithmetic for bf16.
    _Preference(
        "openvino", lambda _, given: "amx_bf16" in cpu_flags() and given.precision != "f32"
    ),
    *(_Preference(kind) for kind in _OBSTACLES),
]


def find_model(
    name: str, wanted: EngineKind | None, hardware: Hardware
) -> tuple[Model, EngineKind]:
    """A model, and an engine that can run it here. Without one, no weights are downloaded."""
    model = load_model(name, before_download=partial(_refuse_unless_served, wanted, hardware))
    outline = outline_of(model.path)
    _refuse_unless_served(wanted, hardware, outline)
    return model, wanted or next(
        kind
        for kind, applies in _PREFERENCES
        if not _OBSTACLES[kind](outline, hardware)
        and applies(outline, hardware)
        and _is_installed(kind)
    )


def _refuse_unless_served(wanted: EngineKind | None, hardware: Hardware, model: Outline) -> None:
    obstacles = {kind: obstacle(model, hardware) for kind, obstacle in _OBSTACLES.items()}
    able = [kind for kind, obstacle in obstacles.items() if not obstacle]
    if wanted and obstacles[wanted]:
        raise InputError(f"{obstacles[wanted]}{f' Use --engine {able[0]}.' if able else ''}")
    if not able:
        reasons = (str(obstacle) for kind, obstacle in obstacles.items() if kind != "numba")
        raise InputError(" ".join(dict.fromkeys(reasons)))
    if not any(map(_is_installed, [wanted] if wanted else able)):
        kind = wanted or ("torch" if "torch" in able and sees_nvidia_gpu() else able[0])
        require_installed(kind, "" if wanted else f"{obstacles['openvino']} ")


def require_installed(kind: EngineKind, reason: str = "") -> None:
    if not _is_installed(kind):
        raise InputError(f"{reason}{_EXTRAS[kind][0]}: {install_command(kind)}")


def _is_installed(kind: EngineKind) -> bool:
    return kind not in _EXTRAS or all(map(find_spec, _EXTRAS[kind][1]))


def load_engine(
    model: Model,
    kind: EngineKind,
    cache_bytes: int | None,
    working_bytes: int | None,
    context_tokens: int,
    hardware: Hardware = Hardware(),  # noqa: B008 (it is immutable)
) -> Engine:
    """An engine with pages for both budgets. No state may pass the context, or `working_bytes`."""
    if kind == "torch":
        from warmfront.engine.torch.engine import TorchEngine

        return TorchEngine(model, cache_bytes, working_bytes, context_tokens, hardware)
    cache_bytes, working_bytes = memory_budgets(cache_bytes, working_bytes)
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


def image_reader(model: Model, kind: EngineKind) -> ImageReader | None:
    """None unless the model reads images on this engine."""
    if kind != "torch":
        return None
    from warmfront.engine.torch.image_layouts import image_layout

    return image_layout(model)


def borrowed_tokenizer(model: Model) -> Callable[[str], list[int]] | None:
    """llama.cpp's, for a GGUF file whose way of splitting words only it knows."""
    if model.unknown_split is None:
        return None
    from warmfront.engine.llama.tokenizer import LlamaTokenizer

    return LlamaTokenizer(model.path).ids
