"""Write a tiny model with random weights and a real tokenizer, as transformers would save it."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
MERGES = ["Ġ t", "h e", "Ġt he", "Ġ a", "i n", "e r", "o n", "r e", "Ċ Ċ", "Ġ Ġ", "a t", "e n"]
VOCABULARY_SIZE = 288  # Beyond the tokenizer's, as in real checkpoints.


def tiny_tokenizer() -> dict:
    """Byte-level BPE with a few merges, so any text is nearly one token a byte."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, visible), *(chr(256 + n) for n in range(256 - len(visible)))]
    tokens = [*CONTROL_TOKENS, *alphabet, *(merge.replace(" ", "") for merge in MERGES)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": token, "special": True, **flags}
            for at, token in enumerate(CONTROL_TOKENS)
        ],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {"type": "BPE", "vocab": {t: at for at, t in enumerate(tokens)}, "merges": MERGES},
    }


def write_tiny_model(
    folder: Path,
    architecture="llama",
    *,
    seed=0,
    template=CHATML,
    shards=1,
    dtype=ml_dtypes.bfloat16,
    **settings,
) -> Path:
    """Fill `folder` and return it. `settings` override config.json; `seed` picks the weights."""
    config = {
        "model_type": architecture,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "vocab_size": VOCABULARY_SIZE,
        "eos_token_id": 2,
        **({"head_dim": 64} if architecture == "qwen3" else {}),
        **settings,
    }
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "config.json": config,
        "tokenizer.json": tiny_tokenizer(),
        "tokenizer_config.json": {"chat_template": template, "eos_token": "<|im_end|>"},
    }
    weights = {name: each.astype(dtype) for name, each in _random_weights(config, seed).items()}
    homes = dict.fromkeys(weights, "model.safetensors")
    if shards > 1:
        homes = {
            name: f"model-{at % shards + 1:05}-of-{shards:05}.safetensors"
            for at, name in enumerate(weights)
        }
        files["model.safetensors.index.json"] = {"weight_map": homes}
    for home in set(homes.values()):
        save_file({name: weights[name] for name in weights if homes[name] == home}, folder / home)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder


def write_tiny_hybrid(folder: Path, *, template=CHATML, **settings) -> Path:
    """Qwen3.5, laid out as its published checkpoints are, with the parts that text does not use."""
    settings = {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "head_dim": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
    } | settings
    write_tiny_model(folder, "qwen3_5_text", template=template, **settings)
    config, weights = folder / "config.json", folder / "model.safetensors"
    nested = {"model_type": "qwen3_5", "text_config": json.loads(config.read_text())}
    config.write_text(json.dumps(nested))
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in load_file(weights).items()
    }
    unused = dict.fromkeys(["mtp.fc.weight", "model.visual.pos_embed.weight"], np.ones(2, "f"))
    save_file(tensors | unused, weights)
    return folder


def _random_weights(config, seed):
    random = np.random.default_rng(seed)
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    weights, hybrid = {}, config["model_type"] == "qwen3_5_text"

    def linear(name, rows, columns, bias=False):
        weights[f"{name}.weight"] = random.normal(0, columns**-0.5, (rows, columns))
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.5, rows)

    def norm(name, size):
        weights[f"{name}.weight"] = random.uniform(0.5, 1.5, size) - hybrid

    def delta_net(name):
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = (2 * config["linear_num_key_heads"] + heads) * size
        for part, rows in [("qkv", channels), ("z", heads * size), ("a", heads), ("b", heads)]:
            linear(f"{name}.in_proj_{part}", rows, width)
        linear(f"{name}.out_proj", width, heads * size)
        weights[f"{name}.conv1d.weight"] = random.normal(0, 0.5, (channels, 1, 4))
        weights[f"{name}.norm.weight"] = random.uniform(0.5, 1.5, size)
        # Slow decays, so that early tokens still show in the logits.
        weights[f"{name}.A_log"] = random.uniform(-7, -1, heads)
        weights[f"{name}.dt_bias"] = random.normal(0, 1, heads)

    def attention(name):
        for side, rows in [("q", queries * (1 + hybrid)), ("k", keys), ("v", keys)]:
            bias = attention_bias or config["model_type"] == "qwen2"
            linear(f"{name}.{side}_proj", rows, width, bias)
        linear(f"{name}.o_proj", width, queries, attention_bias)

    linear("model.embed_tokens", config["vocab_size"], width)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width)
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    for at in range(config["num_hidden_layers"]):
        layer = f"model.layers.{at}"
        recurrent = hybrid and config["layer_types"][at] == "linear_attention"
        norm(f"{layer}.input_layernorm", width)
        norm(f"{layer}.post_attention_layernorm", width)
        delta_net(f"{layer}.linear_attn") if recurrent else attention(f"{layer}.self_attn")
        linear(f"{layer}.mlp.gate_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.up_proj", inner, width, mlp_bias)
        linear(f"{layer}.mlp.down_proj", width, inner, mlp_bias)
        if config["model_type"] == "qwen3" or (hybrid and not recurrent):
            norm(f"{layer}.self_attn.q_norm", head)
            norm(f"{layer}.self_attn.k_norm", head)
    return weights
