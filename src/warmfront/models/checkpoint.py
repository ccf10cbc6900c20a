"""A supported model's weights, the same from safetensors and from GGUF.

Tensors go by their GGUF names. Query and key rows are in the order that transformers uses, where
rotary embeddings pair each channel with the one half a head away.
"""

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the bfloat16 type)
import msgspec
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmfront.errors import InputError
from warmfront.models.architecture import DecoderConfig, UnsupportedFeatureError, config_from_gguf
from warmfront.models.folder import read_config, read_settings, unsupported_model, weight_files
from warmfront.models.gguf_file import GgufTensor, read_gguf

Tensor = NDArray[Any]

_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Checkpoint:
    """Every tensor is of the shape that the config implies, and none is left over."""

    config: DecoderConfig
    tensors: Mapping[str, LazyTensor]


def read_checkpoint(path: Path) -> Checkpoint:
    """The weights in a folder of safetensors files, or in a GGUF file."""
    try:
        checkpoint = _from_folder(path) if path.is_dir() else _from_gguf(path)
        _check_tensors(checkpoint, path)
    except UnsupportedFeatureError as error:
        if path.is_dir():
            raise unsupported_model(path, str(error)) from error
        raise InputError(
            f"{path.name} uses {error}, which the OpenVINO engine does not implement. Run: "
            f"warmfront serve {shlex.quote(str(path))} --engine llama-cpp"
        ) from error
    return checkpoint


def pairs_adjacent(config: DecoderConfig, name: str) -> bool:
    """Whether GGUF stores this tensor with the two channels of each rotary pair side by side."""
    return config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k")


def regroup_rows(tensor: Tensor, groups: int, group_rows: int) -> Tensor:
    """Within each head of `groups * group_rows` rows, take one row from each group in turn."""
    heads = tensor.reshape(-1, groups, group_rows, *tensor.shape[1:])
    return heads.swapaxes(1, 2).reshape(tensor.shape)


def _from_folder(folder: Path) -> Checkpoint:
    config = read_config(folder)
    tensors = {}
    for path in weight_files(folder):
        try:
            file: Any = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error}). Download it again.") from error
        for name in file.keys():  # noqa: SIM118 (it is not a mapping)
            view = file.get_slice(name)
            if view.get_dtype() not in ("F32", "F16", "BF16"):
                raise UnsupportedFeatureError(f"{view.get_dtype()} weights")
            if not name.endswith("rotary_emb.inv_freq"):  # Older checkpoints store this table.
                tensor = LazyTensor(tuple(view.get_shape()), partial(file.get_tensor, name))
                tensors[_gguf_name(name)] = tensor
    if read_settings(folder / "config.json").get("tie_word_embeddings"):
        tensors.pop("output.weight", None)
    elif "output.weight" not in tensors:
        raise InputError(f"{folder} has no lm_head.weight, so it cannot generate text.")
    return Checkpoint(config, tensors)


def _gguf_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", module):
        return f"blk.{layer[1]}.{_GGUF_NAMES.get(layer[2], layer[2])}.{kind}"
    return f"{_GGUF_NAMES.get(module, module)}.{kind}"


def _from_gguf(path: Path) -> Checkpoint:
    file = read_gguf(path)
    divisors = file.tensors.pop("rope_freqs.weight", None)
    try:
        config = config_from_gguf(file.metadata, divisors.read().tolist() if divisors else None)
    except msgspec.ValidationError as error:
        raise UnsupportedFeatureError(f"unusual settings ({error})") from error

    def read(name: str, tensor: GgufTensor) -> Tensor:
        if pairs_adjacent(config, name):
            return regroup_rows(tensor.read(), config.head_dim // 2, 2)
        return tensor.read()

    tensors = {
        name: LazyTensor(tensor.shape, partial(read, name, tensor))
        for name, tensor in file.tensors.items()
    }
    return Checkpoint(config, tensors)


def _check_tensors(checkpoint: Checkpoint, path: Path) -> None:
    found = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    vocabulary_size = found.get("token_embd.weight", (0,))[0]
    weights = _weight_shapes(checkpoint.config, vocabulary_size, "output.weight" in found)
    expected = {f"{name}.weight": shape for name, shape in weights.items()}
    biases = {
        f"{name}.bias": shape[:1]
        for name, shape in weights.items()
        if name.startswith("blk.") and len(shape) == 2
    }
    if unknown := found.keys() - expected.keys() - biases.keys():
        raise UnsupportedFeatureError(f"the tensor {min(unknown)}")
    for name, shape in (expected | {name: biases[name] for name in biases.keys() & found}).items():
        if found.get(name) != shape:
            raise InputError(
                f"The weights in {path} do not match its settings: {name} should be of shape "
                f"{shape}, and is {found.get(name, 'absent')}. Download the model again."
            )


def _weight_shapes(
    config: DecoderConfig, vocabulary: int, untied: bool
) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    if config.model_type == "qwen3":
        layer |= {"attn_q_norm": (config.head_dim,), "attn_k_norm": (config.head_dim,)}
    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    if untied:
        shapes["output"] = (vocabulary, width)
    layers = range(config.num_hidden_layers)
    return shapes | {f"blk.{at}.{name}": shape for at in layers for name, shape in layer.items()}
