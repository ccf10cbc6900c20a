"""A slow transformer in 64-bit numpy, which shares no code with the engines."""

import json
import math

import ml_dtypes  # noqa: F401 (teaches numpy the bfloat16 type)
import numpy as np
from safetensors.numpy import load_file


def reference_logits(folder, tokens):
    """The logits after every token, from the files that transformers would read."""
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name: tensor.astype(np.float64)
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }
    heads, groups = config["num_attention_heads"], config["num_key_value_heads"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        root = np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"])
        return x / root * weights[f"{name}.weight"]

    def project(x, attention, side, count):
        x = linear(x, f"{attention}.{side}_proj").reshape(len(tokens), count, -1)
        if side != "v" and config["model_type"] == "qwen3":
            x = norm(x, f"{attention}.{side}_norm")
        x = x if side == "v" else _rotate(x, config)
        return np.repeat(x, heads // count, axis=1).transpose(1, 0, 2)

    x = weights["model.embed_tokens.weight"][tokens]
    future = np.triu(np.full((len(tokens), len(tokens)), -np.inf), 1)
    for layer in (f"model.layers.{at}" for at in range(config["num_hidden_layers"])):
        normed, attention = norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn"
        q = project(normed, attention, "q", heads)
        k, v = (project(normed, attention, side, groups) for side in "kv")
        scores = np.exp(q @ k.transpose(0, 2, 1) / math.sqrt(q.shape[-1]) + future)
        mixed = (scores / scores.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.transpose(1, 0, 2).reshape(len(tokens), -1), f"{attention}.o_proj")
        normed = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(norm(x, "model.norm"), head)


def _rotate(x, config):
    half = x.shape[-1] // 2
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    theta = rope.get("rope_theta", config["rope_theta"])
    speeds = [_stretched(theta ** (-pair / half), rope) for pair in range(half)]
    turns = np.exp(1j * np.outer(np.arange(len(x)), speeds))[:, None]
    rotated = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([rotated.real, rotated.imag], -1)


def _stretched(speed, rope):
    if rope.get("rope_type") != "llama3":
        return speed
    wavelength, trained = 2 * math.pi / speed, rope["original_max_position_embeddings"]
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    if wavelength < trained / high:
        return speed
    if wavelength > trained / low:
        return speed / rope["factor"]
    smooth = (trained / wavelength - low) / (high - low)
    return (1 - smooth) * speed / rope["factor"] + smooth * speed
