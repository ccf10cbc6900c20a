"""Tiny models with random weights, one for each architecture that the engine is known to run."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

_COMMON: dict[str, Any] = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 288,
    "max_position_embeddings": 4096,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ALTERNATING: dict[str, Any] = {
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS: dict[str, Any] = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
_HYBRID: dict[str, Any] = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    },
}
SAMPLES: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": _EXPERTS,
    "mistral": {"sliding_window": 40},
    "mixtral": {"num_local_experts": 4},
    "gemma2": _ALTERNATING
    | {
        "head_dim": 32,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 8,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": _ALTERNATING | {"head_dim": 32, "query_pre_attn_scalar": 24},
    "phi3": {"hidden_size": 96},
    "gpt_oss": _ALTERNATING | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32},
}


def sample_settings(architecture: str, **settings: Any) -> dict[str, Any]:
    return copy.deepcopy(_COMMON | SAMPLES.get(architecture, {}) | settings)


def write_sample(folder: Path, architecture: str, **settings: Any) -> None:
    config = transformers.AutoConfig.for_model(
        architecture, **sample_settings(architecture, **settings)
    )
    write_random(transformers.AutoModelForCausalLM.from_config(config), folder)


def write_random(model: Any, folder: Path) -> None:
    """transformers' own initial weights are so small that attention would hardly show."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-7, -1)
        elif weight.ndim > 1:
            weight.data.normal_(0, 0.1)
        else:
            weight.data = (
                torch.randn_like(weight) * (2 if name.endswith("sinks") else 0.2) + weight.round()
            )
    transformers.logging.disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder)
