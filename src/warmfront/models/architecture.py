"""The transformers that warmfront can build by itself, as config.json or GGUF describes them.

A setting that would change the arithmetic, and that is not implemented, is refused by name.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

ARCHITECTURES = ("llama", "qwen2", "qwen3")
HYBRID_TYPES = ("qwen3_5", "qwen3_5_text")
"""Qwen3.5 and 3.6, with and without their vision tower. They are built only from safetensors."""
GGUF_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "context_length": "max_position_embeddings",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class UnsupportedFeatureError(Exception):
    """Names the feature of a model that is not implemented."""


class DeltaNetConfig(msgspec.Struct, frozen=True):
    """The recurrent layers of Qwen3.5: a short convolution, then a gated delta rule."""

    linear_conv_kernel_dim: _Count = 4
    linear_key_head_dim: _Count = 128
    linear_value_head_dim: _Count = 128
    linear_num_key_heads: _Count = 16
    linear_num_value_heads: _Count = 32

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of the queries, keys and values, which pass through the convolution in that order."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, keys, self.linear_num_value_heads * self.linear_value_head_dim


class DecoderConfig(msgspec.Struct, frozen=True):
    """The sizes and constants of a decoder, under the names that config.json gives them."""

    model_type: str
    hidden_size: _Count
    intermediate_size: _Count
    num_hidden_layers: _Count
    num_attention_heads: _Count
    num_key_value_heads: _Count
    head_dim: _Count
    max_position_embeddings: _Count
    rms_norm_eps: _Positive
    rope_theta: _Positive
    rope_divisors: tuple[float, ...] | None = None
    """What each rotary frequency is divided by, in a model that was stretched to more context."""
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    delta_net: DeltaNetConfig | None = None
    """In a hybrid, whose attention is also gated."""
    recurrent_layers: tuple[int, ...] = ()

    @property
    def rotary_dim(self) -> int:
        """How many of a head's channels are rotated."""
        return int(self.head_dim * self.partial_rotary_factor)

    @property
    def attention_layers(self) -> list[int]:
        return [at for at in range(self.num_hidden_layers) if at not in self.recurrent_layers]

    def rope_frequencies(self) -> NDArray[np.float64]:
        """Radians per position, for each pair of a head's channels."""
        plain = self.rope_theta ** -(np.arange(0, self.rotary_dim, 2) / self.rotary_dim)
        return np.asarray(plain / (self.rope_divisors or 1.0), np.float64)


def config_from_json(settings: Mapping[str, Any]) -> DecoderConfig:
    """Raises `UnsupportedFeatureError`, or `msgspec.ValidationError` for a bad setting."""
    given = {key: value for key, value in settings.items() if value is not None}
    hybrid = given.get("model_type") in HYBRID_TYPES
    if not hybrid:
        check_architecture(given.get("model_type"))
    # Version 5 of transformers gathers the rotary settings under one key.
    rope = given | given.get("rope_parameters", {}) | given.get("rope_scaling", {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    stretched = (given["model_type"], rope_type) == ("llama", "llama3")
    _refuse(
        {
            f"{rope_type} rope scaling": rope_type != "default" and not stretched,
            "partial rotary embeddings": rope.get("partial_rotary_factor", 1) != 1 and not hybrid,
            "interleaved rotary embeddings": given.get("rope_interleaved"),
            "sliding-window attention": given.get("use_sliding_window")
            or set(given.get("layer_types", ()))
            - {"full_attention", *["linear_attention"] * hybrid},
            f"the {given.get('hidden_act')} activation": given.get("hidden_act", "silu") != "silu",
            "quantised safetensors weights": "quantization_config" in given,
        }
    )
    defaults = {"rms_norm_eps": 1e-6} | (
        {"head_dim": 128} if given["model_type"] == "qwen3" else {}
    )
    if hybrid:
        given |= _hybrid_settings(given, rope)
    config = _validate(defaults | given | {"rope_theta": rope.get("rope_theta", 10_000)})
    if stretched:
        return msgspec.structs.replace(config, rope_divisors=_llama3_divisors(config, rope))
    return config


def config_from_gguf(
    metadata: Mapping[str, Any], rope_divisors: list[float] | None
) -> DecoderConfig:
    """Raises as `config_from_json` does."""
    architecture = metadata["general.architecture"]
    check_architecture(architecture)
    given = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    config = _validate(
        {"model_type": architecture, "rope_theta": 10_000, "rope_divisors": rope_divisors}
        | {name: given[key] for key, name in GGUF_SETTINGS.items() if key in given}
    )
    factor = given.get("rope.scaling.factor", given.get("rope.scale_linear", 1))
    scaling = given.get("rope.scaling.type", "none" if factor in (0, 1) else "linear")
    _refuse(
        {
            f"{scaling} rope scaling": scaling != "none",
            "partial rotary embeddings": given.get("rope.dimension_count", config.head_dim)
            != config.head_dim,
            "sliding-window attention": given.get("attention.sliding_window"),
            "a mixture of experts": given.get("expert_count"),
        }
    )
    return config


def _hybrid_settings(given: Mapping[str, Any], rope: Mapping[str, Any]) -> dict[str, Any]:
    layers = range(given.get("num_hidden_layers", 0))
    interval = msgspec.convert(given.get("full_attention_interval", 4), _Count)
    if kinds := given.get("layer_types"):
        recurrent = [at for at, kind in enumerate(kinds) if kind == "linear_attention"]
    else:
        recurrent = [at for at in layers if (at + 1) % interval]
    net = msgspec.convert(given, DeltaNetConfig)
    _refuse(
        {
            "layers of only one kind": layers and not 0 < len(recurrent) < len(layers),
            "delta-net keys and values of different sizes": net.linear_key_head_dim
            != net.linear_value_head_dim,
            "value heads that do not divide among key heads": net.linear_num_value_heads
            % net.linear_num_key_heads,
        }
    )
    return {
        "model_type": "qwen35",  # As GGUF names it.
        "head_dim": given.get("head_dim", 256),
        "partial_rotary_factor": rope.get("partial_rotary_factor", 0.25),
        "delta_net": msgspec.to_builtins(net),
        "recurrent_layers": recurrent,
    }


def check_architecture(architecture: object) -> None:
    if architecture not in ARCHITECTURES:
        raise UnsupportedFeatureError(
            f"the {architecture} architecture" if architecture else "an unnamed architecture"
        )


def _refuse(features: Mapping[str, object]) -> None:
    for feature, present in features.items():
        if present:
            raise UnsupportedFeatureError(feature)


def _validate(settings: dict[str, Any]) -> DecoderConfig:
    heads, width = settings.get("num_attention_heads"), settings.get("hidden_size")
    if isinstance(heads, int) and isinstance(width, int) and heads > 0:
        settings = {"num_key_value_heads": heads, "head_dim": width // heads} | settings
    return msgspec.convert(settings, DecoderConfig)


class _Llama3Rope(msgspec.Struct):
    factor: _Positive
    low_freq_factor: _Positive
    high_freq_factor: _Positive
    original_max_position_embeddings: _Count


def _llama3_divisors(config: DecoderConfig, settings: Mapping[str, Any]) -> tuple[float, ...]:
    """Slow channels are slowed by `factor`, fast ones are kept, and those between are blended."""
    rope = msgspec.convert(settings, _Llama3Rope)
    turns = config.rope_frequencies() * rope.original_max_position_embeddings / math.tau
    kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
    return tuple((1 / ((1 - kept) / rope.factor + kept)).tolist())
