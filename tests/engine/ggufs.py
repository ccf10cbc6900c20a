"""Write GGUF files with a tokenizer inside, as published ones have."""

import ctypes
import json

import numpy as np
from gguf import GGUFValueType, GGUFWriter, TokenType

from support.tiny_models import CHATML, VOCABULARY_SIZE, tiny_tokenizer, write_tiny_model
from warmfront.models.checkpoint import read_checkpoint
from warmfront.models.gguf_export import write_gguf


def tokenizer_metadata(tokenizer, size=VOCABULARY_SIZE, pre="gpt-2"):
    """The GGUF fields for a byte-level tokenizer in the format of the `tokenizers` library."""
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = [TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens]
    padding = [f"[PAD{at}]" for at in range(len(tokens), size)]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [*map(int, kinds + [TokenType.UNUSED] * len(padding))],
        "tokenizer.ggml.merges": tokenizer["model"]["merges"],
        "tokenizer.ggml.bos_token_id": tokens.index("<|im_start|>"),
        "tokenizer.ggml.eos_token_id": tokens.index("<|im_end|>"),
        "tokenizer.chat_template": CHATML,
    }


def folder_to_gguf(folder, path, metadata=None):
    """A tiny model's folder as one file. `metadata` overrides what would be written."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    write_gguf(read_checkpoint(folder), path, tokenizer_metadata(tokenizer) | (metadata or {}))
    return path


def write_quantised_model(folder, file_type):
    """A tiny model as llama.cpp's own tool publishes it, with weights of several types."""
    import llama_cpp

    wide = write_tiny_model(folder / "wide", hidden_size=256, intermediate_size=256)
    source, path = folder_to_gguf(wide, folder / "wide.gguf"), folder / f"{file_type}.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    assert not llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings))
    return path


def write_random_gguf(path, architecture, settings, shapes):
    """A tiny model of an architecture that only llama.cpp implements."""
    writer = GGUFWriter(path, architecture)
    fields = {f"{architecture}.{key}": value for key, value in settings.items()}
    for key, value in (fields | tokenizer_metadata(tiny_tokenizer())).items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(len(shape) == 1, shape[-1] ** -0.5, shape)
        values = -np.abs(values) if name.endswith("ssm_a") else values  # The state must decay.
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


_COMMON = {
    "context_length": 2048,
    "embedding_length": 64,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
_ENDS = {"token_embd.weight": (VOCABULARY_SIZE, 64), "output_norm.weight": (64,)}


def write_sliding_window_model(path):
    """Gemma 3: five layers that see 64 tokens, then one that sees them all."""
    settings = {"block_count": 6, "feed_forward_length": 64, "attention.sliding_window": 64}
    settings |= {"attention.head_count": 2, "attention.head_count_kv": 1}
    layer = dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], (64, 64))
    layer |= dict.fromkeys(["attn_k", "attn_v"], (32, 64))
    layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (32,))
    layer |= dict.fromkeys(["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"], (64,))
    shapes = {f"blk.{at}.{name}.weight": layer[name] for at in range(6) for name in layer}
    return write_random_gguf(path, "gemma3", _COMMON | settings, _ENDS | shapes)


def write_recurrent_model(path):
    settings = {"block_count": 1, "feed_forward_length": 0, "attention.head_count": 0}
    settings |= {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}
    settings |= {"ssm.time_step_rank": 4}
    layer = {
        "attn_norm.weight": (64,),
        "ssm_in.weight": (256, 64),
        "ssm_conv1d.weight": (128, 4),
        "ssm_conv1d.bias": (128,),
        "ssm_x.weight": (36, 128),
        "ssm_dt.weight": (128, 4),
        "ssm_dt.bias": (128,),
        "ssm_a": (128, 16),
        "ssm_d": (128,),
        "ssm_out.weight": (64, 128),
    }
    shapes = {f"blk.0.{name}": shape for name, shape in layer.items()}
    return write_random_gguf(path, "mamba", _COMMON | settings, _ENDS | shapes)


def write_convolution_model(path, window=0):
    """LFM2: a short convolution, then attention."""
    settings = {"block_count": 2, "feed_forward_length": 64, "shortconv.l_cache": 3}
    settings |= {"attention.head_count": 2, "attention.head_count_kv": [0, 1]}
    settings |= {"attention.sliding_window": window}
    common = dict.fromkeys(["ffn_gate", "ffn_up", "ffn_down"], (64, 64))
    common |= dict.fromkeys(["attn_norm", "ffn_norm"], (64,))
    layers = [
        {"shortconv.conv": (64, 3), "shortconv.in_proj": (192, 64), "shortconv.out_proj": (64, 64)},
        {"attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64), "attn_output": (64, 64)}
        | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (32,)),
    ]
    shapes = {"token_embd.weight": (VOCABULARY_SIZE, 64), "token_embd_norm.weight": (64,)}
    for at, layer in enumerate(layers):
        shapes |= {f"blk.{at}.{name}.weight": shape for name, shape in (common | layer).items()}
    return write_random_gguf(path, "lfm2", _COMMON | settings, shapes)
