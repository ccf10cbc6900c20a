"""Write a checkpoint as GGUF, so that llama.cpp can run a model that came as safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from warmfront.models.architecture import GGUF_SETTINGS, DecoderConfig, DeltaNetConfig
from warmfront.models.checkpoint import (
    Checkpoint,
    Tensor,
    pairs_adjacent,
    read_checkpoint,
    regroup_rows,
)
from warmfront.models.conversions import convert_once
from warmfront.models.model import Model

_EXPORT_VERSION = 1
_HYBRID_NAMES = {
    "ffn_norm.weight": "post_attention_norm.weight",
    "ssm_a.weight": "ssm_a",
    "ssm_dt.weight": "ssm_dt.bias",
}


def as_gguf(model: Model) -> Path:
    """The model's own GGUF file, or one converted from its folder, once."""
    if not model.path.is_dir():
        return model.path

    checkpoint = read_checkpoint(model.path)

    def write(folder: Path) -> None:
        # The server tokenises, so llama.cpp needs no vocabulary.
        write_gguf(checkpoint, folder / "model.gguf", {"tokenizer.ggml.model": "none"})

    return convert_once(model, checkpoint, "gguf", [_EXPORT_VERSION], write) / "model.gguf"


def write_gguf(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write the weights, the config and `metadata`, holding one tensor in memory at a time."""
    config = checkpoint.config
    writer = GGUFWriter(path, config.model_type)
    settings = {key: getattr(config, name) for key, name in GGUF_SETTINGS.items()} | {
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.rotary_dim,
        "vocab_size": checkpoint.tensors["token_embd.weight"].shape[0],
    }
    if config.delta_net:
        settings |= _hybrid_settings(config, config.delta_net)
    fields = {f"{config.model_type}.{key}": value for key, value in settings.items()}
    for key, value in (fields | dict(metadata)).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)

    def read(name: str) -> Any:
        if name == "rope_freqs.weight":
            return np.array(config.rope_divisors, np.float32)
        tensor = checkpoint.tensors[name].read()
        if pairs_adjacent(config, name):
            tensor = regroup_rows(tensor, 2, config.head_dim // 2)
        if config.delta_net:
            tensor = _hybrid_tensor(config.delta_net, name.split(".")[-2], tensor)
        return tensor.astype(np.float32) if tensor.ndim == 1 else tensor

    names = [*checkpoint.tensors, *(["rope_freqs.weight"] if config.rope_divisors else [])]
    for name in names:
        tensor = read(name)
        raw_type = GGMLQuantizationType.BF16 if tensor.dtype.name == "bfloat16" else None
        stored_name = _hybrid_name(name) if config.delta_net else name
        writer.add_tensor_info(stored_name, tensor.shape, tensor.dtype, tensor.nbytes, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in names:
        writer.write_tensor_data(read(name))
    writer.close()


def _hybrid_settings(config: DecoderConfig, net: DeltaNetConfig) -> dict[str, Any]:
    layers = range(config.num_hidden_layers)
    return {
        "attention.recurrent_layers": [at in config.recurrent_layers for at in layers],
        # Text has one position, where an image has one for each of these sections.
        "rope.dimension_sections": _sections(config.rotary_dim // 2),
        "ssm.conv_kernel": net.linear_conv_kernel_dim,
        "ssm.inner_size": net.widths[2],
        "ssm.state_size": net.linear_key_head_dim,
        "ssm.time_step_rank": net.linear_num_value_heads,
        "ssm.group_count": net.linear_num_key_heads,
    }


def _sections(pairs: int) -> list[int]:
    return [*(len(range(first, pairs, 3)) for first in range(3)), 0]


def _hybrid_name(name: str) -> str:
    *layer, ending = name.split(".", 2)
    return ".".join([*layer, _HYBRID_NAMES.get(ending, ending)])


def _hybrid_tensor(net: DeltaNetConfig, module: str, tensor: Tensor) -> Tensor:
    """In transformers, adjacent value heads share a key head. In llama.cpp they take turns."""
    heads = net.linear_num_value_heads
    order = regroup_rows(
        np.arange(heads), net.linear_num_key_heads, heads // net.linear_num_key_heads
    )
    channels = np.arange(net.widths[2]).reshape(heads, -1)[order].ravel()
    first_value = sum(net.widths[:2])
    after_keys = np.concatenate([np.arange(first_value), first_value + channels])
    match module:
        case "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt":
            return tensor.take(order, axis=0)
        case "attn_gate":
            return tensor.take(channels, axis=0)
        case "attn_qkv":
            return tensor.take(after_keys, axis=0)
        case "ssm_conv1d":
            return tensor.take(after_keys, axis=0).squeeze(1).astype(np.float32)
        case "ssm_out":
            return tensor.take(channels, axis=1)
    return tensor
