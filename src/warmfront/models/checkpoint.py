"""A supported model's weights, the same from safetensors and from GGUF.

Tensors go by their GGUF names. Query and key rows are in the order that transformers uses, where
rotary embeddings pair each channel with the one half a head away, and so are a delta
net's value heads. Qwen3.5's norms hold their whole gain, and `ssm_a` the negated rate of decay.
"""

import itertools
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches numpy, and so safetensors, the bfloat16 type)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from warmfront.errors import InputError
from warmfront.models.architecture import (
    DecoderConfig,
    DeltaNetConfig,
    UnsupportedFeatureError,
    config_from_gguf,
)
from warmfront.models.folder import read_config, read_text_settings, unsupported_model, weight_files
from warmfront.models.gguf_file import GgufTensor, read_gguf

Tensor = NDArray[Any]
_Shapes = dict[str, tuple[int, ...]]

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
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
# A table that older checkpoints store, a head that guesses further tokens, and a vision tower.
_UNUSED = re.compile(r".*rotary_emb\.inv_freq|(mtp|model\.visual)\..*")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    bits: int = 16
    """4 or 8, whichever is enough, if its file has it quantised."""
    format: str = ""
    """GGUF's name for how it is stored."""
    read_stored: Callable[[], Tensor] | None = None
    """The bytes of each row."""


@dataclass(frozen=True)
class Checkpoint:
    """Every tensor is of the shape that the config implies, and none is left over."""

    config: DecoderConfig
    tensors: Mapping[str, LazyTensor]
    untied_despite_config: bool = False

    def biases(self, layers: Sequence[str]) -> list[Tensor]:
        """Those of layers that are computed as one, with zeros where one has none. Or else none."""
        found = {name: self.tensors.get(f"{name}.bias") for name in layers}
        if not any(found.values()):
            return []
        return [
            bias.read().astype(np.float32)
            if bias
            else np.zeros(self.tensors[f"{name}.weight"].shape[0], np.float32)
            for name, bias in found.items()
        ]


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


def unsupported_in_gguf(path: Path) -> str | None:
    """The feature that keeps a GGUF file from being read as a checkpoint, if any."""
    try:
        _check_tensors(_from_gguf(path), path)
    except UnsupportedFeatureError as error:
        return str(error)
    except InputError:
        return "this set of tensors"
    return None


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
        for stored_name in itertools.filterfalse(_UNUSED.fullmatch, file.keys()):
            view = file.get_slice(stored_name)
            if view.get_dtype() not in ("F32", "F16", "BF16"):
                raise UnsupportedFeatureError(f"{view.get_dtype()} weights")
            name, read = _gguf_name(stored_name), partial(file.get_tensor, stored_name)
            if config.delta_net:
                read = partial(_read_hybrid, name, read)
            tensors[name] = LazyTensor(tuple(view.get_shape()), read)
    tied = bool(read_text_settings(folder).get("tie_word_embeddings"))
    if head := tensors.get("output.weight"):
        # transformers ties the two only if one is missing or they are equal.
        embeddings = tensors.setdefault("token_embd.weight", head) if tied else None
        if embeddings and _equal(embeddings.read(), head.read()):
            del tensors["output.weight"]
    elif not tied:
        raise InputError(f"{folder} has no lm_head.weight, so it cannot generate text.")
    return Checkpoint(config, tensors, tied and "output.weight" in tensors)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(first.view("u2"), second.view("u2"))


def _read_hybrid(name: str, read: Callable[[], Tensor]) -> Tensor:
    if name.endswith("ssm_a.weight"):
        return -np.exp(read().astype(np.float32))
    if name.endswith("_norm.weight") and not name.endswith("ssm_norm.weight"):
        return read().astype(np.float32) + np.float32(1)
    return read()


def _gguf_name(name: str) -> str:
    name = name.replace("model.language_model.", "model.")
    module, kind = (
        (name, "weight") if name.endswith(("A_log", "dt_bias")) else name.rpartition(".")[::2]
    )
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

    def ordered(name: str, read: Callable[[], Tensor]) -> Tensor:
        if pairs_adjacent(config, name):
            return regroup_rows(read(), config.head_dim // 2, 2)
        return read()

    def lazy(name: str, tensor: GgufTensor) -> LazyTensor:
        read, stored = (partial(ordered, name, each) for each in (tensor.read, tensor.read_stored))
        return LazyTensor(tensor.shape, read, tensor.bits, tensor.format, stored)

    tensors = {name: lazy(name, tensor) for name, tensor in file.tensors.items()}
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


def _weight_shapes(config: DecoderConfig, vocabulary: int, untied: bool) -> _Shapes:
    width, inner = config.hidden_size, config.intermediate_size
    shapes: _Shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    if untied:
        shapes["output"] = (vocabulary, width)
    common: _Shapes = {
        "attn_norm": (width,),
        "ffn_norm": (width,),
        "ffn_gate": (inner, width),
        "ffn_up": (inner, width),
        "ffn_down": (width, inner),
    }
    for at in range(config.num_hidden_layers):
        net = config.delta_net if at in config.recurrent_layers else None
        mixer = _delta_net_shapes(net, width) if net else _attention_shapes(config)
        shapes |= {f"blk.{at}.{name}": shape for name, shape in (common | mixer).items()}
    return shapes


def _attention_shapes(config: DecoderConfig) -> _Shapes:
    width = config.hidden_size
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    shapes: _Shapes = {
        "attn_q": (queries * (2 if config.delta_net else 1), width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }
    if config.model_type in ("qwen3", "qwen35"):
        shapes |= {"attn_q_norm": (config.head_dim,), "attn_k_norm": (config.head_dim,)}
    return shapes


def _delta_net_shapes(net: DeltaNetConfig, width: int) -> _Shapes:
    heads, values = net.linear_num_value_heads, net.widths[2]
    return {
        "attn_qkv": (sum(net.widths), width),
        "attn_gate": (values, width),
        "ssm_alpha": (heads, width),
        "ssm_beta": (heads, width),
        "ssm_conv1d": (sum(net.widths), 1, net.linear_conv_kernel_dim),
        "ssm_a": (heads,),
        "ssm_dt": (heads,),
        "ssm_norm": (net.linear_value_head_dim,),
        "ssm_out": (width, values),
    }
