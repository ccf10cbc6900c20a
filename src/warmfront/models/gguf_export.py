"""Write a checkpoint as GGUF, so that llama.cpp can run a model that came as safetensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from warmfront.models.architecture import GGUF_SETTINGS
from warmfront.models.checkpoint import Checkpoint, pairs_adjacent, read_checkpoint, regroup_rows
from warmfront.models.model import Model
from warmfront.models.storage import build_once, digest_of, progress

_EXPORT_VERSION = 1


def as_gguf(model: Model) -> Path:
    """The model's own GGUF file, or one converted from its folder, once."""
    if not model.path.is_dir():
        return model.path

    def convert(folder: Path) -> None:
        with progress(f"Converting {model.name} for llama.cpp (only this once)"):
            # The server tokenises, so llama.cpp needs no vocabulary.
            metadata = {"tokenizer.ggml.model": "none"}
            write_gguf(read_checkpoint(model.path), folder / "model.gguf", metadata)

    key = digest_of(model.fingerprint, _EXPORT_VERSION)
    return build_once(f"gguf/{key[:32]}", convert) / "model.gguf"


def write_gguf(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, Any]) -> None:
    """Write the weights, the config and `metadata`, holding one tensor in memory at a time."""
    config = checkpoint.config
    writer = GGUFWriter(path, config.model_type)
    settings = {key: getattr(config, name) for key, name in GGUF_SETTINGS.items()} | {
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
        "vocab_size": checkpoint.tensors["token_embd.weight"].shape[0],
    }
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
        return tensor.astype(np.float32) if tensor.ndim == 1 else tensor

    names = [*checkpoint.tensors, *(["rope_freqs.weight"] if config.rope_divisors else [])]
    for name in names:
        tensor = read(name)
        raw_type = GGMLQuantizationType.BF16 if tensor.dtype.name == "bfloat16" else None
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name in names:
        writer.write_tensor_data(read(name))
    writer.close()
